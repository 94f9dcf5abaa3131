"""Estimates a choice's time from the work that it counts and the GPU's rates."""

import math
from typing import NamedTuple

from mlxpool.core.job import WindowJob
from mlxpool.schedules.tables import Rates

_SIMD_WIDTH = 32
_LINE, _SECTOR = 128, 32  # bytes that the first cache serves at once, and that the second moves
_BANKS = 32


class Work(NamedTuple):
    """What a launch does. From `setup` on, the counts are those of one thread."""

    threads: float  # idle ones too
    memory_bytes: float
    cached_bytes: float  # to and from the second cache, in all
    shared_bytes: int
    setup: float  # instructions that find places
    arithmetic: float  # the reducer's instructions
    accesses: float  # loads and stores
    lines: float  # turns of the first cache or of threadgroup memory, for a SIMD group
    waits: float  # trips to memory that follow one another
    registers: float
    launches: int = 1

    def repeated(self, turns: float) -> "Work":
        """The same, by fewer threads that each take so many turns."""
        counts = ("setup", "arithmetic", "accesses", "lines", "waits")
        more = {name: getattr(self, name) * turns for name in counts}
        return self._replace(threads=self.threads / turns, **more)


class Access(NamedTuple):
    """One load or store by a SIMD group."""

    lines: float
    bytes_per_thread: float  # counting whole sectors


def access(width: int, adjacent: float, step: float, aligned: bool = True) -> Access:
    """Each thread moves `width` bytes. Runs of `adjacent` threads start `step` bytes apart."""
    adjacent = min(adjacent, _SIMD_WIDTH)
    runs, run = _SIMD_WIDTH / adjacent, adjacent * width

    def blocks(size: int) -> float:
        straddle = 0 if aligned and max(run, step) % size == 0 else 1 - width / size
        apart = runs * max(run / size + straddle, 1)
        return max(min(apart, runs * max(step, run) / size + straddle * (not aligned)), 1)

    return Access(blocks(_LINE), blocks(_SECTOR) * _SECTOR / _SIMD_WIDTH)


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
    """Bytes in those two groups of arrays."""
    cells = math.prod(job.windows.full_shape), math.prod(job.windows.pooled_shape)
    source, target = cells[::-1] if job.backward else cells
    reads, writes = sizes(job)
    return source * sum(reads), target * sum(writes)


def touched_bytes(job: WindowJob) -> float:
    """The traffic, without the rows that no window holds. Only staging reads those."""
    source, target = traffic(job)
    if job.backward or job.dhw[2].size * job.windows.channels * job.source.size < _SECTOR:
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


def limits(work: Work, threadgroup: int, rates: Rates) -> tuple[list[float], float]:
    """What each part of the GPU would take, were it the only limit; and one thread's lifetime."""
    instructions = (
        work.setup * rates.setup_weight + work.arithmetic + work.accesses * rates.access_weight
    )
    registers = rates.base_registers + work.registers * rates.register_weight
    spilled = max(registers - rates.thread_registers, 0)
    instructions *= 1 + spilled / rates.thread_registers
    resident = min(
        rates.resident_threads,
        rates.resident_registers / (registers - spilled),
        rates.resident_shared_bytes / (work.shared_bytes + 1024) * threadgroup,
    )
    lifetime = work.waits * rates.latency + instructions * rates.instruction_latency
    return [
        work.memory_bytes / rates.memory_bytes,
        work.cached_bytes / rates.cached_bytes,
        work.threads * instructions / rates.instructions,
        work.threads / _SIMD_WIDTH * work.lines / rates.lines,
        work.threads / threadgroup / rates.groups,
        work.threads / resident * lifetime,
    ], lifetime


def nanoseconds(work: Work, threadgroup: int, rates: Rates) -> float:
    """The limits overlap, but not perfectly."""
    times, lifetime = limits(work, threadgroup, rates)
    together = sum(time**rates.overlap for time in times) ** (1 / rates.overlap)
    return together + lifetime * rates.tail + work.launches * rates.launch
