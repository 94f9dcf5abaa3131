"""The tiles that suit a job. Sizes pick among only a few, since each is a compilation."""

from collections.abc import Iterator

from mlxpool.core.axes import Sliding, ceil_div
from mlxpool.core.job import WindowJob
from mlxpool.schedules.tables import Table

Tile = tuple[int, int]


def register_bytes(job: WindowJob) -> int:
    """Registers' worth for one result while it is computed, with what its tag or key adds."""
    if job.backward:
        return 16 if job.keyed and _is_dense(job) else 4
    return 12 if job.keyed else job.reducer.state_bytes


def vector(job: WindowJob, table: Table) -> Tile:
    return _fitted(job, _vector(job), table)


def staged(job: WindowJob, table: Table) -> Tile:
    return _fitted(job, _staged(job), table)


def chunked(job: WindowJob, table: Table) -> Iterator[Tile]:
    height = job.sliding_dhw[1]
    heavy = job.keyed and height.kernel > 1
    if height.overlap > 2:
        rows = 8 if height.overlap > 5 and not heavy and not job.backward else 4
    else:
        rows = 2 if heavy else 1
    rows, _ = _fitted(job, (rows, 1), table)
    for columns in (4, 2) if heavy and (_is_dense(job) or not job.backward) else (8, 4, 2, 1):
        yield rows, columns


def _is_dense(job: WindowJob) -> bool:
    """Whether windows move cell by cell, so that reuse matters more than anything else."""
    return any(axis.stride == 1 < axis.kernel for axis in job.sliding_dhw[1:])


def _fitted(job: WindowJob, tile: Tile, table: Table) -> Tile:
    """The nearest tile that the window and the GPU allow."""

    def length(axis: Sliding, wanted: int) -> int:
        wanted = min(wanted, table.longest_tile)
        if job.backward:
            return max(wanted // axis.stride, 1) * axis.stride
        return 1 if axis.dilation > 1 else min(wanted, 64 // axis.stride + 1)

    _, height, width = job.sliding_dhw
    return length(height, tile[0]) if len(job.axes) > 1 else 1, length(width, tile[1])


def _vector(job: WindowJob) -> Tile:
    down, across = (axis.overlap for axis in job.dhw[1:])
    if not _is_dense(job) and max(down, across) <= 2:
        return (2, 1) if down > 1 else (1, min(across, 2))
    if min(down, across) == 1:
        length = 8 if max(down, across) > 4 else 4
        return (length, 1) if down > 1 else (1, length)
    if job.backward:
        return (2, 4) if job.keyed else (4, 2)
    if max(down, across) <= 3:
        return 4, 2
    # A plain maximum has the cheapest cells, so it gains from a larger tile only later.
    small = 9 if job.reducer.idempotent else 5
    return (4, 4) if max(down, across) <= small or job.keyed else (5, 5)


def _staged(job: WindowJob) -> Tile:
    """Odd widths spread neighbouring threads over the banks of threadgroup memory."""
    _, height, width = job.dhw
    if len(job.axes) == 1:
        return 1, 10 if width.overlap > 4 and job.tags is None else 6
    if job.backward or (job.keyed and _is_dense(job)):
        return 4, 4
    if not _is_dense(job):
        return 3, 3
    if max(height.overlap, width.overlap) <= 5:
        return min((7, 5), key=lambda rows: ceil_div(height.out, rows) * (rows + 2)), 5
    if not job.reducer.idempotent:
        return 10, 5
    return (20, 2) if ceil_div(height.out, 20) * 20 <= 1.25 * height.out else (10, 4)
