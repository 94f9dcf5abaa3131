"""The tiles that suit a job. Sizes pick among only a few, since each is a compilation."""

from collections.abc import Iterator

from mlxpool.core.job import WindowJob
from mlxpool.core.windows.axes import Sliding, ceil_div, evenly
from mlxpool.schedules.tables import SHORTEST_DIRECT_ROW, Table

Sides = tuple[int, int]

_MARCHES = (4, 16)  # slices
_MOST_UNSHARED_CELLS = 128
_COSTLY_READ = 4  # instructions


def register_bytes(job: WindowJob) -> int:
    """Registers' worth for one result while it is computed, with what its tag or key adds."""
    if job.backward:
        return 16 if job.keyed and _is_dense(job) else 4
    return 12 if job.keyed else job.reducer.state_bytes


def vector(job: WindowJob, table: Table) -> Sides:
    return _fitted(job, _vector(job), table)


def staged(job: WindowJob, table: Table) -> Sides:
    return _fitted(job, _staged(job), table)


def chunked(job: WindowJob, table: Table) -> Iterator[Sides]:
    height = job.sliding_dhw[1]
    heavy = job.keyed and height.kernel > 1
    if height.overlap > 2:
        rows = 8 if height.overlap > 5 and not heavy and not job.backward else 4
    else:
        rows = 2 if heavy else 1
    rows, _ = _fitted(job, (rows, 1), table)
    for columns in (4, 2) if heavy and (_is_dense(job) or not job.backward) else (8, 4, 2, 1):
        yield rows, columns


def other_vectors(job: WindowJob, table: Table) -> list[tuple[Sides, int]]:
    """Tiles with their depths. Tall, thin ones keep neighbouring threads on neighbouring cells."""
    tiles = [
        _vector(job),
        (1, 1),
        (2, 1),
        (4, 1),
        (8, 1),
        *[(4, 2), (8, 4), (4, 8)] * _is_shared(job),
    ]
    if _routes_through_slices(job):
        tiles = tiles[:1]
    # Loads of one lane are too costly to repeat for each column.
    marching = [(2, 2), (4, 2), *([(4, 1), (2, 1)] if job.channel_width > 1 else [(4, 4)])]
    return _others(job, table, tiles if len(job.axes) > 1 else [(1, 1), (1, 4)], marching)


def other_chunked(job: WindowJob, table: Table) -> list[tuple[Sides, int]]:
    heights = (2, 8) if _is_shared(job) else (2,) if job.backward else (2, 4)
    short_rows = job.row_bytes < SHORTEST_DIRECT_ROW and job.dhw[1].dilation == 1
    if job.keyed and not job.backward and short_rows and _is_dense(job):
        heights = (2,)  # a taller tile leaves its short rows of tags partly written for too long
    tiles = [(rows, columns) for rows in heights for columns in (1, 2, 4, 8)]
    # A long march scatters the reads, which only costly cells repay.
    costly = job.backward or job.reducer.state_bytes > 4
    marching = [(4, 2), (2, 4), (2, 8), (4, 4)]
    return _others(job, table, tiles, marching, _MARCHES[: 1 + costly], keeps_width=True)


def other_staged(job: WindowJob, table: Table) -> list[tuple[Sides, int]]:
    """Small planes waste whatever a tile overhangs, so the lengths vary."""
    if len(job.axes) == 1:
        tiles = [(1, 3), (1, 7), (1, 14)]
    elif _is_shared(job):
        tiles = [(5, 5), (7, 3), (10, 2), (4, 3), (7, 7)]
        tiles += [(7, 1)] * (job.backward or job.reducer.effort.read < _COSTLY_READ)
    else:
        tiles = [(1, 1), (2, 1), (4, 1), (2, 3), (10, 2) if job.backward else (7, 1)]
    return _others(job, table, [_staged(job), *tiles], [(5, 3), (4, 1), (7, 2), (3, 3)])


def _others(
    job: WindowJob,
    table: Table,
    flat: list[Sides],
    marching: list[Sides],
    depths: tuple[int, ...] = _MARCHES,
    keeps_width: bool = False,
) -> list[tuple[Sides, int]]:
    deep = [
        (tile, depth * job.dhw[0].dilation)
        for tile in marching * can_march(job)
        for depth in depths
    ]
    if not _is_shared(job):  # a tile then only spreads a thread's set-up over more cells
        flat = [
            tile
            for tile in flat
            if tile == (1, 1)
            or job.backward
            or tile[0] * tile[1] * job.windows.taps <= _MOST_UNSHARED_CELLS
        ]
    tiles = [*((tile, 1) for tile in flat), *deep]
    fitted = ((_fitted(job, tile, table), depth) for tile, depth in tiles)
    _, height, width = job.sliding_dhw
    trimmed = (
        ((_trimmed(job, height, h), w if keeps_width else _trimmed(job, width, w)), depth)
        for (h, w), depth in fitted
    )
    return list(dict.fromkeys(trimmed))


def _trimmed(job: WindowJob, axis: Sliding, length: int) -> int:
    """Along a short axis, as many large tiles without their overhang."""
    unit = axis.stride if job.backward else 1
    steps = ceil_div(job.target_size(axis), unit)
    is_short = _is_shared(job) and steps <= 2 * length // unit
    return evenly(steps, length // unit) * unit if is_short else length


def _is_shared(job: WindowJob) -> bool:
    """Whether neighbouring windows have enough in common to repay a large tile."""
    return _is_dense(job) or max(axis.overlap for axis in job.dhw[1:]) > 2


def _routes_through_slices(job: WindowJob) -> bool:
    """Whether a gradient loops over slices with a key for each cell, which fills the registers."""
    return job.backward and job.keyed and job.dhw[0].overlap > 1 and _is_dense(job)


def can_march(job: WindowJob) -> bool:
    """Whether windows that lie one behind another share all but one of their few slices."""
    depth = job.sliding_dhw[0]
    twinless = job.reducer.uniform or job.reducer.pointed or not job.backward
    return twinless and depth.stride == 1 and 1 < depth.kernel <= depth.span <= 5


def _is_dense(job: WindowJob) -> bool:
    """Whether windows move cell by cell, so that reuse matters more than anything else."""
    return any(axis.stride == 1 < axis.kernel for axis in job.sliding_dhw[1:])


def _fitted(job: WindowJob, tile: Sides, table: Table) -> Sides:
    """The nearest tile that the window and the GPU allow."""

    def length(axis: Sliding, wanted: int) -> int:
        wanted = min(wanted, table.longest_tile)
        if job.backward:
            return max(wanted // axis.stride, 1) * axis.stride
        return min(wanted, 64 // axis.stride + 1) if axis.span <= 64 or axis.dilation == 1 else 1

    _, height, width = job.sliding_dhw
    return length(height, tile[0]) if len(job.axes) > 1 else 1, length(width, tile[1])


def _vector(job: WindowJob) -> Sides:
    down, across = (axis.overlap for axis in job.dhw[1:])
    if _routes_through_slices(job):
        return 2, 1 if across <= 2 or job.channel_width > 1 else 2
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


def _staged(job: WindowJob) -> Sides:
    """Odd widths spread neighbouring threads over the banks of threadgroup memory."""
    _, height, width = job.dhw
    if len(job.axes) == 1:
        return 1, 10 if width.overlap > 4 and "tags" not in job.streams else 6
    if job.backward or (job.keyed and _is_dense(job)):
        return 4, 4
    if job.reducer.holistic and job.reducer.state_bytes == 2:
        return 5, 6  # its lanes pair up along the row
    if not _is_dense(job):
        return 3, 3
    if max(height.overlap, width.overlap) <= 5:
        return min((7, 5), key=lambda rows: ceil_div(height.out, rows) * (rows + 2)), 5
    if not job.reducer.idempotent:
        return 10, 5
    return (20, 2) if ceil_div(height.out, 20) * 20 <= 1.25 * height.out else (10, 4)
