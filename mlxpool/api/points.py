"""Pools at points: grids, and deformable attention."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, get_args

import mlx.core as mx
import numpy as np

from mlxpool.api import operands, origins
from mlxpool.core import arguments, limits
from mlxpool.core.arguments import Layout
from mlxpool.core.errors import BadType, BadValue
from mlxpool.core.problem import Problem
from mlxpool.core.streams import StreamOrDevice, resolved
from mlxpool.core.windows.axes import Adaptive
from mlxpool.core.windows.geometry import Shape
from mlxpool.core.windows.planes import Windows
from mlxpool.core.windows.points import MOST_IN_IMAGE, MOST_LEVELS, MOST_POINTS, Points
from mlxpool.ops.points.affine import AffineGrid
from mlxpool.ops.points.sample import Sample
from mlxpool.runtime.dispatch import apply

GridMode = Literal["bilinear", "nearest", "bicubic"]
GridPadding = Literal["zeros", "border", "reflection"]
TAPS = {"bilinear": 2, "nearest": 1, "bicubic": 4}
PADDING_MODES = get_args(GridPadding)
_MARGIN = 4


def grid_sample(
    x: mx.array,
    grid: mx.array,
    mode: GridMode = "bilinear",
    padding_mode: GridPadding = "zeros",
    align_corners: bool | None = None,
    *,
    layout: Layout = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """Images or volumes, read at the points of `grid`, as `torch.nn.functional.grid_sample`.

    `grid` is (N, H, W, 2) or (N, D, H, W, 3) in either layout. Its last axis is (x, y) or
    (x, y, z), the reverse of the array's axes, from -1 to 1. `mode` is "bilinear", "nearest" or,
    for images, "bicubic". `padding_mode` is "zeros", "border" or "reflection".
    """
    taps = TAPS[arguments.one_of("mode", mode, tuple(TAPS))]
    if operands.floating("x", x).ndim not in (4, 5):
        raise BadValue(f"x needs batch, channels and 2 or 3 spatial axes, but has shape {x.shape}")
    if taps == 4 and x.ndim == 5:
        raise BadValue(f"mode 'bicubic' takes images, but x has shape {x.shape}; use 'bilinear'")
    last = arguments.channels_last(layout)
    origins.check_sampling(grid, x.shape, last)
    aligned = arguments.optional_flag("align_corners", align_corners)
    return sample_grid(x, grid, taps, padding_mode, aligned, last, stream)


def sample_grid(
    x: mx.array,
    grid: mx.array,
    taps: int,
    padding_mode: str,
    aligned: bool,
    last: bool,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`grid_sample` for any number of spatial axes."""
    stream = resolved(stream)
    padding = arguments.one_of("padding_mode", padding_mode, PADDING_MODES)
    grid = _no_wider("grid", grid, x, stream)
    problem = _grid_problem(x.shape, x.dtype, grid.shape, grid.dtype, taps, padding, aligned, last)
    return apply(problem, [x, grid], stream)[0]


def affine_grid(
    theta: mx.array,
    size: Sequence[int],
    align_corners: bool | None = None,
    *,
    layout: Layout = "channels_first",
    stream: StreamOrDevice = None,
) -> mx.array:
    """The grid of the affine maps `theta`, which are (N, 2, 3) or (N, 3, 4), for `grid_sample`.

    `size` is the sampled result's shape: (N, C, H, W) as in PyTorch, unless `layout` says that it
    is channels last. It may also be only (H, W) or (D, H, W).
    """
    if operands.floating("theta", theta).shape[1:] not in ((2, 3), (3, 4)):
        raise BadValue(f"theta must be (N, 2, 3) or (N, 3, 4), but has shape {theta.shape}")
    (count, rank, _), last = theta.shape, arguments.channels_last(layout)
    sizes = given = _integers("size", size)
    if len(sizes) == rank + 2 and sizes[0] == count:
        sizes = sizes[1:-1] if last else sizes[2:]
    if len(sizes) != rank:
        raise BadValue(
            f"size must be a shape of {count} samples with channels and {rank} spatial axes, or "
            f"those axes alone, for theta {theta.shape}, but is {size!r}"
        )
    arguments.integer("each spatial size", max(sizes), 0, limits.MAX_WINDOW)
    operands.within_limits("the grid has", (count, *sizes, rank))
    axes = tuple(Adaptive(cells, cells) for cells in sizes)
    op = AffineGrid(arguments.optional_flag("align_corners", align_corners))
    (grid,) = apply(Problem(op, Windows(axes, (count,), rank, True), theta.dtype), [theta], stream)
    if len(given) > rank:
        leading, channels = ((count,), given[-1]) if last else (tuple(given[:2]), 1)
        origins.note(grid, Windows(axes, leading, channels, last))
    return grid


def deformable_attention(
    value: mx.array,
    spatial_shapes: Sequence[Sequence[int]] | np.ndarray,
    sampling_locations: mx.array,
    attention_weights: mx.array,
    *,
    stream: StreamOrDevice = None,
) -> mx.array:
    """The multi-scale sampling of Deformable DETR and RT-DETR: (B, queries, heads * width).

    `value` is (B, cells of all levels, heads, width), and `spatial_shapes` each level's (H, W).
    `sampling_locations` is (B, queries, heads, levels, points, 2), as (x, y) from 0 to 1, and
    `attention_weights` (B, queries, heads, levels, points). It is bilinear, with zeros outside.
    """
    stream = resolved(stream)
    operands.floating("value", value)
    places = _no_wider("sampling_locations", sampling_locations, value, stream)
    weights = _no_wider("attention_weights", attention_weights, value, stream)
    maps = _level_shapes(spatial_shapes)
    shapes, dtypes = zip(*((x.shape, x.dtype) for x in (value, places, weights)), strict=True)
    return apply(_attention_problem(maps, *shapes, *dtypes), [value, places, weights], stream)[0]


def _no_wider(name: str, given: mx.array, x: mx.array, stream: Any) -> mx.array:
    """Only float64 maps have their points worked out in float64."""
    wider = operands.floating(name, given).dtype == mx.float64 and x.dtype != mx.float64
    return given.astype(mx.float32, stream=mx.cpu) if wider else given


def _integers(name: str, value: Any) -> Shape:
    if not isinstance(value, tuple | list | np.ndarray) or getattr(value, "ndim", 1) != 1:
        raise BadType(f"{name} must be a sequence of integers, but got {value!r:.80}")
    return tuple([arguments.integer(name, each, 0, limits.MAX_AXIS) for each in value])


def _level_shapes(value: Any) -> tuple[Shape, ...]:
    if isinstance(value, mx.array):
        raise BadType(
            "spatial_shapes must be pairs of Python integers, since reading an mx.array would wait "
            "for the GPU; pass spatial_shapes.tolist()"
        )
    if not isinstance(value, tuple | list | np.ndarray) or not getattr(value, "ndim", 1):
        raise BadType(f"spatial_shapes must be pairs of integers, but got {value!r:.80}")
    maps = tuple([_integers("each level of spatial_shapes", level) for level in value])
    if not 1 <= len(maps) <= MOST_LEVELS or any(len(sizes) != 2 for sizes in maps):
        raise BadValue(
            f"spatial_shapes must be (H, W) for each of 1 to {MOST_LEVELS} levels, but is {maps}"
        )
    return maps


def _checked(points: Points, dtype: mx.Dtype) -> Problem:
    if not all(0 < size <= limits.MAX_WINDOW for sizes in points.maps for size in sizes):
        raise BadValue(
            f"each axis of a map needs from 1 to {limits.MAX_WINDOW:,} cells, but the sizes are "
            + " and ".join(map(str, points.maps))
        )
    # Kernels number the cells around a map too, though they never read them.
    surrounded = sum(math.prod(size + 2 * _MARGIN for size in sizes) for sizes in points.maps)
    if (
        max(surrounded // 2, points.cells, points.sample_points, points.heads * points.channels)
        > MOST_IN_IMAGE
    ):
        raise BadValue(
            f"a sample has {points.cells:,} cells of {points.heads * points.channels:,} channels "
            f"and {points.sample_points:,} points, but may have {MOST_IN_IMAGE:,} of each"
        )
    operands.within_limits("the maps have", points.full_shape, points.samples)
    operands.within_limits("the result has", points.pooled_shape)
    return Problem(Sample(), points, dtype)


@lru_cache(maxsize=1024)
def _grid_problem(
    shape: Shape,
    dtype: mx.Dtype,
    grid: Shape,
    grid_dtype: mx.Dtype,
    taps: int,
    padding: str,
    aligned: bool,
    last: bool,
) -> Problem:
    sizes, channels = (shape[1:-1], shape[-1]) if last else (shape[2:], shape[1])
    if len(grid) != len(shape) or (grid[0], grid[-1]) != (shape[0], len(sizes)):
        raise BadValue(
            f"grid must be ({shape[0]}, {'_, ' * len(sizes)}{len(sizes)}) for x {shape}, "
            f"but has shape {grid}"
        )
    points = Points(shape[:1], (sizes,), grid[1:-1], channels, last, grid_dtype, taps, padding)
    return _checked(points._replace(range="centres" if aligned else "edges"), dtype)


@lru_cache(maxsize=1024)
def _attention_problem(
    maps: tuple[Shape, ...],
    value: Shape,
    places: Shape,
    weights: Shape,
    dtype: mx.Dtype,
    place_dtype: mx.Dtype,
    weight_dtype: mx.Dtype,
) -> Problem:
    cells = sum(map(math.prod, maps))
    if len(value) != 4 or value[1] != cells:
        raise BadValue(
            f"value must be (B, {cells}, heads, width) for spatial_shapes {maps}, "
            f"but has shape {value}"
        )
    batch, _, heads, width = value
    if len(places) != 6 or (places[0], *places[2:4], places[5]) != (batch, heads, len(maps), 2):
        raise BadValue(
            f"sampling_locations must be ({batch}, queries, {heads}, {len(maps)}, points, 2) for "
            f"value {value} and {len(maps)} levels, but has shape {places}"
        )
    if weights != places[:-1]:
        raise BadValue(f"attention_weights must be {places[:-1]}, but has shape {weights}")
    if not 1 <= places[4] <= MOST_POINTS:
        raise BadValue(
            f"sampling_locations has {places[4]} points to a level, but needs 1 to {MOST_POINTS}"
        )
    points = Points((batch,), maps, places[1:2], width, True, place_dtype, range="fractions")
    return _checked(
        points._replace(heads=heads, points=places[4], weight_dtype=weight_dtype), dtype
    )
