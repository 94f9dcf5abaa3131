"""Strips of a fractional max pool, or of its gradient. See metal/schedules/fractional.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import mlx.core as mx

from mlxpool.core import limits
from mlxpool.core.axes import ceil_div
from mlxpool.core.downsampling import FractionalJob
from mlxpool.core.job import Spec, float_bits
from mlxpool.core.launch import Launch
from mlxpool.core.windows import three_axes
from mlxpool.schedules.builder import Builder
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.tables import Table

_MOST_LOADS = 40  # in one thread's unrolled strip


@dataclass(frozen=True)
class FractionalStrips(Choice):
    name, variant, runs = "fractional", "direct", FractionalJob

    tile_h: int = 1  # rows in a strip

    @classmethod
    def offers(cls, job: FractionalJob, table: Table) -> Iterator[Choice]:
        rows = min(_MOST_LOADS // math.prod(job.windows.kernel), 7, table.longest_tile)
        yield cls(table.threadgroup, 16 if job.backward else max(rows, 1))

    def details(self) -> list[str]:
        return [f"tile {self.tile_h}x1"]

    def launches(self, job: FractionalJob) -> list[Launch] | None:
        windows, grid = job.windows, job.windows.grid
        if self.tile_h > 64:
            return None
        builder = Builder(math.prod(grid.full_shape) > limits.MAX_AXIS // 2)
        builder.params = "PoolFractionalParams"
        builder.buffers = "PoolFractionalBuffers<PoolKernel>"
        builder.types(Element=job.dtype, Tap=windows.tap_dtype)
        builder.constants(rank=len(grid.axes), rows=self.tile_h, batch=4, threads=self.threadgroup)
        builder.constants(has_taps=job.taps, has_indices=job.indices)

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
        builder.divisor("by_channels", grid.channels, not grid.channels_last)
        builder.divisor("by_columns", width)
        builder.divisor("by_strips", strips)
        builder.divisor("by_layers", layers, flat)

        types = {
            "shifts": mx.float32,
            "indices": mx.int32,
            "source": job.dtype,
            "target": job.dtype,
        }
        shape = grid.full_shape if job.backward else grid.pooled_shape
        for name in job.inputs:
            builder.read(name, types.get(name, windows.tap_dtype))
        for name in job.outputs:
            builder.write(name, Spec(shape, types.get(name, windows.tap_dtype)))
        groups = ceil_div(grid.samples * layers * strips * width * grid.channels, self.threadgroup)
        entry = "pool_fractional_backward" if job.backward else "pool_fractional"
        shared = 4 * self.tile_h * self.threadgroup * job.backward
        return [builder.launch(entry, ["schedules/fractional"], groups, self.threadgroup, shared)]
