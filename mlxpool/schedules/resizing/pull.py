"""A march down the target's columns. See metal/schedules/resizing/pull.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlxpool.core.job import CHUNK_BYTES
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import ceil_div, evenly
from mlxpool.core.windows.resizing import ResizeJob
from mlxpool.schedules.builder import Builder
from mlxpool.schedules.choice import SIMD_WIDTH, Choice
from mlxpool.schedules.resizing.view import UNIT, ResizeBuilder, Volume, widest
from mlxpool.schedules.tables import LARGE_JOB_BYTES, NARROWEST_WIDE_LOAD, SECTOR, Table

_MOST_ROWS = 64
_MOST_THREADS = 256  # that a group grows to
_MOST_LOADS = 64  # in flight in a thread
_STAGE = 16 * 1024
_LINE_THREADS = 8  # whose chunks make a cache line


@dataclass(frozen=True)
class Pulling(Choice):
    name, variant, job_type = "pull", "vector", ResizeJob
    unrolling = "batch", "width"

    width: int = 1
    columns: int = 1  # to a thread
    batch: int = 1  # source rows that it loads together
    rows: int = 16  # of a band
    run: int = 1  # adjacent columns in one store

    @classmethod
    def offers(cls, job: ResizeJob, table: Table) -> Iterator[Choice]:
        if (view := Volume.with_rows(job)).marches(pulling=True):
            if _goes_by_size(job, table) and _repays_staging(job, view):
                yield from StagedPulling.offers(job, table)
            usual = cls(*_usual(job, view, table))
            yield replace(usual, run=min(_useful_run(job, view, table), usual.columns))

    def _unrolled(self, job: ResizeJob) -> tuple[float, float]:
        d, _, w = Volume.with_rows(job).axes
        results = self.batch * self.columns * self.width
        return results * d.taps * w.taps, results

    def details(self) -> list[str]:
        return [f"{self.columns} columns of {self.rows} rows", *super().details()]

    def launches(self, job: ResizeJob) -> list[Launch] | None:
        view = Volume.with_rows(job)
        d, h, w = view.axes
        loads = self.columns * self.batch * d.taps * w.taps
        fits = self.width <= widest(job) and loads <= _MOST_LOADS and self.rows <= _MOST_ROWS
        fits &= not (self.columns % self.run or _longest_run(job, view, self.width) % self.run)
        if self.threadgroup % SIMD_WIDTH or not (fits and view.marches(pulling=True)):
            return None
        builder = ResizeBuilder(job, view, self.width)
        builder.samplings()
        stage = getattr(self, "stage", 0)
        builder.constants(columns=self.columns, batch=self.batch, most_rows=_MOST_ROWS, stage=stage)
        builder.constants(run=self.run)
        depth, height, _ = view.target
        builder.divisor("by_vectors", view.channels // self.width, not job.windows.channels_last)
        builder.divisor("by_depth", depth, d is UNIT)
        if not (spread := self._spread(builder, job, view)):
            return None
        blocks, threads, band = spread
        builder.field("band", band)
        builder.divisor("by_bands", bands := ceil_div(height, band))
        memory = stage + _MOST_ROWS * 4 * (2 * h.taps + 1) + 16
        launch = builder.finish("pool_pull", "pull", blocks * bands, threads, memory)
        return [*view.totals(job), launch]

    def _spread(
        self, builder: Builder, job: ResizeJob, view: Volume
    ) -> tuple[int, int, int] | None:
        """The groups across all planes, the threads of each, and the rows of a band."""
        depth, height, width = view.target
        row, slots = width * view.channels // self.width, self.threadgroup * self.columns
        builder.field("slots", slots)
        builder.divisor("by_columns", row)
        blocks = ceil_div(view.samples * depth * row, slots)
        return blocks, self.threadgroup, evenly(height, self.rows)


@dataclass(frozen=True)
class StagedPulling(Pulling):
    """A group takes as many threads as its rows fill, up to half as many again as it is given."""

    name, variant = "staged-pull", "tiled"

    stage: int = _STAGE

    @classmethod
    def offers(cls, job: ResizeJob, table: Table) -> Iterator[Choice]:
        is_narrow = widest(job) * job.target.size < NARROWEST_WIDE_LOAD
        if is_narrow and (view := Volume.with_rows(job)).marches(pulling=True):
            yield replace(cls(*_usual(job, view, table)), stage=min(table.stage, _STAGE))

    def _spread(
        self, builder: Builder, job: ResizeJob, view: Volume
    ) -> tuple[int, int, int] | None:
        depth, height, width = view.target
        all_planes, row = view.samples * depth, width * view.channels
        if self.run > 1 or (job.neighbours and job.windows.channels_last):
            return None
        vectors, usual = row // self.width, self.threadgroup * self.columns
        chunk = CHUNK_BYTES // job.target.size
        room = self.stage // job.target.size - chunk
        most = min(3 * usual // 2, max(usual, _MOST_THREADS * self.columns))
        if vectors > most:
            pieces = max(round(vectors / usual), ceil_div(vectors, most))
            planes, slots = 1, ceil_div(vectors, pieces)
            blocks, padded = all_planes * pieces, slots * pieces
            row_pitch = slots * self.width + (row - slots * self.width) % chunk
            rows = room // row_pitch
        else:
            planes = min(max(round(usual / vectors), 1), most // vectors, all_planes)
            if job.neighbours:  # a group's planes have to lie together in the target
                planes = math.gcd(1 << planes.bit_length() - 1, job.widths[job.place] * depth)
            blocks, slots, padded = ceil_div(all_planes, planes), planes * vectors, vectors
            row_pitch, rows = row, (room // planes - chunk) // row
        if rows < 1:
            return None
        band = evenly(height, self.rows)
        rows = evenly(band, rows)
        threads = ceil_div(slots, self.columns * SIMD_WIDTH) * SIMD_WIDTH
        runs = rows if slots < padded else 1 if rows == height else planes
        builder.divisor("by_team", max(threads // (runs * _LINE_THREADS), 1) * _LINE_THREADS)
        builder.divisor("by_columns", padded)
        builder.field("slots", slots)
        builder.field("planes", planes)
        builder.field("stage_rows", rows)
        builder.field("row_pitch", row_pitch)
        builder.field("plane_pitch", rows * row + (height - rows) * row % chunk)
        return blocks, threads, band


def _longest_run(job: ResizeJob, view: Volume, width: int) -> int:
    if job.neighbours and job.windows.channels_last:
        return 1
    chunk = min(job.chunk, CHUNK_BYTES // job.target.size)
    return math.gcd(view.target[2] * view.channels % chunk, chunk) // width


def _goes_by_size(job: ResizeJob, table: Table) -> bool:
    """Whether the length of a row may pick the kernel. Otherwise a new size compiles nothing."""
    target = job.writes[0][1]
    return table.stages_tiles and math.prod(target.shape) * job.target.size >= LARGE_JOB_BYTES


def _repays_staging(job: ResizeJob, view: Volume) -> bool:
    """Rows leave sectors partly written, and arithmetic is not the limit."""
    row = view.target[2] * view.channels * job.target.size
    only_widens = job.windows.copies and view.target[2] > view.source[2]
    return row % SECTOR > 0 and (only_widens or (row < 1.5 * SECTOR and view.axes[1].taps < 4))


def _useful_run(job: ResizeJob, view: Volume, table: Table) -> int:
    """Where rows shrink, runs would scatter the loads."""
    pays = _goes_by_size(job, table) and view.target[2] >= view.source[2]
    return _longest_run(job, view, widest(job)) if pays else 1


def _usual(job: ResizeJob, view: Volume, table: Table) -> tuple[int, ...]:
    """The fields of a `Pulling`. The cells that a thread loads together fill part of its tile."""
    width, taps = widest(job), view.axes[0].taps * view.axes[2].taps
    room = table.tile_registers // 4 // (taps * max(width * job.source.size // 4, 1))
    columns = max(min(4 // width, room // 2), 1)
    # A band's set-up grows with its taps. Where that is cheap, short bands write in better order.
    waves, shortest, longest = (1, 8, _MOST_ROWS) if taps >= 4 else (6, 4, 8 * taps)
    rows = view.rows_to_fill(view.target, width * columns, waves * table.busy_threads)
    batch = max(min(room // columns, 4), 1)
    return table.threadgroup, width, columns, batch, min(max(rows, shortest), longest)
