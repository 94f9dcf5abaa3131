"""Blur pools and fractional max pools."""

from functools import lru_cache
from typing import Any, cast

import mlx.core as mx

from mlxpool.api import operands, origins, ranks, resolution
from mlxpool.api.ranks import FractionalMaxPool
from mlxpool.core import arguments
from mlxpool.core.arguments import Indexed, Layout, Padding, PadMode, Ratio, Size
from mlxpool.core.errors import BadValue
from mlxpool.core.problem import Problem
from mlxpool.core.streams import StreamOrDevice, resolved
from mlxpool.core.windows.axes import Adaptive
from mlxpool.core.windows.downsampling import Fractions
from mlxpool.core.windows.geometry import Shape
from mlxpool.core.windows.planes import Windows
from mlxpool.ops.blur import Blur
from mlxpool.ops.fractional import FractionalMax
from mlxpool.runtime.dispatch import apply

_LARGEST_FILTER = 15  # and stride; both are unrolled
_LARGEST_FRACTIONAL_WINDOW = 64


def _blur_pool(
    rank: int,
    x: mx.array,
    filt_size: Size = 3,
    stride: Size = 2,
    pad_mode: PadMode = "reflect",
    *,
    padding: Padding | None = None,
    layout: Layout = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """Anti-aliased downsampling of {shapes}.

    A binomial filter is taken at every `stride`-th cell. `pad_mode` is "reflect", "replicate" or
    "constant" (zeros). The default `padding` gives ceil(size / stride) outputs for any filter.
    """
    window = blur_window(rank, filt_size, stride, padding)
    window = window._replace(pad_mode=arguments.pad_mode(pad_mode), named="filt_size")
    shape, last = operands.array("x", x).shape, arguments.channels_last(layout)
    return apply(resolution.sliding(Blur(), window, shape, x.dtype, last), [x], stream)[0]


def _fractional_max_pool(
    rank: int,
    x: mx.array,
    kernel_size: Size,
    output_size: Size | None = None,
    output_ratio: Ratio | None = None,
    return_indices: bool = False,
    _random_samples: mx.array | None = None,
    *,
    key: mx.array | None = None,
    layout: Layout = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array | Indexed:
    """The maximum of windows that are spread at random, to shrink a plane by any ratio.

    Give `output_size` or `output_ratio`. The windows follow from `key`, or from `_random_samples`
    of shape (N, C, axes), or else from MLX's global random state.
    """
    sizes = fractional_sizes(rank, kernel_size, output_size, output_ratio)
    windows = _fractions(sizes, operands.floating("x", x).shape, arguments.channels_last(layout))
    op = FractionalMax(arguments.flag("return_indices", return_indices))
    shifts = _shifts(windows.shifts_shape, _random_samples, key, resolved(stream))
    results = apply(Problem(op, windows, x.dtype), [x, shifts], stream)
    if not op.indices:
        return results[0]
    origins.note(results[1], windows.grid)
    return results[0], results[1]


blur_pool1d, blur_pool2d = ranks.each("blur_pool", _blur_pool, 1, 2)
fractional_max_pool2d, fractional_max_pool3d = cast(
    list[FractionalMaxPool], ranks.each("fractional_max_pool", _fractional_max_pool, 2, 3)
)


def blur_window(
    rank: int, filt_size: Size, stride: Size, padding: Padding | None
) -> resolution.Window:
    filters, steps = (
        arguments.sizes(name, value, rank, _LARGEST_FILTER)
        for name, value in (("filt_size", filt_size), ("stride", stride))
    )
    halves = tuple([((taps - 1) // 2, taps // 2) for taps in filters])
    pads = halves if padding is None else arguments.padding(padding, rank)
    if any(isinstance(pad, str) or max(pad) > _LARGEST_FILTER for pad in pads):
        raise BadValue(f"padding must be sizes from 0 to {_LARGEST_FILTER}, but got {padding!r}")
    return resolution.Window(filters, steps, (1,) * rank, pads, False)


FractionalSizes = tuple[Shape, Shape | None, tuple[float, ...] | None]


def fractional_sizes(
    rank: int, kernel_size: Size, output_size: Size | None, output_ratio: Ratio | None
) -> FractionalSizes:
    kernel = arguments.sizes("kernel_size", kernel_size, rank, _LARGEST_FRACTIONAL_WINDOW)
    if (output_size is None) == (output_ratio is None):
        raise BadValue(
            "give one of output_size and output_ratio, but got "
            f"output_size={output_size!r} and output_ratio={output_ratio!r}"
        )
    if output_size is not None:
        return kernel, arguments.sizes("output_size", output_size, rank), None
    ratios = list(output_ratio) if isinstance(output_ratio, (list, tuple)) else [output_ratio]
    if len(ratios) not in (1, rank):
        raise BadValue(f"output_ratio needs 1 or {rank} values, but got {output_ratio!r}")
    checked = tuple([operands.number("output_ratio", ratio, 0, 1) for ratio in ratios])
    return kernel, None, checked * (rank // len(checked))


@lru_cache(maxsize=1024)
def _fractions(sizes: FractionalSizes, shape: Shape, last: bool) -> Fractions:
    kernel, outputs, ratios = sizes
    spatial = resolution.checked_spatial(shape, len(kernel), last)
    asked = f"output_size {outputs}"
    if outputs is None:
        outputs = tuple(
            int(size * ratio) for size, ratio in zip(spatial, ratios or (), strict=True)
        )
        asked = f"output_ratio {ratios}, which gives {outputs},"
    per_axis = zip(spatial, kernel, outputs, strict=True)
    if any(not 1 <= out <= size - taps + 1 for size, taps, out in per_axis):
        raise BadValue(
            f"{asked} does not suit kernel_size {kernel} and the spatial sizes {spatial} of x "
            f"{shape}: an axis has from 1 to size - kernel_size + 1 outputs"
        )
    leading = shape[: len(shape) - len(kernel) - last]
    grid = Windows(tuple(map(Adaptive, spatial, outputs)), leading, shape[-1] if last else 1, last)
    operands.within_limits("x has", shape, grid.samples, grid.plane)
    return Fractions(grid, kernel)


def _shifts(shape: Shape, samples: mx.array | None, key: mx.array | None, stream: Any) -> mx.array:
    if samples is None:
        if key is not None and (operands.array("key", key).shape, key.dtype) != ((2,), mx.uint32):
            raise BadValue(f"key must come from mx.random.key, but is {key.dtype} of {key.shape}")
        return mx.random.uniform(shape=shape, key=key, stream=stream)
    if key is not None:
        raise BadValue("give _random_samples or key, but not both")
    batched = (1, *shape)[-3:]
    if operands.floating("_random_samples", samples).shape != batched:
        raise BadValue(
            f"_random_samples must have shape (N, C, axes) = {batched}, but has {samples.shape}"
        )
    return mx.reshape(samples, shape, stream=stream).astype(mx.float32, stream=stream)
