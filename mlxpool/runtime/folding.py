"""Reduces windows along one axis with plain MLX operations, for any associative rule."""

import math
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.windows import Axis

State = tuple[mx.array, ...]


class Monoid(NamedTuple):
    """`combine(earlier, later)`, and the value in each array of a state that changes nothing."""

    combine: Callable[[State, State], State]
    identity: tuple[float | int, ...]


def fold(state: State, monoid: Monoid, axis: Axis, dim: int) -> State:
    """For each window, the combination of its cells, in order."""
    if axis.adaptive:
        if axis.size % axis.out:
            return _fold_uneven(state, monoid, axis, dim)
        axis = axis._replace(kernel=axis.span, stride=axis.span)
    overhang = (axis.out - 1) * axis.stride + axis.span - axis.before - axis.size
    padded = _pad(state, monoid, dim, axis.before, max(overhang, 0))
    return _slide(padded, monoid, axis, dim)


def fold_transposed(state: State, monoid: Monoid, axis: Axis, dim: int) -> State:
    """For each cell, the combination of the windows that hold it."""
    if axis.whole:
        shape = (*state[0].shape[:dim], axis.size, *state[0].shape[dim + 1 :])
        return tuple(mx.broadcast_to(array, shape) for array in state)
    if axis.adaptive:
        # The windows that hold a cell are the adaptive window of that cell, with sizes swapped.
        return fold(state, monoid, Axis(axis.out, axis.size), dim)
    if axis.stride > 1 and axis.out > 1:
        spaced = _pad(
            tuple(mx.expand_dims(array, dim + 1) for array in state),
            monoid,
            dim + 1,
            0,
            axis.stride - 1,
        )
        state = tuple(mx.flatten(array, dim, dim + 1) for array in spaced)
    # Each window's value now sits at its first cell; a cell looks back over one span.
    missing = axis.before + axis.size - state[0].shape[dim]
    padded = _pad(state, monoid, dim, axis.span - 1, max(missing, 0))
    shifted = _cut(padded, dim, axis.before, axis.size + axis.span - 1, 1)
    return _slide(shifted, monoid, axis._replace(out=axis.size, stride=1), dim)


def _slide(state: State, monoid: Monoid, axis: Axis, dim: int) -> State:
    """Builds runs of 1, 2, 4, ... taps and joins them, so the steps grow as log(kernel)."""
    stride = axis.stride if axis.out > 1 else 0
    last_start = (axis.out - 1) * stride
    result: State | None = None
    runs, step, length = state, 1, 1  # runs[i] combines `length` taps from position i * step
    while True:
        if axis.kernel & length:
            offset = (axis.kernel & -2 * length) * axis.dilation
            piece = _cut(runs, dim, offset // step, axis.out, stride // step or 1)
            result = piece if result is None else monoid.combine(piece, result)
        if 2 * length > axis.kernel:
            assert result is not None
            return result
        gap, length = length * axis.dilation, 2 * length
        longest = 2 * length > axis.kernel
        # Runs are needed only where a window, or a longer run, starts.
        new_step = (stride or step) if longest else math.gcd(stride, 2 * gap)
        furthest = last_start + (0 if longest else (axis.kernel - length) * axis.dilation)
        count, skip = furthest // new_step + 1, new_step // step
        halves = (_cut(runs, dim, start // step, count, skip) for start in (0, gap))
        runs, step = monoid.combine(*halves), new_step


def _fold_uneven(state: State, monoid: Monoid, axis: Axis, dim: int) -> State:
    """Gathers adaptive windows of unequal length into rows of equal length, then folds the rows."""
    begin, end = axis.bounds(mx.arange(axis.out, dtype=mx.int64)[:, None])
    positions = begin + mx.arange(axis.span)
    table = mx.where(positions < end, positions, axis.size).reshape(-1).astype(mx.int32)
    rows = tuple(mx.take(array, table, dim) for array in _pad(state, monoid, dim, 0, 1))
    return _slide(rows, monoid, Axis(table.size, axis.out, axis.span, axis.span), dim)


def _cut(state: State, dim: int, start: int, count: int, step: int) -> State:
    index = (slice(None),) * dim + (slice(start, start + (count - 1) * step + 1, step),)
    return tuple(array[index] for array in state)


def _pad(state: State, monoid: Monoid, dim: int, before: int, after: int) -> State:
    if not (before or after):
        return state

    def padded(array: mx.array, fill: float | int) -> mx.array:
        head, tail = array.shape[:dim], array.shape[dim + 1 :]
        value = mx.array(fill, array.dtype)
        left, right = (mx.broadcast_to(value, (*head, n, *tail)) for n in (before, after))
        return mx.concatenate([part for part in (left, array, right) if part.size], dim)

    return tuple(map(padded, state, monoid.identity))
