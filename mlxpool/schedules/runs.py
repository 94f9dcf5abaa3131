"""Runs of tokens. See metal/schedules/runs.metal and runs_backward.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import mlx.core as mx

from mlxpool.core.job import Job, Spec
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import ceil_div, evenly
from mlxpool.core.windows.runs import RunGradientJob, RunJob, Runs
from mlxpool.schedules import sort
from mlxpool.schedules.builder import Builder
from mlxpool.schedules.choice import MOST_THREADS, SIMD_WIDTH, Choice
from mlxpool.schedules.tables import Table

_LONGEST_WALK = 64  # loads by one thread, beyond which a run is shared among more
_SHORTEST_WALK = 8  # below it, merging costs more than sharing gains
_STATE_BYTES = 64  # that one thread holds
_FEWEST_ADJACENT_BYTES = 64  # that a team reads at once
_MOST_THREADS_OF_SMALL_TEAM = 32
_ROOMY_REGISTERS = 128  # enough for twice the loads in flight


def _builder(job: Job[Runs], lanes: int, chunk: int, batch: int, *without: str) -> Builder:
    runs, reducer = job.windows, job.reducer
    builder = Builder(job, "Run", without)
    builder.widest_load = 1 if "source" in without else chunk
    builder.scalars = ["b.parameters"]
    by_cell = runs.weight_dtype if runs.weights == "cell_weights" else job.source
    cotangent = job.buffers.get("cotangents", job.buffers["target"]).dtype
    builder.types(Weight=runs.weight_dtype, CellWeight=by_cell, Cotangent=cotangent)
    builder.constants(
        lanes=lanes,
        chunk=chunk,
        batch=batch,
        bounds=f"POOL_{runs.bounds.upper()}",
        weights=f"POOL_{runs.weights.upper()}",
        results=reducer.results,
        notes=reducer.notes,
        has_tags=reducer.tags > 0,
        has_source="source" not in without,
        has_parameters=runs.parameters > 0,
        logits=runs.logits,
        windows=runs.window is not None,
        packed=runs.bounds == "packed" or (runs.packed and not job.backward),
    )
    builder.field("rows", runs.rows)
    builder.field("length", runs.length)
    builder.field("channels", runs.channels, runs.channels == 1)
    builder.field("parameters", runs.parameters)
    builder.divisor("by_rows", runs.sizes[1])
    builder.divisor("by_segments", runs.segments, not (runs.packed or runs.window))
    if runs.window:
        builder.field("window", runs.window[0])
        builder.divisor("by_stride", runs.window[1])
    return builder


def _adjacent(vectors: int, threadgroup: int) -> int:
    """Neighbouring threads take neighbouring channels, in tiles that are as even as can be."""
    return evenly(vectors, min(SIMD_WIDTH, threadgroup))


def _lanes_and_chunk(job: Job[Runs], width: int) -> tuple[int, int]:
    channels = job.windows.channels
    along = channels == 1 and job.windows.bounds != "ids"
    return (1, width) if along else (math.gcd(width, channels), 1)


def _overlap(runs: Runs) -> bool:
    return runs.window is not None and runs.window[0] > runs.window[1]


@dataclass(frozen=True)
class ReduceRuns(Choice):
    name, variant, job_type = "runs", "reduce", RunJob
    unrolling = "batch", "width"
    scaffold = 700

    width: int = 1
    batch: int = 1  # loads that a thread has in flight
    team: int = 1  # threads to a run
    parts: int = 1  # blocks that a row is cut into, for a first launch

    @classmethod
    def takes(cls, job: Job) -> bool:
        return type(job) is RunJob and job.windows.bounds != "ids"

    @classmethod
    def offers(cls, job: RunJob, table: Table) -> Iterator[Choice]:
        runs = job.windows
        # Fewer lanes leave room for more threads, which a reducer with a large state needs.
        widest = job.chunk if runs.channels == 1 else _STATE_BYTES // job.reducer.state_bytes
        lanes, chunk = _lanes_and_chunk(job, min(job.chunk, 1 << widest.bit_length() - 1))
        threadgroup, vectors = 2 * table.threadgroup, runs.channels // lanes
        adjacent = _adjacent(vectors, threadgroup)
        slots = threadgroup // adjacent
        loads, threads = ceil_div(runs.length, chunk), runs.rows * runs.segments * vectors
        typical, team = runs.window[0] / chunk if runs.window else loads / runs.segments, 1
        # Segments differ in length, and a pair evens that out.
        if runs.packed and typical >= 2 * _SHORTEST_WALK:
            team = 2
        while 2 * team <= slots and typical / team >= 2 * _SHORTEST_WALK:
            scattered = vectors * team * lanes * chunk * job.source.size < _FEWEST_ADJACENT_BYTES
            busy = threads * team >= table.busy_threads and typical / team <= _LONGEST_WALK // min(
                chunk, 2
            )
            if busy and not scattered:
                break
            team *= 2
        # A group lasts as long as its longest run, so it should not hold many.
        if adjacent * team <= _MOST_THREADS_OF_SMALL_TEAM and threads * team >= table.busy_threads:
            threadgroup = table.threadgroup
            slots = threadgroup // adjacent
        if runs.packed:  # the host cannot see how long the longest segment is
            parts = loads // (slots * _LONGEST_WALK)
        elif 2 * threads * team < table.busy_threads and not _overlap(runs):
            wanted = 2 * table.busy_threads * runs.segments // (threads * slots)
            parts = min(wanted, loads // (slots * 2 * _SHORTEST_WALK))
        else:
            parts = 1
        narrow = chunk == 1 and lanes < job.chunk
        batch = 8 if (runs.packed or narrow) and table.tile_registers >= _ROOMY_REGISTERS else 4
        enough = 2 if runs.packed else 2 * runs.segments
        parts = min(parts, MOST_THREADS) if min(parts, MOST_THREADS) > enough else 1
        yield cls(threadgroup, lanes * chunk, batch, team, parts)

    def launches(self, job: RunJob) -> list[Launch] | None:
        if self.width > job.chunk or self.batch > 16 or (self.parts > 1 and _overlap(job.windows)):
            return None
        return [self._launch(job, partial) for partial in [True] * (self.parts > 1) + [False]]

    def _launch(self, job: RunJob, partial: bool) -> Launch:
        runs, words = job.windows, job.reducer.state_bytes // 4
        lanes, chunk = _lanes_and_chunk(job, self.width)
        builder = _builder(job, lanes, chunk, self.batch, *dict(job.writes) if partial else ())
        builder.trusted_lanes = lanes
        if runs.bounds == "ids":
            builder.read("order", job.buffers["bounds"])
            builder.read("starts", Spec((runs.sizes[0], runs.segments + 1), mx.int32))
        merging = self.parts > 1 and not partial
        builder.constants(state_words=words, partial=partial, merging=merging)

        vectors = runs.channels // lanes
        adjacent = _adjacent(vectors, self.threadgroup)
        slots, tiles = self.threadgroup // adjacent, ceil_div(vectors, adjacent)
        team = slots if partial else min(self.team, slots)
        block = ceil_div(runs.length, self.parts * chunk) * chunk
        blocks = ceil_div(runs.length, block)
        builder.divisor("by_adjacent", adjacent, runs.channels == 1)
        builder.divisor("by_tiles", tiles, runs.channels == 1)
        builder.divisor("by_team", team)
        builder.divisor("by_block", block)
        builder.divisor("by_blocks", blocks)
        builder.field("items_per_group", slots // team)
        builder.field("longest_for_team", team * chunk * _LONGEST_WALK // 2)

        states = Spec((runs.rows, blocks, runs.channels, 4 * words), mx.uint8)
        if merging:
            builder.read("parts", states, "partial")
        if partial:
            builder.write("partial", states)
        items = runs.rows * (blocks if partial else runs.segments)
        groups = ceil_div(items, slots // team) * tiles
        shared = 4 * max(self.threadgroup, 128) * (lanes * words + 1)
        return builder.launch("pool_runs", "runs", groups, self.threadgroup, shared)


@dataclass(frozen=True)
class SortedRuns(ReduceRuns):
    """Tokens with ids are packed runs, once they are sorted."""

    name = "sorted runs"

    passes: int = 1  # of the sort
    blocks: int = 1  # that it cuts a sequence into

    @classmethod
    def takes(cls, job: Job) -> bool:
        return type(job) is RunJob and job.windows.bounds == "ids"

    @classmethod
    def offers(cls, job: RunJob, table: Table) -> Iterator[Choice]:
        runs = job.windows
        sorts = sort.usual(runs.sizes[0], runs.length, runs.segments, table)
        return (replace(choice, **sorts) for choice in super().offers(job, table))

    def launches(self, job: RunJob) -> list[Launch] | None:
        ids, size = ("bounds", job.buffers["bounds"]), job.windows.segments
        sorting, reducing = (
            sort.launches(job, ids, size, self.passes, self.blocks),
            super().launches(job),
        )
        return sorting and reducing and [*sorting, *reducing]


@dataclass(frozen=True)
class SpreadRuns(Choice):
    name, variant, job_type = "spread runs", "gather", RunGradientJob
    unrolling = "batch", "width"

    width: int = 1
    batch: int = 1  # loads that a thread has in flight
    walk: int = 1  # tokens that a thread writes

    @classmethod
    def offers(cls, job: RunGradientJob, table: Table) -> Iterator[Choice]:
        runs = job.windows
        width = math.gcd(job.chunk, runs.channels)
        if runs.channels == 1 and not (runs.packed or runs.window):
            width = math.gcd(job.chunk, runs.rows * runs.length)
            yield cls(table.threadgroup, min(width, 1 << runs.length.bit_length() - 1), 4)
        else:
            yield cls(table.threadgroup, width, 4, 8)

    def launches(self, job: RunGradientJob) -> list[Launch] | None:
        runs = job.windows
        lanes, chunk = _lanes_and_chunk(job, self.width)
        chunked = runs.channels == 1 and not (runs.packed or runs.window)
        uneven = chunk > runs.length or runs.rows * runs.length % chunk
        if self.width > job.chunk or self.batch > 16 or (chunked and uneven):
            return None
        unread = [] if job.reducer.rereads else ["source"]
        builder = _builder(job, lanes, chunk, self.batch, *unread)
        if chunked:
            builder.constants(crosses=runs.length % chunk > 0)
            builder.divisor("by_length", runs.length)
            entry, threads = "pool_spread_chunks", runs.rows * runs.length // chunk
            threads = ceil_div(threads, self.batch)
        elif runs.window or runs.bounds == "ids":
            builder.trusted_lanes = lanes
            builder.divisor("by_adjacent", runs.channels // lanes, runs.channels == 1)
            builder.divisor("by_length", runs.length)
            entry, threads = "pool_spread_each", math.prod(runs.sizes) // lanes
        else:
            builder.trusted_lanes = lanes if job.reducer.rereads else 1
            vectors = runs.channels // lanes
            team = ceil_div(SIMD_WIDTH, vectors)
            blocks = ceil_div(runs.length, team * self.walk)
            builder.divisor("by_adjacent", vectors)
            builder.divisor("by_team", team)
            builder.divisor("by_blocks", blocks)
            builder.field("by_block.value", ceil_div(runs.length, blocks))
            entry, threads = "pool_spread_runs", runs.rows * blocks * team * vectors
        return [builder.cover(entry, "runs_backward", threads, self.threadgroup)]
