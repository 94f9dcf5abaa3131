"""The choices that suit a job, best first, from the job's properties and the GPU's table.

Sizes only pick among a few choices for a given window, because every tile shape is a compilation.
"""

import math
from collections.abc import Iterator

from mlxpool.core.windows import Axis, ceil_div
from mlxpool.schedules.job import Job
from mlxpool.schedules.launch import Choice
from mlxpool.schedules.reduce import MOST_PARTS, adjacent_items
from mlxpool.schedules.tables import Table
from mlxpool.schedules.tiles import chunk_widths

Tile = tuple[int, int]

_NARROWEST_WIDE_LOAD = 8  # bytes; below it, staging through threadgroup memory is faster
_LONGEST_CHUNKED_STEP = 48  # bytes between neighbouring threads' loads
_SIMD_WIDTH = 32


def preferences(job: Job, table: Table) -> Iterator[Choice]:
    """Some may not apply to the job. The last, direct, always does."""
    if job.has_windows and not job.backward and _wants_teams(job, table):
        yield from reduce_choices(job, table)
    if job.sliding:
        yield from tile_choices(job, table)
    if job.task == "spread":
        if job.dhw[1].size > 2 * job.dhw[1].out:
            yield Choice("bands", 2 * table.threadgroup, _channel_width(job))
        yield Choice("gather", 2 * table.threadgroup, job.chunk, tile_w=4)
    yield Choice("direct", 2 * table.threadgroup)


def _channel_width(job: Job) -> int:
    return math.gcd(job.chunk, job.problem.channels)


def _overlap(axis: Axis) -> int:
    return ceil_div(axis.kernel, axis.stride)


def _wants_teams(job: Job, table: Table) -> bool:
    if not job.sliding:
        return True
    taps = job.problem.taps
    scarce = math.prod(job.target_shape) < table.busy_threads // 16
    return (taps > 64 and math.prod(map(_overlap, job.axes)) <= 4) or (taps >= 4096 and scarce)


def reduce_choices(job: Job, table: Table) -> Iterator[Choice]:
    problem, row = job.problem, job.dhw[2]
    width = _channel_width(job)
    aligned = row.size % job.chunk == 0 and row.taps % job.chunk == 0
    chunked = problem.channels == 1 and row.dilation == 1 and (aligned or row.taps >= 256)
    worth_staging = len(job.axes) == 1 or problem.taps >= 36
    if (
        width == 1
        and problem.channels < _SIMD_WIDTH
        and worth_staging
        and not (chunked and aligned)
    ):
        # The teams' totals take the rest of the table's threadgroup memory.
        yield Choice("reduce", table.threadgroup, tile_w=8, stage=table.stage * 7 // 8)

    width, threadgroup = job.chunk if chunked else width, 2 * table.threadgroup
    wide = width * problem.dtype.size >= _NARROWEST_WIDE_LOAD
    cells_per_load = width if chunked else 1
    items = math.prod(job.target_shape) * cells_per_load // width
    adjacent = adjacent_items(job, width)
    to_coalesce = min(_SIMD_WIDTH // adjacent, max(row.taps // cells_per_load // 4, 1))
    to_fill = min(ceil_div(table.busy_threads, items), problem.taps // cells_per_load // 16)
    lanes = max(to_coalesce, to_fill)
    team = min(1 << (lanes - 1).bit_length(), threadgroup // adjacent)
    # A second launch is worth it only when one would leave most of the GPU idle.
    parts = min(lanes // team // (2 if wide else 1), MOST_PARTS)
    # Loads in flight. Narrow ones need more; a SIMD group that streams a long row needs few.
    batch = 2 if chunked and team == _SIMD_WIDTH else 4 if wide or row.taps <= 4 else 8
    yield Choice("reduce", threadgroup, width, 1, batch, team=team, parts=max(parts, 1))


def tile_choices(job: Job, table: Table) -> Iterator[Choice]:
    width = _channel_width(job)
    if width * job.problem.dtype.size < _NARROWEST_WIDE_LOAD:
        yield from _chunked_choices(job, table)
        if job.problem.channels < 4 * _SIMD_WIDTH:
            tile = _fitted(job, _staged_tile(job), table)
            yield Choice("tiled", table.threadgroup, 1, *tile, table.stage)
    tile = _fitted(job, _vector_tile(job), table)
    lane_bytes = _state_bytes(job) * math.prod(tile)
    while width > 1 and width * lane_bytes > 4 * table.tile_registers:
        width //= 2
    yield Choice("vector", table.threadgroup, width, *tile)


def _state_bytes(job: Job) -> int:
    """Registers' worth for one result while it is computed, with what its tag or key adds."""
    if job.backward:
        return 16 if "key" in job.inputs and _is_dense(job) else 4
    return 12 if "tags" in job.outputs else job.value_dtype.size


def _is_dense(job: Job) -> bool:
    """Whether windows move cell by cell, so that reuse matters more than anything else."""
    return any(axis.stride == 1 < axis.kernel for axis in job.dhw[1:])


def _fitted(job: Job, tile: Tile, table: Table) -> Tile:
    """The nearest tile that the window and the GPU allow."""

    def length(axis: Axis, wanted: int) -> int:
        wanted = min(wanted, table.longest_tile)
        if job.backward:
            return max(wanted // axis.stride, 1) * axis.stride
        return 1 if axis.dilation > 1 else min(wanted, 64 // axis.stride + 1)

    _, height, width = job.dhw
    return length(height, tile[0]) if len(job.axes) > 1 else 1, length(width, tile[1])


def _vector_tile(job: Job) -> Tile:
    down, across = map(_overlap, job.dhw[1:])
    if not _is_dense(job) and max(down, across) <= 2:
        return (2, 1) if down > 1 else (1, min(across, 2))
    if min(down, across) == 1:
        length = 8 if max(down, across) > 4 else 4
        return (length, 1) if down > 1 else (1, length)
    if job.backward:
        return (2, 4) if "key" in job.inputs else (4, 2)
    if max(down, across) <= 3:
        return 4, 2
    # A plain maximum has the cheapest cells, so it gains from a larger tile only later.
    small = 9 if job.problem.reduction.kind == "max" else 5
    return (4, 4) if max(down, across) <= small or "tags" in job.outputs else (5, 5)


def _chunked_choices(job: Job, table: Table) -> Iterator[Choice]:
    problem, (_, height, width) = job.problem, job.dhw
    if job.backward and problem.channels > 1:
        return
    heavy = ("tags" in job.outputs or "key" in job.inputs) and height.kernel > 1
    if _overlap(height) > 2:
        rows = 8 if _overlap(height) > 5 and not heavy and not job.backward else 4
    else:
        rows = 2 if heavy else 1
    rows, _ = _fitted(job, (rows, 1), table)
    step = problem.channels * problem.dtype.size * (1 if job.backward else width.stride)
    for columns in (4, 2) if heavy and (_is_dense(job) or not job.backward) else (8, 4, 2, 1):
        widest = max(chunk_widths(job, columns))
        wide = widest * problem.dtype.size >= _NARROWEST_WIDE_LOAD
        if wide and columns * step <= _LONGEST_CHUNKED_STEP:
            yield Choice("tiled", table.threadgroup, widest, rows, columns)


def _staged_tile(job: Job) -> Tile:
    """Odd widths spread neighbouring threads over the banks of threadgroup memory."""
    _, height, width = job.dhw
    if len(job.axes) == 1:
        return 1, 10 if _overlap(width) > 4 and "tags" not in job.outputs else 6
    if job.backward or ("tags" in job.outputs and _is_dense(job)):
        return 4, 4
    if not _is_dense(job):
        return 3, 3
    if max(_overlap(height), _overlap(width)) <= 5:
        return min((7, 5), key=lambda rows: ceil_div(height.out, rows) * (rows + 2)), 5
    if job.problem.reduction.kind != "max":
        return 10, 5
    return (20, 2) if ceil_div(height.out, 20) * 20 <= 1.25 * height.out else (10, 4)
