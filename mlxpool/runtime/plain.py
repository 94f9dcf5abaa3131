"""The "mlx" back end: pooling composed from plain MLX operations, axis by axis."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import mlx.core as mx
import numpy as np

from mlxpool.core import limits
from mlxpool.core.problem import Problem
from mlxpool.core.windows import Axis
from mlxpool.runtime.base import Explanation
from mlxpool.runtime.folding import Monoid, State, fold, fold_transposed

_SUM = Monoid(lambda a, b: (a[0] + b[0],), (0,))
_SMALL_PLANE = 128
# MLX's CPU reductions add one cell after another, which drifts; a fold adds in pairs.
_LONGEST_RUNNING_SUM = 1024


def _lowest(dtype: mx.Dtype) -> float | int:
    return -math.inf if mx.issubdtype(dtype, mx.floating) else mx.iinfo(dtype).min


def _first_maximum(earlier: State, later: State) -> State:
    """Values with their positions; padding has position -1 and loses even to the lowest value."""
    wins = (later[0] > earlier[0]) | (later[0] != later[0]) | (earlier[1] < 0)
    return tuple(mx.where(wins, b, a) for a, b in zip(earlier, later, strict=True))


def _weigh_maxima(a: State, b: State) -> State:
    """The maximum, and the summed weights of the cells that equal it."""
    top = mx.maximum(a[0], b[0])
    from_a, from_b = a[0] == top, b[0] == top
    pairs = zip(a[1:], b[1:], strict=True)
    return (top, *(mx.where(from_a, p, 0) + mx.where(from_b, q, 0) for p, q in pairs))


def _spatial(problem: Problem) -> list[tuple[int, Axis]]:
    return list(enumerate(problem.axes, len(problem.leading)))


def _fold_axes(
    problem: Problem, state: State, monoid: Monoid, step: Callable[..., State] = fold
) -> State:
    # Innermost first, so that "earlier" means earlier in row-major order.
    for dim, axis in reversed(_spatial(problem)):
        state = step(state, monoid, axis, dim)
    return state


def _reduce(
    problem: Problem, x: mx.array, monoid: Monoid, whole_axes: Callable[..., mx.array]
) -> mx.array:
    """A fold whose order does not matter."""
    if all(axis.whole for axis in problem.axes) and problem.plane <= _SMALL_PLANE:
        return whole_axes(x, [dim for dim, _ in _spatial(problem)], keepdims=True)
    # Outermost first: the early, large steps then run over long contiguous rows.
    for dim, axis in _spatial(problem):
        if axis.whole and axis.size <= _LONGEST_RUNNING_SUM:
            x = whole_axes(x, dim, keepdims=True)
        else:
            (x,) = fold((x,), monoid, axis, dim)
    return x


def _divide(problem: Problem, pooled: mx.array) -> mx.array:
    reduction = problem.reduction
    divisor = problem.taps if all(axis.whole for axis in problem.axes) else None
    if divisor := reduction.divisor or divisor:
        return pooled / mx.array(float(divisor), pooled.dtype)
    counts = []
    for dim, axis in _spatial(problem):
        # A short table is cheaper to make at once; a long one must not hold up the call.
        windows: Any = (
            np.arange(axis.out) if axis.out < 2**16 else mx.arange(axis.out, dtype=mx.int64)
        )
        taps = mx.array(axis.tap_counts(windows, reduction.count_padding)).astype(pooled.dtype)
        counts.append(taps.reshape(-1, *[1] * (pooled.ndim - dim - 1)))
    return pooled / mx.maximum(reduce(mx.multiply, counts), 1)


def _average(problem: Problem, x: mx.array) -> mx.array:
    return _divide(problem, _reduce(problem, x.astype(problem.sum_dtype), _SUM, mx.sum))


def _comparable(x: mx.array) -> mx.array:
    # CPUs emulate float16, so converting once costs less than comparing in it.
    return x.astype(mx.float32) if x.dtype == mx.float16 else x


def _flat_plane(problem: Problem) -> int:
    if problem.plane > limits.MAX_AXIS:
        unpooling = problem.reduction.kind == "unpool"
        cause = "output_size, or kernel_size and stride, ask for" if unpooling else "x has"
        raise ValueError(
            f"{cause} planes of {problem.plane:,} cells; without a GPU kernel, "
            f"indices reach {limits.MAX_AXIS:,} at most"
        )
    return problem.plane


def _planes(problem: Problem, array: mx.array) -> mx.array:
    """The array with its spatial axes merged: (*leading, cells, channels)."""
    return array.reshape(*problem.leading, -1, problem.channels)


def _slots(problem: Problem, indices: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    """Where each index points in (sample, cell, channel); a bad one points past the last cell."""
    cells = indices.reshape(problem.samples, -1, problem.channels)
    past = mx.array(_flat_plane(problem), cells.dtype)
    cells = mx.where((cells >= 0) & (cells < past), cells, past)
    return mx.arange(problem.samples)[:, None, None], cells, mx.arange(problem.channels)


def pick(problem: Problem, full: mx.array, indices: mx.array) -> mx.array:
    """The cells of `full` at `indices`, and zero where an index is out of range."""
    cells = _planes(problem, indices)
    valid = (cells >= 0) & (cells < mx.array(_flat_plane(problem), cells.dtype))
    picked = mx.take_along_axis(_planes(problem, full), mx.where(valid, cells, 0), axis=-2)
    return mx.where(valid, picked, 0).reshape(indices.shape)


class PlainBackend:
    name = "mlx"

    def pool(self, problem: Problem, x: mx.array) -> mx.array:
        reduction = problem.reduction
        if reduction.kind == "max":
            monoid = Monoid(lambda a, b: (mx.maximum(a[0], b[0]),), (_lowest(x.dtype),))
            return _reduce(problem, _comparable(x), monoid, mx.max).astype(x.dtype)
        if reduction.kind == "avg":
            return _average(problem, x).astype(x.dtype)
        base = (mx.abs(x) if reduction.absolute else x).astype(problem.sum_dtype)
        power = mx.array(reduction.power, base.dtype)
        total = _average(problem, base**power) * mx.array(float(reduction.gain), base.dtype)
        return (total ** (1 / power)).astype(x.dtype)

    def pool_with_indices(self, problem: Problem, x: mx.array) -> tuple[mx.array, mx.array]:
        plane_shape = x.shape[len(problem.leading) :][: len(problem.axes)]
        positions = mx.arange(_flat_plane(problem), dtype=problem.index_dtype).reshape(plane_shape)
        if problem.channels_last:
            positions = positions[..., None]
        state = (_comparable(x), mx.broadcast_to(positions, x.shape))
        monoid = Monoid(_first_maximum, (_lowest(x.dtype), -1))
        values, indices = _fold_axes(problem, state, monoid)
        return values.astype(x.dtype), indices

    def select(self, problem: Problem, tangent: mx.array, x: mx.array) -> mx.array:
        if problem.reduction.kind == "avg":
            return self.pool(problem, tangent)
        if not problem.reduction.split_ties:
            return pick(problem, tangent, self.pool_with_indices(problem, x)[1])
        weights = tangent.astype(problem.sum_dtype)
        state = (x, weights, mx.ones_like(weights))
        top, total, ties = _fold_axes(problem, state, Monoid(_weigh_maxima, (-math.inf, 0, 0)))
        return mx.where(top != top, top, total / mx.maximum(ties, 1)).astype(x.dtype)

    def spread(self, problem: Problem, cotangent: mx.array, x: mx.array) -> mx.array:
        weights = cotangent.astype(problem.sum_dtype)
        if problem.reduction.kind == "avg":
            (total,) = _fold_axes(problem, (_divide(problem, weights),), _SUM, fold_transposed)
        elif problem.reduction.split_ties:
            total = self._spread_over_ties(problem, weights, _comparable(x))
        else:
            slots = _slots(problem, self.pool_with_indices(problem, x)[1])
            total = mx.zeros((problem.samples, problem.plane + 1, problem.channels), weights.dtype)
            total = total.at[slots].add(weights.reshape(slots[1].shape))[:, :-1].reshape(x.shape)
        return total.astype(problem.dtype)

    def _spread_over_ties(self, problem: Problem, weights: mx.array, x: mx.array) -> mx.array:
        monoid = Monoid(_weigh_maxima, (-math.inf, 0))
        top, ties = _fold_axes(problem, (x, mx.ones(x.shape, weights.dtype)), monoid)
        # No window's maximum is below a cell it holds, so a cell can only tie for the least one.
        least, total = _fold_axes(problem, (-top, weights / ties), monoid, fold_transposed)
        return mx.where(least != least, least, mx.where(least == -x, total, 0))

    def unpool(self, problem: Problem, values: mx.array, indices: mx.array) -> mx.array:
        slots = _slots(problem, indices)
        order = mx.broadcast_to(mx.arange(slots[1].shape[1])[:, None], slots[1].shape)
        nobody = mx.full((problem.samples, problem.plane + 1, problem.channels), -1, order.dtype)
        last_writer = nobody.at[slots].maximum(order)[:, :-1].reshape(problem.full_shape)
        swapped = tuple(Axis(axis.out, axis.size) for axis in problem.axes)
        return pick(problem._replace(axes=swapped), values, last_writer)

    def explain(self, problem: Problem, name: str) -> Explanation:
        return Explanation(self.name, "plain")


PLAIN = PlainBackend()
