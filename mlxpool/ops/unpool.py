"""Max unpooling: each value goes to its index in zeros. Of repeated indices, the last wins."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxpool.core.examples import draw
from mlxpool.core.job import CellJob, Effort, Part, Reducer, Spec, WindowJob, type_name
from mlxpool.core.problem import Arrays, Run, Windowed
from mlxpool.core.streams import Placed
from mlxpool.ops import indexing
from mlxpool.ops.indexing import FollowsIndices

_FILES = ("reducers/unpool",)


@dataclass(frozen=True)
class Unpool(FollowsIndices):
    def plain(self, problem: Windowed, on: Placed, values: mx.array, indices: mx.array) -> Arrays:
        windows = self.indexed(problem)
        cells, _ = indexing.slots(windows, on, indices)
        values = indexing.merged(windows, on, values)
        if not on.puts_in_order():
            # All but the last of equal indices are sent past the end.
            order = on.argsort(cells, 1)
            cells, values = (on.take_along_axis(each, order, 1) for each in (cells, values))
            past = on.full((windows.samples, 1, windows.channels), windows.plane, cells.dtype)
            following = on.cut(on.concatenate([cells, past], 1), 1, 1, cells.shape[1])
            cells = on.where(on.equal(cells, following), past, cells)
        room = on.zeros((windows.samples, windows.plane + 1, windows.channels), values.dtype)
        full = indexing.scattered(windows, on, _put(on, room, cells, values))
        return (on.reshape(full, problem.full.shape),)

    def steps(
        self, problem: Windowed, on: Placed, run: Run, values: mx.array, indices: mx.array
    ) -> Arrays:
        taps, highest = run(problem.replace(op=_Locate(self.whole_tensor)), indices)
        return run(problem.replace(op=_Place(self.whole_tensor)), values, taps, indices, highest)


def _put(on: Placed, room: mx.array, cells: mx.array, values: mx.array) -> mx.array:
    if values.dtype.size < 8 or on.stream.device.type == mx.cpu:
        return on.put_along_axis(room, cells, values, 1)
    # No GPU scatters 64 bits at once.
    dtype = values.dtype
    room, values = (on.view(on.expand_dims(each, -1), mx.int32) for each in (room, values))
    halves = on.put_along_axis(room, on.expand_dims(cells, -1), values, 1)
    return on.squeeze(on.view(halves, dtype), -1)


@dataclass(frozen=True)
class _Locate(FollowsIndices):
    """The indices as taps, and the highest tap. See metal/reducers/unpool.metal."""

    backward = False

    def operands(self, problem: Windowed) -> tuple[Spec, ...]:
        return (self.indices(problem),)

    def results(self, problem: Windowed) -> tuple[Spec, ...]:
        taps = indexing.keys(problem, by_tap=True)
        return taps, taps._replace(shape=(1,))

    def plain(self, problem: Windowed, on: Placed, indices: mx.array) -> Arrays:
        windows = problem.windows
        valid = on.reshape(indexing.slots(self.indexed(problem), on, indices)[1], indices.shape)
        if self.whole_tensor:
            indices = on.subtract(indices, _plane_starts(problem, on))
        taps = indexing.to_taps(windows, on, indices)
        taps = on.where(valid, taps, mx.array(mx.iinfo(taps.dtype).max - 1, taps.dtype))
        return taps, on.reshape(on.max(taps), (1,))

    def job(self, problem: Windowed) -> CellJob:
        struct = f"PoolLocate<{type_name(problem.windows.tap_dtype)}, {int(self.whole_tensor)}>"
        rule = Reducer(Part(struct, _FILES), effort=Effort(0, 0, 75))
        return self.pose(CellJob, "unpool locate", problem, rule, ["key"], ["target", "greatest"])

    def example(self, problem: Windowed, on: Placed, rng: np.random.Generator) -> Arrays:
        return Unpool(self.whole_tensor).example(problem, on, rng)[1:]


def _plane_starts(problem: Windowed, on: Placed) -> mx.array:
    windows = problem.windows
    starts = np.arange(windows.samples) * windows.plane
    return mx.array(starts.reshape(windows.shape([1] * len(windows.axes))))


@dataclass(frozen=True)
class _Place(FollowsIndices):
    def operands(self, problem: Windowed) -> tuple[Spec, ...]:
        taps, highest = _Locate(self.whole_tensor).results(problem)
        return problem.pooled, taps, self.indices(problem), highest

    def plain(self, problem: Windowed, on: Placed, *arrays: mx.array) -> Arrays:
        values, _, indices, _ = arrays
        return Unpool(self.whole_tensor).plain(problem, on, values, indices)

    def job(self, problem: Windowed) -> WindowJob:
        dtype, tap, index = problem.dtype, problem.windows.tap_dtype, self.indices(problem).dtype
        types, whole = ", ".join(map(type_name, (dtype, tap, index))), int(self.whole_tensor)
        part = Part(f"PoolPlaceValues<{types}, {whole}>", _FILES)
        detour, effort = f"pool_scattered_strays<{whole}>", Effort(1, 2, 0.5)
        reducer = Reducer(part, detour=detour, effort=effort, pointed=True, ordered=True)
        reads = ("source", "key", "reducer.indices", "reducer.highest_tap")
        return self.pose(WindowJob, "unpool place", problem, reducer, reads)

    def example(self, problem: Windowed, on: Placed, rng: np.random.Generator) -> Arrays:
        indices = indexing.example_indices(problem, on, rng)
        if self.whole_tensor:
            moved = on.where(on.less(indices, 0), -1, on.add(indices, _plane_starts(problem, on)))
            indices = on.astype(moved, self.indices(problem).dtype)
        taps, highest = _Locate(self.whole_tensor).plain(problem, on, indices)
        return draw(problem.pooled, on, rng), taps, indices, highest
