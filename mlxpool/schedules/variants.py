"""Turns a choice into a plan, if the choice can run the job."""

from mlxpool.schedules.elementwise import plan_bands, plan_direct, plan_gather
from mlxpool.schedules.job import CHUNK_BYTES, Job
from mlxpool.schedules.launch import Choice, Plan
from mlxpool.schedules.reduce import plan_reduce
from mlxpool.schedules.tiles import plan_tiles

# Apple's limits, which every GPU is held to.
MOST_SHARED_BYTES = 32 * 1024
MOST_THREADS = 1024

_PLANNERS = {
    "direct": plan_direct,
    "vector": plan_tiles,
    "tiled": plan_tiles,
    "reduce": plan_reduce,
    "gather": plan_gather,
    "bands": plan_bands,
}
VARIANTS = tuple(_PLANNERS)


def in_range(choice: Choice) -> bool:
    """Whether the choice makes sense for any job at all."""
    variant, threadgroup, width, tile_h, tile_w, stage, team, parts = choice
    return (
        variant in VARIANTS
        and all(type(number) is int for number in choice[1:])
        and 1 <= team <= threadgroup <= MOST_THREADS
        and width in (1, 2, 4, 8)
        and 1 <= min(tile_h, tile_w, parts) <= max(tile_h, tile_w, parts) <= 1024
        and 0 <= stage <= MOST_SHARED_BYTES
        and stage % CHUNK_BYTES == 0
    )


def build(job: Job, choice: Choice) -> Plan | None:
    if not in_range(choice) or choice.width > job.chunk:
        return None
    launches = _PLANNERS[choice.variant](job, choice)
    if launches is None or any(each.kernel.shared_bytes > MOST_SHARED_BYTES for each in launches):
        return None
    return Plan(choice, tuple(launches))
