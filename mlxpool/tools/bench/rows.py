"""A row is a workload in one layout, type and batch."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import mlx.core as mx

from mlxpool.api.explanation import problem_of
from mlxpool.core.problem import Windowed
from mlxpool.tools.cases import ALL_RECORDS, RECORDS_BY_MODULE
from mlxpool.tools.cases.record import Case, Record, Workload
from mlxpool.tools.cases.values import Sizes
from mlxpool.tools.cases.windows import stem_of, window_workload
from mlxpool.tools.jobs import Application

DTYPES = {"float16": mx.float16, "bfloat16": mx.bfloat16, "float32": mx.float32}
Direction = Literal["forward", "backward", "train"]  # "train" computes values and gradient

WORKLOADS = {
    name: (record, workload)
    for record in ALL_RECORDS.values()
    for name, workload in record.workloads.items()
}
# A group's name stands for all its workloads.
GROUPS = {
    {"windows": "all"}.get(module, module): names
    for module, records in RECORDS_BY_MODULE.items()
    if (names := [name for record in records for name in record.workloads])
}
GROUPS["family"] = ["roi-align", "roi-pool", "multi-scale-roi-align"] + [
    f"{name}-pool" for name in ("masked", "segment", "stats", "gem", "blur", "fractional")
]


@dataclass(frozen=True)
class Row:
    name: str
    record: Record
    workload: Workload
    layout: str  # as asked for; a workload may keep its own
    dtype_name: str

    @property
    def batch(self) -> int:
        return self.workload.batch

    @cached_property
    def case(self) -> Case:
        return self.workload.make(self.batch, self.layout)

    @property
    def shape(self) -> Sizes:
        """That of the input, or for unpooling of the result."""
        unpools = self.workload.op == "unpool"
        return (self.applied().outline() if unpools else self.case.operands)[0].shape

    def applied(self) -> Application:
        """With operands that are not evaluated yet."""
        return self.case.applied(DTYPES[self.dtype_name])

    @cached_property
    def problem(self) -> Windowed:
        """The first that it poses."""
        return problem_of(self.applied().results)

    def facts(self) -> dict[str, Any]:
        layout = self.case.options.get("layout")
        return {"op": self.workload.op or "block", "options": self.case.settings, "layout": layout}

    def least_bytes(self, direction: Direction = "forward") -> int:
        """What any implementation has to read and write."""
        application = self.applied()
        x, (y, *indices) = application.operands[0], application.outline()
        backward = sum(array.nbytes for array in [*application.operands, y, *indices])
        forward = backward - round(x.nbytes * (1 - self.workload.read))
        needs = "nothing" if indices else self.record.gradient_reads
        if direction != "train":
            return forward if direction == "forward" else backward + x.nbytes * (needs != "nothing")
        # Winners are found again, or written and read as a byte each.
        again = {"nothing": 0, "winners": min(x.nbytes, 2 * y.size), "input": x.nbytes}
        return forward + backward + again[needs]

    def with_batch(self, batch: int) -> "Row":
        return replace(self, workload=self.workload._replace(batch=max(batch, 1)))

    def shrunk_to(self, budget: int) -> "Row":
        """Results count too, unless they are a window pool's: others may dwarf their input."""
        application = self.applied()
        counted = [*application.operands, *([] if self.workload.op else application.outline())]
        fitting = self.batch * budget // sum(array.nbytes for array in counted)
        return self.with_batch(min(self.batch, fitting))

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.name, self.facts()["layout"], self.dtype_name]))


def named_row(name: str, layout: str, dtype_name: str) -> Row:
    return Row(name, *WORKLOADS[name], layout, dtype_name)


def window_row(op: str, shape: Sizes, layout: str, dtype_name: str, **options: Any) -> Row:
    """Of any size. `shape` has the channels first."""
    name = f"{stem_of(op)}{len(shape) - 2}d" + " with indices" * op.endswith("indices")
    workload = window_workload(op, shape, **options)
    return Row(name, ALL_RECORDS[stem_of(op)], workload, layout, dtype_name)
