"""Counts the work of the tile schedules, for the cost model."""

import math
from typing import NamedTuple

from mlxpool.core.job import WindowJob
from mlxpool.core.windows.axes import Sliding
from mlxpool.schedules import cost
from mlxpool.schedules.cost import Work
from mlxpool.schedules.windows.staging import Staging, Zone, staged_work
from mlxpool.schedules.windows.tiling import Tiling

_SETUP = 40
_ROLLED_PENALTY = 1.5  # a loop over rows tests which cells each holds
_LOADS_IN_FLIGHT = 64  # registers
_INSTRUCTIONS_PER_BULK = 5


class Tile(NamedTuple):
    """One thread's tile, over all the slices that it reads."""

    job: WindowJob
    deep: Tiling
    down: Tiling
    across: Tiling
    lanes: int
    rolled: bool  # whether its rows are a loop
    reads_ahead: bool = False  # whether a gradient reads a whole slice before it uses any

    @property
    def slices(self) -> float:
        depth = self.job.sliding_dhw[0]
        if self.deep.tile > 1:
            return min(self.deep.span, self.job.source_size(depth))
        return depth.kernel * (depth.out / depth.size if self.job.backward else 1)

    @property
    def patch(self) -> tuple[int, int]:
        """The rows and columns that it reads."""
        _, height, width = self.job.sliding_dhw
        return self._cells(height, self.down), self._cells(width, self.across)

    @property
    def results(self) -> int:
        """The results in one slice of the tile."""
        return self.down.tile * self.across.tile

    @property
    def open_windows(self) -> int:
        """How many unfinished windows it holds along the depth."""
        if self.deep.tile > 1:
            return self.job.dhw[0].taps - 1
        return len(self.job.axes) == 3 and not self.job.backward

    @property
    def patch_registers(self) -> float:
        words = sum(max(self.lanes * size / 4, 1) for size in cost.sizes(self.job)[0])
        return math.prod(self.patch) * words

    def _cells(self, axis: Sliding, tiles: Tiling) -> int:
        if self.job.backward:
            return tiles.span
        return min(
            tiles.tile * axis.kernel, (tiles.span - 1) // math.gcd(axis.stride, axis.dilation) + 1
        )

    def arithmetic(self) -> float:
        job, (rows, columns) = self.job, self.patch
        _, height, width = job.sliding_dhw
        along, down = combines(job, width, self.across), combines(job, height, self.down)
        if job.backward and self.rolled:
            down = _ROLLED_PENALTY * rows * self.down.tile
        if job.backward and not job.reducer.uniform:
            count = down * along * (1 + self.open_windows)
        else:
            count = rows * along + down * self.across.tile
            count += self.results * self.open_windows
        reads = rows * columns * self.slices
        return cost.arithmetic(
            job, self.lanes, reads, count * self.slices, self.results * self.deep.tile
        )

    def registers(self) -> float:
        """Going forward, the rows that later windows share are held too."""
        overlap = self.job.sliding_dhw[1].overlap
        held = 1 if self.job.backward else 1 + min(overlap - 1, self.down.tile) / self.down.tile
        return cost.state_registers(
            self.job,
            self.results * self.lanes * (held + self.open_windows),
        )

    @property
    def unrolled_rows(self) -> int:
        if not self.rolled:
            return self.patch[0]
        if self.job.backward:
            return 1
        # Only the rows that all of the tile's windows share are a loop.
        height = self.job.sliding_dhw[1]
        starts = (self.down.tile - 1) * height.stride + 1
        return min(self.patch[0], starts + min(height.kernel, starts))

    def bulk(self) -> float:
        """Grows with the kernel's registers and code: its unrolled loads, states and arithmetic."""
        (rows, columns), unrolled = self.patch, self.unrolled_rows
        loads = unrolled * columns * self.lanes * len(cost.sizes(self.job)[0])
        instructions = self.arithmetic() / self.slices * unrolled / rows
        return loads + self.registers() + instructions / _INSTRUCTIONS_PER_BULK


def combines(job: WindowJob, axis: Sliding, tiles: Tiling) -> float:
    """How many combinations one line of a tile takes."""
    if job.backward:
        return tiles.tile * axis.kernel / axis.stride
    return sliding_combines(axis, tiles)


def sliding_combines(axis: Sliding, tiles: Tiling) -> float:
    """The same, if neighbours share their partial results."""
    separately = tiles.tile * (axis.kernel - 1)
    shared = tiles.span + 2 * tiles.tile - 3
    return separately if axis.dilation > tiles.spacing else min(separately, shared)


def reread(tiles: Tiling, together: float) -> float:
    """How often a cell is fetched, if a group holds so many neighbouring tiles."""
    together = min(max(together / tiles.spacing, 1), count := tiles.tiles / tiles.spacing)
    return 1 + max(tiles.span - tiles.step, 0) / (together * tiles.step) * (together < count)


def from_device(tile: Tile, threadgroup: int, read: int, write: int) -> Work:
    """`read` and `write` are the elements in each load and store."""
    job, deep, down, across, lanes, rolled, _ = tile
    channels, (rows, columns) = job.windows.channels, tile.patch
    vectors = channels // lanes
    threads = job.windows.samples * deep.tiles * down.tiles * across.tiles * vectors
    loads = rows * tile.slices * (columns if read == lanes else across.span * lanes // read + 1)
    stores = tile.results * deep.tile * lanes / write
    read_sizes, write_sizes = cost.sizes(job)
    adjacent, pitch = vectors * across.spacing, channels * across.spacing

    def pattern(elements: int, size: int, source: bool, aligned: bool) -> cost.Access:
        step, rows = (across.step, down.step) if source else (across.tile, down.tile)
        row = (job.source_size if source else job.target_size)(job.dhw[2]) * channels * size
        row *= down.spacing  # interleaved tiles take neighbouring rows
        along = cost.access(elements * size, adjacent, step * pitch * size, aligned)
        return (
            along.in_rows(across.tiles * vectors * down.spacing, row, row * rows)
            if rows > 1
            else along
        )

    aligned = job.target_size(job.dhw[2]) * channels * job.target.size % 32 == 0
    reads = [pattern(read, size, True, read * size >= 16) for size in read_sizes]
    writes = [pattern(write, size, False, aligned) for size in write_sizes]
    in_row = threadgroup / vectors
    fetches = reread(across, in_row) * reread(down, in_row / across.tiles)
    fetches *= tile.slices * deep.tiles / job.source_size(job.dhw[0])
    loading = loads * sum(max(read * size / 4, 1) for size in read_sizes) / tile.slices
    trips = max(loading / _LOADS_IN_FLIGHT, rows / down.tile if rolled else 1)
    source_bytes, target_bytes = cost.traffic(job)
    work = Work(
        threads,
        cost.touched_bytes(job),
        source_bytes * fetches + target_bytes,
        setup=_SETUP + 2 * (rows + columns) * tile.slices,
        arithmetic=tile.arithmetic(),
        waits=trips * tile.slices,
        registers=tile.registers() + min(loading / trips, _LOADS_IN_FLIGHT),
    )
    # A loop over rows works out each address again.
    loads *= _ROLLED_PENALTY if rolled and not job.backward else 1
    return work.reading(loads, reads).writing(stores, writes)


def staged(tile: Tile, threadgroup: int, stage: int, staging: Staging, zone: Zone) -> Work:
    job, deep, down, across, *_ = tile
    channels, (rows, columns) = job.windows.channels, tile.patch

    def turns(source: bool, size: int) -> float:
        sample, depth, row = staging.pitches(zone, source)
        step_h, step_w = (down.step, across.step) if source else (down.tile, across.tile)
        digits = [
            (channels, 1),
            (zone.w, step_w * channels),
            (zone.h, step_h * row),
            (zone.d, depth * deep.tile),
        ]
        return cost.bank_turns(size, [*digits, (zone.samples, sample)])

    loads, (read_sizes, write_sizes) = rows * columns * tile.slices, cost.sizes(job)
    stores = tile.results * deep.tile
    each = Work(
        math.prod(zone) * channels,
        shared_bytes=stage,
        setup=_SETUP + 2 * (rows + columns) * tile.slices,
        arithmetic=tile.arithmetic(),
        accesses=(loads * len(read_sizes) + stores * len(write_sizes)) / 2,  # offsets are constants
        turns=loads * sum(turns(True, size) for size in read_sizes)
        + stores * sum(turns(False, size) for size in write_sizes),
        registers=tile.registers() + min(rows * columns, _LOADS_IN_FLIGHT) / 2,
    )
    return staged_work(each, threadgroup, staging, zone)
