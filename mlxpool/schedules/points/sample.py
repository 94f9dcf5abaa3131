"""Reading maps at points, and the points' gradients. See metal/schedules/points/sample.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlxpool.core.job import Job
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import ceil_div, evenly
from mlxpool.core.windows.points import PointGradientJob, Points, SampleJob
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.points.seats import (
    MOST_SUMS,
    point_builder,
    room,
    seat,
    usual_band,
    widest,
)
from mlxpool.schedules.tables import Table

_FILE = "points/sample"


def _most_vectors(job: Job[Points]) -> int:
    """Channels last, a small team would scatter its narrow loads over many cells."""
    return min(room(job), 3 if widest(job) == 1 else 4) if job.windows.channels_last else room(job)


@dataclass(frozen=True)
class SamplePoints(Choice):
    name, variant, job_type = "points", "direct", SampleJob

    width: int = 1
    batch: int = 1  # vectors of channels that a thread takes
    rows: int = 1  # queries that it takes
    band: int = 1

    @classmethod
    def offers(cls, job: SampleJob, table: Table) -> Iterator[Choice]:
        points, width = job.windows, widest(job)
        batch = evenly(points.channels // width, _most_vectors(job))
        # With few channels, more rows share the cost of finding a thread's place.
        rows = min(room(job) // batch, 4) if math.prod(points.queries[:-1]) >= 4 else 1
        yield cls(table.threadgroup, width, batch, rows, usual_band(job))

    def launches(self, job: SampleJob) -> list[Launch] | None:
        points = job.windows
        if self.width > widest(job) or self.width * self.batch * self.rows > MOST_SUMS:
            return None
        builder = point_builder(job, self.width, self.batch, rows=self.rows)
        seats = seat(builder, job, points.queries, self.band, self.rows)
        threads = seats * ceil_div(points.channels, self.width * self.batch)
        return [builder.cover("pool_sample_points", _FILE, threads, self.threadgroup)]


@dataclass(frozen=True)
class PointTeams(Choice):
    name, variant, job_type = "point teams", "reduce", PointGradientJob
    unrolling = "batch", "width"
    scaffold = 700

    width: int = 1
    batch: int = 1  # vectors of channels that a thread has in flight
    team: int = 1  # threads to a point
    band: int = 1

    @classmethod
    def offers(cls, job: PointGradientJob, table: Table) -> Iterator[Choice]:
        # A thread holds a vector from each of a point's corners at once.
        held = max(4 * table.tile_registers // (job.windows.corners * job.source.size), 1)
        width = min(widest(job), 1 << held.bit_length() - 1)
        vectors = job.windows.channels // width
        batch = evenly(vectors, _most_vectors(job))
        most = 8 if job.windows.channels_last else 1
        team = evenly(ceil_div(vectors, batch), most)
        yield cls(2 * table.threadgroup, width, batch, team, usual_band(job))

    def _unrolled(self, job: PointGradientJob) -> tuple[float, float]:
        return job.windows.corners * self.batch * self.width, 0

    def launches(self, job: PointGradientJob) -> list[Launch] | None:
        points, items = job.windows, self.threadgroup // self.team
        if self.width > widest(job) or self.width * self.batch > MOST_SUMS or not items:
            return None
        builder = point_builder(job, self.width, self.batch, self.team)
        builder.constants(teams=self.team > 1)
        builder.divisor("by_items", items)
        seats = seat(builder, job, points.queries, self.band)
        groups = ceil_div(seats * points.query_points, items)
        shared = 4 * (points.rank + 1) * max(self.threadgroup, 256) * (self.team > 1)
        return [builder.launch("pool_point_gradients", _FILE, groups, self.threadgroup, shared)]
