"""Two ways to add up the maps' gradient in the same order, or in none, at every run."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import mlx.core as mx

from mlxpool.core.job import Spec
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import ceil_div, evenly
from mlxpool.core.windows.points import MapGradientJob
from mlxpool.schedules import sort
from mlxpool.schedules.choice import SIMD_WIDTH, Choice
from mlxpool.schedules.points.seats import (
    MOST_SUMS,
    point_builder,
    seat,
    usual_band,
    widest,
)
from mlxpool.schedules.tables import Table

_SMALLEST_BLOCK = 64
_FEW_CHANNELS = 4  # beyond them, a sort that all channels share pays
_FEW_POINTS = 2**13
_MOST_CHUNKS = 2048  # of a sample's points, that a tile can list


@dataclass(frozen=True)
class SortedBins(Choice):
    """See metal/schedules/points/bins.metal."""

    name, variant, job_type = "sorted bins", "gather", MapGradientJob

    width: int = 1
    batch: int = 1  # vectors of channels that a thread takes
    band: int = 1
    passes: int = 1  # of the sort
    blocks: int = 1  # that the sort cuts a sample's points into

    @classmethod
    def offers(cls, job: MapGradientJob, table: Table) -> Iterator[Choice]:
        points, width = job.windows, widest(job)
        # A thread with more channels shares the cost of finding its points.
        sums = table.tile_registers // 4 if points.corners <= 8 else 8
        sums //= 1 + (points.channels_last and (width == 1 or job.source.size == 4))
        batch = evenly(points.channels // width, max(sums // width, 1))
        sorts = sort.usual(points.samples, points.sample_points, points.cells, table)
        yield cls(table.threadgroup, width, batch, usual_band(job), **sorts)

    def launches(self, job: MapGradientJob) -> list[Launch] | None:
        points, size, file = job.windows, self.threadgroup, "points/bins"
        samples, count = points.samples, points.sample_points
        entries = Spec((samples, count), mx.int32)
        sorting = sort.launches(job, ("bins", entries), points.cells, self.passes, self.blocks)
        if self.width > widest(job) or self.width * self.batch > MOST_SUMS or not sorting:
            return None
        binner = point_builder(job, without=["cotangents", "target"])
        binner.divisor("by_items", count)
        binner.write("marks", entries, "bins")

        # A thread may walk through a block's points, or through a bin's blocks.
        block = max(math.isqrt(count) // 2, _SMALLEST_BLOCK)
        blocks, team = ceil_div(count, block), ceil_div(points.channels, self.width * self.batch)
        crowds = point_builder(job, self.width, self.batch, without=["target"])
        gatherer = point_builder(job, self.width, self.batch)
        for builder in (crowds, gatherer):
            builder.field("block", block)
            builder.read("order", entries)
            builder.read("starts", Spec((samples, points.cells + 1), mx.int32))
        sums = blocks * points.corners
        partial = Spec((samples, sums, points.channels), mx.float32)
        crowds.divisor("by_items", sums)
        crowds.read("keys", entries)
        crowds.write("partial", partial)
        gatherer.field("blocks", blocks)
        gatherer.read("parts", partial, "partial")
        cells = (points.cells,) if points.weighted else points.maps[0]
        seats = seat(gatherer, job, cells, self.band)
        return [
            binner.cover("pool_bin_points", file, samples * count, size),
            *sorting,
            crowds.cover("pool_sum_crowds", file, samples * sums * team, size),
            gatherer.cover("pool_gather_bins", file, seats * team, size),
        ]


@dataclass(frozen=True)
class FixedPoint(Choice):
    """See metal/schedules/points/fixed_point.metal."""

    name, variant, job_type = "fixed point", "scatter", MapGradientJob

    each: int = 1  # cells of a tile, to a thread
    batch: int = 1  # points that a thread has in flight

    @classmethod
    def offers(cls, job: MapGradientJob, table: Table) -> Iterator[Choice]:
        points = job.windows
        # If all of a plane's points fall in one tile, a single group takes them.
        planes = points.samples * points.channels
        spread = planes >= table.busy_threads // 2048 or points.sample_points <= _FEW_POINTS
        if points.channels <= _FEW_CHANNELS and spread:
            yield cls(256, 13, 2) if table.stages_tiles else cls(256, 7, 1)

    def launches(self, job: MapGradientJob) -> list[Launch] | None:
        points, size, file = job.windows, self.threadgroup, "points/fixed_point"
        chunks, tiles = (
            ceil_div(points.sample_points, size),
            ceil_div(points.cells, self.each * size),
        )
        if size % SIMD_WIDTH or chunks > _MOST_CHUNKS or self.batch > 8:
            return None
        marker, adder = point_builder(job, without=["target"]), point_builder(job)
        for builder in (marker, adder):
            builder.constants(chunk=size, each=self.each, batch=self.batch)
            builder.constants(digits=24 if job.source == mx.float32 else 16)
            builder.field("channels", points.channels, points.channels <= _FEW_CHANNELS)
            builder.divisor("by_team", points.channels, points.channels <= _FEW_CHANNELS)
            builder.divisor("by_items", chunks)
        marks = Spec((points.samples, chunks, 3), mx.int32)
        marker.write("marks", marks)
        adder.field("tile", ceil_div(points.cells, tiles))
        adder.divisor("by_tiles", tiles)
        adder.read("keys", marks, "marks")
        markers = ceil_div(points.samples * chunks * SIMD_WIDTH, size)
        groups, shared = points.samples * tiles * points.channels, 8 * (self.each * size + 1)
        return [
            marker.launch("pool_mark_chunks", file, markers, size),
            adder.launch("pool_fixed_tiles", file, groups, size, shared + 2 * _MOST_CHUNKS),
        ]
