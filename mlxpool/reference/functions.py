"""The public signatures, and the operation that each call stands for."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from . import windows
from .operations import Average, LargestMagnitude, Maximum, Minimum, Pooling, PowerSum, Unpooling
from .planes import Planes

Size = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
OutputSize = int | Sequence[int | None] | None


def max_pool1d(
    x: np.ndarray,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    ties: str = "first",
    layout: str = "channels_last",
) -> Any:
    """Return the maximum of each 1-D window, and its index if asked."""
    return _maxima(
        _max_pool(1, x, kernel_size, stride, padding, dilation, ceil_mode, ties, layout),
        return_indices,
    )


def max_pool2d(
    x: np.ndarray,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    ties: str = "first",
    layout: str = "channels_last",
) -> Any:
    """Return the maximum of each 2-D window, and its index if asked."""
    return _maxima(
        _max_pool(2, x, kernel_size, stride, padding, dilation, ceil_mode, ties, layout),
        return_indices,
    )


def max_pool3d(
    x: np.ndarray,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    ties: str = "first",
    layout: str = "channels_last",
) -> Any:
    """Return the maximum of each 3-D window, and its index if asked."""
    return _maxima(
        _max_pool(3, x, kernel_size, stride, padding, dilation, ceil_mode, ties, layout),
        return_indices,
    )


def avg_pool1d(
    x: np.ndarray,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Size = 1,
    layout: str = "channels_last",
) -> np.ndarray:
    """Return the average of each 1-D window."""
    return _avg_pool(
        1,
        x,
        kernel_size,
        stride,
        padding,
        ceil_mode,
        count_include_pad,
        divisor_override,
        dilation,
        layout,
    ).forward()


def avg_pool2d(
    x: np.ndarray,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Size = 1,
    layout: str = "channels_last",
) -> np.ndarray:
    """Return the average of each 2-D window."""
    return _avg_pool(
        2,
        x,
        kernel_size,
        stride,
        padding,
        ceil_mode,
        count_include_pad,
        divisor_override,
        dilation,
        layout,
    ).forward()


def avg_pool3d(
    x: np.ndarray,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Size = 1,
    layout: str = "channels_last",
) -> np.ndarray:
    """Return the average of each 3-D window."""
    return _avg_pool(
        3,
        x,
        kernel_size,
        stride,
        padding,
        ceil_mode,
        count_include_pad,
        divisor_override,
        dilation,
        layout,
    ).forward()


def lp_pool1d(
    x: np.ndarray,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
    *,
    layout: str = "channels_last",
) -> np.ndarray:
    """Return `sum(x ** p) ** (1 / p)` over each 1-D window."""
    return _lp_pool(1, x, norm_type, kernel_size, stride, ceil_mode, layout).forward()


def lp_pool2d(
    x: np.ndarray,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
    *,
    layout: str = "channels_last",
) -> np.ndarray:
    """Return `sum(x ** p) ** (1 / p)` over each 2-D window."""
    return _lp_pool(2, x, norm_type, kernel_size, stride, ceil_mode, layout).forward()


def lp_pool3d(
    x: np.ndarray,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
    *,
    layout: str = "channels_last",
) -> np.ndarray:
    """Return `sum(x ** p) ** (1 / p)` over each 3-D window."""
    return _lp_pool(3, x, norm_type, kernel_size, stride, ceil_mode, layout).forward()


def adaptive_avg_pool1d(
    x: np.ndarray, output_size: OutputSize, *, layout: str = "channels_last"
) -> np.ndarray:
    """Average 1-D windows chosen to give `output_size`."""
    return _adaptive_avg_pool(1, x, output_size, layout).forward()


def adaptive_avg_pool2d(
    x: np.ndarray, output_size: OutputSize, *, layout: str = "channels_last"
) -> np.ndarray:
    """Average 2-D windows chosen to give `output_size`."""
    return _adaptive_avg_pool(2, x, output_size, layout).forward()


def adaptive_avg_pool3d(
    x: np.ndarray, output_size: OutputSize, *, layout: str = "channels_last"
) -> np.ndarray:
    """Average 3-D windows chosen to give `output_size`."""
    return _adaptive_avg_pool(3, x, output_size, layout).forward()


def adaptive_max_pool1d(
    x: np.ndarray,
    output_size: OutputSize,
    return_indices: bool = False,
    *,
    layout: str = "channels_last",
) -> Any:
    """Take the maximum of 1-D windows chosen to give `output_size`."""
    return _maxima(_adaptive_max_pool(1, x, output_size, layout), return_indices)


def adaptive_max_pool2d(
    x: np.ndarray,
    output_size: OutputSize,
    return_indices: bool = False,
    *,
    layout: str = "channels_last",
) -> Any:
    """Take the maximum of 2-D windows chosen to give `output_size`."""
    return _maxima(_adaptive_max_pool(2, x, output_size, layout), return_indices)


def adaptive_max_pool3d(
    x: np.ndarray,
    output_size: OutputSize,
    return_indices: bool = False,
    *,
    layout: str = "channels_last",
) -> Any:
    """Take the maximum of 3-D windows chosen to give `output_size`."""
    return _maxima(_adaptive_max_pool(3, x, output_size, layout), return_indices)


def max_unpool1d(
    x: np.ndarray,
    indices: np.ndarray,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    output_size: Size | None = None,
    *,
    layout: str = "channels_last",
) -> np.ndarray:
    """Put each value at its index in a 1-D plane of zeros."""
    return _max_unpool(1, x, indices, kernel_size, stride, padding, output_size, layout).forward()


def max_unpool2d(
    x: np.ndarray,
    indices: np.ndarray,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    output_size: Size | None = None,
    *,
    layout: str = "channels_last",
) -> np.ndarray:
    """Put each value at its index in a 2-D plane of zeros."""
    return _max_unpool(2, x, indices, kernel_size, stride, padding, output_size, layout).forward()


def max_unpool3d(
    x: np.ndarray,
    indices: np.ndarray,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    output_size: Size | None = None,
    *,
    layout: str = "channels_last",
) -> np.ndarray:
    """Put each value at its index in a 3-D plane of zeros."""
    return _max_unpool(3, x, indices, kernel_size, stride, padding, output_size, layout).forward()


def global_avg_pool(
    x: np.ndarray, *, keepdims: bool = True, layout: str = "channels_last"
) -> np.ndarray:
    """Return the average of each plane of a batched input."""
    return _whole_planes(_adaptive_avg_pool(_batched_rank(x), x, 1, layout), keepdims)


def global_max_pool(
    x: np.ndarray, *, keepdims: bool = True, layout: str = "channels_last"
) -> np.ndarray:
    """Return the maximum of each plane of a batched input."""
    return _whole_planes(_adaptive_max_pool(_batched_rank(x), x, 1, layout), keepdims)


def _min_pool_function(rank: int) -> Callable[..., Any]:
    def min_pool(*args: Any, **kwargs: Any) -> Any:
        """Return the minimum of each window, and its index if asked."""
        call = inspect.signature(max_pool2d).bind(*args, **kwargs)
        call.apply_defaults()
        indices = call.arguments.pop("return_indices")
        return _maxima(_max_pool(rank, **call.arguments, extreme=Minimum), indices)

    min_pool.__name__ = min_pool.__qualname__ = f"min_pool{rank}d"
    vars(min_pool)["__signature__"] = inspect.signature(max_pool2d)
    return min_pool


min_pool1d, min_pool2d, min_pool3d = map(_min_pool_function, (1, 2, 3))


def vjp(
    function: Callable[..., Any], x: np.ndarray, cotangent: np.ndarray, *args: Any, **kwargs: Any
) -> np.ndarray:
    """Return the gradient of `sum(function(x, *args, **kwargs) * cotangent)` with respect to `x`.

    `function` is one of this package's functions. `cotangent` has the shape of its values.
    """
    if getattr(function, "__module__", None) != __name__ or function is vjp:
        raise ValueError(f"function must be a pooling function of the reference, got {function!r}")
    call = inspect.signature(function).bind(x, *args, **kwargs)
    call.apply_defaults()
    arguments = dict(call.arguments)
    arguments.pop("return_indices", None)
    cotangent = np.asarray(cotangent, np.float64)

    name = function.__name__
    if name.startswith("global_"):
        build = _OPERATIONS[name.replace("global_", "adaptive_")]
        operation = build(_batched_rank(x), x, 1, arguments["layout"])
        if not arguments["keepdims"]:
            cotangent = np.expand_dims(cotangent, operation.planes.axes)
    else:
        family, rank = name[:-2], int(name[-2])
        operation = _OPERATIONS[family](rank, **arguments)

    sizes = [cotangent.shape[axis] for axis in operation.planes.axes if axis < cotangent.ndim]
    if cotangent.ndim != x.ndim or sizes != operation.output_sizes:
        raise ValueError(f"cotangent must have the shape of the result, got {cotangent.shape}")
    return operation.backward(cotangent)


def _max_pool(
    rank: int,
    x: np.ndarray,
    kernel_size: Size,
    stride: Size | None,
    padding: Padding,
    dilation: Size,
    ceil_mode: bool,
    ties: str,
    layout: str,
    extreme: type[Maximum] = Maximum,
) -> Maximum:
    planes = Planes(x.shape, rank, layout)
    axes = windows.sliding(planes.sizes, kernel_size, stride, padding, dilation, ceil_mode)
    return extreme(x, planes, axes, ties)


def _avg_pool(
    rank: int,
    x: np.ndarray,
    kernel_size: Size,
    stride: Size | None,
    padding: Padding,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
    dilation: Size,
    layout: str,
) -> Average:
    planes = Planes(x.shape, rank, layout)
    axes = windows.sliding(planes.sizes, kernel_size, stride, padding, dilation, ceil_mode)
    return Average(x, planes, axes, count_include_pad, divisor_override)


def _lp_pool(
    rank: int,
    x: np.ndarray,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None,
    ceil_mode: bool,
    layout: str,
) -> Pooling:
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive, got {norm_type!r}")
    planes = Planes(x.shape, rank, layout)
    axes = windows.sliding(planes.sizes, kernel_size, stride, 0, 1, ceil_mode)
    if norm_type == math.inf:
        return LargestMagnitude(x, planes, axes)
    taps = math.prod(windows.positive_sizes("kernel_size", kernel_size, rank))
    return PowerSum(x, planes, axes, float(norm_type), taps)


def _adaptive_avg_pool(rank: int, x: np.ndarray, output_size: OutputSize, layout: str) -> Average:
    planes = Planes(x.shape, rank, layout)
    return Average(x, planes, windows.adaptive(planes.sizes, output_size))


def _adaptive_max_pool(rank: int, x: np.ndarray, output_size: OutputSize, layout: str) -> Maximum:
    planes = Planes(x.shape, rank, layout)
    return Maximum(x, planes, windows.adaptive(planes.sizes, output_size))


def _max_unpool(
    rank: int,
    x: np.ndarray,
    indices: np.ndarray,
    kernel_size: Size,
    stride: Size | None,
    padding: Padding,
    output_size: Any,
    layout: str,
) -> Unpooling:
    planes = Planes(x.shape, rank, layout)
    kernels = windows.positive_sizes("kernel_size", kernel_size, rank)
    steps = kernels if windows.is_unset(stride) else windows.positive_sizes("stride", stride, rank)
    if windows.is_same(padding):  # The padding that makes the result `step` times as large.
        pairs = [(0, kernel - step) for kernel, step in zip(kernels, steps, strict=True)]
    else:
        pairs = windows.padding_pairs(padding, rank)
    if output_size is None:
        output_size = [
            (size - 1) * step + kernel - sum(pair)
            for size, kernel, step, pair in zip(planes.sizes, kernels, steps, pairs, strict=True)
        ]
    elif np.shape(output_size) == (x.ndim,):
        output_size = [output_size[axis] for axis in planes.axes]
    return Unpooling(x, indices, planes, windows.positive_sizes("output_size", output_size, rank))


_OPERATIONS: dict[str, Callable[..., Pooling | Unpooling]] = {
    "max_pool": _max_pool,
    "min_pool": partial(_max_pool, extreme=Minimum),
    "avg_pool": _avg_pool,
    "lp_pool": _lp_pool,
    "adaptive_avg_pool": _adaptive_avg_pool,
    "adaptive_max_pool": _adaptive_max_pool,
    "max_unpool": _max_unpool,
}


def _maxima(operation: Maximum, return_indices: bool) -> Any:
    values = operation.forward()
    return (values, operation.indices()) if return_indices else values


def _batched_rank(x: np.ndarray) -> int:
    if x.ndim < 3:
        raise ValueError(f"x must have batch, channel and spatial axes, got shape {x.shape}")
    return x.ndim - 2


def _whole_planes(operation: Pooling, keepdims: bool) -> np.ndarray:
    values = operation.forward()
    return values if keepdims else values.squeeze(operation.planes.axes)
