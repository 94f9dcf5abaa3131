"""Pooling over 1, 2 or 3 axes: checks the arguments, resolves them and applies the operation."""

import math
from functools import cache, lru_cache
from typing import Any

import mlx.core as mx

from mlxpool.api import origins, resolution
from mlxpool.api.resolution import Window
from mlxpool.core import arguments
from mlxpool.core.arguments import OutputSize, Padding, Size
from mlxpool.core.errors import BadType, BadValue
from mlxpool.core.problem import Op, Windowed
from mlxpool.core.streams import Placed, StreamOrDevice
from mlxpool.core.windows.planes import Windows
from mlxpool.ops.average import Average, Divisor
from mlxpool.ops.extreme import GREATEST, Extreme, Order, Winners
from mlxpool.ops.lp import Lp
from mlxpool.ops.unpool import Unpool
from mlxpool.runtime.dispatch import apply


def _shape(x: mx.array, name: str = "x") -> tuple[int, ...]:
    if not isinstance(x, mx.array):
        raise BadType(f"{name} must be an mx.array, but is a {type(x).__name__}; use mx.array()")
    return x.shape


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
    op: Op[Windows], window: Window, x: mx.array, layout: str, stream: StreamOrDevice
) -> Any:
    last = arguments.channels_last(layout)
    return _results(resolution.sliding(op, window, _shape(x), x.dtype, last), stream, x)


@cache
def extreme(order: Order, indices: bool = False, split_ties: bool = False) -> Op[Windows]:
    return Winners(order, split_ties=split_ties) if indices else Extreme(order, split_ties)


@lru_cache(maxsize=256)
def average(fixed_divisor: int | None = None, counts_padding: bool = False) -> Op[Windows]:
    return Average(Divisor(fixed_divisor, counts_padding and not fixed_divisor))


def max_pool(
    rank: int,
    x: mx.array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    ties: str = "first",
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
    order: Order = GREATEST,
) -> Any:
    window = _window(rank, kernel_size, stride, padding, dilation, ceil_mode)
    indices = arguments.flag("return_indices", return_indices)
    return _slide(extreme(order, indices, arguments.splits_ties(ties)), window, x, layout, stream)


def avg_pool(
    rank: int,
    x: mx.array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    dilation: Size = 1,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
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
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """PyTorch's Lp pool: no absolute value, and partial windows are scaled up to full ones."""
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
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """ONNX's Lp pool: the true norm of each window."""
    window = _window(rank, kernel_size, stride, padding, dilation, ceil_mode)
    return _power_pool(Lp(arguments.norm_type(p), absolute=True), window, x, layout, stream)


def _power_pool(
    op: Lp, window: Window, x: mx.array, layout: str, stream: StreamOrDevice
) -> mx.array:
    if op.power < math.inf:
        return _slide(op, window, x, layout, stream)
    resolution.sliding(op, window, _shape(x), x.dtype, arguments.channels_last(layout))
    return _slide(extreme(GREATEST), window, Placed(stream).abs(x), layout, stream)


_ADAPTIVE = {
    ("avg", False): average(),
    ("max", False): extreme(GREATEST),
    ("max", True): extreme(GREATEST, indices=True),
}


def adaptive_pool(
    kind: str,
    rank: int,
    x: mx.array,
    output_size: OutputSize,
    return_indices: bool = False,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> Any:
    indices = arguments.flag("return_indices", return_indices)
    problem = resolution.adaptive(
        _ADAPTIVE[kind, indices],
        arguments.output_size(output_size, rank),
        _shape(x),
        x.dtype,
        arguments.channels_last(layout),
    )
    return _results(problem, stream, x)


def global_pool(
    kind: str, x: mx.array, keepdims: bool, layout: str, stream: StreamOrDevice
) -> mx.array:
    shape = _shape(x)
    if not 3 <= len(shape) <= 5:
        raise BadValue(f"x needs batch, channels and 1 to 3 spatial axes, but has shape {shape}")
    pooled = adaptive_pool(kind, len(shape) - 2, x, 1, False, layout, stream)
    if arguments.flag("keepdims", keepdims):
        return pooled
    channels = shape[-1] if arguments.channels_last(layout) else shape[1]
    return mx.reshape(pooled, (shape[0], channels), stream=stream)


def max_unpool(
    rank: int,
    x: mx.array,
    indices: mx.array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    output_size: Size | None = None,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
    whole_tensor: bool = False,
) -> mx.array:
    """With `whole_tensor`, as in ONNX, indices count through all of a channels-first array."""
    op = Unpool(whole_tensor)
    problem = resolution.unpooling(
        op,
        _window(rank, kernel_size, stride, padding, 1, False),
        None if output_size is None else arguments.unpooled_size(output_size),
        _shape(x),
        x.dtype,
        arguments.channels_last(layout),
    )
    if _shape(indices, "indices") != x.shape:
        raise BadValue(f"indices must have the shape of x, {x.shape}, but has {indices.shape}")
    if not mx.issubdtype(indices.dtype, mx.integer):
        raise BadType(f"indices must have an integer type, but is {indices.dtype}")
    if not whole_tensor:
        origins.check_unpooling(indices, problem.windows, output_size is not None)
    on, wanted = Placed(stream), op.indices(problem).dtype
    if indices.dtype != wanted:
        # Narrowing must not wrap an index that is out of range back into range.
        end = mx.array(op.indexed(problem).plane, mx.int64)
        indices = on.astype(on.clip(on.astype(indices, mx.int64), -1, end), wanted)
    return _results(problem, stream, x, on.stop_gradient(indices))
