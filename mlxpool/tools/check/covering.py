"""Picks few cases that still bring every two traits together, since each kernel must compile."""

import heapq
from collections.abc import Hashable
from functools import cache

from mlxpool.core.job import Job, WindowJob
from mlxpool.schedules.tables import Table
from mlxpool.tools.check.cases import Case, all_cases, variant_name
from mlxpool.tools.check.windows import PoolSpecimen


def _reducer_traits(job: Job) -> list[Hashable]:
    """Apart, so that max and min, which share their structs, need not meet in each of them."""
    if not isinstance(job, WindowJob):
        return [job.task]
    part = job.reducer.part
    return [(job.task, part.struct.partition("<")[0]), part.files]


def _pairs(case: Case) -> set[Hashable]:
    specimen = case.specimen
    pairs: set[Hashable] = {(specimen.op, case.dtype_name), (specimen.op, specimen.layout)}
    traits: list[Hashable] = [case.dtype_name if "float" in case.dtype_name else "integer"]
    if isinstance(specimen, PoolSpecimen):
        window = specimen.pool.window
        pairs |= {window, (specimen.op, window.kind), specimen.pool.function_name}
        if not case.kernels:  # nothing to compile, so more cases cost little
            pairs |= {(specimen.op, window), (window, specimen.layout), (window, case.dtype_name)}
        edges = [name for name in ("padding", "dilation", "ceil_mode") if name in window.options]
        traits += [specimen.layout, len(window.spatial), window.kind, *edges]
    else:
        pairs.add(specimen if case.kernels else (specimen, case.dtype_name))
    for job, choice in case.kernels:
        kernel = (variant_name(choice), getattr(job, "backward", False))
        if isinstance(specimen, PoolSpecimen):
            pairs |= {(kernel, trait) for trait in _reducer_traits(job)}
            pairs.add((kernel, job.task, specimen.layout))
        else:
            pairs.add((kernel, job.task, specimen))
        pairs |= {(kernel, trait) for trait in traits}
    return pairs


@cache
def covering_cases(table: Table | None) -> list[Case]:
    """Greedy: again and again, the case with the most new pairs for each kernel it compiles."""
    cases = list(all_cases(table))
    pairs, covered, chosen = list(map(_pairs, cases)), set[Hashable](), []

    def rank(place: int) -> tuple[float, int]:
        return -len(pairs[place] - covered) / (1 + len(cases[place].kernels)), place

    # A case's worth only falls, so one that still leads when looked at again is the best.
    queue = sorted(map(rank, range(len(cases))))
    while queue:
        worth, place = known = heapq.heappop(queue)
        if (now := rank(place)) != known:
            heapq.heappush(queue, now)
        elif worth:
            chosen.append(place)
            covered |= pairs[place]
    return [cases[place] for place in sorted(chosen)]
