"""Ops that follow a key for each window: a position in the plane, or a tap in the window."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxpool.core import limits
from mlxpool.core.errors import BadValue
from mlxpool.core.examples import draw
from mlxpool.core.job import CellJob, Effort, Part, Reducer, Spec, WindowJob, type_name
from mlxpool.core.problem import Arrays, Call, Linear, Op, Windowed
from mlxpool.core.streams import Placed
from mlxpool.core.windows.planes import Windows
from mlxpool.ops.plain.windows import along, spatial


def keys(problem: Windowed, by_tap: bool) -> Spec:
    windows = problem.windows
    return Spec(windows.pooled_shape, windows.tap_dtype if by_tap else windows.index_dtype)


def _flat_plane(windows: Windows) -> int:
    if windows.plane > limits.MAX_AXIS:
        raise BadValue(
            f"the planes of x, or those that output_size, kernel_size and stride ask for, have "
            f"{windows.plane:,} cells; without a GPU kernel, indices reach {limits.MAX_AXIS:,}"
        )
    return windows.plane


def positions(problem: Windowed, on: Placed) -> mx.array:
    """Each cell's position in its plane."""
    windows = problem.windows
    one_plane = windows._replace(leading=(), channels=1).full_shape
    numbers = on.arange(_flat_plane(windows), dtype=windows.index_dtype)
    return on.broadcast_to(on.reshape(numbers, one_plane), windows.full_shape)


def to_taps(windows: Windows, on: Placed, indices: mx.array) -> mx.array:
    """An index outside its own window, such as -1, becomes -1, in the taps' unsigned type."""
    rest, taps, weight = on.astype(indices, mx.int64), mx.array(0), 1
    inside = on.logical_and(on.greater_equal(rest, 0), on.less(rest, mx.array(windows.plane)))
    for dim, axis in reversed(spatial(windows)):
        rest, cell = on.divmod(rest, axis.size)
        distance = on.subtract(cell, along(windows, dim, axis.starts(np.arange(axis.out))))
        inside = on.logical_and(inside, on.equal(distance, on.clip(distance, 0, axis.span - 1)))
        taps, weight = on.add(taps, on.multiply(distance, mx.array(weight))), weight * axis.span
    return on.astype(on.where(inside, taps, -1), windows.tap_dtype)


def to_indices(windows: Windows, on: Placed, taps: mx.array) -> mx.array:
    """A tap that is not in the window becomes -1."""
    rest, indices, weight = on.astype(taps, mx.int64), mx.array(0), 1
    for dim, axis in reversed(spatial(windows)):
        rest, distance = on.divmod(rest, axis.span)
        cell = on.add(distance, along(windows, dim, axis.starts(np.arange(axis.out))))
        indices, weight = on.add(indices, on.multiply(cell, mx.array(weight))), weight * axis.size
    inside = on.less(taps, mx.array(windows.spanned, taps.dtype))
    return on.astype(on.where(inside, indices, -1), windows.index_dtype)


def merged(windows: Windows, on: Placed, array: mx.array) -> mx.array:
    """The array as (sample, cell, channel)."""
    return on.reshape(array, (windows.samples, -1, windows.channels))


def slots(windows: Windows, on: Placed, indices: mx.array) -> tuple[mx.array, mx.array]:
    """The indices, merged, with invalid ones pointing past the last cell; and which are valid."""
    cells = merged(windows, on, indices)
    past = mx.array(_flat_plane(windows), cells.dtype)
    valid = on.logical_and(on.greater_equal(cells, 0), on.less(cells, past))
    return on.where(valid, cells, past), valid


def scattered(windows: Windows, on: Placed, slotted: mx.array) -> mx.array:
    """The full array, from a merged one that has a last cell to spare."""
    return on.reshape(on.cut(slotted, 1, 0, windows.plane), windows.full_shape)


def example_indices(problem: Windowed, on: Placed, rng: np.random.Generator) -> mx.array:
    """A cell of each window."""
    windows, indices = problem.windows, np.zeros(problem.windows.pooled_shape, np.int64)
    empty = np.zeros(indices.shape, bool)
    for dim, axis in spatial(windows):
        shape = (-1, *[1] * (indices.ndim - dim - 1))
        first, count = (each.reshape(shape) for each in axis.cells(np.arange(axis.out)))
        tap = rng.integers(0, np.maximum(count, 1), indices.shape)
        indices, empty = indices * axis.size + first + tap * axis.dilation, empty | (count == 0)
    return on.astype(mx.array(np.where(empty, -1, indices)), windows.index_dtype)


@dataclass(frozen=True)
class Route(Linear[Windows]):
    """Adds each window's value to the cell of that window that its key names."""

    backward = True
    by_tap: bool
    into: mx.Dtype | None = None  # the result's type, if it is not the values'

    def operands(self, problem: Windowed) -> tuple[Spec, ...]:
        return problem.pooled, keys(problem, self.by_tap)

    def results(self, problem: Windowed) -> tuple[Spec, ...]:
        return (problem.full._replace(dtype=self.into or problem.dtype),)

    def plain(self, problem: Windowed, on: Placed, values: mx.array, key: mx.array) -> Arrays:
        indices = to_indices(problem.windows, on, key) if self.by_tap else key
        return AddAtIndices().plain(
            problem.replace(dtype=self.into or problem.dtype), on, values, indices
        )

    def scratch(self, problem: Windowed) -> float:
        return 4

    def job(self, problem: Windowed) -> WindowJob:
        key = type_name(keys(problem, self.by_tap).dtype)
        part = Part(f"PoolToWinner<{key}, {int(not self.by_tap)}>", ("reducers/routing",))
        reducer = Reducer(part, effort=Effort(2, 2, 0.5), pointed=True)
        return self.pose(WindowJob, "max spread", problem, reducer)

    def vjp(self, call: Call[Windows], outputs: Arrays, cotangents: Arrays) -> Arrays:
        key = call.fixed(1)
        indices = to_indices(call.problem.windows, call.on, key) if self.by_tap else key
        return call.apply(Pick(), call.on.astype(cotangents[0], call.problem.dtype), indices)

    def example(self, problem: Windowed, on: Placed, rng: np.random.Generator) -> Arrays:
        indices = example_indices(problem, on, rng)
        key = to_taps(problem.windows, on, indices) if self.by_tap else indices
        return draw(problem.pooled, on, rng), key


def as_one_plane(problem: Windowed) -> Windowed:
    """For indices that count through the whole of a channels-first array."""
    windows = problem.windows
    cells, values = (int(np.prod(shape)) for shape in (windows.full_shape, windows.pooled_shape))
    axis = windows.axes[0]._replace(size=cells, out=values)
    return problem.replace(windows=Windows((axis,), (), 1, False))


@dataclass(frozen=True)
class FollowsIndices(Linear[Windows]):
    """Indices count through one plane or, with `whole_tensor`, through all the planes."""

    takes_integers = True
    backward = True
    whole_tensor: bool = False

    @property
    def batches(self) -> bool:  # type: ignore[override]
        return not self.whole_tensor

    def indexed(self, problem: Windowed) -> Windows:
        """Windows whose plane is what the indices count through."""
        return (as_one_plane(problem) if self.whole_tensor else problem).windows

    def indices(self, problem: Windowed) -> Spec:
        return Spec(problem.windows.pooled_shape, self.indexed(problem).index_dtype)

    def operands(self, problem: Windowed) -> tuple[Spec, ...]:
        return problem.pooled, self.indices(problem)

    def transposed(self) -> Op[Windows]:
        return Pick(self.whole_tensor)

    def example(self, problem: Windowed, on: Placed, rng: np.random.Generator) -> Arrays:
        values, (shape, dtype) = self.operands(problem)
        indices = rng.integers(-1, self.indexed(problem).plane + 1, shape)
        return draw(values, on, rng), on.astype(mx.array(indices), dtype)


@dataclass(frozen=True)
class AddAtIndices(FollowsIndices):
    """`Route` for indices that may point anywhere. On a GPU it adds with atomics."""

    def plain(self, problem: Windowed, on: Placed, values: mx.array, indices: mx.array) -> Arrays:
        windows = self.indexed(problem)
        room = on.zeros((windows.samples, windows.plane + 1, windows.channels), problem.sum_dtype)
        terms = merged(windows, on, on.astype(values, room.dtype))
        total = on.add_along_axis(room, slots(windows, on, indices)[0], terms, 1)
        full = on.reshape(scattered(windows, on, total), problem.full.shape)
        return (on.astype(full, problem.dtype),)


@dataclass(frozen=True)
class Pick(FollowsIndices):
    """The cells of the full array at the indices, and zero where an index is out of range."""

    backward = False

    def operands(self, problem: Windowed) -> tuple[Spec, ...]:
        return problem.full, self.indices(problem)

    def plain(self, problem: Windowed, on: Placed, full: mx.array, indices: mx.array) -> Arrays:
        windows = self.indexed(problem)
        cells, valid = slots(windows, on, indices)
        picked = on.take_along_axis(merged(windows, on, full), on.where(valid, cells, 0), 1)
        return (on.reshape(on.where(valid, picked, 0), indices.shape),)

    def job(self, problem: Windowed) -> CellJob:
        struct = f"PoolPick<{type_name(problem.dtype)}, {int(self.whole_tensor)}>"
        rule = Reducer(Part(struct, ("reducers/pick",)))
        return self.pose(CellJob, "pick", problem, rule, ("rule.full", "key"))

    def transposed(self) -> Op[Windows]:
        return AddAtIndices(self.whole_tensor)
