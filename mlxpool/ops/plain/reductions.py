"""Reduces windows with MLX's own reductions, shaped for the loops that its CPU back end runs.

Those loops are fast when each step combines a long contiguous row with a row of results, and slow
when they walk one cell at a time.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core import limits
from mlxpool.core.streams import Placed
from mlxpool.core.windows.axes import Sliding, ceil_div
from mlxpool.core.windows.geometry import Shape
from mlxpool.core.windows.planes import Windows
from mlxpool.ops.plain.folding import Monoid

Reduction = Callable[..., mx.array]  # such as mx.sum, on the monoid's stream

# MLX's CPU reductions add one cell after another, which drifts in a longer run.
_LONGEST_RUN = 1024
_LONG_ROW = 32  # elements
_BEST_ROW = 512  # a row of results that is much longer falls out of the nearest cache
_SMALL_PLANE = 128
# Costs, in units of one element of a row, on x86: to start a row, and to fold or pad an element.
_ROW_START = 48
_FOLDED_ELEMENT = 2.6
_PADDED_ELEMENT = 3


def has_long_rows(windows: Windows) -> bool:
    return windows.channels >= _LONG_ROW


def reduce_planes(windows: Windows, x: mx.array, monoid: Monoid, reduction: Reduction) -> mx.array:
    """Reduces each whole plane, for a global pool."""
    on, first, plane = monoid.on, len(windows.leading), windows.plane
    dims = range(first, first + len(windows.axes))
    if _dealing(plane, windows.channels) == (1, 1):
        return reduction(x, tuple(dims), keepdims=True)
    if plane <= limits.MAX_AXIS:
        x, dims = on.flatten(x, first, dims[-1]), dims[:1]
    for dim in dims:
        x = reduce_axis(x, dim, on, reduction)
    return on.reshape(x, windows.pooled_shape)


def reduce_axis(x: mx.array, dim: int, on: Placed, reduction: Reduction) -> mx.array:
    """A long axis is cut into groups, and each is dealt into lanes, reduced side by side."""
    size = x.shape[dim]
    groups, lanes = _dealing(size, math.prod(x.shape[dim + 1 :]))
    if groups == lanes == 1:
        return reduction(x, dim, keepdims=True)
    run, spare = divmod(size, groups * lanes)
    even, *rest = on.split(x, [size - spare], dim) if spare else [x]
    totals = reduction(on.unflatten(even, dim, (groups, run, lanes)), dim + 1)
    totals = on.concatenate([on.flatten(totals, dim, dim + 1), *rest], dim)
    return reduce_axis(totals, dim, on, reduction)


def long_sum(on: Placed, x: mx.array, dim: int) -> mx.array:
    """It keeps the axis, and does not drift however long that is."""
    if x.shape[dim] <= _LONGEST_RUN:
        return on.sum(x, dim, keepdims=True)
    return reduce_axis(x, dim, on, on.sum)


@lru_cache(maxsize=1024)
def _dealing(size: int, row: int) -> tuple[int, int]:
    """Groups and lanes, for an axis with rows of so many elements."""

    def dividing(whole: int, least: int) -> int:
        return next((each for each in range(least, 2 * least) if not whole % each), least)

    if size <= _SMALL_PLANE:
        return 1, 1
    lanes = dividing(size, min(ceil_div(_BEST_ROW, row), math.isqrt(size)))
    return dividing(size // lanes, ceil_div(size // lanes, _LONGEST_RUN)), lanes


class WindowView(NamedTuple):
    """A padded array as (*leading, *windows, *taps, channels), with no copy of the windows."""

    padding: list[tuple[int, int]] | None
    shape: Shape
    strides: Shape
    taps: Shape  # which axes

    def reduce(self, x: mx.array, monoid: Monoid, reduction: Reduction) -> mx.array:
        on = monoid.on
        if self.padding:
            x = on.pad(x, self.padding, constant_values=mx.array(monoid.identity[0], x.dtype))
        return reduction(on.as_strided(x, self.shape, self.strides), self.taps)


@lru_cache(maxsize=1024)
def window_view(windows: Windows) -> WindowView | None:
    """None unless one reduction over the view costs a CPU less than folding axis by axis."""
    axes = [
        axis if isinstance(axis, Sliding) else Sliding(axis.size, axis.out, axis.span, axis.span)
        for axis in windows.axes
        if axis.dilation == 1 and (isinstance(axis, Sliding) or not axis.size % axis.out)
    ]
    if len(axes) < len(windows.axes) or not _view_is_cheaper(windows, axes):
        return None
    sizes = [
        max(axis.before + axis.size, (axis.out - 1) * axis.stride + axis.kernel) for axis in axes
    ]
    padded = windows.shape(sizes)
    # MLX's loops count in 32 bits.
    if math.prod(sizes) > 4 * windows.plane or math.prod(padded) >= 2**31:
        return None
    first = len(windows.leading)
    strides = [math.prod(padded[dim + 1 :]) for dim in range(len(padded))]
    cells = strides[first:-1]
    steps = [cell * axis.stride for cell, axis in zip(cells, axes, strict=True)]
    margins = [(a.before, size - a.before - a.size) for a, size in zip(axes, sizes, strict=True)]
    return WindowView(
        [*[(0, 0)] * first, *margins, (0, 0)] if padded != windows.full_shape else None,
        (*windows.pooled_shape[:-1], *(axis.kernel for axis in axes), windows.channels),
        (*strides[:first], *steps, *cells, 1),
        tuple(range(first + len(axes), first + 2 * len(axes))),
    )


def _view_is_cheaper(windows: Windows, axes: list[Sliding]) -> bool:
    if not has_long_rows(windows) or axes[-1].kernel == 1 or windows.taps > _LONGEST_RUN:
        return False
    folding, cells = 0.0, 1.0  # for each result
    for axis in reversed(axes):
        stride = min(axis.stride, axis.kernel)
        steps = min(axis.kernel - 1, stride - 1 + 2 * math.log2(axis.kernel / stride))
        folding += cells * (steps * _FOLDED_ELEMENT + bool(axis.before) * stride * _PADDED_ELEMENT)
        cells *= axis.size / axis.out
    padding = any(axis.before for axis in axes) * cells * _PADDED_ELEMENT
    return padding + (windows.taps + 1) * (1 + _ROW_START / windows.channels) < folding
