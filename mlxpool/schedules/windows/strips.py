"""Down the columns of a row of windows, then across. See metal/schedules/windows/strips.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlxpool.core.job import WindowJob
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import ceil_div, evenly
from mlxpool.schedules import cost
from mlxpool.schedules.choice import SIMD_WIDTH, Choice
from mlxpool.schedules.cost import Work
from mlxpool.schedules.tables import Table
from mlxpool.schedules.windows import reduce
from mlxpool.schedules.windows.geometry import WindowBuilder
from mlxpool.schedules.windows.staging import Staging, Zone, staged_work

_SETUP, _ROW_SETUP = 70, 6  # instructions
_USUAL_BATCH, _LONGEST_BATCH = 4, 6
_MOST_TAPS = 256  # down a strip, which adds them up in one run


@dataclass(frozen=True)
class Strips(Choice):
    """From a staged zone, one element at a time."""

    name, variant = "strips", "reduce"
    unrolling = ("batch",)

    stage: int
    batch: int = 1  # rows that a thread loads at once

    @classmethod
    def offers(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        if len(job.axes) > 1 and job.windows.taps >= 36 and reduce.worth_staging(job):
            yield cls(table.threadgroup, reduce.team_stage(table), _USUAL_BATCH)

    @classmethod
    def alternatives(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        if _suits(job):
            yield cls(table.threadgroup, reduce.team_stage(table), _batch(job))

    def work(self, job: WindowJob) -> Work | None:
        staging = _staging(job, 1, staged=True)
        if not (zone := staging.best_zone(self.stage, self.threadgroup)):
            return None
        depth, height, row = job.dhw
        strips = zone.samples * zone.d * zone.h * _vectors(job, zone, 1)
        results = ceil_div(math.prod(zone) * job.windows.channels, SIMD_WIDTH) * SIMD_WIDTH / strips
        batches, across = depth.taps * ceil_div(height.taps, self.batch), results * row.taps
        down = batches * self.batch
        strip = Work(
            strips,
            cached_bytes=cost.traffic(job)[1],
            shared_bytes=self.stage,
            setup=_SETUP * (1 + results) + _ROW_SETUP * (batches + across),
            arithmetic=cost.arithmetic(job, 1, down, down + across, results),
            accesses=(down + across) / 2,
            turns=1 + down + 2 * across,
            waits=0.5,
        )
        return staged_work(strip, self.threadgroup, staging, zone)

    def launches(self, job: WindowJob) -> list[Launch] | None:
        return _launches(self, job, "pool_strips", _staging(job, 1, staged=True))


@dataclass(frozen=True)
class WideStrips(Choice):
    """Straight from device memory, in wide loads along the row."""

    name, variant = "wide-strips", "reduce"
    unrolling = "batch", "width"

    stage: int
    width: int
    batch: int

    @classmethod
    def alternatives(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        depth, height, _ = job.dhw
        if _suits(job) and depth.taps * height.taps <= _MOST_TAPS and _widest(job) > 1:
            small = cls(
                table.threadgroup, table.stage // 3 // 1024 * 1024, _widest(job), _batch(job)
            )
            large = replace(small, threadgroup=2 * table.threadgroup, stage=table.largest_stage)
            yield small if small.work(job) else large

    def work(self, job: WindowJob) -> Work | None:
        staging = _staging(job, self.width, staged=False)
        if not (zone := staging.best_zone(self.stage, self.threadgroup)):
            return None
        (depth, height, row), size = job.dhw, job.source.size
        vectors = _vectors(job, zone, self.width)
        strips, results = (
            ceil_div(zone.samples * zone.d * zone.h * count, SIMD_WIDTH)
            * SIMD_WIDTH
            / self.threadgroup
            for count in (vectors, zone.w * job.windows.channels)
        )
        batches = strips * depth.taps * ceil_div(height.taps, self.batch)
        loads, across = batches * self.batch, results * row.taps
        source_bytes, target_bytes = cost.traffic(job)
        work = Work(
            staging.groups(zone) * self.threadgroup,
            cost.touched_bytes(job),
            source_bytes * reduce.rereads(depth) * reduce.rereads(height) + target_bytes,
            self.stage,
            setup=_SETUP * (1 + strips + 2 * results) + _ROW_SETUP * (batches + across),
            arithmetic=cost.arithmetic(job, self.width, loads, loads, 0)
            + cost.arithmetic(job, 1, 0, across, results),
            accesses=results * len(job.writes),
            turns=strips * self.width + 2 * across,
            waits=batches + 1,
            registers=cost.state_registers(job, self.width)
            + self.batch * max(self.width * size / 4, 1),
        )
        apart = job.row_bytes * height.size / height.out
        return work.reading(loads, [cost.access(self.width * size, vectors, apart, False)])

    def launches(self, job: WindowJob) -> list[Launch] | None:
        if _widest(job) % self.width or job.row_bytes >= 2**30:
            return None
        staging = _staging(job, self.width, staged=False)
        return _launches(self, job, "pool_wide_strips", staging)


def _batch(job: WindowJob) -> int:
    taps = job.dhw[1].taps
    return evenly(taps, _LONGEST_BATCH) if taps <= _LONGEST_BATCH + 2 else _LONGEST_BATCH


def _widest(job: WindowJob) -> int:
    return math.gcd(job.dhw[2].size * job.windows.channels % job.chunk, job.chunk)


def _suits(job: WindowJob) -> bool:
    return len(job.axes) > 1 and reduce.lacks_channels(job) and job.windows.taps >= 9


def _launches(
    choice: Strips | WideStrips, job: WindowJob, entry: str, staging: Staging
) -> list[Launch] | None:
    taps = job.windows.spanned + job.dhw[2].size  # they count from the row's start
    if job.backward or choice.threadgroup % SIMD_WIDTH or taps >= job.reducer.most_taps:
        return None
    zone = staging.best_zone(choice.stage, choice.threadgroup)
    if zone is None or choice.batch > 2 * _LONGEST_BATCH:
        return None
    builder = WindowBuilder(job, fixed_window=False, fixed_channels=True)
    staging.describe(builder, zone)
    builder.constants(read_width=choice.vector_width, batch=choice.batch)
    builder.trusted_lanes = choice.vector_width
    builder.divisor("by_columns", _vectors(job, zone, choice.vector_width))
    groups = staging.groups(zone)
    return [builder.launch(entry, "windows/strips", groups, choice.threadgroup, choice.stage)]


def _vectors(job: WindowJob, zone: Zone, width: int) -> int:
    """Of strips, for one row of the zone's windows. Those may start within a vector."""
    row, channels = job.dhw[2], job.windows.channels
    return ceil_div(min(row.reach(zone.w) * channels + width - 1, row.size * channels), width)


def _staging(job: WindowJob, width: int, staged: bool) -> Staging:
    def strip_bytes(zone: Zone) -> int:
        strips = zone.samples * zone.d * zone.h * _vectors(job, zone, width) * width
        return strips * job.reducer.state_bytes

    sources = {"source": job.source} if staged else {}
    return Staging(job, reduce.window_extents(job), sources, strip_bytes)
