"""Pools over sliding and adaptive windows, and unpooling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import windows
from .gradients import Linearize, Linearized, public, public_in_ranks
from .operations import Pooling, average, extreme, power_sum, unpooled, widened
from .planes import Planes
from .windows import Padding, Size

OutputSize = int | Sequence[int | None] | None


def _extreme_pool(name: str, least: bool) -> Linearize:
    def pool(
        rank: int,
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
    ) -> Linearized:
        """Return the extreme of each window, and its index if asked."""
        planes = Planes(x.shape, rank, layout)
        axes = windows.sliding(planes.sizes, kernel_size, stride, padding, dilation, ceil_mode)
        return extreme(Pooling(widened(x, True), planes, axes), return_indices, ties, least)

    pool.__name__ = name
    return pool


public_in_ranks(1, 2, 3)(_extreme_pool("max_pool", least=False))
public_in_ranks(1, 2, 3)(_extreme_pool("min_pool", least=True))


@public_in_ranks(1, 2, 3)
def avg_pool(
    rank: int,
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
) -> Linearized:
    """Return the average of each window."""
    planes = Planes(x.shape, rank, layout)
    axes = windows.sliding(planes.sizes, kernel_size, stride, padding, dilation, ceil_mode)
    return average(Pooling(widened(x), planes, axes), count_include_pad, divisor_override)


@public_in_ranks(1, 2, 3)
def lp_pool(
    rank: int,
    x: np.ndarray,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
    *,
    layout: str = "channels_last",
) -> Linearized:
    """Return `sum(x ** p) ** (1 / p)` over each window."""
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive, got {norm_type!r}")
    planes = Planes(x.shape, rank, layout)
    axes = windows.sliding(planes.sizes, kernel_size, stride, 0, 1, ceil_mode)
    if norm_type == math.inf:
        largest, pullback = extreme(Pooling(np.abs(widened(x)), planes, axes))
        return Linearized(
            largest, lambda cotangent: pullback(cotangent) * np.nan_to_num(np.sign(x))
        )
    taps = math.prod(windows.positive_sizes("kernel_size", kernel_size, rank))
    return power_sum(Pooling(widened(x), planes, axes), float(norm_type), taps)


@public_in_ranks(1, 2, 3)
def adaptive_avg_pool(
    rank: int, x: np.ndarray, output_size: OutputSize, *, layout: str = "channels_last"
) -> Linearized:
    """Average windows chosen to give `output_size`."""
    planes = Planes(x.shape, rank, layout)
    return average(Pooling(widened(x), planes, windows.adaptive(planes.sizes, output_size)))


@public_in_ranks(1, 2, 3)
def adaptive_max_pool(
    rank: int,
    x: np.ndarray,
    output_size: OutputSize,
    return_indices: bool = False,
    *,
    layout: str = "channels_last",
) -> Linearized:
    """Take the maximum of windows chosen to give `output_size`."""
    planes = Planes(x.shape, rank, layout)
    axes = windows.adaptive(planes.sizes, output_size)
    return extreme(Pooling(widened(x, True), planes, axes), return_indices)


@public
def global_avg_pool(
    x: np.ndarray, *, keepdims: bool = True, layout: str = "channels_last"
) -> Linearized:
    """Return the average of each plane of a batched input."""
    return _whole_planes(adaptive_avg_pool, x, keepdims, layout)


@public
def global_max_pool(
    x: np.ndarray, *, keepdims: bool = True, layout: str = "channels_last"
) -> Linearized:
    """Return the maximum of each plane of a batched input."""
    return _whole_planes(adaptive_max_pool, x, keepdims, layout)


@public_in_ranks(1, 2, 3)
def max_unpool(
    rank: int,
    x: np.ndarray,
    indices: np.ndarray,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    output_size: Any = None,
    *,
    layout: str = "channels_last",
) -> Linearized:
    """Put each value at its index in a plane of zeros."""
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
    sizes = windows.positive_sizes("output_size", output_size, rank)
    return unpooled(x, indices, planes, sizes)


def _whole_planes(adaptive: Linearize, x: np.ndarray, keepdims: bool, layout: str) -> Linearized:
    if x.ndim < 3:
        raise ValueError(f"x must have batch, channel and spatial axes, got shape {x.shape}")
    values, pullback = adaptive(x.ndim - 2, x, 1, layout=layout)
    return Linearized(
        values if keepdims else values.squeeze(Planes(x.shape, x.ndim - 2, layout).axes),
        lambda cotangent: pullback(cotangent.reshape(values.shape)),
    )
