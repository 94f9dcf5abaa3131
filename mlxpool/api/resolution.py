"""Fits checked arguments to an array's shape and type, giving a `Problem` or a clear error."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import mlx.core as mx

from mlxpool.api import operands
from mlxpool.core import limits
from mlxpool.core.arguments import AxisPadding, layout_name
from mlxpool.core.errors import BadType, BadValue
from mlxpool.core.problem import Op, Problem, Windowed
from mlxpool.core.windows.axes import Adaptive, Axis, Sliding, sliding_axis
from mlxpool.core.windows.geometry import Shape
from mlxpool.core.windows.planes import Windows


class Window(NamedTuple):
    """A sliding window's checked arguments, before any array is seen."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[AxisPadding, ...]
    ceil_mode: bool
    pad_mode: str | None = None
    named: str = "kernel_size"  # the argument that gave the kernel

    def __str__(self) -> str:
        dilated = f" with dilation {self.dilation}" if max(self.dilation) > 1 else ""
        return f"{self.named} {self.kernel}{dilated}"

    def over(self, spatial: Shape) -> tuple[Sliding, ...]:
        per_axis = zip(spatial, self.kernel, self.stride, self.dilation, self.padding, strict=True)
        return tuple(sliding_axis(*values, self.ceil_mode) for values in per_axis)

    def fixed_divisor(self, count_padding: bool) -> int | None:
        """The divisor that all windows share at any input size, if there is one."""
        uniform = not self.ceil_mode and (count_padding or {*self.padding} == {(0, 0)})
        return math.prod(self.kernel) if uniform else None


def _spatial(shape: Shape, rank: int, channels_last: bool) -> Shape:
    return shape[-rank - 1 : -1] if channels_last else shape[-rank:]


def checked_spatial(shape: Shape, rank: int, channels_last: bool) -> Shape:
    if len(shape) not in (rank + 1, rank + 2):
        raise BadValue(
            f"x must have {rank + 2} axes for {rank}-D pooling, or {rank + 1} without a batch, "
            f"but has shape {shape}"
        )
    spatial = _spatial(shape, rank, channels_last)
    if 0 in spatial:
        raise BadValue(
            f"x has an empty spatial axis: shape {shape}, layout '{layout_name(channels_last)}'"
        )
    return spatial


def _check_dtype(op: Op[Windows], dtype: mx.Dtype) -> None:
    integers = op.takes_integers
    if not (mx.issubdtype(dtype, mx.floating) or (integers and mx.issubdtype(dtype, mx.integer))):
        wanted = "a floating-point or integer" if integers else "a floating-point"
        raise BadType(f"x must have {wanted} type, but is {dtype}; use x.astype(mx.float32)")


def _problem(
    op: Op[Windows],
    axes: Sequence[Axis],
    shape: Shape,
    dtype: mx.Dtype,
    channels_last: bool,
    sized_by: str,
    pad_mode: str | None = None,
) -> Windowed:
    _check_dtype(op, dtype)
    leading = shape[: len(shape) - len(axes) - channels_last]
    channels = shape[-1] if channels_last else 1
    windows = Windows(tuple(axes), leading, channels, channels_last, pad_mode)
    problem = Problem(op, windows, dtype)
    result = problem.results[0].shape
    for what, sizes in (("x has", shape), (f"{sized_by} gives a result of", result)):
        operands.within_limits(what, sizes, windows.samples)
    return problem


@lru_cache(maxsize=1024)
def sliding(
    op: Op[Windows], window: Window, shape: Shape, dtype: mx.Dtype, channels_last: bool
) -> Windowed:
    rank = len(window.kernel)
    spatial = checked_spatial(shape, rank, channels_last)
    axes = window.over(spatial)
    if any(axis.span > limits.MAX_WINDOW for axis in axes):
        raise BadValue(f"{window} spans more than the limit of {limits.MAX_WINDOW:,} cells")
    if any(max(axis.before, axis.after) > limits.MAX_PADDING for axis in axes):
        raise BadValue(
            f"padding {window.padding[0]!r} for {window} is more than the limit of "
            f"{limits.MAX_PADDING:,} cells a side"
        )
    if any(axis.out < 1 for axis in axes):
        other = window.over(_spatial(shape, rank, not channels_last))
        fix = (
            f"it would with layout='{layout_name(not channels_last)}'"
            if all(axis.out >= 1 for axis in other)
            else "use a smaller window or more padding"
        )
        raise BadValue(
            f"{window} does not fit the spatial sizes {spatial} of x {shape} with padding "
            f"{window.padding}; {fix}"
        )
    if window.pad_mode == "reflect" and any(max(a.before, a.after) >= a.size for a in axes):
        raise BadValue(
            f"{window} reflects the padding {window.padding}, which needs longer axes than the "
            f"{spatial} of x {shape}; use pad_mode='replicate'"
        )
    # Padding that stands for cells is never dropped.
    kept = axes if window.pad_mode else [axis.clipped() for axis in axes]
    return _problem(op, kept, shape, dtype, channels_last, "padding", window.pad_mode)


@lru_cache(maxsize=1024)
def adaptive(
    op: Op[Windows],
    output_size: tuple[int | None, ...],
    shape: Shape,
    dtype: mx.Dtype,
    channels_last: bool,
) -> Windowed:
    spatial = checked_spatial(shape, len(output_size), channels_last)
    axes: list[Axis] = [
        Adaptive(size, out or size) for size, out in zip(spatial, output_size, strict=True)
    ]
    # Small even windows are a fixed-size pool, whose kernels are faster. Each size is compiled.
    ratio = axes[0].span
    if ratio <= 3 and all(axis.size == ratio * axis.out > ratio for axis in axes):
        axes = [Sliding(axis.size, axis.out, ratio, ratio) for axis in axes]
        op = op.over_whole_windows(ratio ** len(axes))
    return _problem(op, axes, shape, dtype, channels_last, "output_size")


@lru_cache(maxsize=1024)
def unpooling(
    op: Op[Windows],
    window: Window,
    output_size: Shape | None,
    shape: Shape,
    dtype: mx.Dtype,
    channels_last: bool,
) -> Windowed:
    """The pool that is being undone: `shape` is its pooled shape."""
    rank = len(window.kernel)
    pooled = checked_spatial(shape, rank, channels_last)
    if output_size is None:
        full = _natural_size(window, pooled)
    elif len(output_size) in (rank, len(shape)):
        whole_shape = len(output_size) > rank
        full = _spatial(output_size, rank, channels_last) if whole_shape else output_size
    else:
        raise BadValue(
            f"output_size must give {rank} spatial sizes or all {len(shape)} axes, "
            f"but got {output_size}"
        )
    sized_by = "output_size" if output_size else "kernel_size, stride and padding"
    if min(full) < 1:
        raise BadValue(f"{sized_by}: the spatial sizes must be positive, but are {full}")
    axes = [_unpooled_axis(*each) for each in zip(window.over(full), pooled, strict=True)]
    problem = _problem(op, axes, shape, dtype, channels_last, sized_by)
    if output_size is not None and output_size not in (full, problem.windows.full_shape):
        raise BadValue(
            f"output_size {output_size} differs from x {shape} in batch or channels "
            f"with layout '{layout_name(channels_last)}'"
        )
    return problem


def _unpooled_axis(axis: Sliding, pooled: int) -> Sliding:
    """Windows only say where an index is likely to be, so absurd ones are replaced."""
    reach = (pooled - 1) * axis.stride + axis.kernel
    if axis.before < axis.kernel and reach <= 2 * (axis.size + axis.before) < limits.MAX_AXIS:
        return axis._replace(out=pooled)
    return Sliding(axis.size, pooled)


def _natural_size(window: Window, pooled: Shape) -> Shape:
    per_axis = zip(pooled, window.kernel, window.stride, window.padding, strict=True)
    return tuple(
        out * stride if isinstance(pad, str) else (out - 1) * stride + kernel - sum(pad)
        for out, kernel, stride, pad in per_axis
    )
