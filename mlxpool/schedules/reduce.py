"""Plans for the reduce variant. See metal/reduce.metal and metal/strips.metal."""

import math

from mlxpool.core.windows import ceil_div
from mlxpool.schedules.boxes import Box, Extent, Staging
from mlxpool.schedules.job import CHUNK_BYTES, Job
from mlxpool.schedules.launch import Builder, Choice, Launch

MOST_PARTS = 1024
_MOST_ADJACENT = 32
_FILES = ["policies", "views", "reduce"]


def _is_chunked(job: Job, choice: Choice) -> bool:
    """Whether wide loads run along the row, there being no channels to run across."""
    return job.problem.channels == 1 and choice.width > 1


def adjacent_items(job: Job, width: int) -> int:
    return min(max(job.problem.channels // width, 1), _MOST_ADJACENT)


def plan_reduce(job: Job, choice: Choice) -> list[Launch] | None:
    if job.backward or not job.has_windows:
        return None
    if choice.tile_h > 1 or choice.tile_w > 16 or choice.parts > MOST_PARTS:
        return None
    if choice.stage:
        if max(choice.width, choice.team, choice.parts) > 1 or choice.threadgroup % 32:
            return None
        return (_plan_strips if len(job.axes) > 1 else _plan_staged_rows)(job, choice)
    chunked = _is_chunked(job, choice)
    lanes = 1 if chunked else choice.width
    adjacent = min(adjacent_items(job, choice.width), choice.threadgroup // choice.team)
    if not adjacent or job.problem.channels % lanes or (chunked and job.dhw[2].dilation > 1):
        return None
    if choice.parts > 1 and choice.parts * math.prod(job.target_shape) > 2**24:
        return None

    builder = Builder(job, lanes, fixed_window=False)
    builder.define(CHUNKED=chunked, READ_WIDTH=choice.width)
    builder.define(BATCH=choice.tile_w)
    coalesced_by_channels = job.problem.channels * job.problem.dtype.size >= 64
    columns = ceil_div(job.dhw[2].taps, choice.width if chunked else 1)
    _arrange_lanes(builder, choice.team * choice.parts, columns, rows_first=coalesced_by_channels)
    if choice.parts == 1:
        return [_launch(builder, lanes, adjacent, choice.team, 1, choice.threadgroup)]

    partials = {"target": job.value_dtype}
    if "tags" in job.outputs:
        partials["tags"] = job.position_dtype
    builder.outputs, builder.output_shape = partials, (choice.parts, math.prod(job.target_shape))
    builder.define(PARTIAL=1)
    merger = Builder(job, lanes, fixed_window=False)
    merger.inputs = dict(zip(("source", "key"), partials.values(), strict=False))
    merger.define(MERGING=1, BATCH=1)
    merger.field("row_lanes", choice.parts)
    merging_team = min(ceil_div(choice.parts, 2), choice.threadgroup // adjacent)
    return [
        _launch(builder, lanes, adjacent, choice.team, choice.parts, choice.threadgroup),
        _launch(merger, lanes, adjacent, merging_team, 1, choice.threadgroup),
    ]


def _launch(
    builder: Builder, lanes: int, adjacent: int, team: int, parts: int, threadgroup: int
) -> Launch:
    job = builder.job
    builder.items([axis.out for axis in job.dhw])
    per_group = adjacent * (threadgroup // (adjacent * team))
    builder.divisor("by_adjacent", adjacent, fixed=not job.problem.channels_last)
    builder.divisor("by_team", team)
    builder.divisor("by_parts", parts, fixed=parts == 1)
    builder.field("items_per_group", per_group)
    groups = ceil_div(math.prod(job.target_shape) // lanes, per_group) * parts
    totals = _totals_bytes(job, lanes, threadgroup)
    return builder.launch("pool_reduce", _FILES, groups, threadgroup, totals)


def _extents(job: Job) -> list[Extent]:
    return [Extent(axis.out, axis.reach, lambda n: n) for axis in job.dhw]


def _plan_staged_rows(job: Job, choice: Choice) -> list[Launch] | None:
    staging = Staging(job, _extents(job), ["source"])
    box = staging.best_box(choice.stage, choice.threadgroup, one_turn=True)
    if box is None:
        return None
    builder = Builder(job, fixed_window=False, fixed_channels=True)
    staging.describe(builder, box)
    items = math.prod(box) * job.problem.channels
    team = max(min(choice.threadgroup // items, job.problem.taps // 8), 1)
    builder.define(BATCH=choice.tile_w)
    builder.divisor("by_adjacent", 1, fixed=True)
    builder.divisor("by_team", team)
    builder.divisor("by_columns", team)
    builder.field("row_lanes", 1, fixed=True)
    builder.field("target_offset", choice.stage // CHUNK_BYTES, fixed=True)
    shared = choice.stage + _totals_bytes(job, 1, choice.threadgroup)
    files = ["policies", "views", "staging", "reduce"]
    return [builder.launch("pool_reduce", files, staging.groups(box), choice.threadgroup, shared)]


def _plan_strips(job: Job, choice: Choice) -> list[Launch] | None:
    def strips_per_row(box: Box) -> int:
        return job.dhw[2].reach(box.w) * job.problem.channels

    def strip_bytes(box: Box) -> int:
        return box.samples * box.d * box.h * strips_per_row(box) * _state_bytes(job)

    staging = Staging(job, _extents(job), ["source"], strip_bytes)
    box = staging.best_box(choice.stage, choice.threadgroup)
    if box is None:
        return None
    builder = Builder(job, fixed_window=False, fixed_channels=True)
    staging.describe(builder, box)
    builder.divisor("by_columns", strips_per_row(box))
    files, groups = ["policies", "views", "staging", "strips"], staging.groups(box)
    return [builder.launch("pool_strips", files, groups, choice.threadgroup, choice.stage)]


def _arrange_lanes(builder: Builder, lanes: int, columns: int, rows_first: bool) -> None:
    """Lays a window's lanes out in rows and columns, using as many of them as it can."""
    rows = builder.job.dhw[1].taps

    def rank(across: int) -> tuple[int, int]:
        steps = ceil_div(columns, across) * ceil_div(rows, lanes // across)
        return steps, across if rows_first else -across

    small = [n for n in range(1, math.isqrt(lanes) + 1) if lanes % n == 0]
    across = min([*small, *(lanes // n for n in small)], key=rank)
    builder.divisor("by_columns", across)
    builder.field("row_lanes", lanes // across)


def _state_bytes(job: Job) -> int:
    """One lane of a state, allowing for the padding between its fields."""
    size = job.value_dtype.size
    return 2 * max(size, job.position_dtype.size) if "tags" in job.outputs else size


def _totals_bytes(job: Job, lanes: int, threadgroup: int) -> int:
    return _state_bytes(job) * lanes * max(threadgroup, 256)
