"""Picks few trials that still bring every two traits together, since each kernel must compile."""

import heapq
from collections.abc import Hashable
from functools import cache

from mlxpool.core.job import Job, WindowJob
from mlxpool.schedules.tables import Table
from mlxpool.tools.cases.record import FLOATS
from mlxpool.tools.check.trials import Trial, all_trials, variant_name


def _reducer_traits(job: Job) -> list[Hashable]:
    """Apart, so that max and min, which share their structs, need not meet in each of them."""
    if not isinstance(job, WindowJob):
        return [job.task]
    part = job.reducer.part
    return [(job.task, part.struct.partition("<")[0]), part.files]


def _pairs(trial: Trial) -> set[Hashable]:
    case, dtype, op = trial.case, trial.dtype_name, (trial.record.name, trial.gradient)
    pairs: set[Hashable] = {case.function, (*sorted(case.operands[0].shape),)}  # in either layout
    if trial.gradient == (trial.record.differentiable and dtype in FLOATS):
        pairs |= {(op, dtype), (op, case.layout), None if case.traits else case}
        pairs |= {(op, name, dtype in FLOATS) for name in case.settings}
    if not trial.kernels:  # nothing to compile, so more trials cost little
        pairs |= {(op, str(case)), (op, dtype, None if case.traits else case)}
    for job, choice in trial.kernels:
        kernel = (variant_name(choice), getattr(job, "backward", False))
        traits = [*case.traits, *_reducer_traits(job), (job.task, case.layout)]
        pairs |= {(kernel, trait) for trait in (traits if case.traits else [(job.task, case)])}
        pairs.add((kernel, dtype if dtype in FLOATS else "integer"))
    return pairs


@cache
def covering_trials(table: Table | None) -> list[Trial]:
    """Greedy: again and again, the trial with the most new pairs for each kernel it compiles."""
    trials = list(all_trials(table))
    pairs, covered, chosen = list(map(_pairs, trials)), set[Hashable](), []

    def rank(place: int) -> tuple[float, int]:
        return -len(pairs[place] - covered) / (1 + len(trials[place].kernels)), place

    # A trial's worth only falls, so one that still leads when looked at again is the best.
    queue = sorted(map(rank, range(len(trials))))
    while queue:
        worth, place = known = heapq.heappop(queue)
        if (now := rank(place)) != known:
            heapq.heappush(queue, now)
        elif worth:
            chosen.append(place)
            covered |= pairs[place]
    return [trials[place] for place in sorted(chosen)]
