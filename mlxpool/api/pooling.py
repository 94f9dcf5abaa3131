"""Pooling over 1, 2 or 3 axes: checks the arguments, resolves them and applies the operation."""

import math
from functools import lru_cache
from typing import Any

import mlx.core as mx

from mlxpool.api import resolution
from mlxpool.api.resolution import Sliding
from mlxpool.core import arguments
from mlxpool.core.arguments import OutputSize, Padding, Size
from mlxpool.core.problem import Reduction
from mlxpool.core.streams import StreamOrDevice, on_stream
from mlxpool.runtime.differentiable import apply

_MAX = {False: Reduction("max"), True: Reduction("max", split_ties=True)}
_AVERAGE = Reduction("avg")


def _shape(x: mx.array, name: str = "x") -> tuple[int, ...]:
    if not isinstance(x, mx.array):
        raise TypeError(f"{name} must be an mx.array, but is a {type(x).__name__}; use mx.array()")
    return x.shape


def _window(
    rank: int,
    kernel_size: Size,
    stride: Size | None,
    padding: Padding,
    dilation: Size,
    ceil_mode: bool,
) -> Sliding:
    # Types tell 2 from 2.0 and True, but not inside a tuple, so only scalars are remembered.
    scalars = type(kernel_size) is type(padding) is type(dilation) is int
    remember = scalars and type(ceil_mode) is bool and (stride is None or type(stride) is int)
    check = _remembered_window if remember else _checked_window
    return check(rank, kernel_size, stride, padding, dilation, ceil_mode)


def _checked_window(
    rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Sliding:
    kernel = arguments.sizes("kernel_size", kernel_size, rank)
    return Sliding(
        kernel,
        arguments.strides(stride, kernel),
        arguments.sizes("dilation", dilation, rank),
        arguments.padding(padding, rank),
        arguments.flag("ceil_mode", ceil_mode),
    )


_remembered_window = lru_cache(maxsize=256)(_checked_window)


def _slide(
    reduction: Reduction,
    window: Sliding,
    x: mx.array,
    layout: str,
    stream: StreamOrDevice,
    indices: bool = False,
) -> Any:
    last = arguments.channels_last(layout)
    problem = resolution.sliding(reduction, window, _shape(x), x.dtype, last)
    return apply(problem, "pool_with_indices" if indices else "pool", stream, x)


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
) -> Any:
    window = _window(rank, kernel_size, stride, padding, dilation, ceil_mode)
    indices = arguments.flag("return_indices", return_indices)
    return _slide(_MAX[arguments.splits_ties(ties)], window, x, layout, stream, indices)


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
    return _slide(Reduction("avg", False, count_padding, divisor), window, x, layout, stream)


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
    if window.ceil_mode:
        reduction = Reduction("lp", power=power, gain=math.prod(window.kernel))
    else:
        reduction = Reduction("lp", power=power, divisor=1)
    return _power_pool(reduction, window, x, layout, stream)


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
    reduction = Reduction("lp", power=arguments.norm_type(p), absolute=True, divisor=1)
    return _power_pool(reduction, window, x, layout, stream)


def _power_pool(
    reduction: Reduction, window: Sliding, x: mx.array, layout: str, stream: StreamOrDevice
) -> mx.array:
    if reduction.power < math.inf:
        return _slide(reduction, window, x, layout, stream)
    resolution.sliding(reduction, window, _shape(x), x.dtype, arguments.channels_last(layout))
    with on_stream(stream):
        return _slide(_MAX[False], window, mx.abs(x), layout, None)


def adaptive_pool(
    kind: str,
    rank: int,
    x: mx.array,
    output_size: OutputSize,
    return_indices: bool = False,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> Any:
    problem = resolution.adaptive(
        _MAX[False] if kind == "max" else _AVERAGE,
        arguments.output_size(output_size, rank),
        _shape(x),
        x.dtype,
        arguments.channels_last(layout),
    )
    indices = arguments.flag("return_indices", return_indices)
    return apply(problem, "pool_with_indices" if indices else "pool", stream, x)


def global_pool(
    kind: str, x: mx.array, keepdims: bool, layout: str, stream: StreamOrDevice
) -> mx.array:
    shape = _shape(x)
    if not 3 <= len(shape) <= 5:
        raise ValueError(f"x needs batch, channels and 1 to 3 spatial axes, but has shape {shape}")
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
) -> mx.array:
    problem = resolution.unpooling(
        _window(rank, kernel_size, stride, padding, 1, False),
        None if output_size is None else arguments.unpooled_size(output_size),
        _shape(x),
        x.dtype,
        arguments.channels_last(layout),
    )
    if _shape(indices, "indices") != x.shape:
        raise ValueError(f"indices must have the shape of x, {x.shape}, but has {indices.shape}")
    if not mx.issubdtype(indices.dtype, mx.integer):
        raise TypeError(f"indices must have an integer type, but is {indices.dtype}")
    with on_stream(stream):
        if indices.dtype != problem.index_dtype:
            # Narrowing must not wrap an index that is out of range back into range.
            wide = mx.clip(indices.astype(mx.int64), -1, mx.array(problem.plane, mx.int64))
            indices = wide.astype(problem.index_dtype)
        return apply(problem, "unpool", None, x, mx.stop_gradient(indices))
