"""A stable sort of rows of keys. See metal/schedules/sort.metal."""

import math

import mlx.core as mx

from mlxpool.core.job import NO_REDUCER, Job, Spec
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import ceil_div
from mlxpool.schedules.builder import Builder
from mlxpool.schedules.choice import MOST_THREADS, SIMD_WIDTH
from mlxpool.schedules.tables import Table

_THREADS, _MOST_BITS, _SEARCHES = 256, 9, 4
_STRETCHES = _THREADS // SIMD_WIDTH
_SHORTEST_BLOCK = 4096


def usual(rows: int, length: int, size: int, table: Table) -> dict[str, int]:
    """A choice's fields. Blocks are few, since each reads the counts of all the others."""
    wanted = table.busy_threads // (_THREADS * rows)
    blocks = min(wanted, length // _SHORTEST_BLOCK, math.isqrt(length) // 8, MOST_THREADS)
    return {"passes": ceil_div(size.bit_length(), _MOST_BITS), "blocks": max(blocks, 1)}


def launches(
    job: Job, keys: tuple[str, Spec], size: int, passes: int, blocks: int
) -> list[Launch] | None:
    """From a buffer of keys to "keys", "order" and "starts". All jobs share these kernels."""
    (name, entries), bits = keys, ceil_div(size.bit_length(), passes)
    if bits > _MOST_BITS or passes * bits > 32:
        return None
    rows, length = entries.shape
    stretch = ceil_div(length, blocks * _STRETCHES * SIMD_WIDTH) * SIMD_WIDTH
    counts, searchers = Spec((rows, blocks, 1 << bits), mx.int32), ceil_div(size + 1, _SEARCHES)
    bare = Job("sort", job.windows, (keys,), (keys,), NO_REDUCER)

    def builder(shift: int) -> Builder:
        made = Builder(bare, "Sort", without=[name])
        made.constants(threads=_THREADS, stretches=_STRETCHES, most_bits=_MOST_BITS)
        made.constants(batch=8, moves=4, searches=_SEARCHES)
        fields = dict(rows=rows, length=length, size=size, shift=shift, bits=bits, stretch=stretch)
        for field, value in fields.items():
            made.field(field, value)
        made.divisor("by_blocks", blocks)
        made.read("keys", entries, "keys" if shift else name)
        return made

    made, files, groups = list[Launch](), "sort", rows * blocks
    shared = 4 * ((_STRETCHES << _MOST_BITS) + 2 * _THREADS)
    for shift in range(0, passes * bits, bits):
        counter, mover = builder(shift), builder(shift)
        if blocks > 1:
            counter.write("target", counts, "counts")
            made.append(counter.launch("pool_count_digits", files, groups, _THREADS, shared))
        # The keys stand in for a buffer that is not read.
        mover.read("order", entries, "order" if shift else name)
        mover.read("counts", counts, "counts" if blocks > 1 else name)
        mover.write("sorted_keys", entries, "keys")
        mover.write("sorted_order", entries, "order")
        made.append(mover.launch("pool_sort_by_digit", files, groups, _THREADS, shared))
    finder = builder(passes * bits)
    finder.divisor("by_starts", searchers)
    finder.write("target", Spec((rows, size + 1), mx.int32), "starts")
    groups = ceil_div(rows * searchers, _THREADS)
    return [*made, finder.launch("pool_find_starts", files, groups, _THREADS)]
