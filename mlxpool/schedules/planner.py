"""Every schedule, and the order in which to try their choices on a job."""

from collections.abc import Iterator
from dataclasses import replace

from mlxpool.core.job import Job, WindowJob
from mlxpool.schedules.blur import BlurStrips
from mlxpool.schedules.cells import Cells
from mlxpool.schedules.chain import Chained
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.convolved import Convolved
from mlxpool.schedules.direct import Direct
from mlxpool.schedules.fractional import FractionalStrips
from mlxpool.schedules.gather import Bands, Gather
from mlxpool.schedules.reduce import Reduce, StagedReduce, Strips, wants_teams
from mlxpool.schedules.regions import RegionBins, RegionPatches, Transposition
from mlxpool.schedules.rows import RowVectors
from mlxpool.schedules.runs import ReduceRuns, SpreadRuns
from mlxpool.schedules.sweep import Sweeping
from mlxpool.schedules.tables import Table
from mlxpool.schedules.tiles import Chunked, Staged, Vector

SCHEDULES: tuple[type[Choice], ...] = (
    StagedReduce,
    Strips,
    Reduce,
    Chunked,
    Staged,
    Vector,
    Bands,
    Gather,
    Direct,
    Cells,
    ReduceRuns,
    SpreadRuns,
    BlurStrips,
    FractionalStrips,
    RegionBins,
    RegionPatches,
    Transposition,
    Sweeping,
    Chained,
    Convolved,
    RowVectors,
)
THREADGROUPS = (1, 32, 64, 128, 256, 512)


def preferences(job: Job, table: Table) -> list[Choice]:
    """Best first. Some may not apply to the job, but the simplest always does."""
    choices = list(_offers(job, table))
    if isinstance(job, WindowJob) and not wants_teams(job, table):
        choices.sort(key=lambda choice: choice.variant in ("reduce", "direct"))
    return choices


def _offers(job: Job, table: Table) -> Iterator[Choice]:
    for schedule in SCHEDULES:
        if isinstance(job, schedule.runs):
            yield from schedule.offers(job, table)


def variants(job: Job, table: Table) -> list[Choice]:
    """Each way of running the job, at its usual settings. The first is the default."""
    return [choice for choice in dict.fromkeys(preferences(job, table)) if choice.plan(job)]


def candidates(job: Job, table: Table, thorough: bool = False) -> list[Choice]:
    """The default at every threadgroup size and the other variants; if thorough, its neighbours."""
    default, *others = variants(job, table)
    choices = [default, *(replace(default, threadgroup=size) for size in THREADGROUPS), *others]
    if thorough:
        choices += default.neighbours()
    return [choice for choice in dict.fromkeys(choices) if choice.plan(job)]
