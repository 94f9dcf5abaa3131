"""What the planner assumes of each kind of GPU."""

from typing import NamedTuple

NARROWEST_WIDE_LOAD = 8  # bytes; below it, staging through threadgroup memory is faster


class Rates(NamedTuple):
    """The cost model's constants, for the whole GPU. Rates are to the nanosecond."""

    memory_bytes: float
    cached_bytes: float
    instructions: float
    lines: float
    groups: float  # that it can start
    resident_threads: float
    resident_registers: float
    resident_shared_bytes: float
    thread_registers: float  # past them a thread spills
    latency: float  # nanoseconds for a trip to memory
    instruction_latency: float
    tail: float  # lifetimes of a thread that a launch takes to fill and drain the GPU
    launch: float
    setup_weight: float  # instructions for each that a schedule counts
    access_weight: float
    register_weight: float
    base_registers: float
    overlap: float  # 1 if the limits add up, infinite if only the worst counts


# Fitted by benchmarks/fit_costs.py, but for the four sizes and the launch.
_H100 = Rates(
    memory_bytes=3210,
    cached_bytes=4760,
    instructions=29900,
    lines=440,
    groups=1.9,
    resident_threads=132 * 2048,
    resident_registers=132 * 2**16,
    resident_shared_bytes=132 * 228 * 1024,
    thread_registers=255,
    latency=62,
    instruction_latency=2.8,
    tail=1.8,
    launch=3000,
    setup_weight=0.8,
    access_weight=5.2,
    register_weight=0.73,
    base_registers=76,
    overlap=4.7,
)


class Table(NamedTuple):
    threadgroup: int  # the reduce variant takes twice as many
    busy_threads: int  # threads that keep the memory system full
    stage: int  # bytes of threadgroup memory for a staged box
    tile_registers: int  # 32-bit registers that a thread's tile of results may take
    longest_tile: int
    rates: Rates = _H100


# Measured on an H100.
NVIDIA = Table(
    threadgroup=128, busy_threads=2**18, stage=24 * 1024, tile_registers=128, longest_tile=20
)

# Unmeasured. Apple GPUs have far fewer cores, so fewer threads fill them. Their 12 KB instruction
# cache favours small unrolled tiles, and half of the 32 KB of threadgroup memory leaves room for a
# second threadgroup on the core.
APPLE = Table(
    threadgroup=128, busy_threads=2**16, stage=16 * 1024, tile_registers=48, longest_tile=4
)
