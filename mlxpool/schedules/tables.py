"""What the planner assumes of each kind of GPU."""

from typing import NamedTuple

NARROWEST_WIDE_LOAD = 8  # bytes; below it, staging through threadgroup memory is faster


class Table(NamedTuple):
    threadgroup: int  # the reduce variant takes twice as many
    busy_threads: int  # threads that keep the memory system full
    stage: int  # bytes of threadgroup memory for a staged box
    tile_registers: int  # 32-bit registers that a thread's tile of results may take
    longest_tile: int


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
