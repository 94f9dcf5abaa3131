"""Pooling over 1, 2 or 3 axes: checks the arguments, resolves them and applies the operation."""

import math
from functools import cache, lru_cache
from typing import Any

import mlx.core as mx

from mlxpool.api import operands, origins, ranks, resolution
from mlxpool.api.resolution import Window
from mlxpool.core import arguments
from mlxpool.core.arguments import Indexed, Layout, OutputSize, Padding, PadMode, Size, Ties
from mlxpool.core.errors import BadType, BadValue
from mlxpool.core.problem import Op, Windowed
from mlxpool.core.streams import Placed, StreamOrDevice
from mlxpool.core.windows.planes import Windows
from mlxpool.ops.average import Average, Divisor
from mlxpool.ops.extreme import Extreme, Winners
from mlxpool.ops.lp import Lp
from mlxpool.ops.median import MOST_CELLS, Median
from mlxpool.ops.orders import GREATEST, LEAST, Order
from mlxpool.ops.unpool import Unpool
from mlxpool.runtime.dispatch import apply


def _window(
    rank: int,
    kernel_size: Size,
    stride: Size | None,
    padding: Padding,
    dilation: Size,
    ceil_mode: bool,
) -> Window:
    # A cache would take 2.0 for 2 and True for 1, so only true integers are remembered.
    remember = type(ceil_mode) is bool
    for size in (kernel_size, 1 if stride is None else stride, padding, dilation):
        if type(size) is not int and (type(size) is not tuple or {*map(type, size)} != {int}):
            remember = False
    check = _remembered_window if remember else _checked_window
    return check(rank, kernel_size, stride, padding, dilation, ceil_mode)


def _checked_window(
    rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Window:
    kernel = arguments.sizes("kernel_size", kernel_size, rank)
    return Window(
        kernel,
        arguments.strides(stride, kernel),
        arguments.sizes("dilation", dilation, rank),
        arguments.padding(padding, rank),
        arguments.flag("ceil_mode", ceil_mode),
    )


_remembered_window = lru_cache(maxsize=256)(_checked_window)


def _results(problem: Windowed, stream: StreamOrDevice, *arrays: mx.array) -> Any:
    results = apply(problem, arrays, stream)
    if len(results) == 1:
        return results[0]
    origins.note(results[1], problem.windows)
    return tuple(results)


def _slide(
    op: Op[Windows], window: Window, x: mx.array, layout: Layout, stream: StreamOrDevice
) -> Any:
    last = arguments.channels_last(layout)
    return _results(
        resolution.sliding(op, window, operands.array("x", x).shape, x.dtype, last), stream, x
    )


@cache
def extreme(order: Order, indices: bool = False, split_ties: bool = False) -> Op[Windows]:
    return Winners(order, split_ties=split_ties) if indices else Extreme(order, split_ties)


@lru_cache(maxsize=256)
def average(fixed_divisor: int | None = None, counts_padding: bool = False) -> Op[Windows]:
    return Average(Divisor(fixed_divisor, counts_padding and not fixed_divisor))


MEAN, MAXIMUM, MEDIAN = average(), extreme(GREATEST), Median()


def extreme_pool(
    order: Order,
    rank: int,
    x: mx.array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    ties: Ties = "first",
    layout: Layout = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array | Indexed:
    """The {stem}imum of each window of {shapes}.

    `stride` defaults to `kernel_size`. `padding` is a size, a size or (before, after) pair per
    axis, "valid", "same" or "same_lower"; it is never compared. NaN propagates. With
    `return_indices` the result is (values, flat positions within each plane). The gradient goes to
    the first of equal {stem}ima, or to all of them in equal shares with `ties="split"`.
    """
    window = _window(rank, kernel_size, stride, padding, dilation, ceil_mode)
    indices = arguments.flag("return_indices", return_indices)
    return _slide(extreme(order, indices, arguments.splits_ties(ties)), window, x, layout, stream)


max_pool, min_pool = ranks.given(extreme_pool, GREATEST), ranks.given(extreme_pool, LEAST)


def avg_pool(
    rank: int,
    x: mx.array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Size = 1,
    layout: Layout = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """The mean of each window of {shapes}.

    Windows are as in `max_pool2d`, and are summed in float32. The divisor counts padding if
    `count_include_pad`, and never a `ceil_mode` overhang; `divisor_override` replaces it.
    """
    window = _window(rank, kernel_size, stride, padding, dilation, ceil_mode)
    count_padding = arguments.flag("count_include_pad", count_include_pad)
    divisor = arguments.divisor_override(divisor_override) or window.fixed_divisor(count_padding)
    return _slide(average(divisor, count_padding), window, x, layout, stream)


def lp_pool(
    rank: int,
    x: mx.array,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
    *,
    layout: Layout = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """`sum(x ** p) ** (1 / p)` over each window of {shapes}.

    As in PyTorch, no absolute value is taken, and the sum of a partial `ceil_mode` window is
    scaled up to a full one. An infinite `norm_type` gives the largest magnitude.
    """
    window = _window(rank, kernel_size, stride, 0, 1, ceil_mode)
    power = arguments.norm_type(norm_type)
    op = Lp(power, Divisor(), math.prod(window.kernel)) if window.ceil_mode else Lp(power)
    return _power_pool(op, window, x, layout, stream)


def norm_pool(
    rank: int,
    x: mx.array,
    p: float,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    layout: Layout = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """ONNX's Lp pool: the true norm of each window."""
    window = _window(rank, kernel_size, stride, padding, dilation, ceil_mode)
    return _power_pool(Lp(arguments.norm_type(p), absolute=True), window, x, layout, stream)


def _power_pool(
    op: Lp, window: Window, x: mx.array, layout: Layout, stream: StreamOrDevice
) -> mx.array:
    if op.power < math.inf:
        return _slide(op, window, x, layout, stream)
    resolution.sliding(
        op, window, operands.array("x", x).shape, x.dtype, arguments.channels_last(layout)
    )
    return _slide(MAXIMUM, window, Placed(stream).abs(x), layout, stream)


def median_pool(
    rank: int,
    x: mx.array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    pad_mode: PadMode = "reflect",
    *,
    layout: Layout = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """The median of each window of {shapes}.

    A window has at most 81 cells, and an even count gives the lower middle value. `pad_mode` is
    "reflect", "replicate" or "constant" (zeros). NaN propagates. The gradient goes to the cell that
    `torch.median` names on a CPU.
    """
    window = _window(rank, kernel_size, stride, padding, 1, False)
    if math.prod(window.kernel) > MOST_CELLS:
        raise BadValue(f"kernel_size must have at most {MOST_CELLS} cells, but is {window.kernel}")
    if any(max(pair) > MOST_CELLS for pair in window.padding if isinstance(pair, tuple)):
        raise BadValue(f"padding must be at most {MOST_CELLS} cells a side, but is {padding!r}")
    return _slide(MEDIAN, window._replace(pad_mode=arguments.pad_mode(pad_mode)), x, layout, stream)


def _adapt(
    op: Op[Windows],
    rank: int,
    x: mx.array,
    size: OutputSize,
    layout: Layout,
    stream: StreamOrDevice,
) -> Any:
    sizes, shape = arguments.output_size(size, rank), operands.array("x", x).shape
    problem = resolution.adaptive(op, sizes, shape, x.dtype, arguments.channels_last(layout))
    return _results(problem, stream, x)


def adaptive_avg_pool(
    rank: int,
    x: mx.array,
    output_size: OutputSize,
    *,
    layout: Layout = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """Means over `output_size` windows of {shapes}.

    Window i of m over n cells runs from floor(i * n / m) up to ceil((i + 1) * n / m). None in
    `output_size` keeps that axis.
    """
    return _adapt(MEAN, rank, x, output_size, layout, stream)


def adaptive_max_pool(
    rank: int,
    x: mx.array,
    output_size: OutputSize,
    return_indices: bool = False,
    *,
    layout: Layout = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array | Indexed:
    """Maxima over `output_size` windows of {shapes}.

    Windows are as in `adaptive_avg_pool2d`, and indices as in `max_pool2d`.
    """
    op = extreme(GREATEST, True) if arguments.flag("return_indices", return_indices) else MAXIMUM
    return _adapt(op, rank, x, output_size, layout, stream)


def global_pool(
    op: Op[Windows], x: mx.array, keepdims: bool, layout: Layout, stream: StreamOrDevice
) -> mx.array:
    shape = operands.array("x", x).shape
    if not 3 <= len(shape) <= 5:
        raise BadValue(f"x needs batch, channels and 1 to 3 spatial axes, but has shape {shape}")
    pooled = _adapt(op, len(shape) - 2, x, 1, layout, stream)
    if arguments.flag("keepdims", keepdims):
        return pooled
    channels = shape[-1] if arguments.channels_last(layout) else shape[1]
    return mx.reshape(pooled, (shape[0], channels), stream=stream)


def unpool(
    op: Unpool,
    rank: int,
    x: mx.array,
    indices: mx.array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    output_size: Size | None = None,
    *,
    layout: Layout = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """Undoes a max pool of {shapes}.

    Each value goes to its index in a plane of zeros; an index out of range is dropped.
    `output_size` is the spatial sizes or the whole shape of the result. If `indices` is the array
    that a pool returned, a size in which they would mean other cells raises ValueError.
    """
    problem = resolution.unpooling(
        op,
        _window(rank, kernel_size, stride, padding, 1, False),
        None if output_size is None else arguments.unpooled_size(output_size),
        operands.array("x", x).shape,
        x.dtype,
        arguments.channels_last(layout),
    )
    if operands.array("indices", indices).shape != x.shape:
        raise BadValue(f"indices must have the shape of x, {x.shape}, but has {indices.shape}")
    if not mx.issubdtype(indices.dtype, mx.integer):
        raise BadType(f"indices must have an integer type, but is {indices.dtype}")
    if not op.whole_tensor:
        origins.check_unpooling(indices, problem.windows, output_size is not None)
    on, wanted = Placed(stream), op.indices(problem).dtype
    if indices.dtype != wanted:
        # Narrowing must not wrap an index that is out of range back into range.
        end = mx.array(op.indexed(problem).plane, mx.int64)
        indices = on.astype(on.clip(on.astype(indices, mx.int64), -1, end), wanted)
    return _results(problem, stream, x, on.stop_gradient(indices))


max_unpool = ranks.given(unpool, Unpool())
# As in ONNX, its indices count through all of a channels-first array.
whole_tensor_unpool = ranks.given(unpool, Unpool(whole_tensor=True))
