"""Estimates a choice's time from the work that it counts and the GPU's rates."""

import math
from typing import NamedTuple

from mlxpool.core.job import WindowJob
from mlxpool.schedules.tables import LINE, SECTOR, Rates

_SIMD_WIDTH = 32
_BANKS = 32
_GROUP_BYTES = 1024  # of threadgroup memory, that a group takes besides its own


class Work(NamedTuple):
    """What a launch does. From `setup` on, the counts are those of one thread."""

    threads: float  # idle ones too
    memory_bytes: float = 0
    cached_bytes: float = 0  # to and from the second cache, if the first never misses
    shared_bytes: int = 0
    launches: int = 1
    setup: float = 0  # instructions that find places
    arithmetic: float = 0  # the reducer's instructions
    accesses: float = 0  # loads and stores
    lines: float = 0  # of the first cache that a SIMD group touches
    turns: float = 0  # that a SIMD group takes at threadgroup memory
    split_bytes: float = 0  # the rest of the sectors that its stores fill only partly
    waits: float = 0  # trips to memory that follow one another
    registers: float = 0
    # The instructions of a group's busiest thread over the average. The others wait for it.
    imbalance: float = 1

    def reading(self, count: float, patterns: list["Access"]) -> "Work":
        """The same work, with so many more loads from each array."""
        lines = self.lines + count * sum(each.lines for each in patterns)
        return self._replace(accesses=self.accesses + count * len(patterns), lines=lines)

    def writing(self, count: float, patterns: list["Access"]) -> "Work":
        split = count * sum(max(each.sector_bytes - each.width, 0) for each in patterns)
        return self.reading(count, patterns)._replace(split_bytes=self.split_bytes + split)

    def repeated(self, turns: float) -> "Work":
        """The same, by fewer threads that each take so many turns."""
        counts = self._fields[self._fields.index("setup") : self._fields.index("registers")]
        more = {name: getattr(self, name) * turns for name in counts}
        return self._replace(threads=self.threads / turns, **more)


class Access(NamedTuple):
    """One load or store by a SIMD group."""

    width: int
    lines: float
    sector_bytes: float  # for each thread

    def in_rows(self, threads: int, length: float, step: float) -> "Access":
        """The same, if rows of so many threads and bytes start `step` bytes apart."""
        if threads >= _SIMD_WIDTH:
            return self
        count = _SIMD_WIDTH / threads

        def touched(size: int) -> float:
            straddle = 0 if length % size == 0 else 1 - self.width / size
            return min(count * (length / size + straddle), count * step / size + 1)

        sector_bytes = touched(SECTOR) * SECTOR / _SIMD_WIDTH
        return Access(
            self.width, max(self.lines, touched(LINE)), max(self.sector_bytes, sector_bytes)
        )


def access(width: int, adjacent: float, step: float, aligned: bool = True) -> Access:
    """Each thread moves `width` bytes. Sets of `adjacent` threads start `step` bytes apart."""
    adjacent = min(adjacent, _SIMD_WIDTH)
    sets, length = _SIMD_WIDTH / adjacent, adjacent * width

    def touched(size: int) -> float:
        straddle = 0 if aligned and max(length, step) % size == 0 else 1 - width / size
        apart = sets * max(length / size + straddle, 1)
        return max(min(apart, sets * max(step, length) / size + straddle * (not aligned)), 1)

    return Access(width, touched(LINE), touched(SECTOR) * SECTOR / _SIMD_WIDTH)


def bank_turns(size: int, digits: list[tuple[int, float]]) -> float:
    """Turns that a SIMD group needs for one access to threadgroup memory.

    A thread's number has these digits, lowest first: each a radix, and a step in elements.
    """
    words: dict[int, set[int]] = {}
    for thread in range(_SIMD_WIDTH):
        element = 0.0
        for radix, step in digits:
            thread, digit = divmod(thread, radix)
            element += digit * step
        word = int(element) * size // 4
        words.setdefault(word % _BANKS, set()).add(word)
    return max(map(len, words.values()))


def sizes(job: WindowJob) -> tuple[list[int], list[int]]:
    """Bytes in an element of each array that is shaped like the source, and like the target."""
    streams = job.streams
    return (
        [streams[name].size for name in ("source", "key") if name in streams],
        [streams[name].size for name in ("target", "tags", "twin") if name in streams],
    )


def traffic(job: WindowJob) -> tuple[int, int]:
    """The bytes of all arrays shaped like the source, and of all shaped like the target."""
    cells = math.prod(job.windows.full_shape), math.prod(job.windows.pooled_shape)
    source, target = cells[::-1] if job.backward else cells
    reads, writes = sizes(job)
    return source * sum(reads), target * sum(writes)


def touched_bytes(job: WindowJob) -> float:
    """The traffic, without the rows that no window holds. Only staging reads those."""
    source, target = traffic(job)
    if job.backward or job.row_bytes < SECTOR:
        return source + target
    held = [
        min(
            axis.out * axis.taps,
            axis.reach(axis.out) / math.gcd(getattr(axis, "stride", 1), axis.dilation),
        )
        / axis.size
        for axis in job.dhw[:2]
    ]
    return source * math.prod(held) + target


def arithmetic(job: WindowJob, lanes: int, reads: float, combines: float, results: float) -> float:
    """For so many of each, in every lane. Two 16-bit states combine in one instruction."""
    effort, paired = job.reducer.effort, job.reducer.state_bytes == 2 and lanes > 1
    load, store = (part.effort if part else 0 for part in (job.load, job.store))
    combining = combines * effort.combine / (1 + paired)
    return lanes * (reads * (effort.read + load) + combining + results * (effort.result + store))


def state_registers(job: WindowJob, states: float) -> float:
    return states * job.reducer.state_bytes / 4


def nanoseconds(work: Work, threadgroup: int, rates: Rates) -> float:
    """Each part of the GPU sets a limit. The limits overlap, but not perfectly."""
    instructions = (
        work.setup * rates.setup_weight + work.arithmetic + work.accesses * rates.access_weight
    )
    registers = rates.base_registers + work.registers * rates.register_weight
    spilled = max(registers - rates.thread_registers, 0)
    instructions *= 1 + spilled / rates.thread_registers
    resident = min(
        rates.resident_threads,
        rates.resident_registers / (registers - spilled),
        rates.resident_shared_bytes / (work.shared_bytes + _GROUP_BYTES) * threadgroup,
    )
    lifetime = (
        work.waits * rates.latency + instructions * work.imbalance * rates.instruction_latency
    )
    refilled = work.threads * work.split_bytes * rates.refilled_share
    missed = work.threads / _SIMD_WIDTH * work.lines * LINE * rates.missed_share
    limits = (
        (work.memory_bytes + refilled) / rates.memory_bytes,
        (work.cached_bytes + missed) / rates.cached_bytes,
        work.threads * instructions / rates.instructions,
        work.threads / _SIMD_WIDTH * work.turns / rates.turns,
        work.threads / threadgroup / rates.groups,
        work.threads / resident * lifetime,
    )
    together = sum(limit**rates.overlap for limit in limits) ** (1 / rates.overlap)
    return together + lifetime * rates.tail + work.launches * rates.launch
