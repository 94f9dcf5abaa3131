"""Any op of one job, with elementwise work as its load and its store."""

from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlxpool.core.formula import formulas
from mlxpool.core.formula.elementwise import FLOATS
from mlxpool.core.job import Buffers, Job, Spec, WindowJob
from mlxpool.core.problem import Arrays, Op, Problem, Run
from mlxpool.core.streams import Placed
from mlxpool.fusion.patterns.base import FusedOp
from mlxpool.fusion.patterns.transforms import RESULT, Transform
from mlxpool.runtime.gpu import steps_of


def hosts(problem: Problem) -> bool:
    """Whether a problem is one job on floats, whose kernels take a store that is still free."""
    job = problem.op.job(problem) if problem.dtype in FLOATS else None
    if job is None or job.frames[1] is None or job.load or job.store or job.reducer.detour:
        return False
    return {job.source, job.target} <= {*FLOATS} and steps_of(problem) == [problem]


@dataclass(frozen=True)
class Transformed(FusedOp):
    """The load gives the pool its first operand, and the store changes its first result.

    Both have the shapes of the job's frames. After the pool's operands come the store's streamed
    one, which is the twin, and then the others of the load and of the store.
    """

    pool: Op[Any]
    load: Transform
    store: Transform

    @property
    def batches(self) -> bool:  # type: ignore[override]
        return self.pool.batches

    @property
    def backward(self) -> bool:  # type: ignore[override]
        return self.pool.backward

    def _pooling(self, problem: Problem) -> tuple[Problem, Job]:
        pooling = problem.replace(op=self.pool)
        job = self.pool.job(pooling)
        assert job
        return pooling, job

    def _buffers(self, problem: Problem) -> tuple[Buffers, Buffers]:
        _, job = self._pooling(problem)
        (name, whole), *others = job.reads
        source, target = (frame.shape if frame else whole.shape for frame in job.frames)
        assert self.load.streamed
        reads = (
            (name, Spec(source, self.load.streamed[1])),
            *others,
            *([("twin", Spec(target, self.store.streamed[1]))] if self.store.streamed else []),
            *self.load.buffers("load", source),
            *self.store.buffers("store", target),
        )
        return reads, (("target", Spec(target, self.store.formula.dtype)), *job.writes[1:])

    def operands(self, problem: Problem) -> tuple[Spec, ...]:
        return tuple(spec for _, spec in self._buffers(problem)[0])

    def results(self, problem: Problem) -> tuple[Spec, ...]:
        return tuple(spec for _, spec in self._buffers(problem)[1])

    def _loaded(self, job: Job, arrays: Arrays) -> mx.array:
        others = arrays[len(job.reads) + bool(self.store.streamed) :][: len(self.load.others)]
        return self.load.evaluate(arrays[0], others).reshape(job.reads[0][1].shape)

    def unfused(self, problem: Problem, run: Run, *arrays: mx.array) -> Arrays:
        pooling, job = self._pooling(problem)
        pooled, *kept = run(pooling, self._loaded(job, arrays), *arrays[1 : len(job.reads)])
        twin = arrays[len(job.reads)] if self.store.streamed else None
        others = arrays[len(arrays) - len(self.store.others) :]
        given = {RESULT: pooled.reshape(self.results(problem)[0].shape)}
        return self.store.evaluate(twin, others, **given), *kept

    def job(self, problem: Problem) -> Job:
        (_, job), (reads, writes) = self._pooling(problem), self._buffers(problem)
        source, target = job.frames
        load, store = self.load.as_load(source), self.store.as_store(target, job.target)
        return replace(job, reads=reads, writes=writes, load=load, store=store)

    def for_training(self, problem: Problem) -> "Transformed":
        """The pool's own choice, such as keeping its winners, whose ties need every bit."""
        pool = self.pool.for_training(problem.replace(op=self.pool))
        if pool == self.pool or not hosts(problem.replace(op=pool)):
            return self
        load = self.load._replace(formula=formulas.precise(self.load.formula))
        trained = replace(self, pool=pool, load=load)
        job = trained.job(problem)
        return trained if load.is_identity or (job.load and load.can_load(job)) else self

    def contents(self, problem: Problem) -> list[str]:
        before, after = (formulas.steps([each.formula]) for each in (self.load, self.store))
        return [*before, self._pooling(problem)[1].name, *after]

    def inexact_types(self) -> set[mx.Dtype]:
        return formulas.inexact_types([self.load.formula, self.store.formula])

    def example(self, problem: Problem, on: Placed, rng: np.random.Generator) -> Arrays:
        (pooling, job), drawn = self._pooling(problem), super().example(problem, on, rng)
        with mx.stream(on.stream):
            # Only for windows are the gradients around a NaN or an infinity the same in every form.
            if job.backward and not isinstance(job, WindowJob):
                drawn = tuple(mx.nan_to_num(x, 0.5, 1, -1) for x in drawn)
                if not mx.isfinite(self._loaded(job, drawn)).all():  # as for a root or a logarithm
                    drawn = tuple(map(mx.abs, drawn))
            others = self.pool.example_beside(pooling, on, rng, self._loaded(job, drawn))
        return drawn[0], *others, *drawn[len(job.reads) :]
