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
from mlxpool.fusion.graph.transforms import RESULTS, Transform
from mlxpool.fusion.patterns.base import FusedOp
from mlxpool.runtime.gpu import steps_of


def hosts(problem: Problem) -> bool:
    """Whether a problem is one job on floats, whose kernels take a load or a store, still free."""
    job = problem.op.job(problem) if problem.dtype in FLOATS else None
    if job is None or not any(job.frames) or job.load or job.store or job.reducer.detour:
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
        own = whole, job.writes[0][1]
        source, target = (
            (frame or spec).shape for frame, spec in zip(job.frames, own, strict=True)
        )
        assert self.load.streamed
        reads = (
            (name, self.load.streamed[1].spec(source)),
            *others,
            *([("twin", self.store.streamed[1].spec(target))] if self.store.streamed else []),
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

    def _pooled(self, pooling: Problem, run: Run, *arrays: mx.array) -> tuple[Arrays, Arrays]:
        """What passes through the store, and what is kept as it is."""
        results = run(pooling, *arrays)
        return results[:1], results[1:]

    def unfused(self, problem: Problem, run: Run, *arrays: mx.array) -> Arrays:
        pooling, job = self._pooling(problem)
        loaded = self._loaded(job, arrays)
        pooled, kept = self._pooled(pooling, run, loaded, *arrays[1 : len(job.reads)])
        twin = arrays[len(job.reads)] if self.store.streamed else None
        others = arrays[len(arrays) - len(self.store.others) :]
        shape = self.results(problem)[0].shape
        given = {name: x.reshape(shape) for name, x in zip(RESULTS, pooled, strict=False)}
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
        pooling, job = self._pooling(problem)
        own = self.pool.contents(pooling) if isinstance(self.pool, FusedOp) else [job.name]
        return [*before, *own, *after]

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
