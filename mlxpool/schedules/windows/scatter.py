"""Each window adds to the one cell that it names. See metal/schedules/windows/scatter.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import mlx.core as mx

from mlxpool.core.job import WindowJob
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import Adaptive, Axis, ceil_div
from mlxpool.schedules import cost
from mlxpool.schedules.choice import SIMD_WIDTH, Choice
from mlxpool.schedules.cost import Work
from mlxpool.schedules.tables import Table
from mlxpool.schedules.windows.geometry import AXIS_NAMES, WindowBuilder
from mlxpool.schedules.windows.staging import Extent, Staging, staged_work

_AXIS_SETUP = 18  # instructions
_COLOUR_WAITS = 1  # a colour's barrier and its reads take about as long as a trip to memory


@dataclass(frozen=True)
class Scatter(Choice):
    name = variant = "scatter"

    stage: int

    @classmethod
    def offers(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        if _suits(job):
            yield cls(table.threadgroup, table.stage)

    @classmethod
    def alternatives(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        if _suits(job):
            yield cls(table.threadgroup, table.largest_stage)

    def work(self, job: WindowJob) -> Work | None:
        staging = _staging(job)
        zone = staging.best_zone(self.stage, self.threadgroup) if _applies(job) else None
        if zone is None:
            return None
        colours = math.prod(map(_colours, job.axes))
        along = (
            ceil_div(axis.holding(cells), _colours(axis))
            for axis, cells in zip(job.dhw, zone[1:], strict=True)
        )
        of_a_colour = zone.samples * math.prod(along) * job.windows.channels
        # Threads with no window left still find that out.
        items = colours * (ceil_div(of_a_colour, SIMD_WIDTH) * SIMD_WIDTH + self.threadgroup // 3)
        window = Work(
            items,
            shared_bytes=self.stage,
            setup=_AXIS_SETUP * (1 + len(job.axes)),
            arithmetic=cost.arithmetic(job, 1, 1, 1, 0),
            accesses=2,
            turns=6,
            waits=colours * _COLOUR_WAITS,
        )
        return staged_work(window, self.threadgroup, staging, zone)

    def launches(self, job: WindowJob) -> list[Launch] | None:
        if not _applies(job) or self.threadgroup % SIMD_WIDTH:
            return None
        staging = _staging(job)
        zone = staging.best_zone(self.stage, self.threadgroup)
        if zone is None:
            return None
        builder = WindowBuilder(job, fixed_window=False)
        builder.types(Total=_total(job))
        builder.constants(overlapping=_overlapping(job))
        staging.describe(builder, zone)
        for name, axis, cells in zip(AXIS_NAMES, job.dhw, zone[1:], strict=True):
            builder.field(f"{name}.colours", _colours(axis), fixed=not _overlapping(job))
            builder.divisor(f"{name}.by_windows", ceil_div(axis.holding(cells), _colours(axis)))
        file, groups = "windows/scatter", staging.groups(zone)
        return [builder.launch("pool_scatter", file, groups, self.threadgroup, self.stage)]


def _applies(job: WindowJob) -> bool:
    untransformed = job.store is None and "twin" not in job.streams
    return job.reducer.pointed and untransformed and not (job.reducer.ordered and _overlapping(job))


def _suits(job: WindowJob) -> bool:
    """Dilated windows need colours for cells that they only step over."""
    return _applies(job) and all(axis.dilation == 1 for axis in job.axes)


def _colours(axis: Axis) -> int:
    """How many windows apart two must lie to share no cell."""
    return min(axis.overlap, axis.out) if isinstance(axis, Adaptive) else axis.holding(1)


def _overlapping(job: WindowJob) -> bool:
    return any(_colours(axis) > 1 for axis in job.axes)


def _total(job: WindowJob) -> mx.Dtype:
    return mx.float32 if _overlapping(job) else job.target


def _staging(job: WindowJob) -> Staging:
    extents = [Extent(axis.size, axis.holding, lambda n: n) for axis in job.dhw]
    return Staging(job, extents, {**job.streams, "target": _total(job)}, lambda zone: 0)
