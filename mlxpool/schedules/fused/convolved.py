"""A pool of a convolution that is never stored. See metal/schedules/fused/convolved.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mlxpool.core.job import WindowJob
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import UNIT_AXIS, Sliding, ceil_div
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.tables import Table
from mlxpool.schedules.windows.geometry import WindowBuilder

# A GPU does about this many multiply-adds in the time that it moves a byte: 10 on an H100, and
# more on Apple's.
_OPERATIONS_PER_BYTE = 10
# Storing the convolution means writing and reading it, by a kernel that is not at memory speed.
_STORED_PASSES = 3
_OVERHEAD, _PER_CELL = 1.4, 8  # instructions for each multiply-add, and for each cell besides
_LONGEST_SPAN = 16


class Filter(NamedTuple):
    axes: tuple[Sliding, ...]  # from the input to the convolution's output
    depth: int  # the channels that one output reads
    depthwise: bool


@dataclass(frozen=True, kw_only=True)
class ConvolvedJob(WindowJob):
    """Its source is the convolution's input, and its load holds the weights."""

    headroom, task = 2, "convolved"
    filter: Filter

    @property
    def traits(self) -> str:
        taps = "x".join(str(axis.kernel) for axis in self.filter.axes)
        return f"filter={taps}x{self.filter.depth} {self.windows.traits}"


@dataclass(frozen=True)
class Convolved(Choice):
    name = variant = "convolved"
    job_type = ConvolvedJob
    unrolling = "width", "tile_w"
    scaffold = 1000

    width: int = 1
    tile_w: int = 1

    @classmethod
    def offers(cls, job: ConvolvedJob, table: Table) -> Iterator["Convolved"]:
        row, width = job.sliding_dhw[2], job.channel_width
        cells = max(table.tile_registers // 24, 4)
        tile = max((cells - row.kernel) // row.stride + 1, 1)
        yield cls(table.threadgroup, width, tile)

    def _span(self, job: ConvolvedJob) -> int:
        row = job.sliding_dhw[2]
        return (self.tile_w - 1) * row.stride + row.kernel

    def _unrolled(self, job: ConvolvedJob) -> tuple[float, float]:
        return self._span(job) * self.width, self.tile_w * self.width

    def beats_storing(self, job: ConvolvedJob) -> bool:
        """Overlapping windows convolve a cell again, and matrix units go unused."""
        _, column, row = job.sliding_dhw
        cells = column.out * column.kernel * ceil_div(row.out, self.tile_w) * self._span(job)
        products = job.filter.depth * math.prod(axis.kernel for axis in job.filter.axes)
        narrowness = 1 + 1 / self.width
        work = cells / job.windows.plane * (products * _OVERHEAD * narrowness + _PER_CELL)
        allowed = _STORED_PASSES * job.source.size * _OPERATIONS_PER_BYTE
        return self._span(job) <= _LONGEST_SPAN and work <= allowed

    def launches(self, job: ConvolvedJob) -> list[Launch] | None:
        *_, down, across = UNIT_AXIS, *job.filter.axes
        if job.windows.channels % self.width or self._span(job) > _LONGEST_SPAN:
            return None
        builder = WindowBuilder(job, self.width)
        builder.constants(tile=self.tile_w, span=self._span(job))
        builder.constants(depthwise=job.filter.depthwise, depth=job.filter.depth)
        for name, axis in (("Down", down), ("Across", across)):
            steps = {"stride": axis.stride, "dilation": axis.dilation}
            builder.nested(name, taps=axis.kernel, before=axis.before, **steps)
        _, column, row = job.dhw
        tiles = builder.items([1, column.out, ceil_div(row.out, self.tile_w)])
        threads = job.windows.samples * tiles * (job.windows.channels // self.width)
        return [builder.cover("pool_convolved", "fused/convolved", threads, self.threadgroup)]
