"""Fits checked arguments to an array's shape and type, giving a `Problem` or a clear error."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core import limits
from mlxpool.core.arguments import AxisPadding, layout_name
from mlxpool.core.problem import Problem, Reduction
from mlxpool.core.windows import Axis, sliding_axis

Shape = tuple[int, ...]


class Sliding(NamedTuple):
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[AxisPadding, ...]
    ceil_mode: bool

    def over(self, spatial: Shape) -> tuple[Axis, ...]:
        per_axis = zip(spatial, self.kernel, self.stride, self.dilation, self.padding, strict=True)
        return tuple(sliding_axis(*values, self.ceil_mode) for values in per_axis)

    def fixed_divisor(self, count_padding: bool) -> int | None:
        """The divisor that all windows share at any input size, if there is one."""
        unpadded = all(pair == (0, 0) for pair in self.padding)
        uniform = not self.ceil_mode and (count_padding or unpadded)
        return math.prod(self.kernel) if uniform else None


def _spatial(shape: Shape, rank: int, channels_last: bool) -> Shape:
    return shape[-rank - 1 : -1] if channels_last else shape[-rank:]


def _checked_spatial(shape: Shape, rank: int, channels_last: bool) -> Shape:
    if len(shape) not in (rank + 1, rank + 2):
        raise ValueError(
            f"x must have {rank + 2} axes for {rank}-D pooling, or {rank + 1} without a batch, "
            f"but has shape {shape}"
        )
    spatial = _spatial(shape, rank, channels_last)
    if 0 in spatial:
        raise ValueError(
            f"x has an empty spatial axis: shape {shape}, layout '{layout_name(channels_last)}'"
        )
    return spatial


def _check_dtype(reduction: Reduction, dtype: mx.Dtype) -> None:
    integers = reduction.kind in ("max", "unpool")
    if not (mx.issubdtype(dtype, mx.floating) or (integers and mx.issubdtype(dtype, mx.integer))):
        wanted = "a floating-point or integer" if integers else "a floating-point"
        raise TypeError(f"x must have {wanted} type, but is {dtype}; use x.astype(mx.float32)")


def _problem(
    reduction: Reduction,
    axes: Sequence[Axis],
    shape: Shape,
    dtype: mx.Dtype,
    channels_last: bool,
    sized_by: str,
) -> Problem:
    _check_dtype(reduction, dtype)
    leading = shape[: len(shape) - len(axes) - channels_last]
    channels = shape[-1] if channels_last else 1
    problem = Problem(reduction, tuple(axes), leading, channels, channels_last, dtype)
    result = problem.full_shape if reduction.kind == "unpool" else problem.pooled_shape
    for what, sizes in (("x has", shape), (f"{sized_by} gives a result of", result)):
        if max(*sizes, problem.samples) > limits.MAX_AXIS or math.prod(sizes) > limits.MAX_ELEMENTS:
            raise ValueError(
                f"{what} shape {sizes}, beyond the limits of {limits.MAX_AXIS:,} planes or cells "
                f"to an axis and {limits.MAX_ELEMENTS:,} elements; pool it in parts"
            )
    return problem


@lru_cache(maxsize=1024)
def sliding(
    reduction: Reduction, window: Sliding, shape: Shape, dtype: mx.Dtype, channels_last: bool
) -> Problem:
    rank = len(window.kernel)
    spatial = _checked_spatial(shape, rank, channels_last)
    axes = window.over(spatial)
    if any(axis.span > limits.MAX_WINDOW for axis in axes):
        raise ValueError(
            f"kernel_size {window.kernel} with dilation {window.dilation} spans more than the "
            f"limit of {limits.MAX_WINDOW:,} cells"
        )
    if any(max(axis.before, axis.after) > limits.MAX_PADDING for axis in axes):
        raise ValueError(
            f"padding {window.padding[0]!r} for kernel_size {window.kernel} with dilation "
            f"{window.dilation} is more than the limit of {limits.MAX_PADDING:,} cells a side"
        )
    if any(axis.out < 1 for axis in axes):
        other = window.over(_spatial(shape, rank, not channels_last))
        fix = (
            f"it would with layout='{layout_name(not channels_last)}'"
            if all(axis.out >= 1 for axis in other)
            else "use a smaller window or more padding"
        )
        raise ValueError(
            f"kernel_size {window.kernel} with dilation {window.dilation} and padding "
            f"{window.padding} does not fit the spatial sizes {spatial} of x {shape}; {fix}"
        )
    return _problem(reduction, axes, shape, dtype, channels_last, "padding")


@lru_cache(maxsize=1024)
def adaptive(
    reduction: Reduction,
    output_size: tuple[int | None, ...],
    shape: Shape,
    dtype: mx.Dtype,
    channels_last: bool,
) -> Problem:
    spatial = _checked_spatial(shape, len(output_size), channels_last)
    axes = [Axis(size, out or size) for size, out in zip(spatial, output_size, strict=True)]
    # Small even windows are a fixed-size pool, whose kernels are faster. Each size is compiled.
    ratio = axes[0].span
    if ratio <= 3 and all(axis.size == ratio * axis.out > ratio for axis in axes):
        axes = [axis._replace(kernel=ratio, stride=ratio) for axis in axes]
        if reduction.kind == "avg":
            reduction = reduction._replace(divisor=ratio ** len(axes))
    return _problem(reduction, axes, shape, dtype, channels_last, "output_size")


@lru_cache(maxsize=1024)
def unpooling(
    window: Sliding, output_size: Shape | None, shape: Shape, dtype: mx.Dtype, channels_last: bool
) -> Problem:
    """The pool that is being undone: `shape` is its pooled shape."""
    rank = len(window.kernel)
    pooled = _checked_spatial(shape, rank, channels_last)
    if output_size is None:
        full = _natural_size(window, pooled)
    elif len(output_size) in (rank, len(shape)):
        whole_shape = len(output_size) > rank
        full = _spatial(output_size, rank, channels_last) if whole_shape else output_size
    else:
        raise ValueError(
            f"output_size must give {rank} spatial sizes or all {len(shape)} axes, "
            f"but got {output_size}"
        )
    sized_by = "output_size" if output_size else "kernel_size, stride and padding"
    if min(full) < 1:
        raise ValueError(f"{sized_by}: the spatial sizes must be positive, but are {full}")
    axes = [
        Axis(*values) for values in zip(full, pooled, window.kernel, window.stride, strict=True)
    ]
    problem = _problem(Reduction("unpool"), axes, shape, dtype, channels_last, sized_by)
    if output_size is not None and output_size not in (full, problem.full_shape):
        raise ValueError(
            f"output_size {output_size} differs from x {shape} in batch or channels "
            f"with layout '{layout_name(channels_last)}'"
        )
    return problem


def _natural_size(window: Sliding, pooled: Shape) -> Shape:
    per_axis = zip(pooled, window.kernel, window.stride, window.padding, strict=True)
    return tuple(
        out * stride if isinstance(pad, str) else (out - 1) * stride + kernel - sum(pad)
        for out, kernel, stride, pad in per_axis
    )
