"""What the planner assumes of each kind of GPU."""

import math
from typing import NamedTuple

LINE, SECTOR = 128, 32  # bytes that the first cache serves at once, and that the second moves
NARROWEST_WIDE_LOAD = 8  # bytes; below it, staging through threadgroup memory is faster
SHORTEST_DIRECT_ROW = 96  # bytes; threads that walk down shorter rows waste most of each fetch
# Below it the launch takes longer than the kernel, so a choice by sizes would not pay.
LARGE_JOB_BYTES = 2**24


class Rates(NamedTuple):
    """The cost model's constants, for the whole GPU. Rates are to the nanosecond."""

    memory_bytes: float
    cached_bytes: float
    instructions: float
    turns: float
    groups: float  # that it can start
    resident_threads: float
    resident_registers: float
    resident_shared_bytes: float
    thread_registers: float  # past them a thread spills
    latency: float  # nanoseconds for a trip to memory
    instruction_latency: float
    tail: float  # lifetimes of a thread that a launch takes to fill and drain the GPU
    launch: float
    missed_share: float  # of the lines that loads and stores touch, that the first cache misses
    refilled_share: float  # of sectors that a store fills partly, that are read first
    setup_weight: float  # instructions for each that a schedule counts
    access_weight: float
    register_weight: float
    base_registers: float
    overlap: float  # 1 if the limits add up, infinite if only the worst counts


# Fitted by benchmarks/fit_costs.py, but for the four sizes and the launch.
_H100 = Rates(
    memory_bytes=3070,
    cached_bytes=9270,
    instructions=27700,
    turns=401,
    groups=2.17,
    resident_threads=132 * 2048,
    resident_registers=132 * 2**16,
    resident_shared_bytes=132 * 228 * 1024,
    thread_registers=255,
    latency=181,
    instruction_latency=2.56,
    tail=1.16,
    launch=3000,
    missed_share=0.141,
    refilled_share=0.53,
    setup_weight=0.816,
    access_weight=6.12,
    register_weight=1.14,
    base_registers=36.1,
    overlap=4.44,
)

# Unmeasured. The sizes are those published for an M1: 8 cores at 1.278 GHz, each with 128 ALUs,
# 3,072 threads, 384 KB of registers and 60 KB of threadgroup memory. The caches' rates are the
# H100's for each core and cycle, and the weights are the H100's.
_M1_CYCLES = 8 * 1.278
_M1_SHARE = _M1_CYCLES / (132 * 1.755)
_M1 = _H100._replace(
    memory_bytes=68,
    cached_bytes=_H100.cached_bytes * _M1_SHARE,
    instructions=_M1_CYCLES * 128,
    turns=_H100.turns * _M1_SHARE,
    groups=_H100.groups * _M1_SHARE,
    resident_threads=8 * 3072,
    resident_registers=8 * 384 * 256,
    resident_shared_bytes=8 * 60 * 1024,
    thread_registers=128,
)


class Table(NamedTuple):
    threadgroup: int  # the reduce variant takes twice as many
    busy_threads: int  # threads that keep the memory system full
    stage: int  # bytes of threadgroup memory for a staged zone
    tile_registers: int  # 32-bit registers that a thread's tile of results may take
    longest_tile: int
    rates: Rates = _H100

    most_bulk: float = math.inf  # of a thread's tile, as `Tile.bulk` counts it
    longest_kernel: float = math.inf  # instructions, as `Choice.within` estimates them
    stages_tiles: bool = True  # if not, staged tiles run only where tuning picks them

    @property
    def largest_stage(self) -> int:
        """A larger stage, for zones that would otherwise be mostly overlap."""
        return self.stage * 4 // 3 // 1024 * 1024


# Measured on an H100.
NVIDIA = Table(
    threadgroup=128, busy_threads=2**18, stage=24 * 1024, tile_registers=128, longest_tile=20
)

# Unmeasured. Few cores need few threads to fill them. A stage of 8 KB leaves room for seven
# threadgroups on a core. scripts/m1_footprint.py shows that a bulk of 150 keeps a tile within 128
# registers, and that a 12 KB instruction cache holds 1,650 instructions. An M1 has twice an H100's
# instructions for each byte of memory traffic, and no rule of alignment, so it can read a tile's
# cells where they lie.
APPLE = Table(
    threadgroup=128,
    busy_threads=2**16,
    stage=8 * 1024,
    tile_registers=48,
    longest_tile=4,
    rates=_M1,
    most_bulk=150,
    longest_kernel=1650,
    stages_tiles=False,
)
