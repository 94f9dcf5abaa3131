"""A march down the source's columns, then a gather across. See its .metal file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import ceil_div
from mlxpool.core.windows.resizing import ResizeJob, Sampling
from mlxpool.schedules.choice import SIMD_WIDTH, Choice
from mlxpool.schedules.resizing.view import (
    UNIT,
    ResizeBuilder,
    View,
    evenly,
    totals_launches,
    widest,
)
from mlxpool.schedules.tables import Table

_MOST_COLUMNS, _MOST_ROWS, _MOST_SLICES = 256, 128, 32  # points in the tables of a group
_SHORTEST_READ = 64  # bytes of a cell's channels
_MOST_VALUES = 64  # that a thread loads together, or sums together


def _spare_knots(axis: Sampling) -> int:
    """Beyond a range, the knots whose points reach it. A nearest cell may be a whole one off."""
    return max(axis.taps - 1, axis.filter == "nearest")


def _rounding(axis: Sampling) -> float:
    """How many points more than its share rounding can give a range."""
    return 0 if axis.filter == "same" else 1 + axis.points / 2**21


def points_under(axis: Sampling, knots: int) -> int:
    """The most that reach so many adjacent knots."""
    # Before the first knot, a linear filter's points all have the same taps.
    reached = max(knots, 2 * (axis.filter == "linear")) + _spare_knots(axis)
    return int(min(reached * axis.density + _rounding(axis), axis.points))


def knots_over(axis: Sampling, points: int) -> int:
    """The most adjacent knots that no more than so many points reach. It may be 0."""
    if points >= axis.points:
        return axis.knots
    placement = axis.placement
    is_cropped = placement.at(0) < -1 or placement.at(axis.out - 1) > axis.size
    if is_cropped and not axis.stretched:
        return 0
    knots = int((points - _rounding(axis)) / axis.density) - _spare_knots(axis)
    return min(knots, axis.knots) if knots > 0 and points_under(axis, knots) <= points else 0


@dataclass(frozen=True)
class Pushing(Choice):
    """A group takes as many threads as its columns fill, up to those that it is given."""

    name, variant, job_type = "push", "separable", ResizeJob

    width: int = 1
    columns: int = 1  # to a thread
    batch: int = 1  # source rows that it loads together
    depth: int = 1  # target rows that collect in threadgroup memory
    rows: int = _MOST_ROWS  # source rows of a band

    @classmethod
    def offers(cls, job: ResizeJob, table: Table) -> Iterator[Choice]:
        view, width = View.with_rows(job), widest(job)
        if not view.marches(pulling=False):
            return
        columns = max(4 // width, 1)
        threads = 128 if view.channels <= 4 or width == 8 else 256
        depth = 4096 // (threads * columns * width)
        yield cls(threads, width, columns, 4, depth, 128)

    def details(self) -> list[str]:
        return [f"{self.columns} columns, {self.depth} rows at a time"]

    def launches(self, job: ResizeJob) -> list[Launch] | None:
        view = View.with_rows(job)
        values = self.width * max(self.columns * self.batch, self.depth)
        fits = self.width <= widest(job) and values <= _MOST_VALUES
        fits &= not self.threadgroup % SIMD_WIDTH
        if not (fits and self.rows <= _MOST_ROWS and view.marches(pulling=False)):
            return None
        d, h, w = view.axes
        slots, vectors = self.threadgroup * self.columns, view.channels // self.width
        fewest = evenly(vectors, ceil_div(_SHORTEST_READ, self.width * job.source.size))
        knots = min(knots_over(w, min(slots // fewest, _MOST_COLUMNS)), _MOST_COLUMNS)
        band = min(knots_over(h, self.rows) or knots_over(h, _MOST_ROWS), self.rows)
        if not (knots and band and knots_over(d, _MOST_SLICES)):
            return None
        knots = evenly(w.knots, knots)
        span = points_under(w, knots)
        chunk = evenly(vectors, slots // span)
        planes = min(slots // (span * chunk), view.samples)
        band = min(ceil_div(evenly(h.knots, band), self.depth) * self.depth, band)
        threads = ceil_div(planes * span * chunk, self.columns * SIMD_WIDTH) * SIMD_WIDTH

        builder = ResizeBuilder(job, view, self.width)
        builder.samplings()
        pitch = slots + (slots // SIMD_WIDTH + 3) // 4 * 4 * (self.width == 1)
        builder.constants(columns=self.columns, batch=self.batch, depth=self.depth, pitch=pitch)
        slices = 4 if d.filter == "same" else _MOST_SLICES
        builder.constants(most_columns=_MOST_COLUMNS, most_rows=_MOST_ROWS, most_slices=slices)
        builder.divisor("by_vectors", chunk, not job.windows.channels_last)
        builder.divisor("by_columns", knots)
        builder.divisor("by_span", span)
        builder.field("planes", planes)
        builder.field("band", band)
        counts = (
            ceil_div(vectors, chunk),
            ceil_div(w.knots, knots),
            ceil_div(h.knots, band),
            d.knots,
        )
        for name, count in zip(("chunks", "pieces", "bands", "depth"), counts, strict=True):
            builder.divisor(f"by_{name}", count, name == "depth" and d is UNIT)
        groups = math.prod(counts) * ceil_div(view.samples, planes)
        tables = _MOST_COLUMNS * (w.taps + 1) + _MOST_ROWS * (h.taps + 1) + slices * d.taps + 16
        memory = 4 * (self.depth * pitch * self.width + tables)
        threads = min(threads, self.threadgroup)
        launch = builder.finish("pool_push", "push", groups, threads, memory)
        return [*totals_launches(job, view), launch]
