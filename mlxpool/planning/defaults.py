"""The choices that suit a job, best first, from the job's properties and the GPU's table."""

import math
from collections.abc import Iterator

from mlxpool.planning.job import Job
from mlxpool.planning.launch import Choice
from mlxpool.planning.reduce import adjacent_items
from mlxpool.planning.tables import Table
from mlxpool.planning.tiles import chunk_widths
from mlxpool.window import Axis, ceil_div


def preferences(job: Job, table: Table) -> Iterator[Choice]:
    """Some may not apply to the job. The last, direct, always does."""
    if job.task != "unpool":
        if not job.backward and _wants_teams(job, table):
            yield from reduce_choices(job, table)
        if job.sliding:
            yield from tile_choices(job, table)
        if job.backward:
            yield Choice("gather", table.threadgroup, job.chunk)
    yield Choice("direct", table.threadgroup)


def channel_width(job: Job) -> int:
    return math.gcd(job.chunk, job.problem.channels)


def _wants_teams(job: Job, table: Table) -> bool:
    if not job.sliding:
        return True
    taps = job.problem.taps
    overlap = math.prod(ceil_div(axis.kernel, axis.stride) for axis in job.axes if axis.out > 1)
    return taps >= 64 and overlap <= 4


def reduce_choices(job: Job, table: Table) -> Iterator[Choice]:
    problem, row = job.problem, job.dhw[2]
    width = channel_width(job)
    if problem.channels == 1:
        aligned = row.size % job.chunk == 0 and row.taps % job.chunk == 0
        if row.dilation == 1 and (aligned or row.taps >= 32 * job.chunk):
            width = job.chunk
    if width == 1 and problem.channels < 32:
        yield Choice("reduce", table.threadgroup, stage=table.stage)
    chunked = problem.channels == 1 and width > 1
    loads = problem.taps // (width if chunked else 1)
    items = math.prod(job.target_shape) // (1 if chunked else width)
    adjacent = adjacent_items(job, width)
    to_coalesce = min(32 // adjacent, max(loads // 4, 1))
    lanes = max(min(ceil_div(table.busy_threads, items), loads // 16), to_coalesce)
    team = min(1 << (lanes - 1).bit_length(), table.threadgroup // adjacent)
    yield Choice("reduce", table.threadgroup, width, team=team, parts=min(max(lanes // team, 1), 1024))


def _tile_length(job: Job, axis: Axis, table: Table) -> int:
    overlap = ceil_div(axis.kernel, axis.stride)
    if job.backward:
        return axis.stride * (1 if axis.stride > 1 else min(overlap, 4))
    if axis.dilation > 1 or overlap == 1:
        return 1
    return 2 if axis.stride > 1 else 4


def tile_choices(job: Job, table: Table) -> Iterator[Choice]:
    _, height, width = job.dhw
    tile_h, tile_w = _tile_length(job, height, table), _tile_length(job, width, table)
    lanes = channel_width(job)
    if lanes * job.problem.dtype.size < 8:
        for columns in (8, 4, 2):
            widths = chunk_widths(job, columns)
            if max(widths) * job.problem.dtype.size >= 8:
                yield Choice("tiled", table.threadgroup, max(widths), tile_h, columns)
        yield Choice("tiled", table.threadgroup, 1, tile_h, tile_w, table.stage)
    yield Choice("vector", table.threadgroup, lanes, tile_h, tile_w)
