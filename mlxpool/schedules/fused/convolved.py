"""A pool of a convolution that is never stored. See metal/schedules/fused/convolved.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlxpool.core.job import Job, Part, WindowJob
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


@dataclass(frozen=True)
class ConvolvedJob(Job):
    pool: WindowJob  # its source is the convolution's input
    filter: Filter

    @property
    def inputs(self) -> tuple[str, ...]:
        return "load.weights", *(name for name in self.with_filter.inputs if name != "load.weights")

    @property
    def with_filter(self) -> WindowJob:
        """The pool, whose load also carries the weights and the input's sizes."""
        load = self.pool.load or Part("PoolIdentity<Source>")
        *_, down, across = UNIT_AXIS, *self.filter.axes
        fields = ((f"after.{name}", value) for name, value in load.fields)
        operands = ((f"after.{name}", dtype) for name, dtype in load.operands)
        carrying = load._replace(
            struct=f"PoolFilter<Source, {load.struct}>",
            fields=(("height", down.size), ("width", across.size), *fields),
            operands=(("weights", self.pool.source), *operands),
        )
        return replace(self.pool, load=carrying)

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.pool.outputs


@dataclass(frozen=True)
class Convolved(Choice):
    name = variant = "convolved"
    runs = ConvolvedJob

    width: int = 1
    tile_w: int = 1

    @classmethod
    def offers(cls, job: ConvolvedJob, table: Table) -> Iterator["Convolved"]:
        row, width = job.pool.sliding_dhw[2], job.pool.channel_width
        cells = max(table.tile_registers // 24, 4)
        tile = max((cells - row.kernel) // row.stride + 1, 1)
        yield cls(table.threadgroup, width, tile)

    def details(self) -> list[str]:
        return [f"tile 1x{self.tile_w}"]

    def _span(self, job: ConvolvedJob) -> int:
        row = job.pool.sliding_dhw[2]
        return (self.tile_w - 1) * row.stride + row.kernel

    def beats_storing(self, job: ConvolvedJob) -> bool:
        """Overlapping windows convolve a cell again, and matrix units go unused."""
        _, column, row = job.pool.sliding_dhw
        cells = column.out * column.kernel * ceil_div(row.out, self.tile_w) * self._span(job)
        products = job.filter.depth * math.prod(axis.kernel for axis in job.filter.axes)
        narrowness = 1 + 1 / self.width
        work = cells / job.pool.windows.plane * (products * _OVERHEAD * narrowness + _PER_CELL)
        allowed = _STORED_PASSES * job.pool.source.size * _OPERATIONS_PER_BYTE
        return self._span(job) <= _LONGEST_SPAN and work <= allowed

    def launches(self, job: ConvolvedJob) -> list[Launch] | None:
        pool, (*_, down, across) = job.pool, (UNIT_AXIS, *job.filter.axes)
        if pool.windows.channels % self.width or self._span(job) > _LONGEST_SPAN:
            return None
        builder = WindowBuilder(job.with_filter, self.width)
        depth = pool.windows.channels if job.filter.depthwise else job.filter.depth
        builder.wide_index |= pool.windows.samples * down.size * across.size * depth >= 2**30
        builder.constants(
            tile=self.tile_w,
            span=self._span(job),
            depthwise=job.filter.depthwise,
            depth=job.filter.depth,
        )
        for name, axis in (("Down", down), ("Across", across)):
            builder.nested(
                name,
                taps=axis.kernel,
                stride=axis.stride,
                dilation=axis.dilation,
                before=axis.before,
            )
        _, column, row = pool.dhw
        tiles = builder.items([1, column.out, ceil_div(row.out, self.tile_w)])
        threads = pool.windows.samples * tiles * (pool.windows.channels // self.width)
        groups = ceil_div(threads, self.threadgroup)
        return [
            builder.launch(
                "pool_convolved", ["schedules/fused/convolved"], groups, self.threadgroup
            )
        ]
