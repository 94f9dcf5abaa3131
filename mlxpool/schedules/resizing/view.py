"""What all launches of a resize share. See metal/schedules/resizing/ends.metal."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.job import CHUNK_BYTES, Spec, float_bits
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import ceil_div
from mlxpool.core.windows.resizing import LONGEST_ROW, TAPS, ResizeJob, Sampling, unchanged
from mlxpool.schedules.builder import Builder

UNIT = unchanged(1)
_CHANNELS_FOR_A_ROW = 32
_TOTALS_THREADS = 64
_COPIES = 4  # vectors of a neighbour to a thread


class Volume(NamedTuple):
    """A job as a kernel sees it: samples of three axes and channels."""

    axes: tuple[Sampling, Sampling, Sampling]
    samples: int
    channels: int
    backward: bool
    kind: str = "POOL_AS_IT_IS"

    @staticmethod
    def of(job: ResizeJob) -> "Volume":
        windows = job.windows
        d, h, w = (UNIT, UNIT, *windows.axes)[-3:]
        return Volume((d, h, w), windows.samples, windows.channels, job.backward)

    @staticmethod
    def with_rows(job: ResizeJob) -> "Volume":
        """For a march, which needs rows even where there is a single axis."""
        view = Volume.of(job)
        if len(job.windows.axes) > 1 or (job.neighbours and not job.windows.channels_last):
            return view
        axis = view.axes[2]
        if view.channels >= _CHANNELS_FOR_A_ROW:
            return view._replace(axes=(UNIT, axis, UNIT), kind="POOL_LENGTH_DOWN")
        axes = (UNIT, unchanged(view.samples), axis)
        return view._replace(axes=axes, samples=1, kind="POOL_SAMPLES_DOWN")

    @property
    def source(self) -> list[int]:
        return [axis.out if self.backward else axis.size for axis in self.axes]

    @property
    def target(self) -> list[int]:
        return [axis.size if self.backward else axis.out for axis in self.axes]

    def rows_to_fill(self, sizes: Sequence[int], lanes: int, threads: int) -> int:
        """The longest band, a power of two, that leaves work for so many threads of such lanes."""
        rows = self.samples * math.prod(sizes) * self.channels // (lanes * threads)
        return 1 << max(rows.bit_length() - 1, 0)

    def totals(self, job: ResizeJob) -> list[Launch]:
        """The launch that sums the weights of each stretched knot, if there are any."""
        if not (count := totals_before(self.axes)):
            return []
        spec = Spec((count,), mx.float32)
        bare = replace(job, reads=job.reads[:1], writes=(("target", spec),), neighbours=())
        builder = ResizeBuilder(replace(bare, load=None, store=None), self, 1, reads_totals=False)
        builder.write("target", spec, "totals")
        builder.samplings()
        groups = ceil_div(count, _TOTALS_THREADS)
        return [builder.finish("pool_totals", "passes", groups, _TOTALS_THREADS)]

    def marches(self, pulling: bool) -> bool:
        """Whether all axes go that way, with no more taps than their filters usually have."""
        return max(self.axes[2][:2]) * self.channels <= LONGEST_ROW and all(
            axis.filter == "same"
            or (axis.pulls(self.backward) == pulling and axis.taps == TAPS[axis.filter])
            for axis in self.axes
        )


def widest(job: ResizeJob) -> int:
    """The most channels in one load and one store."""
    chunk = min(CHUNK_BYTES // max(job.source.size, job.target.size), 8)
    return math.gcd(chunk, job.windows.channels, *job.neighbours)


def totals_before(axes: Sequence[Sampling]) -> int:
    return sum(axis.knots for axis in axes if axis.stretched)


class ResizeBuilder(Builder):
    job: ResizeJob

    def __init__(self, job: ResizeJob, view: Volume, lanes: int, reads_totals: bool = True) -> None:
        super().__init__(job, "Resize")
        if reads_totals and (count := totals_before(view.axes)):
            self.read("totals", Spec((count,), mx.float32))
        self.view, self.trusted_lanes = view, lanes
        self.types(Value=job.value)
        self.constants(lanes=lanes, view=view.kind, saturates=job.saturates)
        self.constants(neighbours=len(job.neighbours))
        self.field("samples", view.samples)
        self.field("channels", view.channels, not job.windows.channels_last)
        self.expression("cell_pitch", "p.channels")
        for side, sizes in (("source", view.source), ("target", view.target)):
            for name, size, axis in zip("dhw", sizes, view.axes, strict=True):
                self.field(f"{side}.{name}", size, axis is UNIT)

    def samplings(self) -> None:
        for i, (name, axis) in enumerate(zip("dhw", self.view.axes, strict=True)):
            self.sampling(name, axis, totals_before(self.view.axes[:i]))

    def sampling(self, name: str, axis: Sampling, first_total: int) -> None:
        flags = axis.stretched, axis.renormalises, axis.sparing or axis.stretched
        traits = ", ".join([f"POOL_{axis.filter.upper()}", *(str(flag).lower() for flag in flags)])
        self.types(**{name.upper(): f"PoolSampler<{traits}>"})
        self.field(f"{name}.points", axis.points, axis is UNIT)
        self.field(f"{name}.knots", axis.knots, axis is UNIT)
        self.field(f"{name}.taps", axis.taps, axis.taps == TAPS[axis.filter])
        if axis.filter == "same":
            return
        placement = axis.placement
        floats = dict(zip(placement._fields[:5], placement, strict=False))
        floats |= {"origin": placement.at(0), "inverse": placement.inverse}
        if axis.filter == "nearest":
            floats["threshold"] = axis.threshold
            self.field(f"{name}.ties_to_even", int(axis.ties_to_even))
        if axis.filter == "cubic":
            floats["coefficient"] = axis.coefficient
        if axis.stretched:
            floats["narrowing"] = 1 / axis.stretch
            self.field(f"{name}.first_total", first_total)
        for field, value in floats.items():
            self.field(f"{name}.{field}", float_bits(value), field == "divisor" and value == 1)

    def finish(self, entry: str, file: str, groups: int, threads: int, memory: int = 0) -> Launch:
        """The launch, with more groups to copy any neighbours."""
        if self.job.neighbours:
            groups = self._join(groups, threads)
        return self.launch(entry, f"resizing/{file}", groups, threads, memory)

    def _join(self, groups: int, threads: int) -> int:
        job, windows = self.job, self.job.windows
        widths, plane = job.widths, math.prod(axis.out for axis in windows.axes)
        own, before = widths[job.place], sum(widths[: job.place])
        if windows.channels_last:
            self.field("cell_pitch", sum(widths))
            self.field("first_channel", before)
            lanes, rows, cells = self.trusted_lanes, windows.samples * plane, 1
        else:
            self.divisor("by_own_planes", own)
            self.field("other_planes", sum(widths) - own)
            self.field("first_plane", before)
            lanes = math.gcd(CHUNK_BYTES // job.target.size, plane)
            rows, cells = windows.samples // own, plane
        self.detour = "pool_copy_neighbours"
        self.constants(copied_lanes=lanes, copies=_COPIES)
        self.field("b.rows", rows)
        self.field("b.row_pitch", sum(widths) * cells)
        for i, width in enumerate(job.neighbours):
            self.field(f"b.copied[{i}].group", groups)
            self.field(f"b.copied[{i}].start", sum(widths[: i + (i >= job.place)]) * cells)
            self.divisor(f"b.copied[{i}].by_vectors", width * cells // lanes)
            groups += ceil_div(rows * width * cells // lanes, threads * _COPIES)
        return groups
