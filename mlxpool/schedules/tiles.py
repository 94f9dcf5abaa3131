"""Each thread computes a tile of results in registers. See metal/schedules/tile.metal."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from mlxpool.core.axes import Sliding, ceil_div
from mlxpool.core.job import WindowJob
from mlxpool.core.launch import Launch
from mlxpool.schedules import tile_shapes
from mlxpool.schedules.boxes import Extent, Staging
from mlxpool.schedules.choice import SIMD_WIDTH, Choice, stage_detail
from mlxpool.schedules.geometry import WindowBuilder
from mlxpool.schedules.tables import NARROWEST_WIDE_LOAD, Table
from mlxpool.schedules.tiling import LONGEST_UNROLLED_ROW, Tiling, tiling

_MOST_UNROLLED_STEPS = 600
_MOST_CHUNKED_CHANNELS = 4
_LONGEST_CHUNKED_STEP = 48  # bytes between neighbouring threads' loads
_MOST_TILE_LANES = 256


@dataclass(frozen=True)
class _Tiles(Choice):
    tile_h: int
    tile_w: int

    def details(self) -> list[str]:
        return [f"tile {self.tile_h}x{self.tile_w}"]

    def launches(self, job: WindowJob) -> list[Launch] | None:
        if not job.sliding or self.vector_width > job.chunk:
            return None
        _, height, width = job.sliding_dhw
        down = tiling(height, self.tile_h, job.backward)
        across = tiling(width, self.tile_w, job.backward)
        if down is None or across is None or (len(job.axes) == 1 and self.tile_h > 1):
            return None
        if job.backward and across.span > LONGEST_UNROLLED_ROW:
            return None
        launch = self._launch(job, down, across)
        return [launch] if launch else None

    @abstractmethod
    def _launch(self, job: WindowJob, down: Tiling, across: Tiling) -> Launch | None: ...

    def _from_device(
        self, job: WindowJob, down: Tiling, across: Tiling, lanes: int, chunked: bool
    ) -> Launch | None:
        if self.tile_h * self.tile_w * lanes > _MOST_TILE_LANES:
            return None
        windows = job.windows
        builder = WindowBuilder(job, lanes, fixed_channels=chunked)
        _describe_tile(builder, down, across, lanes, chunked)
        tiles = builder.items([job.target_size(job.dhw[0]), down.tiles, across.tiles])
        groups = ceil_div(windows.samples * tiles * (windows.channels // lanes), self.threadgroup)
        if not job.backward:
            builder.contiguous_strides()
        return builder.launch("pool_tiles", _files(job, "tiles"), groups, self.threadgroup)


@dataclass(frozen=True)
class Vector(_Tiles):
    """Wide loads run across channels."""

    name = variant = "vector"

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

    def _launch(self, job: WindowJob, down: Tiling, across: Tiling) -> Launch | None:
        if job.windows.channels % self.width:
            return None
        return self._from_device(job, down, across, self.width, chunked=False)


@dataclass(frozen=True)
class Chunked(_Tiles):
    """Wide loads run along the row, there being few channels."""

    name, variant = "chunked", "tiled"

    width: int = 1

    @classmethod
    def offers(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        channels, size = job.windows.channels, job.full_dtype.size
        if not _lacks_wide_loads(job) or (job.backward and channels > 1):
            return
        step = channels * size * (1 if job.backward else job.sliding_dhw[2].stride)
        for rows, columns in tile_shapes.chunked(job, table):
            widest = max(_chunk_widths(job, columns))
            if widest * size >= NARROWEST_WIDE_LOAD and columns * step <= _LONGEST_CHUNKED_STEP:
                yield cls(table.threadgroup, rows, columns, widest)

    def _launch(self, job: WindowJob, down: Tiling, across: Tiling) -> Launch | None:
        axis, channels = job.dhw[2], job.windows.channels
        read, write = _chunk_widths(job, self.tile_w)
        rows_divide = (
            channels <= _MOST_CHUNKED_CHANNELS
            and self.width == max(read, write)
            and across.span <= LONGEST_UNROLLED_ROW
            and job.source_size(axis) * channels % read == 0
            and job.target_size(axis) * channels % write == 0
            and job.source_size(axis) * channels < 2**30
        )
        return self._from_device(job, down, across, channels, True) if rows_divide else None


@dataclass(frozen=True)
class Staged(_Tiles):
    """A box of the arrays goes through threadgroup memory, so any width loads well."""

    name, variant = "staged", "tiled"

    stage: int

    @classmethod
    def offers(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        if _lacks_wide_loads(job) and job.windows.channels < 4 * SIMD_WIDTH:
            yield cls(table.threadgroup, *tile_shapes.staged(job, table), table.stage)

    def details(self) -> list[str]:
        return [*super().details(), stage_detail(self.stage)]

    def _launch(self, job: WindowJob, down: Tiling, across: Tiling) -> Launch | None:
        if self.threadgroup % SIMD_WIDTH or self.tile_h * self.tile_w > _MOST_TILE_LANES:
            return None
        depth = job.sliding_dhw[0]
        slices = Extent(job.target_size(depth), _depth_cells(job, depth), lambda n: n)
        staging = Staging(job, [slices, down.extent(), across.extent()], list(job.streams))
        box = staging.best_box(self.stage, self.threadgroup)
        if box is None:
            return None
        builder = WindowBuilder(job, fixed_channels=True)
        _describe_tile(builder, down, across, 1, chunked=False)
        staging.describe(builder, box)
        files, groups = _files(job, "staged_tiles"), staging.groups(box)
        return builder.launch("pool_staged_tiles", files, groups, self.threadgroup, self.stage)


def _lacks_wide_loads(job: WindowJob) -> bool:
    return job.sliding and job.channel_width * job.full_dtype.size < NARROWEST_WIDE_LOAD


def _files(job: WindowJob, entry: str) -> list[str]:
    return [f"schedules/tile_{'backward' if job.backward else 'forward'}", f"schedules/{entry}"]


def _chunk_widths(job: WindowJob, tile_w: int) -> tuple[int, int]:
    """Elements in each load and each store, when a thread's wide accesses run along the row."""
    stride, channels = job.sliding_dhw[2].stride, job.windows.channels
    step = tile_w // stride if job.backward else tile_w * stride
    return math.gcd(job.chunk, step * channels), math.gcd(job.chunk, tile_w * channels)


def _can_clamp(job: WindowJob) -> bool:
    """Whether the edge cell may stand in for cells beyond it: every window holds a real cell."""
    return job.reducer.idempotent and all(
        axis.dilation == 1
        and axis.before < axis.kernel
        and (axis.out - 1) * axis.stride < axis.size + axis.before
        for axis in job.sliding_dhw
    )


def _depth_cells(job: WindowJob, axis: Sliding) -> Callable[[int], int]:
    if job.backward:
        return lambda cells: (cells + axis.span - 2) // axis.stride + 1
    return axis.reach


def _unrolling(job: WindowJob, down: Tiling, across: Tiling, lanes: int) -> tuple[int, int]:
    """How many taps to unroll down and across."""
    _, height, width = job.sliding_dhw
    if job.backward:
        row_steps = across.tile * width.overlap * lanes
        return down.span if down.span * row_steps <= _MOST_UNROLLED_STEPS else 1, across.span
    row_steps = (across.tile - 1) * width.stride + width.kernel
    rows = (down.tile - 1) * height.stride + height.kernel
    return (
        height.kernel if rows * row_steps <= _MOST_UNROLLED_STEPS // 4 else 1,
        width.kernel if row_steps <= LONGEST_UNROLLED_ROW else 8,
    )


def _describe_tile(
    builder: WindowBuilder, down: Tiling, across: Tiling, lanes: int, chunked: bool
) -> None:
    job = builder.job
    sides = zip(
        job.sliding_dhw[1:], (down, across), _unrolling(job, down, across, lanes), strict=True
    )
    for name, (axis, tiles, unroll) in zip(("Down", "Across"), sides, strict=True):
        builder.nested(
            name,
            tile=tiles.tile,
            step=tiles.step,
            span=tiles.span,
            first=tiles.first,
            taps=axis.kernel,
            stride=axis.stride,
            dilation=axis.dilation,
            unroll=unroll,
        )
    builder.field("shift_h", down.shift, fixed=len(job.axes) == 1)
    builder.field("shift_w", across.shift, fixed=chunked)
    read, write = _chunk_widths(job, across.tile) if chunked else (lanes, lanes)
    clamped = not chunked and _can_clamp(job)
    # A branch for each row keeps its loads from starting early, which only costly rows can afford.
    long_rows = not chunked and min(down.span, across.span) >= (8 if job.keyed else 16)
    builder.constants(
        chunked=chunked,
        read_width=read,
        write_width=write,
        lead=-across.shift * lanes % read if chunked else 0,
        clamped=clamped,
        skips_rows=long_rows and not clamped,
        deep=len(job.axes) == 3,
    )
