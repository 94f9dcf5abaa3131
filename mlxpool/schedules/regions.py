"""Bins of boxes, their gradient, and changes of layout. See metal/schedules/regions.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import mlx.core as mx

from mlxpool.core.job import Spec, float_bits
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import ceil_div
from mlxpool.core.windows.regions import RegionGradientJob, RegionJob, TransposeJob
from mlxpool.schedules.builder import Builder
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.tables import Table

_SQUARE = 64  # the side of a transposed tile


def _builder(job: RegionJob | RegionGradientJob, lanes: int, *without: str) -> Builder:
    regions, builder = job.windows, Builder(job, "Region", without)
    builder.constants(lanes=lanes, levels=len(regions.levels), tags=job.reducer.tags)
    builder.constants(bins_h=regions.bins[0], bins_w=regions.bins[1])
    builder.constants(channels_last=regions.channels_last)
    for number, level in enumerate(regions.levels):
        builder.field(f"level[{number}].height", level.height)
        builder.field(f"level[{number}].width", level.width)
        builder.field(f"level[{number}].scale_bits", float_bits(level.scale))
        builder.field(f"level[{number}].least_area_bits", float_bits(level.least_area))
    for name in ("images", "channels", "boxes"):
        builder.field(name, getattr(regions, name))
    builder.divisor("by_vectors", regions.channels // lanes)
    return builder


def _widest(job: RegionJob | RegionGradientJob) -> int:
    if not job.windows.channels_last:
        return 1
    return math.gcd(job.chunk, job.windows.channels)


@dataclass(frozen=True)
class RegionBins(Choice):
    name, variant, job_type = "regions", "direct", RegionJob
    unrolling = ("width",)

    width: int = 1

    @classmethod
    def offers(cls, job: RegionJob, table: Table) -> Iterator[Choice]:
        yield cls(table.threadgroup, _widest(job))

    def launches(self, job: RegionJob) -> list[Launch] | None:
        if self.width > _widest(job):
            return None
        builder, threads = (
            _builder(job, self.width),
            math.prod(job.windows.pooled_shape) // self.width,
        )
        builder.trusted_lanes = self.width
        return [builder.cover("pool_regions", "regions", threads, self.threadgroup)]


@dataclass(frozen=True)
class RegionPatches(Choice):
    name, variant, job_type = "region patches", "gather", RegionGradientJob

    width: int = 1
    tile_h: int = 1
    tile_w: int = 1

    @classmethod
    def offers(cls, job: RegionGradientJob, table: Table) -> Iterator[Choice]:
        # With two tags, each channel works out its own weights, in a lot of code.
        width = min(_widest(job), 2) if job.reducer.tags > 1 else _widest(job)
        elements = math.prod(job.windows.map_shapes[job.level])
        # A thread visits its boxes one after another, so a small map gets small patches.
        while width > 2 and elements < width * table.busy_threads // 2:
            width //= 2
        roomy = not job.reducer.tags and 16 * width <= table.tile_registers
        columns = 4 if roomy and elements >= 8 * width * table.busy_threads else 2
        yield cls(table.threadgroup, width, 2, columns)

    def launches(self, job: RegionGradientJob) -> list[Launch] | None:
        regions, level = job.windows, job.windows.levels[job.level]
        if self.width > _widest(job) or self.tile_h * self.tile_w * self.width > 128:
            return None
        down, across = ceil_div(level.height, self.tile_h), ceil_div(level.width, self.tile_w)
        lines, words = regions.images * down + across, 4 * ceil_div(regions.boxes, 4 * 32)
        marker = _builder(job, self.width, *job.buffers.keys() - {"boxes"})
        gatherer, marks = _builder(job, self.width), Spec((lines, words), mx.uint32)
        for builder in (marker, gatherer):
            builder.constants(patch_h=self.tile_h, patch_w=self.tile_w)
            builder.field("wanted", job.level)
            builder.field("words", words)
            builder.divisor("by_tiles_h", down)
            builder.divisor("by_tiles_w", across)
        marker.divisor("by_lines", lines)
        marker.write("marking", marks, "marks")
        gatherer.read("marks", marks)
        patches = regions.images * down * across * regions.channels // self.width
        return [
            marker.cover("pool_mark_regions", "regions", lines * words, self.threadgroup),
            gatherer.cover("pool_gather_regions", "regions", patches, self.threadgroup),
        ]


@dataclass(frozen=True)
class Transposition(Choice):
    name, variant, job_type = "transpose", "tiled", TransposeJob

    @classmethod
    def offers(cls, job: TransposeJob, table: Table) -> Iterator[Choice]:
        yield cls(2 * table.threadgroup)

    def launches(self, job: TransposeJob) -> list[Launch] | None:
        if self.threadgroup % _SQUARE or _SQUARE**2 % self.threadgroup:
            return None
        samples, first, middle, last = job.windows.full_shape
        rows, columns = (first, middle * last) if job.windows.to_last else (first * middle, last)
        builder = Builder(job, "Transpose")
        # One more word to a row puts the cells of a column in different banks.
        pitch = _SQUARE + 4 // job.source.size
        builder.constants(side=_SQUARE, pitch=pitch, threads=self.threadgroup)
        for name, value in (("samples", samples), ("rows", rows), ("columns", columns)):
            builder.field(name, value)
        down, across = ceil_div(rows, _SQUARE), ceil_div(columns, _SQUARE)
        builder.divisor("by_down", down)
        builder.divisor("by_across", across)
        groups, shared = samples * down * across, _SQUARE * pitch * job.source.size
        return [builder.launch("pool_transpose", "transpose", groups, self.threadgroup, shared)]
