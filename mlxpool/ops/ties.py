"""The derivatives of a maximum or minimum whose equal cells share the gradient."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxpool.core.examples import draw
from mlxpool.core.job import Effort, Part, Reducer, Spec, WindowJob, type_name
from mlxpool.core.problem import Arrays, Linear, Op, Run, Windowed, plain_steps
from mlxpool.core.streams import Placed
from mlxpool.core.windows.planes import Windows
from mlxpool.ops.orders import Order, comparable, counter_of
from mlxpool.ops.plain.folding import Monoid, State
from mlxpool.ops.plain.windows import fold_back, fold_windows, folded_copies


def _weighing(on: Placed, order: Order, weights: int) -> Monoid:
    """The best value, and the summed weights of the cells that have it."""

    def combine(a: State, b: State) -> State:
        top = getattr(on, order.best)(a[0], b[0])
        from_a, from_b = on.equal(a[0], top), on.equal(b[0], top)
        pairs = zip(a[1:], b[1:], strict=True)
        return (top, *(on.add(on.where(from_a, p, 0), on.where(from_b, q, 0)) for p, q in pairs))

    return Monoid(on, combine, (order.worst(mx.float32), *[0] * weights))


@dataclass(frozen=True)
class MeanOverTies(Linear[Windows]):
    """From a tangent and the pool's input, the tangent's mean over each window's best cells."""

    order: Order

    def operands(self, problem: Windowed) -> tuple[Spec, ...]:
        return problem.full, problem.full

    def plain(self, problem: Windowed, on: Placed, tangent: mx.array, x: mx.array) -> Arrays:
        weights = on.astype(tangent, problem.sum_dtype)
        state = (x, weights, on.ones_like(weights))
        top, total, ties = fold_windows(problem.windows, state, _weighing(on, self.order, 2))
        mean = on.where(on.isnan(top), top, on.divide(total, on.maximum(ties, 1)))
        return (on.astype(mean, x.dtype),)

    def scratch(self, problem: Windowed) -> float:
        return 5 * folded_copies(problem.windows)

    def transposed(self) -> Op[Windows]:
        return SpreadOverTies(self.order)


@dataclass(frozen=True)
class SpreadOverTies(Linear[Windows]):
    """From a cotangent and the pool's input, the gradient in equal shares for equal best cells."""

    backward = True
    order: Order

    def operands(self, problem: Windowed) -> tuple[Spec, ...]:
        return problem.pooled, problem.full

    def plain(self, problem: Windowed, on: Placed, gradient: mx.array, x: mx.array) -> Arrays:
        return self.steps(problem, on, plain_steps(on), gradient, x)

    def steps(
        self, problem: Windowed, on: Placed, run: Run, gradient: mx.array, x: mx.array
    ) -> Arrays:
        best, ties = run(problem.replace(op=_CountTies(self.order)), x)
        shares = on.divide(on.astype(gradient, problem.sum_dtype), ties)
        return run(problem.replace(op=_RouteToTies(self.order)), shares, best, x)

    def scratch(self, problem: Windowed) -> float:
        return 8 * folded_copies(problem.windows)

    def transposed(self) -> Op[Windows]:
        return MeanOverTies(self.order)


@dataclass(frozen=True)
class _CountTies(Op[Windows]):
    smooth_results = 1
    order: Order

    def results(self, problem: Windowed) -> tuple[Spec, ...]:
        return problem.pooled, problem.pooled._replace(dtype=counter_of(problem))

    def plain(self, problem: Windowed, on: Placed, x: mx.array) -> Arrays:
        state = (comparable(on, x), on.ones(x.shape, counter_of(problem)))
        best, ties = fold_windows(problem.windows, state, _weighing(on, self.order, 1))
        return on.astype(best, x.dtype), ties

    def job(self, problem: Windowed) -> WindowJob:
        counter = counter_of(problem)
        part = self.order.part("PoolTies", type_name(counter))
        reducer = Reducer(part, 2 * counter.size, effort=Effort(1, 6, 1))
        return self.pose(WindowJob, f"{self.order.name} ties", problem, reducer)


@dataclass(frozen=True)
class _RouteToTies(Op[Windows]):
    backward = True
    order: Order

    def operands(self, problem: Windowed) -> tuple[Spec, ...]:
        return problem.pooled._replace(dtype=problem.sum_dtype), problem.pooled, problem.full

    def plain(
        self, problem: Windowed, on: Placed, shares: mx.array, best: mx.array, x: mx.array
    ) -> Arrays:
        # No window's best is worse than a cell it holds, so a cell can only tie for the worst.
        state = (on.negative(comparable(on, best)), shares)
        worst, total = fold_back(problem.windows, state, _weighing(on, self.order, 1))
        tied = on.where(on.equal(worst, on.negative(comparable(on, x))), total, 0)
        return (on.astype(on.where(on.isnan(worst), worst, tied), problem.dtype),)

    def job(self, problem: Windowed) -> WindowJob:
        part = Part(f"PoolToTies<{type_name(problem.dtype)}>", ("reducers/routing",))
        reducer = Reducer(part, 8, effort=Effort(2, 4, 1))
        return self.pose(WindowJob, f"{self.order.name}-split spread", problem, reducer)

    def example(self, problem: Windowed, on: Placed, rng: np.random.Generator) -> Arrays:
        shares, _, x = (draw(spec, on, rng) for spec in self.operands(problem))
        return shares, _CountTies(self.order).plain(problem, on, x)[0], x
