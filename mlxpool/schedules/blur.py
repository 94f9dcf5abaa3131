"""Strips of a binomial filter, or of its transpose. See metal/schedules/blur.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import UNIT_AXIS, Sliding, ceil_div
from mlxpool.core.windows.downsampling import BlurJob
from mlxpool.schedules.builder import Builder
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.tables import Table

_MOST_LOADS = 64  # in one thread's unrolled strip


def _plane(job: BlurJob) -> tuple[int, Sliding, Sliding]:
    """Samples, height and width. A 1-D pool's strips run along it, or else across its planes."""
    windows = job.windows
    axes = [axis for axis in windows.axes if isinstance(axis, Sliding)]
    if len(axes) == 2:
        return windows.samples, axes[0], axes[1]
    if windows.channels > 1:
        return windows.samples, axes[0], UNIT_AXIS
    return 1, Sliding(windows.samples, windows.samples), axes[0]


def _widest(job: BlurJob) -> int:
    """The most elements of the full array in one load: channels, or else a row's whole strides."""
    chunk, w = job.chunk, _plane(job)[2]
    if job.windows.channels > 1:
        return math.gcd(chunk, job.windows.channels)
    return math.gcd(chunk, w.size) if w.stride <= 2 and w.size == w.out * w.stride else 1


def _clean_rows(job: BlurJob, axis: Sliding) -> tuple[int, int]:
    overhang = (axis.out - 1) * axis.stride + axis.kernel - axis.before - axis.size
    if job.windows.pad_mode == "constant":
        return 0, axis.size
    begin = min(axis.before + 1, axis.size) if axis.before else 0
    return begin, max(axis.size - 1 - overhang if overhang > 0 else axis.size, begin)


@dataclass(frozen=True)
class BlurStrips(Choice):
    name, variant, job_type = "blur", "vector", BlurJob
    unrolling = "width", "tile_h"

    width: int = 1
    tile_h: int = 1  # windows down a strip

    @classmethod
    def offers(cls, job: BlurJob, table: Table) -> Iterator[Choice]:
        _, h, w = _plane(job)
        width = _widest(job) if job.windows.channels > 1 else min(_widest(job), 4)
        rows = min(
            2 if job.windows.channels > 1 and width > 2 else 7 if job.backward or width == 1 else 4,
            table.longest_tile,
        )
        while rows > 1 and ((rows - 1) * h.stride + h.kernel) * w.kernel > _MOST_LOADS:
            rows -= 1
        yield cls(table.threadgroup, width, rows)

    def _unrolled(self, job: BlurJob) -> tuple[float, float]:
        _, h, w = _plane(job)
        rows, strides = (self.tile_h - 1) * h.stride + h.kernel, h.stride * w.stride
        if job.backward:
            return self.width * rows * w.kernel / strides, self.width * self.tile_h * strides
        return self.width * rows * w.kernel, self.width * self.tile_h

    def launches(self, job: BlurJob) -> list[Launch] | None:
        windows, (samples, h, w) = job.windows, _plane(job)
        along = windows.channels == 1 and self.width > 1
        if self.width > _widest(job) or self.tile_h > _MOST_LOADS:
            return None
        lanes = self.width // w.stride if along and not job.backward else self.width
        along = along and lanes > 1
        builder, mode = Builder(job, "Blur"), f"POOL_PAD_{windows.pad_mode}".upper()
        filters = {
            name: f"PoolFilter<{a.kernel}, {a.stride}, {a.before}, {a.after}, {mode}>"
            for name, a in (("H", h), ("W", w))
        }
        builder.types(**filters)
        rows = self.tile_h * (h.stride if job.backward else 1)
        builder.constants(lanes=lanes, along=along, rows=rows, backward=job.backward)
        builder.constants(rows_are_samples=len(windows.axes) == windows.channels == 1)
        builder.trusted_lanes = self.width

        builder.field("samples", samples)
        builder.field("channels", windows.channels, not windows.channels_last)
        for name, axis in (("height", h), ("width", w)):
            builder.field(name, axis.size)
            builder.field(f"out_{name}", axis.out)
        for name, row in zip(("clean_begin", "clean_end"), _clean_rows(job, h), strict=True):
            builder.field(name, row)
        height, width = (h.size, w.size) if job.backward else (h.out, w.out)
        vectors, width = (1, width // lanes) if along else (windows.channels // lanes, width)
        strips = ceil_div(height, rows)
        builder.divisor("by_vectors", vectors, not windows.channels_last)
        builder.divisor("by_columns", width)
        builder.divisor("by_strips", strips)
        threads = samples * strips * width * vectors
        return [builder.cover("pool_blur", "blur", threads, self.threadgroup)]
