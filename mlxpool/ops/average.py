"""Average pooling. It is linear, so it and its gradient are each other's derivatives."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from typing import Any

import mlx.core as mx
import numpy as np

from mlxpool.core.job import Effort, Part, Reducer, WindowJob, float_bits, type_name
from mlxpool.core.problem import Arrays, Linear, Op, Problem, Run, Windowed
from mlxpool.core.streams import Placed
from mlxpool.core.windows.axes import Axis, Sliding
from mlxpool.core.windows.planes import Windows, three_axes
from mlxpool.ops.plain.reductions import reduce_planes
from mlxpool.ops.plain.windows import along, fold_back, folded_copies, reduce_windows, spatial, sums

_FILES = ("reducers/average",)
# How many windows must hold each cell before rereading it costs more than passes through float32.
_SEPARATED_FROM = 1000


@dataclass(frozen=True)
class Divisor:
    """What a window's sum is divided by: a fixed number, or else the taps that count."""

    fixed: int | None = None
    counts_padding: bool = False

    def _settled(self, windows: Windows) -> "Divisor":
        """Only a sliding axis has padding to count, and a global pool's kernel sees none."""
        if self.fixed or not (self.counts_padding and windows.whole):
            return self
        return Divisor(math.prod(int(self._along(axis)[0]) for axis in windows.axes))

    def _along(self, axis: Axis) -> np.ndarray:
        if not (self.counts_padding and isinstance(axis, Sliding)):
            return axis.cells(np.arange(axis.out))[1]
        full, last = axis.padded_counts()
        return np.append(np.full(axis.out - 1, full), last)

    def divide(self, windows: Windows, on: Placed, pooled: mx.array) -> mx.array:
        if fixed := _shared_divisor(self, windows):
            return on.divide(pooled, mx.array(float(fixed), pooled.dtype))
        counts = [
            on.astype(self._counts(windows, on, dim, axis), pooled.dtype)
            for dim, axis in spatial(windows)
        ]
        return on.divide(pooled, on.maximum(reduce(on.multiply, counts), 1))

    def _counts(self, windows: Windows, on: Placed, dim: int, axis: Axis) -> mx.array:
        if isinstance(axis, Sliding):
            return along(windows, dim, self._along(axis).astype(np.int32))
        # Lazily, since the caller may ask for any number of adaptive windows.
        edges = on.multiply(on.arange(axis.out, dtype=mx.int64), axis.size)
        reach = on.add(on.remainder(edges, axis.out), mx.array(axis.size + axis.out - 1, mx.int64))
        trailing = [1] * (len(windows.full_shape) - dim - 1)
        return on.reshape(on.floor_divide(reach, axis.out), (-1, *trailing))

    def part(self, windows: Windows) -> Part:
        """The struct that a reducer holds as `count`."""
        if fixed := self._settled(windows).fixed:
            return Part("PoolFixedCount", fields=(("count.bits", float_bits(fixed)),))
        if not self.counts_padding:
            return Part("PoolCellCount")
        fields = [
            (f"count.{name}[{place}]", count)
            for place, axis in enumerate(three_axes(windows.axes))
            if isinstance(axis, Sliding)
            for name, count in zip(("full", "last"), axis.padded_counts(), strict=True)
        ]
        return Part("PoolPaddedCount", fields=tuple(fields))


SUM = Divisor(1)


@lru_cache(maxsize=1024)
def _shared_divisor(divisor: Divisor, windows: Windows) -> int | None:
    return divisor._settled(windows).fixed or (windows.taps if windows.whole else None)


def mean(problem: Windowed, on: Placed, divisor: Divisor, x: mx.array) -> mx.array:
    """The mean of each window, in the type of sums."""
    total = reduce_windows(problem.windows, on.astype(x, problem.sum_dtype), sums(on), on.sum)
    return divisor.divide(problem.windows, on, total)


def _division(problem: Windowed) -> int:
    """The instructions that dividing a sum and converting it take."""
    return 2 if problem.dtype.size == 2 else 8


def _sum_then_widen(on: Placed, x: mx.array, axes: Any, keepdims: bool = False) -> mx.array:
    return on.astype(on.sum(x, axes, keepdims=keepdims), mx.float32)


def _part(struct: str, problem: Windowed, divisor: Divisor) -> Part:
    count = divisor.part(problem.windows)
    return Part(f"{struct}<{type_name(problem.dtype)}, {count.struct}>", _FILES, "", count.fields)


@dataclass(frozen=True)
class Average(Linear[Windows]):
    divisor: Divisor

    def plain(self, problem: Windowed, on: Placed, x: mx.array) -> Arrays:
        windows = problem.windows
        if x.dtype == mx.bfloat16 and windows.whole and on.sums_in_float32():
            # The first sums are rounded, as in mx.mean. Converting x would take twice as long.
            total = reduce_planes(windows, x, sums(on), partial(_sum_then_widen, on))
            return (on.astype(self.divisor.divide(windows, on, total), problem.dtype),)
        return (on.astype(mean(problem, on, self.divisor, x), problem.dtype),)

    def scratch(self, problem: Windowed) -> float:
        return folded_copies(problem.windows)

    def job(self, problem: Windowed) -> WindowJob:
        effort = Effort(problem.dtype.size == 2, 1, _division(problem))
        reducer = Reducer(_part("PoolAverage", problem, self.divisor), effort=effort)
        return self.pose(WindowJob, "avg pool", problem, reducer)

    def over_whole_windows(self, cells: int) -> Op[Windows]:
        return Average(Divisor(cells))

    def steps(self, problem: Windowed, on: Placed, run: Run, x: mx.array) -> Arrays:
        if not problem.windows.overlaps_in_several_axes(_SEPARATED_FROM):
            return run(problem, x)
        *earlier, last = problem.windows.axis_by_axis()
        # Counted divisors multiply up axis by axis; a fixed one is applied once.
        summing = replace(self, divisor=SUM) if self.divisor.fixed else self
        x = on.astype(x, mx.float32)
        for op, windows in [*((summing, each) for each in earlier), (self, last)]:
            (x,) = run(Problem(op, windows, mx.float32), x)
        return (on.astype(x, problem.dtype),)

    def transposed(self) -> Op[Windows]:
        return AverageGradient(self.divisor)


@dataclass(frozen=True)
class AverageGradient(Linear[Windows]):
    backward = True
    divisor: Divisor

    def plain(self, problem: Windowed, on: Placed, gradient: mx.array) -> Arrays:
        shares = self.divisor.divide(problem.windows, on, on.astype(gradient, problem.sum_dtype))
        (total,) = fold_back(problem.windows, (shares,), sums(on))
        return (on.astype(total, problem.dtype),)

    def scratch(self, problem: Windowed) -> float:
        return 0 if problem.windows.whole else 2 * folded_copies(problem.windows)

    def job(self, problem: Windowed) -> WindowJob:
        part = _part("PoolAverageGradient", problem, self.divisor)
        reducer = Reducer(part, uniform=True, effort=Effort(_division(problem), 1, 0.5))
        return self.pose(WindowJob, "avg spread", problem, reducer)

    def transposed(self) -> Op[Windows]:
        return Average(self.divisor)
