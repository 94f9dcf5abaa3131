"""A kernel with its grid and arguments, and the builder that all variants use to make one."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.dtypes import dtype_name
from mlxpool.core.windows import Axis, ceil_div, three_axes
from mlxpool.schedules.job import Job

AXIS_NAMES = "dhw"


class Choice(NamedTuple):
    """Everything that the planner, or a tuning file, decides."""

    variant: str  # one of variants.VARIANTS
    threadgroup: int
    width: int = 1  # elements in one load
    tile_h: int = 1
    tile_w: int = 1  # for reduce and gather, the steps along a row that a thread takes at a time
    stage: int = 0  # bytes of threadgroup memory that hold a copy of the data
    team: int = 1  # threads to a window
    parts: int = 1  # threadgroups to a window

    def details(self) -> list[str]:
        tile, stage = f"tile {self.tile_h}x{self.tile_w}", f"stage {self.stage / 1024:g} KB"
        return [
            *([tile] if self.variant in ("vector", "tiled") else []),
            *([stage] if self.stage else []),
            *([f"team {self.team}"] if self.team > 1 else []),
            *([f"{self.parts} parts"] if self.parts > 1 else []),
        ]


class Kernel(NamedTuple):
    """All that is fixed at compile time. Equal kernels share one compilation."""

    entry: str
    files: tuple[str, ...]
    macros: tuple[tuple[str, str], ...]
    arguments: tuple[str, ...]  # fields of PoolParams that each launch passes
    constants: tuple[tuple[str, str], ...]  # the other fields, as expressions
    inputs: tuple[tuple[str, mx.Dtype], ...]
    outputs: tuple[tuple[str, mx.Dtype], ...]
    shared_bytes: int
    max_threads: int
    view_strides: tuple[tuple[str, int], ...]  # fields that may take the source's own strides


class Launch(NamedTuple):
    kernel: Kernel
    arguments: tuple[int, ...]
    output_shape: tuple[int, ...]
    grid: tuple[int, int, int]
    threadgroup: tuple[int, int, int]
    init_value: float | None


class Plan(NamedTuple):
    """Launches in order; each takes the outputs of the one before."""

    choice: Choice
    launches: tuple[Launch, ...]


def type_name(dtype: mx.Dtype) -> str:
    return "float" if dtype == mx.float32 else f"{dtype_name(dtype)}_t"


def _float_bits(value: float) -> int:
    return struct.unpack("i", struct.pack("f", value))[0]


def _float_literal(value: float) -> str:
    return f"{value:.9e}f"


class Builder:
    """Collects a launch. It starts with what every variant needs to know of the job."""

    def __init__(
        self,
        job: Job,
        lanes: int = 1,
        *,
        axes: Sequence[Axis] | None = None,
        fixed_window: bool = True,
        fixed_channels: bool = False,
    ) -> None:
        self.job = job
        self.inputs, self.outputs = job.inputs, job.outputs
        self.output_shape = job.target_shape
        self.view_strides: dict[str, int] = {}
        self._macros: dict[str, str] = {}
        self._arguments: dict[str, int] = {}
        self._constants: dict[str, str] = {}

        problem, axes = job.problem, axes or job.axes
        self._present = AXIS_NAMES[-len(axes) :]
        for name, axis in zip(AXIS_NAMES, three_axes(axes), strict=True):
            self._describe_axis(name, axis, fixed_window)
        fixed_channels = fixed_channels or not problem.channels_last
        self.field("samples", problem.samples)
        self.field("channels", problem.channels, fixed_channels)
        self.divisor("by_vectors", problem.channels // lanes, fixed_channels)
        self.define(LANES=lanes, RANK=len(axes), STAGED=0, CHUNKED=0, PARTIAL=0, MERGING=0)
        self._describe_policy()

    def define(self, **macros: object) -> None:
        for name, value in macros.items():
            self._macros[f"POOL_{name}"] = str(int(value) if isinstance(value, bool) else value)

    def field(self, name: str, value: int, fixed: bool = False) -> None:
        """Sets a field of PoolParams. A fixed one is compiled in, as is any of an absent axis."""
        axis, dot, _ = name.partition(".")
        if fixed or (dot and axis in AXIS_NAMES and axis not in self._present):
            self._constants[name] = str(value)
        else:
            self._arguments[name] = value

    def divisor(self, name: str, value: int, fixed: bool = False) -> None:
        """Division of numbers below 2**31 by multiplication (Granlund and Montgomery)."""
        shift = (value - 1).bit_length()
        multiplier = 0 if value == 1 << shift else ((1 << shift) - value << 32) // value + 1
        self.field(f"{name}.value", value, fixed)
        self.field(f"{name}.multiplier", multiplier - (multiplier >> 31 << 32), fixed)
        self.field(f"{name}.shift", shift, fixed)

    def items(self, counts: Sequence[int]) -> int:
        """Sets how many work items lie along (d, h, w); returns their product."""
        for name, count in zip(AXIS_NAMES, counts, strict=True):
            self.divisor(f"{name}.by_items", count)
        return math.prod(counts)

    def contiguous_strides(self, inner_samples: int | None = None) -> None:
        """The strides that direct.metal reads, for a row-contiguous source."""
        self.divisor("by_inner", inner_samples or 1, fixed=inner_samples is None)
        self._constants.update(
            stride_channel="1",
            stride_w="p.channels",
            stride_h="p.stride_w * p.w.size",
            stride_d="p.stride_h * p.h.size",
            stride_inner="p.stride_d * p.d.size",
            stride_outer="p.stride_inner * p.by_inner.value",
        )

    def launch(
        self,
        entry: str,
        files: Sequence[str],
        groups: int,
        threadgroup: int,
        shared_bytes: int = 0,
        init_value: float | None = None,
    ) -> Launch:
        arrays = {**self.inputs, **self.outputs}
        for name, macro in (("source", "SOURCE"), ("key", "KEY"), ("target", "TARGET")):
            self.define(**{macro: type_name(arrays.get(name, self.job.problem.dtype))})
        self.define(TAG=type_name(arrays.get("tags", mx.int32)))
        self.define(**{f"HAS_{name.upper()}": name in arrays for name in ("key", "target", "tags")})
        kernel = Kernel(
            entry,
            ("geometry", "vectors", *files),
            tuple(self._macros.items()),
            tuple(self._arguments),
            tuple(self._constants.items()),
            tuple(self.inputs.items()),
            tuple(self.outputs.items()),
            shared_bytes,
            max(threadgroup, 256),
            tuple(self.view_strides.items()),
        )
        # Whole groups only, and in two dimensions when one would overflow 32 bits.
        grid_rows = ceil_div(groups, (2**31 - 1) // threadgroup)
        grid = (ceil_div(groups, grid_rows) * threadgroup, grid_rows, 1)
        arguments = tuple(self._arguments.values())
        return Launch(kernel, arguments, self.output_shape, grid, (threadgroup, 1, 1), init_value)

    def _describe_axis(self, name: str, axis: Axis, fixed_window: bool) -> None:
        reduction = self.job.problem.reduction
        whole = name not in self._present or (axis.adaptive and axis.whole)
        kind = "WHOLE" if whole else "ADAPTIVE" if axis.adaptive else "SLIDING"
        self._constants[f"{name}.kind"] = f"POOL_{kind}"
        self.field(f"{name}.size", axis.size)
        self.field(f"{name}.out", axis.out, whole)
        for field, value in (("taps", axis.kernel), ("stride", axis.stride)):
            self.field(f"{name}.{field}", value, fixed_window or axis.adaptive)
        self.field(f"{name}.dilation", axis.dilation, fixed_window or axis.dilation == 1)
        if kind == "ADAPTIVE":
            self.divisor(f"{name}.by_out", axis.out)
            if self.job.backward:
                self.divisor(f"{name}.by_size", axis.size)
        elif kind == "SLIDING":
            self.field(f"{name}.before", axis.before)
            if reduction.kind in ("avg", "lp") and reduction.divisor is None:
                begin, end = axis.counted_range(reduction.count_padding)
                self.field(f"{name}.counted_begin", begin)
                self.field(f"{name}.counted_end", end)

    def _describe_policy(self) -> None:
        job, reduction = self.job, self.job.problem.reduction
        wide_offsets, wide_items, wide_positions, _ = job.integers
        widths = {"OFFSET": wide_offsets, "ITEM": wide_items, "POSITION": wide_positions}
        self.define(**{name: "pool_long" if wide else "int" for name, wide in widths.items()})
        self.define(BACKWARD=job.backward, FIXED_DIVISOR=reduction.divisor is not None)
        if reduction.divisor is not None:
            self.field("divisor_bits", _float_bits(reduction.divisor))
        if job.task == "spread":
            by_maximum = "SPLIT" if reduction.split_ties else "MAX"
            self.define(OP=f"POOL_{by_maximum if reduction.kind == 'max' else 'AVG'}_GRAD")
        elif job.has_windows:
            ops = {"pool": reduction.kind.upper(), "ties": "TIES"}
            self.define(OP=f"POOL_{ops.get(job.task, 'ARGMAX')}", IDENTITY=self._identity())
            self.define(VALUE=type_name(job.value_dtype))
            self.define(WIDENED=job.value_dtype != job.problem.dtype)
        if reduction.kind == "lp":
            power, root = _float_literal(reduction.power), _float_literal(1 / reduction.power)
            self.define(POWER=power, ROOT=root, ABSOLUTE=reduction.absolute)
            self.field("gain_bits", _float_bits(reduction.gain))

    def _identity(self) -> str:
        problem = self.job.problem
        if problem.reduction.kind != "max":
            return "0.0f"
        if mx.issubdtype(problem.dtype, mx.floating):
            return "-INFINITY"
        return f"({mx.iinfo(problem.dtype).min + 1}L - 1)"
