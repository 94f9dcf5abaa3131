"""Jobs in which each result is worked out alone. See metal/schedules/windows/cells.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlxpool.core.job import CHUNK_BYTES, CellJob, Spec, needs_wide_index
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import ceil_div
from mlxpool.schedules.builder import Builder
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.tables import Table
from mlxpool.schedules.windows.geometry import GeometryBuilder

_FILES = ["schedules/windows/cells"]
_BUFFERS = "PoolCellBuffers<PoolKernel>"


@dataclass(frozen=True)
class Cells(Choice):
    name, variant, runs = "cells", "direct", CellJob

    width: int = 1
    turns: int = 1  # vectors that a thread stores

    @classmethod
    def offers(cls, job: CellJob, table: Table) -> Iterator[Choice]:
        if job.key is not None:
            width, turns = (8, 4) if job.greatest else (4, 2)
            yield cls(table.threadgroup, min(CHUNK_BYTES // job.target.size, width), turns)
        yield cls(2 * table.threadgroup)

    def launches(self, job: CellJob) -> list[Launch]:
        windows = job.windows
        lanes = math.gcd(self.width, windows.channels)
        builder = GeometryBuilder(windows, windows.axes, lanes, needs_wide_index(windows))
        builder.items([1] * (3 - len(windows.axes)) + [axis.out for axis in windows.axes])
        self._describe(builder, job)
        builder.constants(run=self.width, turns=self.turns)
        builder.part("rule", job.rule)
        builder.write("target", Spec(windows.pooled_shape, job.target))
        if job.key is not None:
            builder.read("key", job.key)
        elements = math.prod(windows.pooled_shape)
        groups = ceil_div(elements, self.width * self.turns * self.threadgroup)
        if not job.greatest:
            return [builder.launch("pool_cells", _FILES, groups, self.threadgroup)]

        builder.write("tags", Spec((groups,), job.target))
        last = Builder()
        self._describe(last, job)
        last.types(Key=job.target, Rule="int")
        last.field("samples", groups)
        last.read("key", job.target, "tags")
        last.write("tags", Spec((1,), job.target), "greatest")
        room = max(self.threadgroup, 256) * job.target.size
        room += -room % CHUNK_BYTES
        return [
            builder.launch("pool_cells", _FILES, groups, self.threadgroup, room),
            last.launch("pool_greatest_key", _FILES, 1, self.threadgroup, room),
        ]

    def _describe(self, builder: Builder, job: CellJob) -> None:
        builder.buffers = _BUFFERS
        builder.types(Key="int" if job.key is None else job.key, Target=job.target)
        builder.constants(has_key=job.key is not None, has_tags=job.greatest)
