"""The choices worth timing for a job."""

from collections.abc import Iterator

from mlxpool.schedules.defaults import preferences, reduce_choices
from mlxpool.schedules.job import Job
from mlxpool.schedules.launch import Choice
from mlxpool.schedules.tables import Table
from mlxpool.schedules.variants import build

THREADGROUPS = (1, 32, 64, 128, 256, 512)


def variants(job: Job, table: Table) -> list[Choice]:
    """Each way of running the job, at its usual settings. The first is the default."""
    choices = list(preferences(job, table))
    if not job.backward and job.problem.taps >= 16:
        choices[-1:-1] = reduce_choices(job, table)
    return [choice for choice in dict.fromkeys(choices) if build(job, choice)]


def candidates(job: Job, table: Table, thorough: bool = False) -> list[Choice]:
    """The default at every threadgroup size and the other variants; if thorough, its neighbours."""
    default, *others = variants(job, table)
    choices = [default, *(default._replace(threadgroup=size) for size in THREADGROUPS), *others]
    if thorough:
        choices += _neighbours(default)
    return [choice for choice in dict.fromkeys(choices) if build(job, choice)]


def _neighbours(choice: Choice) -> Iterator[Choice]:
    fields = {
        "reduce": ("team", "parts", "tile_w"),
        "gather": ("tile_w",),
        "direct": (),
        "bands": (),
    }
    for field in ("width", "stage", *fields.get(choice.variant, ("tile_h", "tile_w"))):
        value = getattr(choice, field)
        for other in (value // 2, value * 2):
            yield choice._replace(**{field: other})
