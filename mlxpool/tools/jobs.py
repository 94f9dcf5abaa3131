"""Finds the jobs of any call, and runs it with chosen kernels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from mlxpool.api.explanation import problems_for
from mlxpool.core.derivatives import of_some
from mlxpool.core.job import Job
from mlxpool.core.problem import Problem
from mlxpool.runtime import backends
from mlxpool.runtime.gpu import GpuBackend, Selection
from mlxpool.runtime.plain import Backend
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.tables import Table


def listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, (tuple, list)) else [results]


class Application(NamedTuple):
    """A function with its operands. Of several results, the first is differentiated."""

    function: Callable[..., Any]
    operands: Sequence[mx.array]
    differentiated: tuple[int, ...] = (0,)

    def results(self) -> list[mx.array]:
        return listed(self.function(*self.operands))

    def trained(self, cotangent: mx.array) -> tuple[list[mx.array], list[mx.array]]:
        """The first result alone in a list, and the gradients."""
        varied = self.differentiated
        first = of_some(lambda *xs: listed(self.function(*xs))[:1], self.operands, varied)
        return mx.vjp(first, [self.operands[place] for place in varied], [cotangent])

    def outline(self) -> list[mx.array]:
        """Arrays of the results' shapes and types, for which nothing is compiled."""
        with backends.use_backend("mlx"):
            return self.results()

    def problems(self, table: Table, training: bool = False) -> list[Problem]:
        """Those that have a kernel."""
        call = partial(self.trained, self.outline()[0]) if training else self.results
        return [problem for problem in problems_for(table, call) if problem.op.job(problem)]

    def jobs(self, table: Table, training: bool = False) -> list[Job]:
        jobs = (problem.op.job(problem) for problem in self.problems(table, training))
        return list(dict.fromkeys(job for job in jobs if job))


@contextmanager
def dictating(
    backend: Backend, choices: Mapping[Job, Choice], others: Mapping[Job, Choice] | None = None
) -> Iterator[Backend]:
    """Pools strictly, with both sets of choices. Raises if a job of the first never came up."""
    unseen = set(choices)
    if isinstance(backend, GpuBackend):
        backend = backend.strict({**(others or {}), **choices})
        select = backend.selection

        def noting(problem: Problem, gpu: int) -> Selection:
            unseen.discard(problem.op.job(problem))
            return select(problem, gpu)

        backend.selection = noting  # type: ignore[assignment]
    with backends.using(backend):
        yield backend
    if unseen:
        raise RuntimeError(f"the {unseen.pop().task} kernel did not run")
