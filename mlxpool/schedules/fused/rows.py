"""One thread for each vector of channels in a `RowJob`. See metal/schedules/fused/rows.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar

from mlxpool.core.job import CHUNK_BYTES, Job, Spec
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import ceil_div
from mlxpool.core.windows.rows import RowJob
from mlxpool.schedules.builder import Builder
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.tables import Table


@dataclass(frozen=True)
class RowVectors(Choice):
    name: ClassVar[str] = "rows"
    variant: ClassVar[str] = "rows"
    runs: ClassVar[type[Job]] = RowJob

    width: int

    @classmethod
    def offers(cls, job: RowJob, table: Table) -> Iterator[Choice]:
        yield cls(256, math.gcd(CHUNK_BYTES // job.dtype.size, *job.rows.widths))

    def launches(self, job: RowJob) -> list[Launch] | None:
        rows = job.rows
        if any(width % self.width for width in rows.widths):
            return None
        kernel, items = Builder(), math.prod(rows.full_shape) // self.width
        kernel.params = "PoolRowParams<PoolKernel::parts>"
        kernel.buffers = "PoolRowBuffers<PoolKernel>"
        kernel.types(Element=job.dtype)
        kernel.constants(width=self.width, parts=len(rows.widths))
        kernel.field("items", items)
        kernel.divisor("vectors_in_row", sum(rows.widths) // self.width)
        kernel.divisor("rows_in_sample", math.prod(rows.leading[1:]))
        for index, (part, end) in enumerate(zip(job.parts, accumulate(rows.widths), strict=True)):
            kernel.field(f"ends[{index}]", end)
            kernel.read(part, job.dtype)
        kernel.part("formula", job.formula)
        kernel.write("target", Spec(rows.full_shape, job.dtype))
        groups = ceil_div(items, self.threadgroup)
        return [kernel.launch("pool_rows", ["schedules/fused/rows"], groups, self.threadgroup)]
