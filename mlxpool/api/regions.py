"""Pools over boxes. Names, order and defaults follow `torchvision.ops`."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal, get_args

import mlx.core as mx
import numpy as np

from mlxpool.api import operands, resolution
from mlxpool.core import arguments
from mlxpool.core.arguments import Layout, Size
from mlxpool.core.errors import BadType, BadValue
from mlxpool.core.problem import Problem
from mlxpool.core.streams import Placed, StreamOrDevice, resolved
from mlxpool.core.windows.regions import MOST_BINS, MOST_LEVELS, MOST_SAMPLES, Level, Regions
from mlxpool.ops.regions.base import RegionPool
from mlxpool.ops.regions.roi_align import AlignedAverage, AlignedMax
from mlxpool.ops.regions.roi_pool import RoundedMax
from mlxpool.runtime.dispatch import apply

Boxes = mx.array | Sequence[mx.array]

AlignMode = Literal["avg", "max"]
ALIGN_MODES = get_args(AlignMode)
_SMALLEST_SCALE = 1e-30


def roi_align(
    x: mx.array,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    mode: AlignMode = "avg",
    layout: Layout = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """Cuts each box into bins, and averages interpolated samples in each: (K, height, width, C).

    `boxes` is (K, 5) rows of (image, x1, y1, x2, y2), or a list with an (L, 4) array for each
    image. `spatial_scale` turns their units into cells, and `aligned` then shifts them by half a
    cell. A bin has `sampling_ratio` samples a side or, if that is not positive, about one a cell.
    `mode="max"` takes the largest sample. Boxes get no gradient.
    """
    kind = AlignedAverage if arguments.one_of("mode", mode, ALIGN_MODES) == "avg" else AlignedMax
    op = kind(samples(sampling_ratio), arguments.flag("aligned", aligned))
    return pool_boxes(op, x, boxes, output_size, spatial_scale, layout, stream)


def roi_pool(
    x: mx.array,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float = 1.0,
    *,
    layout: Layout = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """The largest cell in each bin of each box, whose corners are first rounded to cells.

    The arguments are those of `roi_align`. A bin that holds no cell gives 0.
    """
    return pool_boxes(RoundedMax(), x, boxes, output_size, spatial_scale, layout, stream)


def multi_scale_roi_align(
    features: Sequence[mx.array],
    boxes: Boxes,
    output_size: Size,
    spatial_scales: Sequence[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    canonical_scale: float = 224,
    canonical_level: int = 4,
    layout: Layout = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """`roi_align` of each box on the level of a feature pyramid that suits its area, in one launch.

    `features` run from fine to coarse, each with its entry of `spatial_scales`. A square box of
    side `canonical_scale` goes to the map of scale 2 ** -`canonical_level`.
    """
    op = AlignedAverage(samples(sampling_ratio), arguments.flag("aligned", aligned))
    if not isinstance(features, (list, tuple)) or not 1 <= len(features) <= MOST_LEVELS:
        got = len(features) if isinstance(features, (list, tuple)) else type(features).__name__
        raise BadValue(f"features must be a list of 1 to {MOST_LEVELS} arrays, but got {got}")
    if not isinstance(spatial_scales, (list, tuple)) or len(spatial_scales) != len(features):
        raise BadValue(
            f"spatial_scales needs a number for each of {len(features)} features, "
            f"but got {spatial_scales!r}"
        )
    scales = [scale(each, "spatial_scales") for each in spatial_scales]
    if any(coarser > finer for finer, coarser in pairwise(scales)):
        raise BadValue(f"spatial_scales must run from fine to coarse, but got {spatial_scales!r}")
    areas = _least_areas(scales, *canonical(canonical_scale, canonical_level))
    maps = {f"features[{level}]": x for level, x in enumerate(features)}
    return _pool_levels(
        op, maps, list(zip(scales, areas, strict=True)), boxes, output_size, layout, stream
    )


def samples(sampling_ratio: int) -> int:
    return max(arguments.integer("sampling_ratio", sampling_ratio, -(2**31), MOST_SAMPLES), 0)


def scale(value: float, name: str = "spatial_scale") -> float:
    return operands.number(name, value, _SMALLEST_SCALE)


def bins(output_size: Size) -> tuple[int, int]:
    height, width = arguments.sizes("output_size", output_size, 2, MOST_BINS)
    return height, width


def canonical(canonical_scale: float, canonical_level: int) -> tuple[float, int]:
    side = scale(canonical_scale, "canonical_scale")
    return side, arguments.integer("canonical_level", canonical_level, -64, 64)


def _least_areas(scales: Sequence[float], side: float, level: int) -> list[float]:
    """Equation 1 of the FPN paper, with torchvision's allowance for rounding, solved for area."""
    finest, coarsest = (int(-math.log2(scales[end])) for end in (0, -1))
    areas = [
        (side * 2 ** (own - level - 1e-6)) ** 2 if own <= coarsest else math.inf
        for own in range(finest, finest + len(scales))
    ]
    return [area if area < operands.LARGEST_FLOAT else math.inf for area in areas]


def pool_boxes(
    op: RegionPool,
    x: mx.array,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float,
    layout: Layout,
    stream: StreamOrDevice = None,
) -> mx.array:
    levels = [(scale(spatial_scale), 0.0)]
    return _pool_levels(op, {"x": x}, levels, boxes, output_size, layout, stream)


def _pool_levels(
    op: RegionPool,
    maps: dict[str, mx.array],
    scales_and_areas: Sequence[tuple[float, float]],
    boxes: Boxes,
    output_size: Size,
    layout: Layout,
    stream: StreamOrDevice,
) -> mx.array:
    last, levels = arguments.channels_last(layout), []
    first = next(iter(maps.values()))
    for (name, x), rest in zip(maps.items(), scales_and_areas, strict=True):
        if operands.floating(name, x).ndim != 4:
            raise BadValue(
                f"{name} needs batch, channels, height and width, but has shape {x.shape}"
            )
        traits = [(each.shape[0], each.shape[-1 if last else 1], each.dtype) for each in (first, x)]
        if traits[0] != traits[1]:
            raise BadValue(
                f"features must agree in batch, channels and type, but the first has {traits[0]} "
                f"and {name} has {traits[1]} with layout '{arguments.layout_name(last)}'"
            )
        height, width = resolution.checked_spatial(x.shape, 2, last)
        operands.within_limits(f"{name} has", x.shape, x.shape[0] * height * width)
        levels.append(Level(height, width, *rest))
    images, channels, dtype = traits[0]
    table = _table(boxes, images, resolved(stream))
    regions = Regions(tuple(levels), images, channels, table.shape[0], bins(output_size), last)
    operands.within_limits("boxes and output_size give", regions.pooled_shape)
    return apply(Problem(op, regions, dtype), [*maps.values(), table], stream)[0]


def _table(boxes: Boxes, images: int, stream: Any) -> mx.array:
    """Rows of (image, left, top, right, bottom), in float32."""
    if isinstance(boxes, mx.array):
        return _rows("boxes", boxes, 5, stream)
    if not isinstance(boxes, (list, tuple)):
        raise BadType(
            f"boxes must be an mx.array or a list of them, but is a {type(boxes).__name__}"
        )
    if len(boxes) > images:
        raise BadValue(f"boxes is a list for {len(boxes)} images, but the batch has {images}")
    if not boxes:
        return mx.zeros((0, 5), stream=stream)
    corners = [_rows(f"boxes[{image}]", own, 4, stream) for image, own in enumerate(boxes)]
    owners = np.repeat(np.arange(len(boxes), dtype=np.float32), [len(own) for own in corners])
    on = Placed(stream)
    return on.concatenate([mx.array(owners[:, None]), on.concatenate(corners)], 1)


def _rows(name: str, boxes: mx.array, columns: int, stream: Any) -> mx.array:
    if operands.array(name, boxes).shape[1:] != (columns,):
        row = "(image, x1, y1, x2, y2)" if columns == 5 else "(x1, y1, x2, y2)"
        raise BadValue(f"{name} must have rows of {row}, but has shape {boxes.shape}")
    if boxes.dtype in (mx.bool_, mx.complex64):
        raise BadType(f"{name} must hold real numbers, but is {boxes.dtype}")
    return boxes.astype(mx.float32, stream=stream)
