"""Strips of a fractional max pool, or of its gradient. See metal/schedules/fractional.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlxpool.core.job import float_bits
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import ceil_div
from mlxpool.core.windows.downsampling import FractionalJob
from mlxpool.core.windows.planes import three_axes
from mlxpool.schedules.builder import Builder
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.tables import Table

_LONGEST_STRIP = 32


@dataclass(frozen=True)
class FractionalStrips(Choice):
    name, variant, job_type = "fractional", "direct", FractionalJob
    unrolling = ("batch",)

    tile_h: int = 1  # rows in a strip, at most
    batch: int = 1  # rows whose loads are in flight

    @classmethod
    def offers(cls, job: FractionalJob, table: Table) -> Iterator[Choice]:
        if job.backward:
            yield cls(table.threadgroup, _LONGEST_STRIP, 4)
            return
        if job.windows.kernel[-2] <= 2:
            yield cls(table.threadgroup, 4)
        threads = math.prod(job.windows.pooled_shape)
        rows = min(max(threads // (2 * table.busy_threads), 4), _LONGEST_STRIP)
        yield cls(table.threadgroup, rows, 4)

    def launches(self, job: FractionalJob) -> list[Launch] | None:
        windows, grid = job.windows, job.windows.grid
        if self.tile_h > 64 or self.batch > 16:
            return None
        builder = Builder(job, "Fractional")
        builder.types(Tap=windows.tap_dtype)
        builder.constants(rank=len(grid.axes), taps_h=windows.kernel[-2], batch=self.batch)
        walks = self.batch > 1 and not job.backward
        if not walks:
            builder.constants(rows=self.tile_h, threads=self.threadgroup)
        builder.constants(has_taps="taps" in job.buffers, has_indices="indices" in job.buffers)

        axes, flat = three_axes(grid.axes), len(grid.axes) == 2
        kernel, pitches = (1, *windows.kernel)[-3:], [0.0, *windows.pitches][-3:]
        for name, axis, taps, pitch in zip("dhw", axes, kernel, pitches, strict=True):
            absent = flat and name == "d"
            builder.field(f"{name}.size", axis.size, absent)
            builder.field(f"{name}.out", axis.out, absent)
            builder.field(f"{name}.taps", taps, fixed=True)
            builder.field(f"{name}.pitch_bits", float_bits(pitch), absent)
        layers, height, width = (axis.size if job.backward else axis.out for axis in axes)
        strips = ceil_div(height, self.tile_h)
        builder.field("samples", grid.samples)
        builder.field("strip", ceil_div(height, strips) if walks else self.tile_h, not walks)
        builder.divisor("by_channels", grid.channels, not grid.channels_last)
        builder.divisor("by_columns", width)
        builder.divisor("by_strips", strips)
        builder.divisor("by_layers", layers, flat)

        groups = ceil_div(grid.samples * layers * strips * width * grid.channels, self.threadgroup)
        entry = "pool_fractional" + ("_backward" if job.backward else "_walk" if walks else "")
        shared = 4 * self.tile_h * self.threadgroup * job.backward
        return [builder.launch(entry, "fractional", groups, self.threadgroup, shared)]
