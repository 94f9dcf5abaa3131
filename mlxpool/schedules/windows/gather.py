"""Backward passes in which each cell looks up its own windows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlxpool.core.job import WindowJob
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import Adaptive, ceil_div
from mlxpool.schedules import cost
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.cost import Work
from mlxpool.schedules.tables import SHORTEST_DIRECT_ROW, Table
from mlxpool.schedules.windows.cell_work import looping
from mlxpool.schedules.windows.geometry import WindowBuilder

_STACKED_FROM = (
    32  # samples; sharing a search among several of them then beats sharing it in a band
)


@dataclass(frozen=True)
class Gather(Choice):
    name = variant = "gather"
    unrolling = "turns", "width"

    width: int = 1
    turns: int = 1  # vectors that a thread stores, one after another

    @classmethod
    def offers(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        if job.backward:
            yield cls(2 * table.threadgroup, job.chunk, turns=4)

    def work(self, job: WindowJob) -> Work:
        lanes = math.gcd(self.width, job.windows.channels)
        return looping(job, lanes, 1, items=self.width // lanes).repeated(self.turns)

    def launches(self, job: WindowJob) -> list[Launch] | None:
        if not job.backward or self.width > job.chunk:
            return None
        lanes = math.gcd(self.width, job.windows.channels)
        builder = WindowBuilder(job, lanes)
        builder.items([axis.size for axis in job.dhw])
        builder.constants(items=self.width // lanes, turns=self.turns)
        threads = ceil_div(math.prod(job.target_shape), self.width * self.turns)
        return [builder.cover("pool_gather", "windows/gather", threads, self.threadgroup)]


@dataclass(frozen=True)
class Bands(Choice):
    """See metal/schedules/windows/bands.metal."""

    name = variant = "bands"
    unrolling = ("width",)

    width: int = 1

    @classmethod
    def offers(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        whole_sectors = job.row_bytes % 32 == 0 or job.row_bytes > 4 * SHORTEST_DIRECT_ROW
        tall = job.dhw[1].size > 2 * job.dhw[1].out
        if job.backward and tall and whole_sectors and job.windows.samples < _STACKED_FROM:
            yield cls(2 * table.threadgroup, job.channel_width)

    def work(self, job: WindowJob) -> Work:
        height, row = job.dhw[1:]
        work, rows = looping(job, self.width, 1).repeated(2), height.size / height.out
        size, length = job.target.size, row.size * job.windows.channels
        store = cost.access(
            self.width * size, length / self.width, length * size * rows, length * size % 32 == 0
        )
        return work._replace(threads=work.threads * 2 / rows).writing(rows, [store])

    def launches(self, job: WindowJob) -> list[Launch] | None:
        depth, height, width = job.dhw
        windows = job.windows
        if (
            not (job.backward and job.reducer.uniform and isinstance(height, Adaptive))
            or job.store
            or "twin" in job.streams
            or height.out > height.size
            or job.channel_width % self.width
        ):
            return None
        builder = WindowBuilder(job, self.width)
        bands = builder.items([depth.size, height.out, width.size])
        threads = windows.samples * bands * windows.channels // self.width
        return [builder.cover("pool_bands", "windows/bands", threads, self.threadgroup)]
