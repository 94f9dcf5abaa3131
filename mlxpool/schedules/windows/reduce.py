"""A team of threads shares each window. See metal/schedules/windows/reduce.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import mlx.core as mx

from mlxpool.core.job import CHUNK_BYTES, Spec, WindowJob
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import Axis, ceil_div
from mlxpool.schedules import cost
from mlxpool.schedules.choice import SIMD_WIDTH, Choice
from mlxpool.schedules.cost import Work
from mlxpool.schedules.tables import NARROWEST_WIDE_LOAD, Table
from mlxpool.schedules.windows.geometry import WindowBuilder
from mlxpool.schedules.windows.staging import Extent, Staging, Zone, staged_work

_MOST_PARTS = 1024
_MOST_BATCH = 16
_SMALL_BYTES, _LONGEST_WALK = 2**21, 64  # the walk is a thread's loads
_WINDOW_SETUP, _ROW_SETUP, _MERGE_SETUP = 90, 20, 10  # instructions
_FILE = "windows/reduce"


def wants_teams(job: WindowJob, table: Table) -> bool:
    if job.backward or not job.sliding:
        return not job.backward
    taps = job.windows.taps
    scarce = math.prod(job.target_shape) < table.busy_threads // 16
    overlap = math.prod(axis.overlap for axis in job.axes)
    return (taps > 64 and overlap <= 4) or (taps >= 4096 and scarce)


@dataclass(frozen=True)
class Reduce(Choice):
    name = variant = "reduce"
    caution = 1.05
    unrolling = "batch", "width"

    width: int = 1
    batch: int = 4  # loads that a thread has in flight
    team: int = 1  # threads to a window
    parts: int = 1  # threadgroups to a window

    @classmethod
    def offers(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        if job.backward or (job.sliding and job.windows.taps < 16):
            return
        row, chunked = job.dhw[2], _prefers_chunks(job)
        width, threadgroup = job.chunk if chunked else job.channel_width, 2 * table.threadgroup
        wide = width * job.source.size >= NARROWEST_WIDE_LOAD
        cells_per_load = width if chunked else 1
        items = math.prod(job.target_shape) * cells_per_load // width
        adjacent = _adjacent_items(job, width)
        to_coalesce = min(SIMD_WIDTH // adjacent, max(row.taps // cells_per_load // 4, 1))
        to_fill = min(ceil_div(table.busy_threads, items), job.windows.taps // cells_per_load // 16)
        lanes = max(to_coalesce, to_fill)
        team = min(1 << (lanes - 1).bit_length(), threadgroup // adjacent)
        # A second launch is worth it only when one would leave most of the GPU idle.
        parts = min(lanes // team // (2 if wide else 1), _MOST_PARTS)
        # On a small array the host's time for it exceeds what a few larger teams take alone.
        largest = threadgroup // min(adjacent, 2)
        is_small = cost.traffic(job)[0] <= _SMALL_BYTES
        if parts > 1 and is_small and job.windows.taps // cells_per_load <= _LONGEST_WALK * largest:
            team, parts = largest, 1
        # Narrow loads need more in flight; a SIMD group that streams a long row needs few.
        if chunked and team == SIMD_WIDTH:
            batch = 2
        elif wide or row.taps <= (12 if job.keyed else 4):
            batch = 4
        else:
            long_walk = row.taps >= 2 * _MOST_BATCH * team * max(parts, 1)
            narrowest = width * job.source.size <= 2 and not job.keyed
            batch = _MOST_BATCH if long_walk and narrowest else 8
        yield cls(threadgroup, width, batch, team, max(parts, 1))

    @classmethod
    def alternatives(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        for usual in cls.offers(job, table):
            if isinstance(usual, Reduce) and usual.parts == 1:
                for width in {usual.width, job.chunk if job.windows.channels == 1 else usual.width}:
                    for team in {max(usual.team * 2**power // 4, 1) for power in range(5)}:
                        yield replace(usual, width=width, team=team)

    def _adjacent(self, job: WindowJob) -> int:
        return min(_adjacent_items(job, self.width), self.threadgroup // self.team)

    def work(self, job: WindowJob) -> Work:
        channels, (depth, height, row) = job.windows.channels, job.dhw
        chunked = channels == 1 and self.width > 1
        lanes, size, sharing = 1 if chunked else self.width, job.source.size, self.team * self.parts
        columns = ceil_div(row.taps, self.width // lanes)
        across = _lanes_across(job, sharing, columns)
        rows = depth.taps * ceil_div(height.taps, sharing // across)
        batches = rows * ceil_div(columns, across * self.batch)
        # The ends of a row that chunks do not divide go cell by cell.
        ends = rows * ceil_div(self.width, across) * (chunked and not _rows_align(job))
        adjacent, window_step = max(self._adjacent(job), 1), channels * row.size / row.out
        if across > 1 and adjacent * lanes == channels:
            adjacent *= across
        step = window_step if self.team == across else row.size * channels
        load = cost.access(self.width * size, adjacent, step * size, self.width > 1)
        loads, merges = batches * self.batch, math.log2(self.team) + (self.width - 1) * chunked
        source_bytes, target_bytes = cost.traffic(job)
        work = Work(
            math.prod(job.target_shape) // lanes * sharing,
            cost.touched_bytes(job),
            source_bytes * rereads(depth) * rereads(height) + target_bytes,
            _totals_bytes(job, lanes, self.threadgroup),
            launches=1 + (self.parts > 1),
            setup=_WINDOW_SETUP
            + _ROW_SETUP * (rows + ends + 2 * (depth.taps - 1))
            + _MERGE_SETUP * (merges + batches),
            arithmetic=cost.arithmetic(job, self.width, loads, loads, 0)
            + cost.arithmetic(job, lanes, ends, ends + 2 * merges, 1),
            accesses=loads - rows * ceil_div(columns, across) + len(job.writes),
            waits=batches + ends / 2,
            registers=cost.state_registers(job, 2 * self.width)
            + self.batch * max(self.width * size / 4, 1),
        )
        return work.reading(rows * ceil_div(columns, across) + ends, [load])

    def launches(self, job: WindowJob) -> list[Launch] | None:
        channels, results = job.windows.channels, math.prod(job.target_shape)
        # Wide loads run along the row if there are no channels to run across.
        chunked = channels == 1 and self.width > 1
        lanes = 1 if chunked else self.width
        adjacent = self._adjacent(job)
        if (
            job.backward
            or self.width > job.chunk
            or self.batch > _MOST_BATCH
            or not adjacent
            or channels % lanes
            or (chunked and job.dhw[2].dilation > 1)
            or (self.parts > 1 and self.parts * results > 2**24)
        ):
            return None

        builder = _team_builder(job, lanes, partial=self.parts > 1)
        builder.constants(chunked=chunked, read_width=self.width, batch=self.batch)
        builder.trusted_lanes = self.width
        columns = ceil_div(job.dhw[2].taps, self.width if chunked else 1)
        across = _lanes_across(job, self.team * self.parts, columns)
        builder.divisor("by_columns", across)
        builder.field("row_lanes", self.team * self.parts // across)
        if self.parts == 1:
            return [self._launch(builder, "pool_reduce", lanes, adjacent, self.team, 1)]

        states = Spec((self.parts, results * job.reducer.state_bytes), mx.uint8)
        builder.write("partial", states, "parts")
        merger = _team_builder(job, lanes, partial=False)
        merger.read("parts", states)
        merger.trusted_lanes = 1
        merging_team = min(ceil_div(self.parts, 2), self.threadgroup // adjacent)
        return [
            self._launch(builder, "pool_reduce", lanes, adjacent, self.team, self.parts),
            self._launch(merger, "pool_merge_parts", lanes, adjacent, merging_team, 1),
        ]

    def _launch(
        self, builder: WindowBuilder, entry: str, lanes: int, adjacent: int, team: int, parts: int
    ) -> Launch:
        job = builder.job
        builder.items([axis.out for axis in job.dhw])
        per_group = adjacent * (self.threadgroup // (adjacent * team))
        builder.divisor("by_adjacent", adjacent, fixed=not job.windows.channels_last)
        builder.divisor("by_team", team)
        builder.divisor("by_parts", self.parts, fixed=self.parts == 1)
        builder.field("items_per_group", per_group)
        groups = ceil_div(math.prod(job.target_shape) // lanes, per_group) * parts
        totals = _totals_bytes(job, lanes, self.threadgroup)
        return builder.launch(entry, _FILE, groups, self.threadgroup, totals)


@dataclass(frozen=True)
class StagedReduce(Choice):
    """For short rows that wide loads do not divide."""

    name, variant = "staged-reduce", "reduce"
    unrolling = ("batch",)

    stage: int
    batch: int = 8

    @classmethod
    def offers(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        if len(job.axes) == 1 and worth_staging(job):
            yield cls(table.threadgroup, team_stage(table))

    @classmethod
    def alternatives(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        if lacks_channels(job) and job.windows.taps >= 16:
            for threadgroup, stage in product(
                (1, 2), (team_stage(table), team_stage(table) * 2 // 3)
            ):
                yield cls(
                    threadgroup * table.threadgroup,
                    stage - stage % CHUNK_BYTES,
                    8 if job.dhw[2].taps > 12 else 4,
                )

    def _team(self, job: WindowJob, zone: Zone) -> int:
        items = math.prod(zone) * job.windows.channels
        return max(min(self.threadgroup // items, job.dhw[2].taps // 8), 1)

    def work(self, job: WindowJob) -> Work | None:
        staging = Staging(job, window_extents(job), {"source": job.source})
        if not (zone := staging.best_zone(self.stage, self.threadgroup, one_turn=True)):
            return None
        channels, team, (depth, height, row) = job.windows.channels, self._team(job, zone), job.dhw
        rows, merges = depth.taps * height.taps, math.log2(team)
        loads = rows * ceil_div(row.taps, team * self.batch) * self.batch
        digits = [(team, channels), (channels, 1), *_window_digits(job, staging, zone)]
        lane = Work(
            math.prod(zone) * channels * team,
            cached_bytes=cost.traffic(job)[1],
            shared_bytes=self.stage + _totals_bytes(job, 1, self.threadgroup),
            setup=_WINDOW_SETUP + _ROW_SETUP * rows + _MERGE_SETUP * (merges + loads / self.batch),
            arithmetic=cost.arithmetic(job, 1, loads, loads + merges, 1),
            accesses=loads / 2,
            turns=loads * cost.bank_turns(job.source.size, digits),
        )
        return staged_work(lane, self.threadgroup, staging, zone)

    def launches(self, job: WindowJob) -> list[Launch] | None:
        if job.backward or self.batch > _MOST_BATCH or self.threadgroup % SIMD_WIDTH:
            return None
        staging = Staging(job, window_extents(job), {"source": job.source})
        zone = staging.best_zone(self.stage, self.threadgroup, one_turn=True)
        if zone is None:
            return None
        builder = _team_builder(job, 1, partial=False, fixed_channels=True)
        staging.describe(builder, zone)
        team = self._team(job, zone)
        builder.constants(chunked=False, read_width=1, batch=self.batch)
        builder.divisor("by_adjacent", 1, fixed=True)
        builder.divisor("by_team", team)
        builder.divisor("by_columns", team)
        builder.field("row_lanes", 1, fixed=True)
        builder.field("scratch_slot", self.stage // CHUNK_BYTES, fixed=True)
        shared, groups = self.stage + _totals_bytes(job, 1, self.threadgroup), staging.groups(zone)
        return [builder.launch("pool_staged_reduce", _FILE, groups, self.threadgroup, shared)]


def rereads(axis: Axis) -> float:
    return max(axis.taps * axis.out / axis.size, 1)


def _window_digits(job: WindowJob, staging: Staging, zone: Zone) -> list[tuple[int, float]]:
    """How far apart neighbouring windows lie in threadgroup memory, along w, h, d and samples."""
    pitches = (*staging.pitches(zone, source=True), job.windows.channels)
    steps = (1, *(axis.size / axis.out for axis in job.dhw))
    return [(count, pitch * step) for count, pitch, step in zip(zone, pitches, steps, strict=True)][
        ::-1
    ]


def team_stage(table: Table) -> int:
    """The teams' totals take the rest of the table's threadgroup memory."""
    return table.stage * 7 // 8


def _rows_align(job: WindowJob) -> bool:
    row = job.dhw[2]
    return row.size % job.chunk == 0 and row.taps % job.chunk == 0


def _prefers_chunks(job: WindowJob) -> bool:
    row = job.dhw[2]
    return job.windows.channels == 1 and row.dilation == 1 and (_rows_align(job) or row.taps >= 256)


def lacks_channels(job: WindowJob) -> bool:
    return not job.backward and job.channel_width * job.source.size < NARROWEST_WIDE_LOAD


def worth_staging(job: WindowJob) -> bool:
    narrow = job.channel_width == 1 and job.windows.channels < SIMD_WIDTH
    small = job.sliding and job.windows.taps < 16
    return narrow and not (job.backward or small or (_prefers_chunks(job) and _rows_align(job)))


def _adjacent_items(job: WindowJob, width: int) -> int:
    return min(max(job.windows.channels // width, 1), SIMD_WIDTH)


def _team_builder(
    job: WindowJob, lanes: int, partial: bool, fixed_channels: bool = False
) -> WindowBuilder:
    results = dict(job.writes) if partial else ()
    builder = WindowBuilder(
        job, lanes, fixed_window=False, fixed_channels=fixed_channels, without=results
    )
    builder.constants(partial=partial, state_bytes=job.reducer.state_bytes)
    return builder


def window_extents(job: WindowJob) -> list[Extent]:
    return [Extent(axis.out, axis.reach, lambda n: n) for axis in job.dhw]


def _lanes_across(job: WindowJob, lanes: int, columns: int) -> int:
    """Lays a window's lanes out in rows and columns, using as many of them as it can."""
    rows = job.dhw[1].taps
    coalesced_by_channels = job.windows.channels * job.source.size >= 64

    def rank(across: int) -> tuple[int, int]:
        steps = ceil_div(columns, across) * ceil_div(rows, lanes // across)
        return steps, across if coalesced_by_channels else -across

    small = [n for n in range(1, math.isqrt(lanes) + 1) if lanes % n == 0]
    return min([*small, *(lanes // n for n in small)], key=rank)


def _totals_bytes(job: WindowJob, lanes: int, threadgroup: int) -> int:
    return job.reducer.state_bytes * lanes * ceil_div(threadgroup, 256) * 256
