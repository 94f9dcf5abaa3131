"""One pass over arrays that broadcast to one shape. See metal/schedules/fused/sweep.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.job import CHUNK_BYTES, Job, Spec
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import ceil_div
from mlxpool.core.windows.geometry import Shape, channel_trait, magnitude
from mlxpool.schedules.builder import Builder
from mlxpool.schedules.choice import MOST_THREADS, SIMD_WIDTH, Choice
from mlxpool.schedules.tables import Table

_FILE = "fused/sweep"
_LINE = 128  # bytes that neighbouring threads should read side by side
_FEWEST_STEPS = 8  # that pay for a thread's share in merging
_FEWEST_BYTES = 48  # likewise, for a thread that joins only so that loads coalesce
_BYTES_IN_FLIGHT = 128  # for each thread
_LONGEST_BATCH = 8
_REGISTERS = 80  # which leave room for the one wave of threads that a sweep aims at
MOST_WORDS = 6  # which fit threadgroup memory


class Domain(NamedTuple):
    """A shape, and the axes of it that are reduced."""

    full_shape: Shape
    reduced: tuple[int, ...]

    @property
    def pooled_shape(self) -> Shape:
        return tuple(1 if i in self.reduced else size for i, size in enumerate(self.full_shape))

    @property
    def traits(self) -> str:
        steps = magnitude(math.prod(self.full_shape[axis] for axis in self.reduced))
        axes = "".join("r" if i in self.reduced else "k" for i in range(len(self.full_shape)))
        return f"axes={axes} steps={steps} {channel_trait(self.full_shape[-1])}"

    def mapped(self, count: int) -> "Domain":
        return Domain((count, *self.full_shape), tuple(axis + 1 for axis in self.reduced))

    def smaller(self) -> Iterator["Domain"]:
        """For the first-use check. A reduced axis stays long enough for a team to share.

        Axes that a kernel merges with the last may have to keep the vectors that divide them.
        """
        *outer, last = self.full_shape
        long = max((axis for axis in self.reduced if axis < len(outer)), default=None)
        few = [min(size, 37 if axis == long else 3) for axis, size in enumerate(outer)]
        for sizes in (few, [min(size, 8 + size % 8) for size in outer]):
            yield self._replace(full_shape=(*sizes, min(last, 72 + last % 8)))


@dataclass(frozen=True, kw_only=True)
class SweepJob(Job[Domain]):
    role, headroom = "body", 1
    stores: int  # how many of the results are written at every step
    streamed: tuple[int, ...]  # the element size of each operand that never repeats

    @property
    def words(self) -> int:
        """How many vectors of floats the tallies take."""
        return self.reducer.state_bytes // 4

    @property
    def traits(self) -> str:
        arrays = f"reads={sum(self.streamed)} stores={self.stores} words={self.words}"
        return f"{arrays} {self.windows.traits}"

    @property
    def reduces_last(self) -> bool:
        return len(self.windows.full_shape) - 1 in self.windows.reduced

    def sizes(self, width: int) -> Shape:
        """The domain's sizes, with the last axis counted in vectors."""
        *outer, last = self.windows.full_shape
        return *outer, last // width

    def items_and_steps(self, width: int) -> tuple[int, int]:
        sizes = self.sizes(width)
        steps = math.prod(sizes[axis] for axis in self.windows.reduced)
        return math.prod(sizes) // steps, steps


@dataclass(frozen=True)
class Sweeping(Choice):
    name = variant = "sweep"
    job_type = SweepJob
    unrolling = "batch", "width"

    width: int = 1
    adjacent: int = 1  # items that neighbouring threads take
    team: int = 1  # threads to an item
    parts: int = 1  # threadgroups to an item
    batch: int = 1  # steps that a thread has in flight

    @classmethod
    def offers(cls, job: SweepJob, table: Table) -> Iterator[Choice]:
        stored = [spec.dtype.size for _, spec in job.writes[: job.stores]]
        widest = max([*job.streamed, *stored, 2])
        width = math.gcd(job.windows.full_shape[-1], CHUNK_BYTES // widest)
        threadgroup = table.threadgroup
        (items, steps), row = job.items_and_steps(width), job.sizes(width)[-1]
        if not job.words:
            yield cls(threadgroup, width)
            return

        # Merging costs far more than a step, so teams are no larger than one wave of threads needs.
        wanted = _floor_power(min(table.busy_threads * 3 // 8 // items, steps // _FEWEST_STEPS))
        vector = width * widest
        line = min(_LINE // vector, SIMD_WIDTH)
        if job.reduces_last:
            adjacent, least = 1, min(line, _floor_power(steps * vector // _FEWEST_BYTES))
        elif row < line:
            adjacent, least = row, min(ceil_div(line, row), steps)
        else:
            adjacent, least = max(line, threadgroup // wanted), 1
        team = min(max(wanted, least), threadgroup // adjacent)
        parts = min(max(wanted // team, 1), MOST_THREADS)
        in_flight = _BYTES_IN_FLIGHT // max(sum(job.streamed) * width, CHUNK_BYTES)
        batch = _floor_power(min(in_flight, steps // (team * parts), _LONGEST_BATCH))
        yield cls(threadgroup, width, adjacent, team, parts, batch)

    def _unrolled(self, job: SweepJob) -> tuple[float, float]:
        """Steps that do not fill a batch have a copy of their own."""
        return (self.batch + 1) * self.width, self._lanes(job)

    def launches(self, job: SweepJob) -> list[Launch] | None:
        if job.windows.full_shape[-1] % self.width or self.adjacent * self.team > self.threadgroup:
            return None
        if not job.words and self.team * self.parts > 1:
            return None
        first, groups = self._builder(job, self.adjacent, self.team, partial=self.parts > 1)
        first.trusted_lanes = self.width
        if self.parts == 1:
            return [self._launch(first, "pool_sweep", job, groups)]
        items, _ = job.items_and_steps(self.width)
        tallies = Spec((self.parts * items * job.words * self._lanes(job),), mx.float32)
        first.write("partial", tallies)
        team = min(_floor_power(self.parts), SIMD_WIDTH, self.threadgroup)
        second, mergers = self._builder(job, self.threadgroup // team, team, partial=False)
        second.read("parts", tallies, "partial")
        return [
            self._launch(first, "pool_sweep", job, groups * self.parts),
            self._launch(second, "pool_merge_sweep", job, mergers),
        ]

    def _lanes(self, job: SweepJob) -> int:
        """The lanes in an item's tallies."""
        return 1 if job.reduces_last else self.width

    def _builder(
        self, job: SweepJob, adjacent: int, team: int, partial: bool
    ) -> tuple[Builder, int]:
        """A launch's builder, and how many threadgroups cover the items once."""
        sizes, (items, steps) = job.sizes(self.width), job.items_and_steps(self.width)
        # Of two launches, the first writes what is stored, and the second what is finished.
        others = job.writes[job.stores :] if partial else job.writes[: job.stores]
        builder = Builder(job, "Sweep", dict(others) if self.parts > 1 else ())
        builder.params += f"<{len(sizes)}>"
        builder.registers = _REGISTERS if self.batch > 1 else 0
        builder.constants(
            axes=len(sizes),
            reduced_axes=sum(1 << axis for axis in job.windows.reduced),
            lanes=self.width,
            item_lanes=self._lanes(job),
            words=job.words,
            batch=self.batch,
            partial=partial,
        )
        for axis, size in enumerate(sizes):
            builder.divisor(f"by_size[{axis}]", size)
        builder.expression("columns", f"p.by_size[{len(sizes) - 1}].value * {self.width}")
        per_group = self.threadgroup // (adjacent * team) * adjacent
        alone = not job.words
        builder.divisor("by_adjacent", adjacent, alone)
        builder.divisor("by_team", team, alone)
        builder.divisor("by_parts", self.parts, self.parts == 1)
        builder.field("items_per_group", per_group, alone)
        builder.field("part_steps", ceil_div(steps, self.parts), alone)
        return builder, ceil_div(items, per_group)

    def _launch(self, builder: Builder, entry: str, job: SweepJob, groups: int) -> Launch:
        room = self.threadgroup // 2 * job.words * self._lanes(job) * 4
        return builder.launch(entry, _FILE, groups, self.threadgroup, room + -room % CHUNK_BYTES)


def _floor_power(number: int) -> int:
    """The greatest power of two that is no greater, and at least 1."""
    return 1 << (max(number, 1).bit_length() - 1)
