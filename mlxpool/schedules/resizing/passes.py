"""Any resize, one axis at a time. See metal/schedules/resizing/passes.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlxpool.core.job import Spec
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import ceil_div
from mlxpool.core.windows.resizing import ResizeJob, unchanged
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.resizing.view import ResizeBuilder, Volume, totals_before, widest
from mlxpool.schedules.tables import Table


def _pass_of(job: ResizeJob, source: Spec | None, target: Spec | None) -> ResizeJob:
    """Between arrays of unfinished values, or else the job's own ends with their transforms."""
    reads = dict(job.reads)
    if source:
        reads = {name: spec for name, spec in reads.items() if not name.startswith("load.")}
        job = replace(job, reads=(*(reads | {"source": source}).items(),), load=None)
    if target:
        kept = (each for each in job.reads if each[0].startswith(("source", "load.")))
        job = replace(job, reads=(*kept,), writes=(("target", target),), store=None, neighbours=())
    return job


@dataclass(frozen=True)
class ResizePasses(Choice):
    name, variant, job_type = "resize-passes", "direct", ResizeJob

    width: int = 1

    @classmethod
    def offers(cls, job: ResizeJob, table: Table) -> Iterator[Choice]:
        yield cls(table.threadgroup, widest(job))

    def launches(self, job: ResizeJob) -> list[Launch] | None:
        if self.width > widest(job):
            return None
        whole = Volume.of(job)
        sizes, wanted = whole.source, whole.target
        moving = [i for i, axis in enumerate(whole.axes) if axis.filter != "same"] or [2]
        # What shrinks goes first, so that no array on the way is larger than both ends.
        moving.sort(key=lambda i: wanted[i] > sizes[i])
        launches, source = whole.totals(job), None
        for turn, i in enumerate(moving):
            axis, sizes[i] = whole.axes[i], wanted[i]
            shape = job.windows.shape(sizes[-len(job.windows.axes) :])
            target = None if i == moving[-1] else Spec(shape, job.value)
            d, h, w = (axis if j == i else unchanged(size) for j, size in enumerate(sizes))
            view = whole._replace(axes=(d, h, w))
            builder = ResizeBuilder(_pass_of(job, source, target), view, self.width)
            if source:
                builder.read("source", source, f"pass{turn}")
            if source := target:
                builder.write("target", source, f"pass{turn + 1}")
            builder.sampling("w", axis, totals_before(whole.axes[:i]))
            builder.constants(axis=i, pulls=axis.pulls(job.backward))
            counts = *sizes, whole.channels // self.width
            for name, count in zip(("depth", "rows", "columns", "vectors"), counts, strict=True):
                builder.divisor(f"by_{name}", count)
            groups = ceil_div(whole.samples * math.prod(counts), self.threadgroup)
            launches.append(builder.finish("pool_resize_pass", "passes", groups, self.threadgroup))
        return launches
