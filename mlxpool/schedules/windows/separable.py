"""Large overlapping windows, axis by axis within a group."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from mlxpool.core.job import WindowJob
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import Sliding, ceil_div, evenly
from mlxpool.schedules import cost
from mlxpool.schedules.choice import MOST_SHARED_BYTES, SIMD_WIDTH, Choice
from mlxpool.schedules.cost import Work
from mlxpool.schedules.tables import SECTOR, Table
from mlxpool.schedules.windows import tile_work
from mlxpool.schedules.windows.geometry import WindowBuilder
from mlxpool.schedules.windows.tile_work import Tile
from mlxpool.schedules.windows.tiles import Tiles, fixes_channels
from mlxpool.schedules.windows.tiling import LONGEST_UNROLLED_ROW, Tiling

_LEAST_OVERLAP = 16  # windows that hold each cell
_LEAST_TAGGED_TAPS = 36  # below it, tiles find winners faster
_SETUP = 60  # instructions, for each item of a pass
_RANKED_READS = 3  # plain reads that take as much code as a window of either pass
_MOST_RANKED_ROWS = 256  # a winner's row in its window is kept in a byte
_NAMING = 8  # instructions that find the cell which a key names


class _Zone(NamedTuple):
    samples: int
    down: int  # tiles
    across: int
    vectors: int
    rows: int  # of the source


@dataclass(frozen=True)
class Separable(Tiles):
    name = variant = "separable"
    holds_windows, caution = False, 1.12
    unrolling = ("width",)

    width: int
    stage: int

    @classmethod
    def alternatives(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        if not _suits(job) or math.prod(axis.overlap for axis in job.axes) < _LEAST_OVERLAP:
            return
        if "tags" in job.streams and job.windows.taps < _LEAST_TAGGED_TAPS:
            return
        width = math.gcd(job.channel_width, max(8 // _cell_bytes(job), 1))
        for down, across in product(*(_lengths(job, axis, table) for axis in job.sliding_dhw[1:])):
            yield cls(table.threadgroup, down, across, width, table.stage)
            yield cls(2 * table.threadgroup, down, across, width, table.largest_stage)
            # Any other schedule would take the product of the window's sides.
            if job.reducer.ranked and (room := 2 * table.largest_stage) <= MOST_SHARED_BYTES:
                yield cls(2 * table.threadgroup, down, across, width, room)

    def within(self, job: WindowJob, table: Table) -> Choice | None:
        """A thread holds one line of a tile, which is never bulky."""
        return Choice.within(self, job, table)

    def _unrolled(self, job: WindowJob) -> tuple[float, float]:
        tile = self._tile(job)
        if tile and job.reducer.ranked:
            return _RANKED_READS * sum(tile.patch), self.tile_h
        return tile.patch[1] * self.width if tile else 0, self.tile_h * self.width

    def _lighter(self, job: WindowJob) -> Iterator[Choice]:
        """A shorter tile would read each cell more often, so only a single lane takes one."""
        return super()._lighter(job) if job.reducer.ranked else Choice._lighter(self, job)

    def _held(self) -> int:
        return max(self.tile_h, self.tile_w)

    def _applies(self, job: WindowJob, across: Tiling) -> bool:
        lanes = 1 if job.reducer.ranked else job.windows.channels
        return _suits(job) and lanes % self.width == 0

    def _zone(self, job: WindowJob, down: Tiling, across: Tiling) -> _Zone | None:
        """Tall zones repeat the fewest rows, and wide ones waste the fewest sectors."""
        height, size = job.source_size(job.dhw[1]), job.full_dtype.size
        all_vectors = job.windows.channels // self.width
        vectors = ceil_div(all_vectors, max(all_vectors * self.width * size // SECTOR, 1))
        room = self.stage // (_cell_bytes(job) * self.width * vectors * across.tile)
        most_rows = (job.reducer.most_taps - across.span) // job.dhw[2].span - down.span

        def zone(tiles: int) -> _Zone | None:
            tiles = evenly(across.tiles, tiles)
            rows = min(room // tiles, most_rows)
            whole = (down.tiles - 1) * down.step + down.span
            if min(height, whole) <= rows and whole <= most_rows + down.span:
                rows = min(height, whole)
                # Spare room goes to more channels first, since they lie side by side.
                spare = room * vectors // (tiles * rows)
                slab = evenly(all_vectors, spare // vectors * vectors)
                return _Zone(min(spare // slab, job.windows.samples), down.tiles, tiles, slab, rows)
            if rows < down.span:
                return None
            count = evenly(down.tiles, (rows - down.span) // down.step + 1)
            return _Zone(1, count, tiles, vectors, (count - 1) * down.step + down.span)

        def waste(zone: _Zone) -> float:
            run = zone.across * across.tile * job.windows.channels * size
            edges = SECTOR / run if vectors == all_vectors and zone.across < across.tiles else 0
            padded = ceil_div(across.tiles, zone.across) * zone.across / across.tiles
            return (ceil_div(down.tiles, zone.down) * zone.rows / height + 1) * (1 + edges) * padded

        widths = {min(2**power, across.tiles) for power in range(7)}
        return min(filter(None, map(zone, sorted(widths, reverse=True))), key=waste, default=None)

    def _counts(self, job: WindowJob, down: Tiling, across: Tiling, zone: _Zone) -> list[int]:
        everything = (
            job.windows.samples,
            down.tiles,
            across.tiles,
            job.windows.channels // self.width,
        )
        return list(map(ceil_div, everything, zone))

    def _work(self, tile: Tile) -> Work | None:
        job, _, down, across, lanes, *_ = tile
        if not (zone := self._zone(job, down, across)):
            return None
        _, height, row = job.sliding_dhw
        groups, channels = math.prod(self._counts(job, down, across, zone)), job.windows.channels
        lines = zone.samples * zone.across * zone.vectors
        first, second = (
            ceil_div(lines * count, SIMD_WIDTH) * SIMD_WIDTH / self.threadgroup
            for count in (zone.rows, zone.down * across.tile)
        )
        (read_sizes, write_sizes), step = cost.sizes(job), across.step * channels
        reads = [cost.access(lanes * size, zone.vectors, step * size, False) for size in read_sizes]
        run = zone.vectors * zone.across * across.tile
        whole_cells = zone.vectors * lanes == channels
        aligned = not whole_cells and channels * job.target.size % SECTOR == 0
        writes = [
            cost.access(lanes * size, run if whole_cells else zone.vectors, 128, aligned)
            for size in write_sizes
        ]
        loads, shared = first * across.span, first * across.tile + second * down.span
        combines = first * tile_work.sliding_combines(row, across)
        combines += second * tile_work.sliding_combines(height, down)
        if job.reducer.ranked:
            combines = loads * _NAMING / 2 + second * tile_work.combines(job, height, down)
            shared += 2 * loads
        source_bytes, target_bytes = cost.traffic(job)
        rows = ceil_div(down.tiles, zone.down) * zone.rows / job.source_size(height)
        work = Work(
            groups * self.threadgroup,
            source_bytes + target_bytes,
            source_bytes * rows * tile_work.reread(across, zone.across) + target_bytes,
            self.stage,
            setup=_SETUP * (1 + first + second) + 2 * (loads + shared),
            arithmetic=cost.arithmetic(job, lanes, loads, combines, second * down.tile),
            turns=shared * max(lanes * _cell_bytes(job) / 4, 1),
            waits=1 + math.ceil(first) + second * ("twin" in job.streams),
            registers=cost.state_registers(job, lanes * (across.tile + across.span / 2)),
            imbalance=(math.ceil(first) + math.ceil(second)) / (first + second),
        )
        work = work.reading(loads, reads).writing(second * down.tile, writes)
        # The first cache takes turns with threadgroup memory.
        return work._replace(accesses=work.accesses / 2, turns=work.turns + work.lines / 2)

    def _launch(self, job: WindowJob, down: Tiling, across: Tiling) -> Launch | None:
        if down.span > LONGEST_UNROLLED_ROW or not (zone := self._zone(job, down, across)):
            return None
        builder = WindowBuilder(job, self.width, fixed_channels=fixes_channels(job))
        self._describe(builder, down, across, unrolled=True)
        builder.types(Passes="PoolRanked" if job.reducer.ranked else "Direction")
        builder.constants(skips_rows=True)
        counts = self._counts(job, down, across, zone)
        builder.items([1, zone.down, zone.across])
        for name, count in zip("dhw", (1, *counts[1:3]), strict=True):
            builder.divisor(f"{name}.by_zones", count)
        builder.field("zone_samples", zone.samples)
        builder.divisor("by_parts", counts[3], fixed=not job.windows.channels_last)
        builder.divisor("by_adjacent", zone.vectors, fixed=not job.windows.channels_last)
        builder.divisor("by_team", zone.rows)
        builder.divisor("by_columns", zone.across * across.tile)
        file, groups = "windows/separable", math.prod(counts)
        return builder.launch("pool_separable", file, groups, self.threadgroup, self.stage)


def _suits(job: WindowJob) -> bool:
    plain = job.sliding and len(job.axes) == 2 and all(axis.dilation == 1 for axis in job.axes)
    ranked = job.reducer.ranked and job.dhw[1].span <= _MOST_RANKED_ROWS
    return plain and (job.reducer.uniform or ranked or not job.backward)


def _lengths(job: WindowJob, axis: Sliding, table: Table) -> set[int]:
    """Odd tiles spread neighbouring threads over the banks of threadgroup memory."""
    unit = axis.stride if job.backward else 1
    steps = ceil_div(job.target_size(axis), unit) | 1
    strides_far = axis.kernel > 7 and axis.stride > 1
    short, long, longest = (
        ceil_div(min(cells, 2 * table.longest_tile), axis.stride) - 1 | 1
        for cells in ((11, 21, 21) if strides_far else (7, 15, 21))
    )
    # One tile takes the whole of a short axis.
    return {min(short, steps) * unit, (steps if steps <= longest else long) * unit}


def _cell_bytes(job: WindowJob) -> int:
    return 4 + job.reducer.ranked if job.backward else job.reducer.state_bytes
