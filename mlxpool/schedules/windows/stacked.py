"""Each thread takes one place in several samples. See metal/schedules/windows/stacked.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlxpool.core.job import WindowJob
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import ceil_div, evenly
from mlxpool.schedules import cost
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.cost import Work
from mlxpool.schedules.tables import SECTOR, Table
from mlxpool.schedules.windows.cell_work import looping
from mlxpool.schedules.windows.geometry import WindowBuilder

_MOST_LANES = 128
_MOST_TAPS = 256  # it adds them up in one run
_MOST_NARROW_TAPS = 40  # in a volume; past them, strips read each cell less often
_LONGEST_BATCH = 4
_MOST_CACHED_BYTES = 128  # for each thread, between its loads along a row
_REGISTERS = 80


@dataclass(frozen=True)
class Stacked(Choice):
    name = variant = "stacked"
    caution = 1.05
    unrolling = "stack", "width", "batch"

    stack: int
    width: int = 1
    batch: int = 1  # taps along a row that a thread loads at once

    @classmethod
    def alternatives(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        width, overlap = job.channel_width, math.prod(axis.overlap for axis in job.axes)
        narrow_volume = len(job.axes) == 3 and width == 1
        most_taps = _MOST_NARROW_TAPS if narrow_volume else _MOST_TAPS
        if (job.sliding and overlap > 4) or (not job.backward and job.windows.taps > most_taps):
            return
        taps = job.dhw[2].taps
        batch = 1 if job.backward else evenly(taps, _LONGEST_BATCH)
        step = job.source_size(job.dhw[2]) / job.target_size(job.dhw[2])
        stacks = [8, 16, 4] if width == 1 else [2, 4]
        if narrow_volume and job.windows.taps <= 8 and 16 * batch <= table.tile_registers // 2:
            stacks = [16]  # finding so small a window costs more than pooling it
        if job.backward and not job.keyed and 1 < width <= 4:
            stacks.append(8)
        for lanes in (evenly(job.windows.samples, stack) * width for stack in stacks):
            cached = lanes * step * job.source.size <= _MOST_CACHED_BYTES or lanes <= 4 * width
            if lanes * batch <= table.tile_registers // 2 and cached:
                yield cls(table.threadgroup, lanes // width, width, batch)

    def _apart(self, job: WindowJob) -> int:
        """Samples from one of a stack to the next: whole sectors, if few threads then idle."""
        apart = ceil_div(job.windows.samples, self.stack)
        plane = math.prod(job.target_shape) // job.windows.samples * min(cost.sizes(job)[1])
        # As many planes as a sector has bytes fill whole sectors, whatever their size.
        for aligning in (SECTOR, SECTOR // math.gcd(plane, SECTOR)):
            if self.stack > 1 and apart > 2 * self.stack * aligning:
                return apart + -apart % aligning
        return apart

    def work(self, job: WindowJob) -> Work:
        work = looping(job, self.width, self.stack, self.batch)
        return work._replace(
            threads=work.threads * self._apart(job) * self.stack / job.windows.samples
        )

    def launches(self, job: WindowJob) -> list[Launch] | None:
        if job.channel_width % self.width or self.stack * self.width * self.batch > _MOST_LANES:
            return None
        if (self.stack - 1) * self._apart(job) > job.windows.samples:
            return None
        builder = WindowBuilder(job, self.width, fixed_window=False)
        builder.registers = _REGISTERS
        builder.constants(stack=self.stack, batch=self.batch)
        builder.field("zone_samples", self._apart(job))
        if not job.backward:
            builder.contiguous_strides()
        places = builder.items([job.target_size(axis) for axis in job.dhw])
        threads = math.prod((self._apart(job), places, job.windows.channels // self.width))
        return [builder.cover("pool_stacked", "windows/stacked", threads, self.threadgroup)]
