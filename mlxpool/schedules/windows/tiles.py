"""Each thread computes a tile of results in registers. See metal/schedules/windows/tile.metal."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar

from mlxpool.core.job import WindowJob
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import ceil_div
from mlxpool.schedules.choice import SIMD_WIDTH, Choice
from mlxpool.schedules.cost import Work
from mlxpool.schedules.tables import NARROWEST_WIDE_LOAD, SHORTEST_DIRECT_ROW, Table
from mlxpool.schedules.windows import tile_shapes, tile_work
from mlxpool.schedules.windows.geometry import WindowBuilder, direction
from mlxpool.schedules.windows.staging import Extent, Staging, Zone
from mlxpool.schedules.windows.tile_work import Tile
from mlxpool.schedules.windows.tiling import LONGEST_UNROLLED_ROW, Tiling, interleaving, tiling

_MOST_UNROLLED_STEPS = 600
_MOST_CHUNKED_CHANNELS = 4
_MOST_FIXED_CHANNELS = 256  # more are often the cells of an earlier pass, whose number varies
_LONGEST_CHUNKED_STEP = 48  # bytes between neighbouring threads' loads
_MOST_TILE_LANES = 256
_MOST_READ_AHEAD = 80  # registers
_FEW_REGISTERS = 80  # for a tile, of the first of these that a thread may take
_REGISTERS = 128, 255
_MOST_HOLISTIC_BULK = 400  # all of such a tile is unrolled, on any GPU


@dataclass(frozen=True)
class Tiles(Choice):
    holds_windows = True
    interleaves: ClassVar[tuple[bool, bool]] = False, False  # down, and across
    chunked: ClassVar[bool] = False  # whether wide loads run along the row
    may_read_ahead: ClassVar[bool] = False

    tile_h: int
    tile_w: int
    tile_d: int = field(default=1, kw_only=True)  # slices that a thread marches through, at most

    def _deep(self, job: WindowJob) -> Tiling:
        """The depth, cut into marches of about equal length."""
        depth = job.sliding_dhw[0]
        marches = ceil_div(job.target_size(depth), self.tile_d)
        slices = ceil_div(job.target_size(depth), marches)
        return Tiling(marches, slices, slices, slices + depth.span - 1, depth.before)

    def _tilings(self, job: WindowJob) -> tuple[Tiling, Tiling] | None:
        if not job.sliding or self.vector_width > job.chunk:
            return None
        _, height, width = job.sliding_dhw
        if self.tile_d > 1 and not tile_shapes.can_march(job):
            return None
        tile_down, tile_across = (interleaving if each else tiling for each in self.interleaves)
        down = tile_down(height, self.tile_h, job.backward)
        across = tile_across(width, self.tile_w, job.backward)
        if down is None or across is None or (len(job.axes) == 1 and self.tile_h > 1):
            return None
        if job.backward and across.span > LONGEST_UNROLLED_ROW:
            return None
        taps = job.windows.spanned * self.tile_d
        taps += down.step * down.spacing * width.span + across.step * across.spacing
        fits = self._held() * self._lanes(job) <= _MOST_TILE_LANES
        return (
            (down, across)
            if fits and taps < job.reducer.most_taps and self._applies(job, across)
            else None
        )

    def launches(self, job: WindowJob) -> list[Launch] | None:
        tilings = self._tilings(job)
        launch = self._launch(job, *tilings) if tilings else None
        return [launch] if launch else None

    def work(self, job: WindowJob) -> Work | None:
        tile = self._tile(job)
        return self._work(tile) if tile else None

    def within(self, job: WindowJob, table: Table) -> Choice | None:
        most = min(table.most_bulk, _MOST_HOLISTIC_BULK if job.reducer.holistic else math.inf)
        tile = self._tile(job) if most < math.inf else None
        if tile is None:
            return self
        reads = tile.unrolled_rows * tile.patch[1] * tile.lanes
        length = self._length(job, reads, tile.results * tile.lanes)
        if tile.bulk() <= most and length <= table.longest_kernel:
            return self
        if lighter := next((each for each in self._lighter(job) if each != self), None):
            return lighter.within(job, table)
        # No other schedule serves a holistic reducer.
        return self if job.reducer.holistic and self._held() * self._lanes(job) == 1 else None

    def _lighter(self, job: WindowJob) -> Iterator[Choice]:
        """With one side halved, the longer first. Going backward a side is whole strides."""
        sides = zip(("tile_h", "tile_w"), job.sliding_dhw[1:], strict=True)
        for name, axis in sorted(sides, key=lambda side: -getattr(self, side[0])):
            unit = axis.stride if job.backward else 1
            yield replace(self, **{name: ceil_div(getattr(self, name), 2 * unit) * unit})

    def _tile(self, job: WindowJob) -> Tile | None:
        if not (tilings := self._tilings(job)):
            return None
        lanes = self._lanes(job)
        rolled = _unrolling(job, *tilings, lanes)[0] == 1 and job.dhw[1].taps > 1
        tile = Tile(job, self._deep(job), *tilings, lanes, rolled)
        may = self.may_read_ahead and job.backward and not rolled
        ahead = (
            may
            and tile.patch_registers <= _MOST_READ_AHEAD
            and not _skips_rows(job, *tilings, False)
        )
        return tile._replace(reads_ahead=ahead)

    def _held(self) -> int:
        """The cells whose results a thread holds at once."""
        return self.tile_h * self.tile_w

    def _lanes(self, job: WindowJob) -> int:
        return self.vector_width

    @abstractmethod
    def _applies(self, job: WindowJob, across: Tiling) -> bool: ...

    def _widths(self, job: WindowJob) -> tuple[int, int]:
        """Elements in each load and each store."""
        return _chunk_widths(job, self.tile_w) if self.chunked else (self.vector_width,) * 2

    def _work(self, tile: Tile) -> Work | None:
        return tile_work.from_device(tile, self.threadgroup, *self._widths(tile.job))

    def _launch(self, job: WindowJob, down: Tiling, across: Tiling) -> Launch | None:
        """Straight from and to device memory."""
        windows, lanes = job.windows, self._lanes(job)
        builder = WindowBuilder(job, lanes, fixed_channels=self.chunked or fixes_channels(job))
        self._describe(builder, down, across)
        tiles = builder.items([self._deep(job).tiles, down.tiles, across.tiles])
        threads = windows.samples * tiles * (windows.channels // lanes)
        if not job.backward:
            builder.contiguous_strides()
        tile = self._tile(job)
        # Left to save registers, the compiler takes a gradient's or a volume's loads one by one.
        if tile and (
            tile.reads_ahead or (len(job.axes) == 3 and not (job.backward and self.chunked))
        ):
            builder.constants(reads_ahead=tile.reads_ahead)
            live = tile.registers() + tile.patch_registers * tile.reads_ahead
            builder.registers = _REGISTERS[live > _FEW_REGISTERS]
        return builder.cover("pool_tiles", "windows/tiles", threads, self.threadgroup)

    def _describe(
        self, builder: WindowBuilder, down: Tiling, across: Tiling, unrolled: bool = False
    ) -> None:
        job, chunked = builder.job, self.chunked
        lanes = self._lanes(job)
        builder.files.append(f"schedules/windows/tile_{direction(job)}")
        unrolling = (down.span, across.span) if unrolled else _unrolling(job, down, across, lanes)
        sides = zip(job.sliding_dhw[1:], (down, across), unrolling, strict=True)
        unpadded = _is_unpadded(job)
        for name, (axis, tiles, unroll) in zip(("Down", "Across"), sides, strict=True):
            builder.nested(
                name,
                tile=tiles.tile,
                step=tiles.step,
                span=tiles.span,
                first=tiles.first,
                taps=axis.kernel,
                stride=axis.stride,
                dilation=axis.dilation // tiles.spacing,
                spacing=tiles.spacing,
                unroll=unroll,
                inside=axis.span * (unpadded and tiles.spacing == 1),
                before=axis.before * _repeats_cells(job),
                after=axis.after * _repeats_cells(job),
            )
        builder.field("shift_h", down.shift, fixed=len(job.axes) == 1)
        builder.field("shift_w", across.shift, fixed=chunked)
        read, write = self._widths(job)
        builder.trusted_lanes = max(read, write)
        clamped = _is_clamped(job, chunked)
        builder.constants(
            chunked=chunked,
            read_width=read,
            write_width=write,
            lead=-across.shift * lanes % read if chunked else 0,
            clamped=clamped,
            reads_ahead=False,
            pad_mode=f"POOL_PAD_{job.windows.pad_mode or 'constant'}".upper(),
            skips_rows=_skips_rows(job, down, across, chunked),
            deep=len(job.axes) == 3,
            marching=job.dhw[0].taps if self.tile_d > 1 else 1,
        )
        builder.field("tile_depth", self._deep(job).tile, fixed=self.tile_d == 1)


@dataclass(frozen=True)
class Vector(Tiles):
    """Wide loads run across channels."""

    name = variant = "vector"
    interleaves, may_read_ahead = (True, True), True

    width: int = 1

    @classmethod
    def offers(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        if not job.sliding:
            return
        tile, width = tile_shapes.vector(job, table), job.channel_width
        lane_bytes = tile_shapes.register_bytes(job) * math.prod(tile)
        while width > 1 and width * lane_bytes > 4 * table.tile_registers:
            width //= 2
        yield cls(table.threadgroup, *tile, width)

    @classmethod
    def alternatives(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        widest = job.channel_width
        scattered = job.backward and job.windows.channels < SIMD_WIDTH and _lacks_wide_loads(job)
        short_rows = _lacks_wide_loads(job) and job.row_bytes < SHORTEST_DIRECT_ROW
        for tile, depth in tile_shapes.other_vectors(job, table) if job.sliding else ():
            # Only what marching saves repays scattered loads and stores.
            if (scattered or short_rows) and depth == 1:
                continue
            parts = (1, 2, 4) if depth > 1 and job.backward else (1, 2)
            for width in {max(widest // part, 1) for part in parts}:
                if width * math.prod(tile) * job.reducer.state_bytes <= 2 * table.tile_registers:
                    yield cls(table.threadgroup, *tile, width, tile_d=depth)

    def _lighter(self, job: WindowJob) -> Iterator[Choice]:
        narrower = replace(self, width=max(self.width // 2, 1))
        if self.width * job.full_dtype.size > NARROWEST_WIDE_LOAD:
            yield narrower
        yield from (*super()._lighter(job), narrower)

    def _applies(self, job: WindowJob, across: Tiling) -> bool:
        return job.windows.channels % self.width == 0


@dataclass(frozen=True)
class Chunked(Tiles):
    """Wide loads run along the row, there being few channels."""

    name, variant = "chunked", "tiled"
    interleaves, chunked = (True, False), True

    width: int = 1

    @classmethod
    def offers(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        channels, size = job.windows.channels, job.full_dtype.size
        if not _lacks_wide_loads(job) or (job.backward and channels > 1):
            return
        step = channels * size * (1 if job.backward else job.sliding_dhw[2].stride)
        for rows, columns in tile_shapes.chunked(job, table):
            widths = _widest_chunks(job, columns)
            wide = (
                max(widths) * size >= NARROWEST_WIDE_LOAD
                and columns * step <= _LONGEST_CHUNKED_STEP
            )
            if wide and widths == _chunk_widths(job, columns):
                yield cls(table.threadgroup, rows, columns, max(widths))

    @classmethod
    def alternatives(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        if not _lacks_wide_loads(job) or job.windows.channels > _MOST_CHUNKED_CHANNELS:
            return
        for (rows, columns), depth in tile_shapes.other_chunked(job, table):
            widest = max(_chunk_widths(job, columns))
            if widest > 1 and widest == max(_widest_chunks(job, columns)):
                yield cls(table.threadgroup, rows, columns, widest, tile_d=depth)

    def _lighter(self, job: WindowJob) -> Iterator[Choice]:
        """Its width follows from its columns, which each have an offer of their own."""
        return (each for each in super()._lighter(job) if vars(each)["tile_w"] == self.tile_w)

    def _lanes(self, job: WindowJob) -> int:
        return job.windows.channels

    def _applies(self, job: WindowJob, across: Tiling) -> bool:
        axis, channels = job.dhw[2], job.windows.channels
        read, write = _chunk_widths(job, self.tile_w)
        return (
            channels <= _MOST_CHUNKED_CHANNELS
            and self.width == max(read, write)
            and across.span <= LONGEST_UNROLLED_ROW
            and job.source_size(axis) * channels < 2**30
        )


@dataclass(frozen=True)
class Staged(Tiles):
    """A zone of the arrays goes through threadgroup memory, so any width loads well."""

    name, variant = "staged", "tiled"

    stage: int

    @classmethod
    def offers(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        if _lacks_wide_loads(job) and job.windows.channels < 4 * SIMD_WIDTH:
            yield cls(table.threadgroup, *tile_shapes.staged(job, table), table.stage)

    @classmethod
    def alternatives(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        for tile, depth in tile_shapes.other_staged(job, table) if _lacks_wide_loads(job) else ():
            # Several slices, or cells of many channels, need all the room that there is.
            roomy = len(job.axes) == 3 or job.windows.channels >= SIMD_WIDTH // 2
            stage = table.largest_stage if roomy else table.stage
            for threadgroup in (table.threadgroup, table.threadgroup // 2):
                yield cls(threadgroup, *tile, stage, tile_d=depth)

    def _applies(self, job: WindowJob, across: Tiling) -> bool:
        # A cell that stands for padding is staged only if it is within the same window.
        near = all(2 * max(axis.before, axis.after) < axis.kernel for axis in job.sliding_dhw)
        return self.threadgroup % SIMD_WIDTH == 0 and (near or not _repeats_cells(job))

    def _zones(self, job: WindowJob, down: Tiling, across: Tiling) -> tuple[Staging, Zone | None]:
        deep, depth = self._deep(job), job.dhw[0]
        source_slices = depth.holding if job.backward else depth.reach
        slices = Extent(deep.tiles, lambda n: source_slices(n * deep.tile), lambda n: n * deep.tile)
        staging = Staging(job, [slices, down.extent(), across.extent()], job.streams)
        zone = staging.best_zone(self.stage, self.threadgroup)
        # Several slices of the target can only be copied out whole.
        cut = zone and self.tile_d > 1 and (zone.h, zone.w) != (down.tiles, across.tiles)
        return staging, None if cut else zone

    def _work(self, tile: Tile) -> Work | None:
        staging, zone = self._zones(tile.job, tile.down, tile.across)
        return zone and tile_work.staged(tile, self.threadgroup, self.stage, staging, zone)

    def _launch(self, job: WindowJob, down: Tiling, across: Tiling) -> Launch | None:
        staging, zone = self._zones(job, down, across)
        if zone is None:
            return None
        builder = WindowBuilder(job, fixed_channels=True)
        self._describe(builder, down, across)
        staging.describe(builder, zone)
        file, groups = "windows/staged_tiles", staging.groups(zone)
        return builder.launch("pool_staged_tiles", file, groups, self.threadgroup, self.stage)


def _lacks_wide_loads(job: WindowJob) -> bool:
    return job.sliding and job.channel_width * job.full_dtype.size < NARROWEST_WIDE_LOAD


def fixes_channels(job: WindowJob) -> bool:
    """Narrow loads are many, and need no addresses of their own if their offsets are constants."""
    return _lacks_wide_loads(job) and job.windows.channels <= _MOST_FIXED_CHANNELS


def _chunk_widths(job: WindowJob, tile_w: int) -> tuple[int, int]:
    """The widest that also divide the rows."""
    (read, write), row, channels = _widest_chunks(job, tile_w), job.dhw[2], job.windows.channels
    while job.source_size(row) * channels % read:
        read //= 2
    while job.target_size(row) * channels % write:
        write //= 2
    return read, write


def _widest_chunks(job: WindowJob, tile_w: int) -> tuple[int, int]:
    """Elements in each load and each store, when a thread's wide accesses run along the row."""
    stride, channels = job.sliding_dhw[2].stride, job.windows.channels
    step = tile_w // stride if job.backward else tile_w * stride
    return math.gcd(job.chunk, step * channels), math.gcd(job.chunk, tile_w * channels)


def _repeats_cells(job: WindowJob) -> bool:
    return job.windows.pad_mode in ("reflect", "replicate")


def _skips_rows(job: WindowJob, down: Tiling, across: Tiling, chunked: bool) -> bool:
    """A branch for each row holds its loads back, which only costly rows can afford."""
    long_rows = not chunked and min(down.span, across.span) >= (8 if job.keyed else 16)
    return long_rows and not (_is_clamped(job, chunked) or job.reducer.holistic)


def _is_clamped(job: WindowJob, chunked: bool = False) -> bool:
    return _is_unpadded(job) or _repeats_cells(job) or (not chunked and _can_clamp(job))


def _is_unpadded(job: WindowJob) -> bool:
    """Whether cells beyond the edge go only into results that are not stored, so any will do."""
    return not job.backward and all(
        axis.before == 0 and (axis.out - 1) * axis.stride + axis.span <= axis.size
        for axis in job.sliding_dhw[1:]
    )


def _can_clamp(job: WindowJob) -> bool:
    """Whether the edge cell may stand in for cells beyond it, which saves a test on every load.

    A window that overhangs the edge must hold that cell, and the reducer not mind seeing it twice.
    """
    return job.reducer.idempotent and all(
        axis.dilation == 1
        and axis.before < axis.kernel
        and (axis.out - 1) * axis.stride < axis.size + axis.before
        for axis in job.sliding_dhw
    )


def _unrolling(job: WindowJob, down: Tiling, across: Tiling, lanes: int) -> tuple[int, int]:
    """How many taps to unroll down and across."""
    _, height, width = job.sliding_dhw
    if job.reducer.holistic:
        return down.span, across.span
    if job.backward:
        row_steps = across.tile * width.overlap * lanes
        short = down.span * row_steps <= _MOST_UNROLLED_STEPS and down.span <= LONGEST_UNROLLED_ROW
        return down.span if short else 1, across.span
    row_steps = (across.tile - 1) * width.stride + width.kernel
    rows = (down.tile - 1) * height.stride + height.kernel
    return (
        height.kernel if rows * row_steps <= _MOST_UNROLLED_STEPS // 4 else 1,
        width.kernel if row_steps <= LONGEST_UNROLLED_ROW else 8,
    )
