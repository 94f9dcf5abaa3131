"""Every schedule, and the order in which to try their choices on a job."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from mlxpool.core.job import Job, WindowJob
from mlxpool.schedules import cost
from mlxpool.schedules.blur import BlurStrips
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.fractional import FractionalStrips
from mlxpool.schedules.fused.chain import Chained
from mlxpool.schedules.fused.convolved import Convolved
from mlxpool.schedules.fused.rows import RowVectors
from mlxpool.schedules.fused.sweep import Sweeping
from mlxpool.schedules.points.gradient import FixedPoint, SortedBins
from mlxpool.schedules.points.sample import PointTeams, SamplePoints
from mlxpool.schedules.regions import RegionBins, RegionPatches, Transposition
from mlxpool.schedules.resizing.passes import ResizePasses
from mlxpool.schedules.resizing.pull import Pulling, StagedPulling
from mlxpool.schedules.resizing.push import Pushing
from mlxpool.schedules.runs import ReduceRuns, SortedRuns, SpreadRuns
from mlxpool.schedules.tables import Table
from mlxpool.schedules.windows.cells import Cells
from mlxpool.schedules.windows.direct import Direct
from mlxpool.schedules.windows.gather import Bands, Gather
from mlxpool.schedules.windows.reduce import Reduce, StagedReduce, Strips, wants_teams
from mlxpool.schedules.windows.scatter import Scatter
from mlxpool.schedules.windows.separable import Separable
from mlxpool.schedules.windows.stacked import Stacked
from mlxpool.schedules.windows.tiles import Chunked, Staged, Vector

SCHEDULES: tuple[type[Choice], ...] = (
    StagedReduce,
    Strips,
    Reduce,
    Chunked,
    Staged,
    Vector,
    Separable,
    Scatter,
    Bands,
    Gather,
    Stacked,
    Direct,
    Cells,
    ReduceRuns,
    SortedRuns,
    SpreadRuns,
    BlurStrips,
    FractionalStrips,
    StagedPulling,
    Pulling,
    Pushing,
    ResizePasses,
    RegionBins,
    RegionPatches,
    Transposition,
    SamplePoints,
    PointTeams,
    FixedPoint,
    SortedBins,
    Sweeping,
    Chained,
    Convolved,
    RowVectors,
)
THREADGROUPS = (1, 32, 64, 128, 256, 512)
# Below it the launch takes longer than the kernel, so weighing choices would not pay.
_WEIGHED_FROM_BYTES = 2**24
# The model's error hides a smaller gain than this, so the usual choice stays.
_LEAST_GAIN = 0.02
_RUNNERS_UP = 8  # how many of the model's best choices tuning also times


def usual_choices(job: Job, table: Table) -> list[Choice]:
    """Each schedule's offers, in the order that suits most jobs of the kind."""
    usual = _within(job, table, (schedule.offers(job, table) for schedule in _schedules(job)))
    if type(job) is WindowJob and not wants_teams(job, table):
        usual.sort(key=lambda choice: choice.variant in ("reduce", "stacked", "direct"))
    return _wanted_first(usual, table)


def _wanted_first(choices: list[Choice], table: Table) -> list[Choice]:
    if table.stages_tiles:
        return choices
    return sorted(choices, key=lambda choice: isinstance(choice, Staged | StagedPulling))


def preferences(job: Job, table: Table) -> list[Choice]:
    """Best first. Some may not apply to the job, but the simplest always does."""
    usual = usual_choices(job, table)
    if type(job) is not WindowJob or sum(cost.traffic(job)) < _WEIGHED_FROM_BYTES:
        return usual
    first = next(choice for choice in usual if choice.plan(job))
    to_beat = nanoseconds(first, job, table) * (1 - _LEAST_GAIN)
    if to_beat <= cost.touched_bytes(job) / table.rates.memory_bytes + table.rates.launch:
        return usual
    others = _within(job, table, (each.alternatives(job, table) for each in _schedules(job)))
    times = {choice: nanoseconds(choice, job, table) for choice in (*usual, *others)}
    return _wanted_first(sorted(times, key={**times, first: to_beat}.__getitem__), table)


def _within(job: Job, table: Table, offers: Iterable[Iterable[Choice]]) -> list[Choice]:
    fitted = (choice.within(job, table) for choices in offers for choice in choices)
    return [choice for choice in fitted if choice]


def nanoseconds(choice: Choice, job: WindowJob, table: Table) -> float:
    work = choice.work(job)
    if work is None:
        return math.inf
    return choice.caution * cost.nanoseconds(work, choice.threadgroup, table.rates)


def _schedules(job: Job) -> Iterator[type[Choice]]:
    return (schedule for schedule in SCHEDULES if schedule.takes(job))


def variants(job: Job, table: Table) -> list[Choice]:
    """The best choice of each schedule that can run the job. The first is the default."""
    best: dict[str, Choice] = {}
    for choice in preferences(job, table):
        if choice.name not in best and choice.plan(job):
            best[choice.name] = choice
    return list(best.values())


def candidates(job: Job, table: Table, thorough: bool = False) -> list[Choice]:
    """The default at every threadgroup size and the other variants; if thorough, many more."""
    default, *others = variants(job, table)
    choices = [default, *(replace(default, threadgroup=size) for size in THREADGROUPS), *others]
    if thorough:
        choices += [*default.neighbours(), *preferences(job, table)[:_RUNNERS_UP]]
    return [choice for choice in dict.fromkeys(choices) if choice.plan(job)]
