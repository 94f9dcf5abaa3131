"""One thread for each result. It runs any window job whose reducer combines states."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlxpool.core.job import WindowJob
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import Adaptive
from mlxpool.core.windows.planes import three_axes
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.cost import Work
from mlxpool.schedules.tables import Table
from mlxpool.schedules.windows.cell_work import looping
from mlxpool.schedules.windows.gather import Gather
from mlxpool.schedules.windows.geometry import AXIS_NAMES, WindowBuilder


@dataclass(frozen=True)
class Direct(Choice):
    name = variant = "direct"

    @classmethod
    def offers(cls, job: WindowJob, table: Table) -> Iterator[Choice]:
        yield cls(2 * table.threadgroup)

    def work(self, job: WindowJob) -> Work:
        return looping(job, 1, 1)

    def launches(self, job: WindowJob) -> list[Launch] | None:
        if job.backward:
            return Gather(self.threadgroup).launches(job)
        windows = job.windows
        # A view's axes cannot be merged, but a global window's size need not be compiled in.
        axes = [Adaptive(each.size, 1) if windows.is_global else each for each in windows.axes]
        # A transform is written for the job's own axes.
        transformed = job.load or job.store
        builder = WindowBuilder(job, axes=None if transformed else axes)
        builder.items([axis.out for axis in three_axes(axes)])
        builder.contiguous_strides(windows.leading[-1] if len(windows.leading) > 1 else None)
        if len(windows.leading) <= 2 and len(job.reads) == 1 and not transformed:
            samples = ["outer", "inner"][: len(windows.leading)]
            names = [*samples, *AXIS_NAMES[-len(axes) :], "channel"][: len(windows.full_shape)]
            builder.view_strides = {f"p.stride_{name}": dim for dim, name in enumerate(names)}
        results = math.prod(job.target_shape)
        return [builder.cover("pool_direct", "windows/direct", results, self.threadgroup)]
