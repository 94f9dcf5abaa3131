"""Jobs in which each result is worked out alone. See metal/schedules/windows/cells.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlxpool.core.job import CHUNK_BYTES, CellJob, Spec
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import ceil_div
from mlxpool.schedules.builder import Builder
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.tables import Table
from mlxpool.schedules.windows.geometry import GeometryBuilder

_FILE = "windows/cells"


@dataclass(frozen=True)
class Cells(Choice):
    name, variant, job_type = "cells", "direct", CellJob
    unrolling = "turns", "width"

    width: int = 1
    turns: int = 1  # vectors that a thread stores

    @classmethod
    def offers(cls, job: CellJob, table: Table) -> Iterator[Choice]:
        if "key" in job.buffers:
            width, turns = (8, 4) if "greatest" in job.buffers else (4, 2)
            yield cls(table.threadgroup, min(CHUNK_BYTES // job.target.size, width), turns)
        yield cls(2 * table.threadgroup)

    def launches(self, job: CellJob) -> list[Launch]:
        windows = job.windows
        lanes = math.gcd(self.width, windows.channels)
        builder = GeometryBuilder(job, windows.axes, lanes, without=["greatest"])
        builder.items([1] * (3 - len(windows.axes)) + [axis.out for axis in windows.axes])
        key, greatest = job.buffers.get("key"), job.buffers.get("greatest")
        builder.buffers = "PoolCellBuffers<PoolKernel>"
        builder.types(Key=key.dtype if key else "int")
        builder.constants(has_key=bool(key), has_tags=bool(greatest))
        builder.constants(width=self.width, turns=self.turns)
        elements = math.prod(windows.pooled_shape)
        groups = ceil_div(elements, self.width * self.turns * self.threadgroup)
        if not greatest:
            return [builder.launch("pool_cells", _FILE, groups, self.threadgroup)]

        tags, last = Spec((groups,), job.target), Builder(job, without=job.buffers)
        builder.write("tags", tags)
        last.buffers = builder.buffers
        last.types(Key=job.target)
        last.field("samples", groups)
        last.read("key", tags, "tags")
        last.write("tags", greatest, "greatest")
        room = max(self.threadgroup, 256) * job.target.size
        room += -room % CHUNK_BYTES
        return [
            builder.launch("pool_cells", _FILE, groups, self.threadgroup, room),
            last.launch("pool_greatest_key", _FILE, 1, self.threadgroup, room),
        ]
