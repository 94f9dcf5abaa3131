"""The lower middle value of each window. See metal/reducers/median.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import mlx.core as mx

from mlxpool.core.job import Effort, Part, Reducer, Spec, WindowJob, type_name
from mlxpool.core.problem import Arrays, Call, Op, Windowed
from mlxpool.core.streams import Placed
from mlxpool.core.windows.axes import Sliding, ceil_div
from mlxpool.core.windows.planes import Windows, three_axes
from mlxpool.ops import indexing
from mlxpool.ops.orders import comparable
from mlxpool.ops.plain.windows import padded, sliding

MOST_CELLS = 81  # the network is unrolled
_PIECE = 2**23  # cells of all windows that the plain form compares at a time


@dataclass(frozen=True)
class Median(Op[Windows]):
    """If it `locates`, a second result is each median's position in its plane, or -1 for padding.

    Of equal cells that is the one which a stable sort leaves in the middle, or else the first NaN.
    """

    takes_integers = True
    locates: bool = False

    def results(self, problem: Windowed) -> tuple[Spec, ...]:
        return problem.pooled, *[indexing.keys(problem, by_tap=False)] * self.locates

    def plain(self, problem: Windowed, on: Placed, x: mx.array) -> Arrays:
        windows, shape = problem.windows, problem.pooled.shape
        taps = _taps(windows, on, comparable(on, x))
        if self.locates:  # counted from 1, since constant padding is 0
            taps += _taps(windows, on, on.add(indexing.positions(problem, on), 1))
        dim = shape.index(length := max(shape))
        step = ceil_div(length, ceil_div(math.prod(shape) * windows.taps, _PIECE))
        pieces: list[Arrays] = []
        for start in range(0, length, step):
            waited = on.after(taps, pieces[-1] if pieces else ())
            parts = [on.cut(tap, dim, start, min(step, length - start)) for tap in waited]
            cells, places = parts[: windows.taps], parts[windows.taps :]
            median = _middle(on, cells)
            found = [_position(on, median, cells, places)] if places else []
            pieces.append((on.astype(median, x.dtype), *found))
        return tuple(on.concatenate(list(parts), dim) for parts in zip(*pieces, strict=True))

    def job(self, problem: Windowed) -> WindowJob:
        windows, size = problem.windows, problem.dtype.size
        _, rows, columns = (axis.taps for axis in three_axes(windows.axes))
        cells = f"{type_name(problem.dtype)}, {rows}, {columns}"
        name, struct = "median pool", f"PoolMedian<{cells}>"
        effort = windows.taps * math.log2(windows.taps) ** 2 / (5.4 if size == 2 else 2.7)
        # An M1 takes no pairs, tests for NaN at each step, and widens bfloat16 to compare it.
        length = effort * {mx.bfloat16: 7.6, mx.float16: 5.6}.get(problem.dtype, 2.8)
        if self.locates:
            mode = f"POOL_PAD_{windows.pad_mode}".upper()
            name, struct = "median positions", f"PoolMedianCell<{cells}, {mode}>"
            effort, size = effort + 7 * windows.taps + 20, size + 4
            length += 9 * windows.taps
        part = Part(struct, ("reducers/median",), length=length)
        reducer = Reducer(part, size, holistic=True, effort=Effort(0, 0, effort))
        return self.pose(WindowJob, name, problem, reducer)

    def for_training(self, problem: Windowed) -> Op[Windows]:
        return Median(locates=True) if mx.issubdtype(problem.dtype, mx.floating) else self

    def vjp(self, call: Call[Windows], outputs: Arrays, cotangents: Arrays) -> Arrays:
        _, positions = outputs if self.locates else call.apply(Median(True), call.fixed(0))
        windows = call.problem.windows
        holding = windows._replace(
            axes=tuple(_widened(a) for _, a in sliding(windows)), pad_mode=None
        )
        key = call.on.stop_gradient(positions)
        return call.apply(indexing.Route(by_tap=False), cotangents[0], key, windows=holding)

    def jvp(self, call: Call[Windows], tangents: Arrays) -> Arrays:
        _, positions = call.apply(Median(True), call.fixed(0))
        return call.apply(indexing.Pick(), tangents[0], positions)


def _widened(axis: Sliding) -> Sliding:
    """Windows that also hold whichever cells stand in their padding."""
    ahead, back = (max(2 * pad + 1 - axis.kernel, 0) for pad in (axis.before, axis.after))
    kernel = back + axis.kernel + ahead
    return axis._replace(kernel=kernel, before=axis.before + back, after=axis.after + ahead)


def _taps(windows: Windows, on: Placed, x: mx.array) -> list[mx.array]:
    """For each tap in row-major order, its cell of every window."""
    for dim, axis in sliding(windows):
        x = padded(windows, on, x, dim, axis)
    taps = [x]
    for dim, axis in sliding(windows):
        taps = [on.cut(y, dim, i, axis.out, axis.stride) for y in taps for i in range(axis.kernel)]
    return taps


def _comparisons(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort."""
    for level in range((count - 1).bit_length()):
        for gap in (1 << bit for bit in range(level, -1, -1)):
            for i in range(count - gap):
                if (i ^ (i + gap)) < 2 << level and bool(i & gap) == (gap < 1 << level):
                    yield i, i + gap


def _middle(on: Placed, cells: list[mx.array]) -> mx.array:
    """On a CPU it is several times as fast as sorting each window, and it passes a NaN on."""
    cells = list(cells)
    for i, j in _comparisons(len(cells)):
        cells[i], cells[j] = on.minimum(cells[i], cells[j]), on.maximum(cells[i], cells[j])
    return cells[(len(cells) - 1) // 2]


def _position(
    on: Placed, median: mx.array, cells: list[mx.array], places: list[mx.array]
) -> mx.array:
    middle = on.where(on.isnan(median), 0, (len(cells) - 1) // 2)
    skipped = reduce(on.subtract, (on.less(cell, median) for cell in cells), middle)
    chosen = places[0]
    for cell, following in zip(cells, places[1:], strict=False):
        skipped = on.subtract(skipped, on.logical_or(on.equal(cell, median), on.isnan(cell)))
        chosen = on.where(on.greater_equal(skipped, 0), following, chosen)
    return on.subtract(chosen, 1)
