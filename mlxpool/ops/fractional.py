"""Fractional max pooling. See metal/schedules/fractional.metal."""

import math
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from mlxpool.core.job import NO_REDUCER, Spec
from mlxpool.core.problem import Arrays, Call, Linear, Op, Problem, draw
from mlxpool.core.streams import Placed
from mlxpool.core.windows.axes import Sliding
from mlxpool.core.windows.downsampling import FractionalJob, Fractions
from mlxpool.core.windows.planes import Windows
from mlxpool.ops.extreme import Extreme, Winners
from mlxpool.ops.indexing import merged
from mlxpool.ops.orders import GREATEST
from mlxpool.ops.plain.windows import folded_copies

_READS = ("source", "shifts", "key")


def _corners(windows: Fractions, on: Placed, shifts: mx.array) -> mx.array:
    """The position of each window's first cell, as (sample, window, channel)."""
    grid, rank = windows.grid, len(windows.kernel)
    shifts = on.stop_gradient(on.where(on.greater(shifts, 0), on.minimum(shifts, 1), 0))
    by_axis = on.split(on.reshape(shifts, (grid.samples, 1, 1, grid.channels, rank)), rank, -1)
    corners = on.zeros((grid.samples, 1, 1, grid.channels), mx.int32)
    in_order = by_axis[::-1] if rank == 2 else by_axis
    for axis, taps, pitch, shift in zip(
        grid.axes, windows.kernel, windows.pitches, in_order, strict=True
    ):
        shift, last = on.squeeze(shift, -1), axis.size - taps
        numbers = on.reshape(on.arange(axis.out), (-1, 1))
        # Not a scalar: mx.compile prints those to seven digits.
        step = on.full(numbers.shape, pitch, mx.float32)
        moved, origin = (
            on.astype(on.multiply(each, step), mx.int32) for each in (on.add(numbers, shift), shift)
        )
        starts = on.minimum(on.subtract(moved, origin), last)
        starts = on.where(on.equal(numbers, axis.out - 1), last, starts)
        corners = on.add(on.multiply(corners, axis.size), starts)
        corners = on.reshape(corners, (grid.samples, -1, 1, grid.channels))
    return on.squeeze(corners, 2)


def _distances(windows: Fractions) -> mx.array:
    """From a window's first cell to each of its taps."""
    sizes = [axis.size for axis in windows.grid.axes]
    cells = np.indices(windows.kernel).reshape(len(sizes), -1)
    return mx.array(np.asarray(np.ravel_multi_index(tuple(cells), sizes), np.int32))


def _taps(windows: Fractions, on: Placed, distances: mx.array) -> mx.array:
    """Undoes `_distances`."""
    taps, weight = mx.array(0), 1
    for axis, size in zip(windows.grid.axes[::-1], windows.kernel[::-1], strict=True):
        distances, tap = on.divmod(distances, axis.size)
        taps, weight = on.add(taps, on.multiply(tap, weight)), weight * size
    return on.astype(taps, windows.tap_dtype)


def _everywhere(windows: Fractions) -> Windows:
    pairs = zip(windows.grid.axes, windows.kernel, strict=True)
    axes = (Sliding(axis.size, axis.size, taps, after=taps - 1) for axis, taps in pairs)
    return windows.grid._replace(axes=tuple(axes))


def _positions(windows: Fractions, on: Placed, shifts: mx.array, taps: mx.array) -> mx.array:
    distances = on.take(_distances(windows), merged(windows.grid, on, taps))
    return on.stop_gradient(on.add(_corners(windows, on, shifts), distances))


def _picked(problem: Problem[Fractions], on: Placed, x: mx.array, positions: mx.array) -> mx.array:
    values = on.take_along_axis(merged(problem.windows.grid, on, x), positions, 1)
    return on.reshape(values, problem.pooled.shape)


def _example_shifts(problem: Problem[Fractions], rng: np.random.Generator) -> mx.array:
    return mx.array(rng.random(problem.windows.shifts_shape, np.float32))


@dataclass(frozen=True)
class FractionalMax(Op[Fractions]):
    """The values and then, if asked for, the winners' positions and their taps."""

    indices: bool = False
    taps: bool = False

    def operands(self, problem: Problem[Fractions]) -> tuple[Spec, ...]:
        return problem.full, Spec(problem.windows.shifts_shape, mx.float32)

    def results(self, problem: Problem[Fractions]) -> tuple[Spec, ...]:
        types = [*[mx.int32] * self.indices, *[problem.windows.tap_dtype] * self.taps]
        return problem.pooled, *(Spec(problem.pooled.shape, dtype) for dtype in types)

    def plain(
        self, problem: Problem[Fractions], on: Placed, x: mx.array, shifts: mx.array
    ) -> Arrays:
        """Picks from the windows that start at every cell, which share most of their work."""
        windows, grid = problem.windows, problem.windows.grid
        corners = _corners(windows, on, shifts)
        dense = Problem(self, _everywhere(windows), problem.dtype)
        # MLX's own gradient of a maximum would not go to the winner alone.
        if not (self.indices or self.taps or on.transformable):
            return (_picked(problem, on, Extreme(GREATEST).plain(dense, on, x)[0], corners),)
        _, winners = Winners(GREATEST).plain(dense, on, on.stop_gradient(x))
        positions = on.stop_gradient(on.take_along_axis(merged(grid, on, winners), corners, 1))
        keys = [positions] * self.indices
        if self.taps:
            keys.append(_taps(windows, on, on.subtract(positions, corners)))
        pooled = _picked(problem, on, x, positions)
        return pooled, *(on.reshape(key, pooled.shape) for key in keys)

    def scratch(self, problem: Problem[Fractions]) -> float:
        return (3 if self.indices or self.taps else 1.5) * folded_copies(
            _everywhere(problem.windows)
        )

    def job(self, problem: Problem[Fractions]) -> FractionalJob:
        writes = ("target", *["indices"] * self.indices, "taps")
        return self.pose(FractionalJob, "fractional max pool", problem, NO_REDUCER, _READS, writes)

    def for_training(self, problem: Problem[Fractions]) -> Op[Fractions]:
        return replace(self, taps=True)

    def vjp(self, call: Call[Fractions], outputs: Arrays, cotangents: Arrays) -> Arrays:
        taps = call.on.stop_gradient(outputs[-1]) if self.taps else self._taps(call)
        return call.apply(FractionalRoute(), cotangents[0], call.fixed(1), taps)

    def jvp(self, call: Call[Fractions], tangents: Arrays) -> Arrays:
        positions = _positions(call.problem.windows, call.on, call.fixed(1), self._taps(call))
        return (_picked(call.problem, call.on, tangents[0], positions),)

    def _taps(self, call: Call[Fractions]) -> mx.array:
        return call.apply(FractionalMax(taps=True), call.fixed(0), call.fixed(1))[1]

    def example(self, problem: Problem[Fractions], on: Placed, rng: np.random.Generator) -> Arrays:
        return draw(problem.full, on, rng), _example_shifts(problem, rng)


@dataclass(frozen=True)
class FractionalRoute(Linear[Fractions]):
    """Adds each window's value to the cell that its tap names."""

    backward = True

    def operands(self, problem: Problem[Fractions]) -> tuple[Spec, ...]:
        values, taps = FractionalMax(taps=True).results(problem)
        return values, Spec(problem.windows.shifts_shape, mx.float32), taps

    def plain(
        self,
        problem: Problem[Fractions],
        on: Placed,
        values: mx.array,
        shifts: mx.array,
        taps: mx.array,
    ) -> Arrays:
        grid = problem.windows.grid
        room = on.zeros((grid.samples, grid.plane, grid.channels), problem.sum_dtype)
        positions = _positions(problem.windows, on, shifts, taps)
        values = on.astype(merged(grid, on, values), problem.sum_dtype)
        totals = on.add_along_axis(room, positions, values, 1)
        return (on.astype(on.reshape(totals, problem.full.shape), problem.dtype),)

    def scratch(self, problem: Problem[Fractions]) -> float:
        return 5

    def job(self, problem: Problem[Fractions]) -> FractionalJob:
        return self.pose(FractionalJob, "fractional max spread", problem, NO_REDUCER, _READS)

    def vjp(self, call: Call[Fractions], outputs: Arrays, cotangents: Arrays) -> Arrays:
        positions = _positions(call.problem.windows, call.on, call.fixed(1), call.fixed(2))
        return (_picked(call.problem, call.on, cotangents[0], positions),)

    def example(self, problem: Problem[Fractions], on: Placed, rng: np.random.Generator) -> Arrays:
        windows = problem.windows
        taps = mx.array(rng.integers(0, math.prod(windows.kernel), windows.pooled_shape))
        shifts = _example_shifts(problem, rng)
        return draw(problem.pooled, on, rng), shifts, on.astype(taps, windows.tap_dtype)
