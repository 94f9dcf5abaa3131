"""Builders that start with a job's windows in them. See metal/common/geometry.metal."""

import math
from collections.abc import Sequence

import mlx.core as mx

from mlxpool.core.job import Part, Spec, WindowJob
from mlxpool.core.windows.axes import Adaptive, Axis
from mlxpool.core.windows.planes import Windows, three_axes
from mlxpool.schedules.builder import Builder

AXIS_NAMES = "dhw"
_IDENTITY = ("transforms/identity",)


class GeometryBuilder(Builder):
    """With `fixed_window` or `fixed_channels`, those are compiled in. Other sizes never are."""

    def __init__(
        self,
        windows: Windows,
        axes: Sequence[Axis],
        lanes: int,
        wide_index: bool,
        backward: bool = False,
        fixed_window: bool = True,
        fixed_channels: bool = False,
    ) -> None:
        super().__init__(wide_index)
        self._absent = tuple(f"{name}." for name in AXIS_NAMES[: -len(axes)])
        for name, axis in zip(AXIS_NAMES, three_axes(axes), strict=True):
            self._describe_axis(name, axis, fixed_window)
            for side, size in zip(
                ("target", "source"), ("size", "out")[:: 1 if backward else -1], strict=True
            ):
                self.expression(f"{name}.{side}", f"p.{name}.{size}")
        fixed_channels = fixed_channels or not windows.channels_last
        self.field("rank", len(axes), fixed=True)
        self.field("samples", windows.samples)
        self.field("channels", windows.channels, fixed_channels)
        self.divisor("by_vectors", windows.channels // lanes, fixed_channels)
        self.constants(lanes=lanes)

    def field(self, name: str, value: int, fixed: bool = False) -> None:
        super().field(name, value, fixed or name.startswith(self._absent))

    def items(self, counts: Sequence[int]) -> int:
        """Sets how many work items lie along (d, h, w); returns their product."""
        for name, count in zip(AXIS_NAMES, counts, strict=True):
            self.divisor(f"{name}.by_items", count)
        return math.prod(counts)

    def _describe_axis(self, name: str, axis: Axis, fixed_window: bool) -> None:
        adaptive = isinstance(axis, Adaptive)
        whole = f"{name}." in self._absent or (adaptive and axis.whole)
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


class WindowBuilder(GeometryBuilder):
    """Also binds the job's arrays, load, reducer and store. See metal/common/kernel.metal.

    A launch that leaves unfinished states has no `results`.
    """

    def __init__(
        self,
        job: WindowJob,
        lanes: int = 1,
        *,
        axes: Sequence[Axis] | None = None,
        fixed_window: bool = True,
        fixed_channels: bool = False,
        results: bool = True,
    ) -> None:
        super().__init__(
            job.windows,
            axes or job.axes,
            lanes,
            job.wide_index,
            job.backward,
            fixed_window,
            fixed_channels,
        )
        self.job, self.detour, self.trusted_lanes = job, job.reducer.detour, lanes
        streams = job.streams
        self.types(
            Direction="PoolBackward" if job.backward else "PoolForward",
            Source=job.source,
            Key=streams.get("key", mx.int32),
            Twin=streams.get("twin", job.target),
            Target=job.target,
            Tag=streams.get("tags", mx.int32),
        )
        self.constants(**{f"has_{name}": name in streams for name in ("key", "twin", "tags")})
        for name, dtype in streams.items():
            if name in job.inputs:
                self.read(name, dtype)
            elif results:
                self.write(name, Spec(job.target_shape, dtype))
        self.part("reducer", job.reducer.part, results)
        self.part("load", job.load or Part("PoolIdentity<Source>", _IDENTITY), results)
        self.part("store", job.store or Part("PoolIdentity<Reducer::Result>", _IDENTITY), results)

    def contiguous_strides(self, inner_samples: int | None = None) -> None:
        """The strides that direct.metal reads, for a row-contiguous source."""
        self.divisor("by_inner", inner_samples or 1, fixed=inner_samples is None)
        self.expression("stride_channel", "1")
        self.expression("stride_w", "p.channels")
        self.expression("stride_h", "p.stride_w * p.w.size")
        self.expression("stride_d", "p.stride_h * p.h.size")
        self.expression("stride_inner", "p.stride_d * p.d.size")
        self.expression("stride_outer", "p.stride_inner * p.by_inner.value")
