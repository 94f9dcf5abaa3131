"""Two pools of one array over the same windows, whose results a store makes one value of."""

from dataclasses import dataclass, replace
from operator import add
from typing import Any

import mlx.core as mx

from mlxpool.core.job import Effort, Job, Part, Reducer
from mlxpool.core.problem import Arrays, Op, Problem, Run
from mlxpool.fusion.patterns.transformed import Transformed


@dataclass(frozen=True)
class Paired(Transformed):
    """The pool is a maximum or a minimum. Its partner is another, or an average."""

    partner: Op[Any]

    def _pooling(self, problem: Problem) -> tuple[Problem, Job]:
        pooling, job = super()._pooling(problem)
        other = self.partner.job(problem.replace(op=self.partner))
        assert other
        name, reducer = f"{job.name} and {other.name}", _pair(job.reducer, other.reducer)
        return pooling, replace(job, name=name, reducer=reducer)

    def _pooled(self, pooling: Problem, run: Run, *arrays: mx.array) -> tuple[Arrays, Arrays]:
        return (*run(pooling, *arrays), *run(pooling.replace(op=self.partner), *arrays)), ()

    def for_training(self, problem: Problem) -> "Paired":
        """A kernel has one tag for each result, so the gradient finds the winners again."""
        return self


def _pair(first: Reducer, second: Reducer) -> Reducer:
    parts = {"first": first.part, "second": second.part}
    part = Part(
        f"PoolPair<{first.part.struct}, {second.part.struct}>",
        (*first.part.files, *second.part.files, "reducers/pair"),
        fields=tuple((f"{role}.{name}", n) for role, x in parts.items() for name, n in x.fields),
    )
    return Reducer(
        part,
        2 * max(first.state_bytes, second.state_bytes),
        idempotent=first.idempotent and second.idempotent,
        effort=Effort(*map(add, first.effort, second.effort)),
    )
