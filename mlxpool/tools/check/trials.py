"""A trial is a case in one type, with a choice for each of its kernels."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.job import Job
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.planner import variants
from mlxpool.schedules.tables import Table
from mlxpool.tools.cases import ALL_RECORDS
from mlxpool.tools.cases.record import FLOATS, Case, Record
from mlxpool.tools.jobs import Application


def variant_name(choice: Choice) -> str:
    """Tells apart the forms of a schedule that run different code."""
    return f"{choice.name} in parts" if getattr(choice, "parts", 1) > 1 else choice.name


class Trial(NamedTuple):
    record: Record
    case: Case
    dtype_name: str
    gradient: bool
    kernels: tuple[tuple[Job, Choice], ...] = ()

    def applied(self) -> Application:
        return self.case.applied(getattr(mx, self.dtype_name))

    def __str__(self) -> str:
        op = self.record.name + " gradient" * self.gradient
        kernels = [f"{job.task}: {variant_name(choice)}" for job, choice in self.kernels]
        return ", ".join([op, str(self.case), self.dtype_name, self.case.layout, *kernels])


def all_trials(table: Table | None) -> Iterator[Trial]:
    """With no table, trials dictate no kernel."""
    for record in ALL_RECORDS.values():
        for case, dtype_name in product([*record.grid()] or record.examples, record.dtypes):
            trial = Trial(record, case, dtype_name, record.differentiable and dtype_name in FLOATS)
            yield from _with_each_variant(trial, table) if table else [trial]


def _with_each_variant(trial: Trial, table: Table) -> Iterator[Trial]:
    def choices(training: bool) -> dict[Job, list[Choice]]:
        jobs = trial.applied().jobs(table, training)
        return {job: _one_of_each(variants(job, table)) for job in jobs}

    forward = choices(training=False)
    yield from _in_turns(trial._replace(gradient=False), forward)
    if trial.gradient:
        yield from _in_turns(trial, forward | choices(training=True))


def _in_turns(trial: Trial, by_job: dict[Job, list[Choice]]) -> Iterator[Trial]:
    for turn in range(max(map(len, by_job.values()), default=1)):
        kernels = ((job, choices[turn % len(choices)]) for job, choices in by_job.items())
        yield trial._replace(kernels=tuple(kernels))


def _one_of_each(choices: list[Choice]) -> list[Choice]:
    """The best of those that share a name."""
    firsts: dict[str, Choice] = {}
    for choice in choices:
        firsts.setdefault(variant_name(choice), choice)
    return list(firsts.values())
