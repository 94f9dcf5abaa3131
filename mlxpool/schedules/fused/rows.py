"""One thread for each vector of channels in a `RowJob`. See metal/schedules/fused/rows.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from mlxpool.core.launch import Launch
from mlxpool.core.windows.rows import RowJob
from mlxpool.schedules.builder import Builder
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.tables import Table


@dataclass(frozen=True)
class RowVectors(Choice):
    name = variant = "rows"
    job_type = RowJob

    width: int

    @classmethod
    def offers(cls, job: RowJob, table: Table) -> Iterator[Choice]:
        yield cls(256, math.gcd(job.chunk, *job.windows.widths))

    def launches(self, job: RowJob) -> list[Launch] | None:
        rows = job.windows
        if any(width % self.width for width in rows.widths):
            return None
        kernel, items = Builder(job, "Row"), math.prod(rows.full_shape) // self.width
        kernel.params = "PoolRowParams<PoolKernel::parts>"
        kernel.widest_load = self.width
        kernel.constants(width=self.width, parts=len(rows.widths))
        kernel.field("items", items)
        kernel.divisor("vectors_in_row", sum(rows.widths) // self.width)
        kernel.divisor("rows_in_sample", math.prod(rows.leading[1:]))
        for index, end in enumerate(accumulate(rows.widths)):
            kernel.field(f"ends[{index}]", end)
        return [kernel.cover("pool_rows", "fused/rows", items, self.threadgroup)]
