"""Any op of one window kernel, with elementwise work as its load and its store."""

from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from mlxpool.core.formula import formulas
from mlxpool.core.formula.elementwise import FLOATS
from mlxpool.core.job import Spec, WindowJob
from mlxpool.core.problem import Arrays, Op, Problem, Run, draw
from mlxpool.core.streams import Placed
from mlxpool.fusion.patterns.base import FusedOp
from mlxpool.fusion.patterns.transforms import RESULT, Transform
from mlxpool.runtime.gpu import steps_of


def hosts(problem: Problem) -> bool:
    """Whether a problem is one window kernel on floats, whose load and store are free."""
    job = problem.op.job(problem) if problem.dtype in FLOATS else None
    if not isinstance(job, WindowJob) or job.load or job.store or job.reducer.detour:
        return False
    operands, target = problem.op.operands(problem), problem.op.results(problem)[0]
    is_plain = len(job.inputs) == len(operands) and not job.reducer.part.operands
    fits = (operands[0].dtype, target) == (job.source, (job.target_shape, job.target))
    return (
        is_plain
        and fits
        and {job.source, job.target} <= {*FLOATS}
        and steps_of(problem) == [problem]
    )


@dataclass(frozen=True)
class Transformed(FusedOp):
    """Operands are in the order of a `WindowJob`'s: the load's streamed one stands for the pool's
    first, and the store's is the twin. The store changes the pool's first result.
    """

    pool: Op
    load: Transform
    store: Transform

    def _pooling(self, problem: Problem) -> Problem:
        return problem.replace(op=self.pool)

    def operands(self, problem: Problem) -> tuple[Spec, ...]:
        assert self.load.streamed
        source, *keys = self.pool.operands(self._pooling(problem))
        target = self.results(problem)[0].shape
        return (
            Spec(source.shape, self.load.streamed[1]),
            *keys,
            *([Spec(target, self.store.streamed[1])] if self.store.streamed else []),
            *self.load.specs(source.shape),
            *self.store.specs(target),
        )

    def results(self, problem: Problem) -> tuple[Spec, ...]:
        target, *tags = self.pool.results(self._pooling(problem))
        return Spec(target.shape, self.store.formula.dtype), *tags

    def unfused(self, problem: Problem, run: Run, *arrays: mx.array) -> Arrays:
        pooling = self._pooling(problem)
        own = len(self.pool.operands(pooling))
        loading = own + bool(self.store.streamed)
        storing = loading + len(self.load.others)
        values = self.load.evaluate(arrays[0], arrays[loading:storing])
        pooled, *tags = run(pooling, values, *arrays[1:own])
        return self.store.evaluate(arrays[loading - 1], arrays[storing:], **{RESULT: pooled}), *tags

    def job(self, problem: Problem) -> WindowJob:
        pooling = self._pooling(problem)
        job, source = self.pool.job(pooling), self.operands(problem)[0]
        assert isinstance(job, WindowJob)
        return replace(
            job,
            source=source.dtype,
            target=self.store.formula.dtype,
            twin=self.store.streamed[1] if self.store.streamed else job.twin,
            load=self.load.as_load(job.windows, source.shape),
            store=self.store.as_store(job.windows, job.target_shape, job.target),
        )

    def for_training(self, problem: Problem) -> "Transformed":
        """The pool's own choice, such as keeping its winners, whose ties need every bit."""
        pool = self.pool.for_training(self._pooling(problem))
        if pool == self.pool or not hosts(problem.replace(op=pool)):
            return self
        load = self.load._replace(formula=formulas.precise(self.load.formula))
        return Transformed(pool, load, self.store)

    def contents(self, problem: Problem) -> list[str]:
        before, after = (formulas.steps([each.formula]) for each in (self.load, self.store))
        return [*before, self.job(problem).name, *after]

    def example(self, problem: Problem, on: Placed, rng: np.random.Generator) -> Arrays:
        _, *keys = self.pool.example(self._pooling(problem), on, rng)
        source, *rest = (draw(spec, on, rng) for spec in self.operands(problem))
        return source, *keys, *rest[len(keys) :]
