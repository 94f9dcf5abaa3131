"""Pools that keep the best cell of each window under some order. NaN beats everything.

Around any input such a pool is a linear map, which picks each window's winner. Its gradient routes
values back to the winners, and each of the two is the other's derivative.
"""

import math
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from mlxpool.core.examples import draw
from mlxpool.core.job import Effort, Reducer, Spec, WindowJob, type_name
from mlxpool.core.problem import Arrays, Call, Gradients, Op, Problem, Run, Windowed, plain_steps
from mlxpool.core.streams import Placed
from mlxpool.core.windows.axes import Adaptive
from mlxpool.core.windows.planes import Windows
from mlxpool.ops import indexing
from mlxpool.ops.indexing import Pick
from mlxpool.ops.orders import GREATEST, Order, comparable, counter_of
from mlxpool.ops.plain.folding import Monoid, State
from mlxpool.ops.plain.windows import fold_windows, folded_copies, never_folds, reduce_windows
from mlxpool.ops.ties import MeanOverTies, SpreadOverTies

# How many windows must hold each cell before rereading it costs more than a pass for each axis.
_SEPARATED_FROM = 400
# Likewise for the gradient, by the number of axes. Tiles share nothing along the depth.
_GRADIENT_SEPARATED_FROM = {2: 49, 3: 27}
_TWO_LAUNCHES_FROM = 2**23  # elements
_LITTLE_LEFT = 0.72  # of a slice
_PACKED_TAPS = 8191


@dataclass(frozen=True)
class Extreme(Op[Windows]):
    """The values alone. The gradient goes to the first of equal cells, or is split among them."""

    takes_integers = True
    order: Order
    split_ties: bool = False

    def plain(self, problem: Windowed, on: Placed, x: mx.array) -> Arrays:
        best, worst = getattr(on, self.order.best), self.order.worst(x.dtype)
        monoid = Monoid(on, lambda a, b: (best(a[0], b[0]),), (worst,))
        whole_axes = getattr(on, self.order.name)
        values = reduce_windows(problem.windows, comparable(on, x), monoid, whole_axes)
        return (on.astype(values, x.dtype),)

    def scratch(self, problem: Windowed) -> float:
        return folded_copies(problem.windows)

    def is_cheap_to_compile(self, problem: Windowed) -> bool:
        return never_folds(problem.windows) and problem.windows.plane > 1

    def job(self, problem: Windowed) -> WindowJob:
        dtype = problem.dtype
        part = self.order.part("PoolExtreme", type_name(dtype))
        reducer = Reducer(part, dtype.size, idempotent=True, effort=Effort(0, 1, 0))
        return self.pose(WindowJob, f"{self.order.name} pool", problem, reducer)

    def steps(self, problem: Windowed, on: Placed, run: Run, x: mx.array) -> Arrays:
        if problem.windows.overlaps_in_several_axes(_SEPARATED_FROM):
            passes = problem.windows.axis_by_axis()
        elif _rereads_slices(problem.windows):
            passes = list(problem.windows.inner_then_outer())
        else:
            return run(problem, x)
        for windows in passes:
            (x,) = run(problem.replace(windows=windows), on.reshape(x, windows.full_shape))
        return (on.reshape(x, problem.pooled.shape),)

    def for_training(self, problem: Windowed) -> Op[Windows]:
        """Writing each winner's tap and reading it back costs less than reading the input again."""
        if self.split_ties:
            return self
        if len(_gradient_passes(problem.windows, problem.dtype)) > 1:
            return WinnersByAxis(self.order)
        return Winners(self.order, by_tap=True)

    def vjp(self, call: Call[Windows], outputs: Arrays, cotangents: Arrays) -> Gradients:
        if self.split_ties:
            return call.apply(SpreadOverTies(self.order), cotangents[0], call.fixed(0))
        winners = self.for_training(call.problem) if call.has_kernels else Winners(self.order)
        return winners.vjp(call, call.apply(winners, call.fixed(0)), cotangents)

    def jvp(self, call: Call[Windows], tangents: Arrays) -> Arrays:
        if self.split_ties:
            return call.apply(MeanOverTies(self.order), tangents[0], call.fixed(0))
        return Winners(self.order).jvp(call, tangents)


@dataclass(frozen=True)
class Winners(Op[Windows]):
    """The values, and each winner's position in the plane or, more compactly, its tap."""

    takes_integers = True
    order: Order
    by_tap: bool = False
    split_ties: bool = False

    def results(self, problem: Windowed) -> tuple[Spec, ...]:
        return problem.pooled, indexing.keys(problem, self.by_tap)

    def plain(self, problem: Windowed, on: Placed, x: mx.array) -> Arrays:
        windows, beats = problem.windows, getattr(on, self.order.beats)
        # Axes that grow are folded last, out of row-major order, so positions must be compared.
        reordered = any(axis.out > axis.size for axis in windows.axes)

        def wins(earlier: State, later: State) -> mx.array:
            """Padding has position -1, and loses even to the worst value."""
            better = on.logical_or(beats(later[0], earlier[0]), on.not_equal(later[0], later[0]))
            return on.logical_or(better, on.less(earlier[1], 0))

        def first_best(a: State, b: State) -> State:
            takes_b = wins(a, b)
            if reordered:
                takes_b = on.where(on.less(a[1], b[1]), takes_b, on.logical_not(wins(b, a)))
            return tuple(on.where(takes_b, q, p) for p, q in zip(a, b, strict=True))

        state = (comparable(on, x), indexing.positions(problem, on))
        monoid = Monoid(on, first_best, (self.order.worst(x.dtype), -1))
        values, indices = fold_windows(windows, state, monoid)
        keys = indexing.to_taps(windows, on, indices) if self.by_tap else indices
        return on.astype(values, x.dtype), keys

    def scratch(self, problem: Windowed) -> float:
        return 3 * folded_copies(problem.windows)

    def job(self, problem: Windowed) -> WindowJob:
        dtype, counter = problem.dtype, counter_of(problem)
        value = dtype if mx.issubdtype(dtype, mx.integer) else mx.float32
        naming = "PoolByTap" if self.by_tap else "PoolByPosition"
        result = 3 if self.by_tap else 4 + 4 * len(problem.windows.axes)
        small = problem.windows.spanned <= _PACKED_TAPS // 4 and not problem.windows.whole
        if small and dtype in (mx.float16, mx.bfloat16):
            part = self.order.part("PoolPackedWinner", type_name(dtype), naming)
            reducer = Reducer(part, effort=Effort(7, 1, result + 8), most_taps=_PACKED_TAPS)
        else:
            part = self.order.part("PoolWinner", type_name(value), type_name(counter), naming)
            reducer = Reducer(part, 2 * max(value.size, counter.size), effort=Effort(1, 5, result))
        name = f"{self.order.name} {'winners' if self.by_tap else 'indices'}"
        return self.pose(WindowJob, name, problem, reducer)

    def vjp(self, call: Call[Windows], outputs: Arrays, cotangents: Arrays) -> Gradients:
        if self.split_ties:
            return Extreme(self.order, True).vjp(call, outputs, cotangents)
        # Passes would have to find the winners again, so only the densest windows repay them.
        windows = call.problem.windows
        dense = windows.overlaps_in_several_axes(_GRADIENT_SEPARATED_FROM[2])
        if call.has_kernels and dense and len(_gradient_passes(windows, call.problem.dtype)) > 1:
            return Extreme(self.order).vjp(call, outputs, cotangents)
        keys = call.on.stop_gradient(outputs[1])
        return call.apply(ToWinners(self.by_tap), cotangents[0], keys)

    def jvp(self, call: Call[Windows], tangents: Arrays) -> Arrays:
        if self.split_ties:
            return Extreme(self.order, True).jvp(call, tangents)
        _, indices = call.apply(Winners(self.order), call.fixed(0))
        return call.apply(Pick(), tangents[0], indices)


@dataclass(frozen=True)
class ToWinners(indexing.Route):
    """`Route` for keys that `Winners` found."""

    def job(self, problem: Windowed) -> WindowJob:
        job = super().job(problem)
        return replace(job, reducer=job.reducer._replace(ranked=True))

    def example(self, problem: Windowed, on: Placed, rng: np.random.Generator) -> Arrays:
        _, keys = Winners(GREATEST, self.by_tap).plain(problem, on, draw(problem.full, on, rng))
        return draw(problem.pooled, on, rng), keys


@dataclass(frozen=True)
class WinnersByAxis(Op[Windows]):
    """The values, and the taps of each of several passes.

    Its gradient costs the sum of the window's sides, where that of `Winners` costs their product.
    The innermost axis goes first, which keeps the first of equals in row-major order.
    """

    takes_integers = True
    order: Order

    def _passes(self, problem: Windowed) -> list[Windowed]:
        passes = _gradient_passes(problem.windows, problem.dtype)
        return [Problem(Winners(self.order, by_tap=True), each, problem.dtype) for each in passes]

    def results(self, problem: Windowed) -> tuple[Spec, ...]:
        return problem.pooled, *(indexing.keys(each, by_tap=True) for each in self._passes(problem))

    def plain(self, problem: Windowed, on: Placed, x: mx.array) -> Arrays:
        return self.steps(problem, on, plain_steps(on), x)

    def steps(self, problem: Windowed, on: Placed, run: Run, x: mx.array) -> Arrays:
        taps: list[mx.array] = []
        for each in self._passes(problem):
            x, *more = run(each, on.reshape(x, each.full.shape))
            taps += more
        return on.reshape(x, problem.pooled.shape), *taps

    def vjp(self, call: Call[Windows], outputs: Arrays, cotangents: Arrays) -> Arrays:
        problem, gradient = call.problem, cotangents[0]
        for number, each in reversed(list(enumerate(self._passes(problem)))):
            route = ToWinners(True, problem.sum_dtype if number else problem.dtype)
            taps = call.on.stop_gradient(outputs[1 + number])
            gradient = call.on.reshape(gradient, taps.shape)
            (gradient,) = call.apply(
                route, gradient, taps, windows=each.windows, dtype=gradient.dtype
            )
        return (call.on.reshape(gradient, problem.full.shape),)

    def jvp(self, call: Call[Windows], tangents: Arrays) -> Arrays:
        return Winners(self.order).jvp(call, tangents)


def _rereads_slices(windows: Windows) -> bool:
    """Whether adaptive windows share many of their slices, and each slice pools to very little."""
    first, *rest = windows.axes
    if not isinstance(first, Adaptive) or math.prod(windows.full_shape) < _TWO_LAUNCHES_FROM:
        return False
    reads = first.size + first.out - math.gcd(*first)
    return 2 * reads > 3 * first.size and math.prod(axis.size / axis.out for axis in rest) >= 8


def _routes_in_one_launch(windows: Windows, dtype: mx.Dtype) -> bool:
    """Whether a large job is faster by a march, or by both axes in one group, than in passes."""
    if math.prod(windows.full_shape) < _TWO_LAUNCHES_FROM:
        return False
    channels, axes = windows.channels, windows.axes
    if len(axes) == 2:
        # A group's memory holds few rows of many channels. Up to 15 by 15, a tap takes one byte.
        longest = 15 if channels < 16 else 9
        return all(axis.dilation == 1 and axis.taps <= longest for axis in axes)
    # The outer pass has wide loads in any layout, and is cheap if the inner one leaves little.
    narrow = dtype.size == 2 and channels % 2 and (channels > 4 or axes[-1].size % 2)
    left = math.prod(axis.out / axis.size for axis in axes[1:])
    most_dilation = 2 if left > _LITTLE_LEFT else 1
    return not narrow and all(axis.taps <= 3 and axis.dilation <= most_dilation for axis in axes)


def _gradient_passes(windows: Windows, dtype: mx.Dtype) -> list[Windows]:
    rank = len(windows.axes)
    dense = rank > 1 and windows.overlaps_in_several_axes(_GRADIENT_SEPARATED_FROM[rank])
    if not ((dense and not _routes_in_one_launch(windows, dtype)) or _rereads_slices(windows)):
        return [windows]
    inner, outer = windows.inner_then_outer()
    return [*_gradient_passes(inner, dtype), outer]
