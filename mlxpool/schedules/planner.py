"""Every schedule, and the order in which to try their choices on a job."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, lru_cache
from itertools import chain, islice
from typing import Any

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
from mlxpool.schedules.tables import LARGE_JOB_BYTES, Table
from mlxpool.schedules.typical import typical
from mlxpool.schedules.windows.cells import Cells
from mlxpool.schedules.windows.direct import Direct
from mlxpool.schedules.windows.gather import Bands, Gather
from mlxpool.schedules.windows.reduce import Reduce, StagedReduce, wants_teams
from mlxpool.schedules.windows.scatter import Scatter
from mlxpool.schedules.windows.separable import Separable
from mlxpool.schedules.windows.stacked import Stacked
from mlxpool.schedules.windows.strips import Strips, WideStrips
from mlxpool.schedules.windows.tiles import Chunked, Staged, Vector

SCHEDULES: tuple[type[Choice], ...] = (
    StagedReduce,
    Strips,
    Reduce,
    WideStrips,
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
    Pulling,
    StagedPulling,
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
# The model's error hides a smaller gain than this, so the usual choice stays.
_LEAST_GAIN = 0.02
_RUNNERS_UP = 8  # how many of the model's best choices tuning also times


def _usual_choices(job: Job, table: Table) -> Iterator[Choice]:
    """Each schedule's offers, in the order that suits most jobs of the kind."""
    alone = type(job) is WindowJob and not wants_teams(job, table)
    kind: Any = type(job)
    schedules = _in_order(kind, alone, table.stages_tiles)
    return _within(job, table, (each.offers(job, table) for each in schedules if each.takes(job)))


@cache
def _in_order(kind: type[Job], alone: bool, stages_tiles: bool) -> list[type[Choice]]:
    def rank(schedule: type[Choice]) -> tuple[bool, bool]:
        is_last_resort = alone and schedule.variant in ("reduce", "stacked", "direct")
        return issubclass(schedule, Staged) and not stages_tiles, is_last_resort

    return sorted((each for each in SCHEDULES if each.job_type is kind), key=rank)


def preferences(job: Job, table: Table) -> Iterable[Choice]:
    """Best first. Some may not apply to the job, but the simplest always does."""
    if type(job) is not WindowJob or sum(cost.traffic(job)) < LARGE_JOB_BYTES:
        return _usual_choices(job, table)
    return chain(_ranked(typical(job), table), _usual_choices(job, table))


@lru_cache(maxsize=256)
def _ranked(job: WindowJob, table: Table) -> list[Choice]:
    usual = list(_usual_choices(job, table))
    first = next(choice for choice in usual if choice.plan(job))
    to_beat = nanoseconds(first, job, table) * (1 - _LEAST_GAIN)
    if to_beat <= cost.touched_bytes(job) / table.rates.memory_bytes + table.rates.launch:
        return usual
    offers = (each.alternatives(job, table) for each in SCHEDULES if each.takes(job))
    times = {each: nanoseconds(each, job, table) for each in (*usual, *_within(job, table, offers))}
    ranked = sorted(times, key={**times, first: to_beat}.__getitem__)
    return sorted(ranked, key=lambda choice: isinstance(choice, Staged) and not table.stages_tiles)


def _within(job: Job, table: Table, offers: Iterable[Iterable[Choice]]) -> Iterator[Choice]:
    return filter(None, (choice.within(job, table) for choices in offers for choice in choices))


def nanoseconds(choice: Choice, job: WindowJob, table: Table) -> float:
    work = choice.work(job)
    if work is None:
        return math.inf
    return choice.caution * cost.nanoseconds(work, choice.threadgroup, table.rates)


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
        choices += [*default.neighbours(), *islice(preferences(job, table), _RUNNERS_UP)]
    return [choice for choice in dict.fromkeys(choices) if choice.plan(job)]
