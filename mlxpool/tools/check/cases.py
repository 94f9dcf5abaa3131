"""A case is a specimen in one type, with a choice for each of its kernels."""

from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.job import Job
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.planner import variants
from mlxpool.schedules.tables import Table
from mlxpool.tools.check.specimen import Specimen
from mlxpool.tools.check.specimens import all_specimens


def variant_name(choice: Choice) -> str:
    """Tells apart the forms of a schedule that run different code."""
    return f"{choice.name} in parts" if getattr(choice, "parts", 1) > 1 else choice.name


class Case(NamedTuple):
    specimen: Specimen
    dtype_name: str
    kernels: tuple[tuple[Job, Choice], ...] = ()

    @property
    def dtype(self) -> mx.Dtype:
        return getattr(mx, self.dtype_name)

    def __str__(self) -> str:
        specimen = self.specimen
        kernels = [f"{job.task}: {variant_name(choice)}" for job, choice in self.kernels]
        return ", ".join([specimen.op, specimen.label, self.dtype_name, specimen.layout, *kernels])


def all_cases(table: Table | None) -> Iterator[Case]:
    """With no table, cases dictate no kernel."""
    for specimen in all_specimens():
        for dtype_name in specimen.dtypes:
            case = Case(specimen, dtype_name)
            yield from _with_each_variant(case, table) if table else [case]


def _with_each_variant(case: Case, table: Table) -> Iterator[Case]:
    application = case.specimen.sketched(case.dtype)
    jobs = application.jobs(table)
    if application.differentiated:
        jobs += application.jobs(table, training=True)
    by_job = {job: _one_of_each(variants(job, table)) for job in jobs}
    for turn in range(max(map(len, by_job.values()), default=1)):
        kernels = ((job, choices[turn % len(choices)]) for job, choices in by_job.items())
        yield case._replace(kernels=tuple(kernels))


def _one_of_each(choices: list[Choice]) -> list[Choice]:
    """The best of those that share a name."""
    firsts: dict[str, Choice] = {}
    for choice in choices:
        firsts.setdefault(variant_name(choice), choice)
    return list(firsts.values())
