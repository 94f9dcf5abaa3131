"""Reduces windows along one axis with plain MLX operations, for any associative rule."""

import math
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxpool.core.streams import Placed
from mlxpool.core.windows.axes import Adaptive, Axis, Sliding

State = tuple[mx.array, ...]


class Monoid(NamedTuple):
    """`combine(earlier, later)`, and the value in each array of a state that changes nothing."""

    on: Placed
    combine: Callable[[State, State], State]
    identity: tuple[float | int, ...]


def fold(state: State, monoid: Monoid, axis: Axis, dim: int) -> State:
    """For each window, the combination of its cells, in order."""
    if isinstance(axis, Adaptive):
        if axis.size % axis.out:
            return _fold_uneven(state, monoid, axis, dim)
        axis = Sliding(axis.size, axis.out, axis.span, axis.span)
    if _is_mostly_padding(axis):
        return _fold_listed(state, monoid, dim, *axis.cells(np.arange(axis.out)), axis.dilation)
    overhang = (axis.out - 1) * axis.stride + axis.span - axis.before - axis.size
    padded = _pad(state, monoid, dim, axis.before, max(overhang, 0))
    return _slide(padded, monoid, axis, dim)


def fold_transposed(state: State, monoid: Monoid, axis: Axis, dim: int) -> State:
    """For each cell, the combination of the windows that hold it."""
    on = monoid.on
    if axis.whole:
        shape = (*state[0].shape[:dim], axis.size, *state[0].shape[dim + 1 :])
        return tuple(on.broadcast_to(array, shape) for array in state)
    if isinstance(axis, Adaptive):
        # The windows that hold a cell are the adaptive window of that cell, with sizes swapped.
        return fold(state, monoid, Adaptive(axis.out, axis.size), dim)
    if _is_mostly_padding(axis):
        return _fold_listed(state, monoid, dim, *_holding_windows(axis))
    if axis.stride > 1 and axis.out > 1:
        columns = tuple(on.expand_dims(array, dim + 1) for array in state)
        spaced = _pad(columns, monoid, dim + 1, 0, axis.stride - 1)
        state = tuple(on.flatten(array, dim, dim + 1) for array in spaced)
    # Each window's value now sits at its first cell; a cell looks back over one span.
    missing = axis.before + axis.size - state[0].shape[dim]
    padded = _pad(state, monoid, dim, axis.span - 1, max(missing, 0))
    shifted = _cut(padded, monoid, dim, axis.before, axis.size + axis.span - 1, 1)
    return _slide(shifted, monoid, axis._replace(out=axis.size, stride=1), dim)


def _is_mostly_padding(axis: Sliding) -> bool:
    return (axis.out - 1) * axis.stride + axis.span > 4 * max(axis.size, axis.out, 4)


def _holding_windows(axis: Sliding) -> tuple[np.ndarray, np.ndarray, int]:
    """For each cell, the first window that holds it and how many do; and the step between them."""
    padded = np.arange(axis.size) + axis.before
    common = math.gcd(axis.stride, axis.dilation)
    step = axis.dilation // common
    low = np.maximum(-((axis.span - 1 - padded) // axis.stride), 0)
    high = np.minimum(padded // axis.stride, axis.out - 1)
    # Window o has a tap on the cell if o * stride equals `padded`, modulo the dilation.
    first = low + (padded // common % step * pow(axis.stride // common, -1, step) - low) % step
    return first, np.maximum((high - first) // step + 1, 0) * (padded % common == 0), step


def _slide(state: State, monoid: Monoid, axis: Sliding, dim: int) -> State:
    """Builds spans of 1, 2, 4, ... taps and joins them, so the steps grow as log(kernel)."""
    stride = axis.stride if axis.out > 1 else 0
    last_start = (axis.out - 1) * stride
    result: State | None = None
    spans, step, length = state, 1, 1  # spans[i] combines `length` taps from position i * step
    while True:
        if axis.kernel & length:
            offset = (axis.kernel & -2 * length) * axis.dilation
            piece = _cut(spans, monoid, dim, offset // step, axis.out, stride // step or 1)
            result = piece if result is None else monoid.combine(piece, result)
        if 2 * length > axis.kernel:
            assert result is not None
            return result
        gap, length = length * axis.dilation, 2 * length
        longest = 2 * length > axis.kernel
        # Spans are needed only where a window, or a longer span, starts.
        new_step = (stride or step) if longest else math.gcd(stride, 2 * gap)
        furthest = last_start + (0 if longest else (axis.kernel - length) * axis.dilation)
        count, skip = furthest // new_step + 1, new_step // step
        halves = (_cut(spans, monoid, dim, start // step, count, skip) for start in (0, gap))
        spans, step = monoid.combine(*halves), new_step


def _fold_uneven(state: State, monoid: Monoid, axis: Adaptive, dim: int) -> State:
    """Gathers adaptive windows of unequal length into rows of equal length, then folds the rows."""
    on = monoid.on
    edges = on.multiply(on.expand_dims(on.arange(axis.out, dtype=mx.int64), 1), axis.size)
    positions = on.add(on.floor_divide(edges, axis.out), on.arange(axis.span))
    inside = on.less(on.multiply(positions, axis.out), on.add(edges, axis.size))
    table = on.astype(on.flatten(on.where(inside, positions, axis.size)), mx.int32)
    rows = _take(state, monoid, dim, table)
    return _slide(rows, monoid, Sliding(table.size, axis.out, axis.span, axis.span), dim)


def _fold_listed(
    state: State, monoid: Monoid, dim: int, first: np.ndarray, count: np.ndarray, step: int
) -> State:
    """Windows of `count` cells from `first`, `step` apart. No padding is ever laid out."""
    result: State | None = None
    spans, length = state, 1  # spans[i] combines `length` cells from cell i
    while True:
        size = spans[0].shape[dim]
        starts = np.where(count & length, first + (count & -2 * length) * step, size)
        piece = _take(spans, monoid, dim, mx.array(starts, mx.int32))
        result = piece if result is None else monoid.combine(piece, result)
        if 2 * length > count.max():
            return result
        gap, length = length * step, 2 * length
        spans = monoid.combine(*(_cut(spans, monoid, dim, at, size - gap, 1) for at in (0, gap)))


def _take(state: State, monoid: Monoid, dim: int, table: mx.array) -> State:
    """The position past the last cell gives the identity."""
    return tuple(monoid.on.take(array, table, dim) for array in _pad(state, monoid, dim, 0, 1))


def _cut(state: State, monoid: Monoid, dim: int, start: int, count: int, step: int) -> State:
    return tuple(monoid.on.cut(array, dim, start, count, step) for array in state)


def _pad(state: State, monoid: Monoid, dim: int, before: int, after: int) -> State:
    if not (before or after):
        return state
    on = monoid.on

    def padded(array: mx.array, fill: float | int) -> mx.array:
        head, tail = array.shape[:dim], array.shape[dim + 1 :]
        value = mx.array(fill, array.dtype)
        left, right = (on.broadcast_to(value, (*head, n, *tail)) for n in (before, after))
        return on.concatenate([part for part in (left, array, right) if part.size], dim)

    return tuple(map(padded, state, monoid.identity))
