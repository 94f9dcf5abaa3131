"""Builders that start with a job's windows in them. See metal/geometry/windows.metal."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import mlx.core as mx

from mlxpool.core.job import Job, WindowJob
from mlxpool.core.windows.axes import Adaptive, Axis
from mlxpool.core.windows.planes import Windows, three_axes
from mlxpool.schedules.builder import Builder

AXIS_NAMES = "dhw"


def direction(job: WindowJob) -> str:
    return "backward" if job.backward else "holistic" if job.reducer.holistic else "forward"


class GeometryBuilder(Builder):
    """With `fixed_window` or `fixed_channels`, those are compiled in. Other sizes never are."""

    def __init__(
        self,
        job: Job[Windows],
        axes: Sequence[Axis],
        lanes: int,
        fixed_window: bool = True,
        fixed_channels: bool = False,
        without: Collection[str] = (),
    ) -> None:
        windows = job.windows
        super().__init__(job, without=without)
        self.absent = ("d.", "h.")[: 3 - len(axes)]
        for name, axis in zip(AXIS_NAMES, three_axes(axes), strict=True):
            self._describe(name, axis, fixed_window)
        fixed_channels = fixed_channels or not windows.channels_last
        self.field("rank", len(axes), fixed=True)
        self.field("samples", windows.samples)
        self.field("channels", windows.channels, fixed_channels)
        self.divisor("by_vectors", windows.channels // lanes, fixed_channels)
        self.constants(lanes=lanes)

    def items(self, counts: Sequence[int]) -> int:
        """Sets how many work items lie along (d, h, w); returns their product."""
        for name, count in zip(AXIS_NAMES, counts, strict=True):
            self.divisor(f"{name}.by_items", count)
        return math.prod(counts)

    def _describe(self, name: str, axis: Axis, fixed_window: bool) -> None:
        adaptive = isinstance(axis, Adaptive)
        whole = f"{name}." in self.absent or (adaptive and axis.whole)
        kind = "WHOLE" if whole else "ADAPTIVE" if adaptive else "SLIDING"
        self.expression(f"{name}.kind", f"POOL_{kind}")
        self.field(f"{name}.size", axis.size)
        self.field(f"{name}.out", axis.out, whole)
        self.field(f"{name}.dilation", axis.dilation, fixed_window or axis.dilation == 1)
        self.divisor(f"{name}.by_size", axis.size)
        self.divisor(f"{name}.by_span", axis.span, fixed_window and not adaptive)
        if isinstance(axis, Adaptive):
            self.divisor(f"{name}.by_out", axis.out, whole)
        else:
            self.field(f"{name}.taps", axis.kernel, fixed_window)
            self.field(f"{name}.stride", axis.stride, fixed_window)
            self.divisor(f"{name}.by_stride", axis.stride, fixed_window)
            self.field(f"{name}.before", axis.before)
        source, target = ("out", "size") if self.job.backward else ("size", "out")
        self.expression(f"{name}.target", f"p.{name}.{target}")
        self.expression(f"{name}.source", f"p.{name}.{source}")


class WindowBuilder(GeometryBuilder):
    """Also says which arrays the job has. See metal/common/kernel.metal."""

    job: WindowJob
    results = "Reducer::Result"

    def __init__(
        self, job: WindowJob, lanes: int = 1, axes: Sequence[Axis] | None = None, **options: Any
    ) -> None:
        super().__init__(job, axes or job.axes, lanes, **options)
        self.trusted_lanes, streams = lanes, job.streams
        self.types(
            Direction=f"Pool{direction(job).capitalize()}",
            Key=streams.get("key", mx.int32),
            Twin=streams.get("twin", job.target),
            Tag=streams.get("tags", mx.int32),
        )
        self.constants(**{f"has_{name}": name in streams for name in ("key", "twin", "tags")})

    def contiguous_strides(self, inner_samples: int | None = None) -> None:
        """The strides that direct.metal reads, for a row-contiguous source."""
        self.divisor("by_inner", inner_samples or 1, fixed=inner_samples is None)
        self.expression("stride_channel", "1")
        self.expression("stride_w", "p.channels")
        self.expression("stride_h", "p.stride_w * p.w.size")
        self.expression("stride_d", "p.stride_h * p.h.size")
        self.expression("stride_inner", "p.stride_d * p.d.size")
        self.expression("stride_outer", "p.stride_inner * p.by_inner.value")
