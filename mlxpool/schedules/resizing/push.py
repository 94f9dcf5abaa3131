"""A march down the source, then a gather across. See metal/schedules/resizing/push.metal."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import ceil_div, evenly
from mlxpool.core.windows.resizing import ResizeJob, Sampling
from mlxpool.schedules.choice import SIMD_WIDTH, Choice
from mlxpool.schedules.resizing.view import UNIT, ResizeBuilder, Volume, widest
from mlxpool.schedules.tables import Table

_MOST_COLUMNS, _MOST_ROWS, _MOST_SLICES = 256, 128, 32  # points in the tables of a group
_READS = {256: 1, 128: 0.97, 64: 0.9, 32: 0.7}  # bytes of a cell's channels, and their speed
_LEAST_WORTH = 0.65
_SUMS = 16 * 1024  # bytes of finished rows
_UNSHARED = 4  # a group should have so many times the points that it shares with the next
_MOST_VALUES = 64  # that a thread loads together, or sums together


def _spare_knots(axis: Sampling) -> int:
    """Beyond a range, the knots whose points reach it. A nearest cell may be a whole one off."""
    return max(axis.taps - 1, axis.filter == "nearest")


def _rounding(axis: Sampling) -> float:
    """How many points more than its share rounding can give a range."""
    placement, density = axis.placement, axis.density
    # At a whole ratio, every knot lies the same way between two points.
    between = (placement.at(0) * (1 if axis.stretched else placement.inverse)) % 1
    is_clear = axis.taps > 1 and density % 1 == 0 and 0.1 < between < 0.9 and axis.points < 2**16
    return 0 if is_clear or axis.filter == "same" else 1 + axis.points / 2**21


def _is_cropped(axis: Sampling) -> bool:
    """Whether any number of points lie outside the axis, and so reach a knot at its edge."""
    at = axis.placement.at
    return not axis.stretched and (at(0) < -1 or at(axis.out - 1) > axis.size)


def points_under(axis: Sampling, knots: int) -> int:
    """The most that reach so many adjacent knots."""
    if _is_cropped(axis):
        return axis.points
    # Before the first knot, a linear filter's points all have the same taps.
    reached = max(knots, 2 * (axis.filter == "linear")) + _spare_knots(axis)
    return int(min(reached * axis.density + _rounding(axis), axis.points))


def knots_over(axis: Sampling, points: int) -> int:
    """The most adjacent knots that no more than so many points reach. It may be 0."""
    if points >= axis.points:
        return axis.knots
    if _is_cropped(axis):
        return 0
    knots = int((points - _rounding(axis)) / axis.density) - _spare_knots(axis)
    return min(knots, axis.knots) if knots > 0 and points_under(axis, knots) <= points else 0


class _Piece(NamedTuple):
    """A group's part of a row."""

    worth: float  # the share of its reads that is its own, times their speed
    knots: int
    vectors: int  # of each cell's channels


@dataclass(frozen=True)
class Pushing(Choice):
    """A group takes as many threads as its columns fill, up to those that it is given."""

    name, variant, job_type = "push", "separable", ResizeJob
    unrolling = "batch", "width", "depth"
    scaffold = 1000

    width: int = 1
    columns: int = 1  # to a thread
    batch: int = 1  # source rows that it loads together
    depth: int = 1  # target rows that collect in threadgroup memory
    rows: int = _MOST_ROWS  # source rows of a band, but for those that it shares

    @classmethod
    def offers(cls, job: ResizeJob, table: Table) -> Iterator[Choice]:
        view, width = Volume.with_rows(job), widest(job)
        if not view.marches(pulling=False):
            return
        # With many narrow vectors to a cell, a group needs more slots to span a few knots.
        threads = table.threadgroup * (1 if view.channels <= 4 or width == 8 else 2)
        columns, h = max(table.tile_registers // 32 // width, 1), view.axes[1]
        depth = max(min(table.stage, _SUMS) // (4 * threads * columns * width), 2)
        is_crowded = width == 1 and threads > table.threadgroup
        batch = (4 if is_crowded else 8) if table.stages_tiles else 2
        rows = view.rows_to_fill(view.source, width * columns, 2 * table.busy_threads)
        while rows < min(max(_UNSHARED * (h.taps - 1) * h.density, 16), _MOST_ROWS):
            rows *= 2
        usual = cls(threads, width, columns, batch, depth, min(rows, _MOST_ROWS))
        if view.axes[2].density > _UNSHARED and usual._piece(job, view).worth < _LEAST_WORTH:
            twice = {"threadgroup": 2 * threads} if width == 8 else {"columns": 2 * columns}
            yield replace(usual, depth=max(depth // 2, 1), **twice)
        yield usual

    def _unrolled(self, job: ResizeJob) -> tuple[float, float]:
        return self.batch * self.columns * self.width, self.depth * self.width

    def details(self) -> list[str]:
        return [f"{self.columns} columns, {self.depth} rows at a time"]

    def _piece(self, job: ResizeJob, view: Volume) -> _Piece:
        """Longer reads leave room for fewer points, more of which the next piece shares."""
        w, slots = view.axes[2], self.threadgroup * self.columns
        vectors, best = view.channels // self.width, _Piece(0, 0, 0)
        for length, speed in _READS.items():
            fewest = evenly(vectors, ceil_div(length, self.width * job.source.size))
            if most := min(knots_over(w, min(slots // fewest, _MOST_COLUMNS)), _MOST_COLUMNS):
                span = points_under(w, knots := evenly(w.knots, most))
                worth = speed * w.points / (span * ceil_div(w.knots, knots))
                best = max(best, _Piece(worth, knots, evenly(vectors, slots // span)))
        return best

    def launches(self, job: ResizeJob) -> list[Launch] | None:
        view = Volume.with_rows(job)
        values = self.width * max(self.columns * self.batch, self.depth)
        fits = self.width <= widest(job) and values <= _MOST_VALUES and self.rows <= _MOST_ROWS
        if self.threadgroup % SIMD_WIDTH or not (fits and view.marches(pulling=False)):
            return None
        (d, h, w), (_, knots, chunk) = view.axes, self._piece(job, view)
        longest = min(knots_over(h, _MOST_ROWS), _MOST_ROWS)
        if not (knots and longest and knots_over(d, _MOST_SLICES)):
            return None
        bands = round(h.knots / max(self.rows / h.density, self.depth))
        band = ceil_div(h.knots, max(bands, ceil_div(h.knots, longest)))
        band = min(ceil_div(band, self.depth) * self.depth, longest)
        slots, span = self.threadgroup * self.columns, points_under(w, knots)
        planes = min(slots // (span * chunk), view.samples)
        threads = ceil_div(planes * span * chunk, self.columns * SIMD_WIDTH) * SIMD_WIDTH

        builder = ResizeBuilder(job, view, self.width)
        builder.samplings()
        pitch = slots + ceil_div(slots, 4 * SIMD_WIDTH) * 4 * (self.width == 1)
        slices = 4 if d.filter == "same" else _MOST_SLICES
        builder.constants(columns=self.columns, batch=self.batch, depth=self.depth, pitch=pitch)
        builder.constants(most_columns=_MOST_COLUMNS, most_rows=_MOST_ROWS, most_slices=slices)
        builder.divisor("by_vectors", chunk, not job.windows.channels_last)
        builder.divisor("by_columns", knots)
        builder.divisor("by_span", span)
        builder.field("planes", planes)
        builder.field("band", band)
        builder.divisor("by_chunks", chunks := ceil_div(view.channels // self.width, chunk))
        builder.divisor("by_pieces", pieces := ceil_div(w.knots, knots))
        builder.divisor("by_bands", bands := ceil_div(h.knots, band))
        builder.divisor("by_depth", d.knots, d is UNIT)
        groups = chunks * pieces * bands * d.knots * ceil_div(view.samples, planes)
        tables = _MOST_COLUMNS * (w.taps + 1) + _MOST_ROWS * (h.taps + 1) + slices * d.taps + 16
        memory = 4 * (self.depth * pitch * self.width + tables)
        return [*view.totals(job), builder.finish("pool_push", "push", groups, threads, memory)]
