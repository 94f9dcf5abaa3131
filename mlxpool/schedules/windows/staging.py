"""Cuts a job into boxes whose data fits threadgroup memory. See metal/common/staging.metal."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.job import CHUNK_BYTES, WindowJob
from mlxpool.core.windows.axes import ceil_div
from mlxpool.schedules.cost import Work, traffic
from mlxpool.schedules.windows.geometry import AXIS_NAMES, WindowBuilder

# What starting a threadgroup costs, as the bytes that could move meanwhile.
_GROUP_COST = 2048
_FEWEST_GROUPS = 512
_ARRAY_SETUP, _CHUNK_SETUP = 70, 8  # instructions


class Extent(NamedTuple):
    """One axis: its work items, and how many source and target cells some of them cover."""

    items: int
    source_cells: Callable[[int], int]
    target_cells: Callable[[int], int]


class Box(NamedTuple):
    """Work items along each axis. Several samples only if each is whole."""

    samples: int
    d: int
    h: int
    w: int


class Staging:
    """The boxes of one job. `staged` gives the arrays that are copied, and their types there.

    `scratch` gives the bytes that a box needs besides.
    """

    def __init__(
        self,
        job: WindowJob,
        extents: Sequence[Extent],
        staged: Mapping[str, mx.Dtype],
        scratch: Callable[[Box], int] | None = None,
    ) -> None:
        self.job, self.extents, self._scratch = job, extents, scratch
        self._element_bytes = {name: dtype.size for name, dtype in staged.items()}
        self._sizes = {
            True: [job.source_size(axis) for axis in job.dhw],
            False: [job.target_size(axis) for axis in job.dhw],
        }

    def best_box(self, capacity: int, threadgroup: int, one_turn: bool = False) -> Box | None:
        """The box that moves the fewest bytes in all, counting overlaps and threadgroups.

        With `one_turn`, no thread gets a second item.
        """
        everything = Box(self.job.windows.samples, *(extent.items for extent in self.extents))
        # Small jobs get small boxes, so that there are still enough groups to go round.
        spread_out = max(self._items(everything) // _FEWEST_GROUPS, self.job.windows.channels)
        most_items = threadgroup if one_turn else max(threadgroup, spread_out)

        def fits(box: Box) -> bool:
            return self._items(box) <= most_items and sum(self._bytes(box).values()) <= capacity

        def cost(box: Box) -> int:
            return self.groups(box) * (sum(self._bytes(box).values()) + _GROUP_COST)

        return min(self._largest_boxes(fits), key=cost, default=None)

    def staged_bytes(self, box: Box) -> int:
        """What a group moves between device and threadgroup memory."""
        return sum(size for name, size in self._bytes(box).items() if name != "scratch")

    def pitches(self, box: Box, source: bool) -> tuple[int, int, int]:
        """Elements from one sample, slice and row to the next, in threadgroup memory."""
        depth, height, width = self._sizes[source]
        row = self._layout(box, source)[1] or width * self.job.windows.channels
        return depth * height * row, height * row, row

    def groups(self, box: Box) -> int:
        counts = [self.job.windows.samples, *(extent.items for extent in self.extents)]
        return math.prod(map(ceil_div, counts, box))

    def describe(self, builder: WindowBuilder, box: Box) -> None:
        builder.items(box[1:])
        for name, extent, items in zip(AXIS_NAMES, self.extents, box[1:], strict=True):
            builder.divisor(f"{name}.by_boxes", ceil_div(extent.items, items))
        builder.field("box_samples", box.samples)
        builder.field("source_pitch", self._layout(box, source=True)[1])
        offset = 0
        for name, size in self._bytes(box).items():
            if name != "source":
                builder.field(f"{name}_slot", offset // CHUNK_BYTES)
            offset += size
        if not self._element_bytes.keys().isdisjoint(["target", "tags"]):
            builder.field("target_pitch", self._layout(box, source=False)[1])

    def _largest_boxes(self, fits: Callable[[Box], bool]) -> Iterator[Box]:
        def grown(box: Box, field: str, limit: int) -> Box | None:
            # No box holds more items along an axis than threadgroup memory holds bytes.
            sizes = range(1, min(limit, 2**15) + 1)
            most = bisect_right(sizes, False, key=lambda n: not fits(box._replace(**{field: n})))
            return box._replace(**{field: ceil_div(limit, ceil_div(limit, most))}) if most else None

        depth, height, width = (extent.items for extent in self.extents)
        whole = grown(Box(1, depth, height, width), "samples", self.job.windows.samples)
        if whole := whole or grown(Box(1, 1, height, width), "d", depth):
            yield whole
            return
        if band := grown(Box(1, 1, 1, width), "h", height):
            yield band
        for rows in (1, 2, 4, 8):
            if rows <= height and (patch := grown(Box(1, 1, rows, 1), "w", width - 1)):
                yield patch

    def _items(self, box: Box) -> int:
        return math.prod(box) * self.job.windows.channels

    def _layout(self, box: Box, source: bool) -> tuple[int, int]:
        """Elements of threadgroup memory, and the pitch of rows there (0: as in the array)."""
        depth, height, width = self._sizes[source]
        d, h, w = (
            min(size, (extent.source_cells if source else extent.target_cells)(items))
            for size, extent, items in zip(
                (depth, height, width), self.extents, box[1:], strict=True
            )
        )
        rows = ((box.samples - 1) * depth + d - 1) * height + h
        channels = self.job.windows.channels
        if box.w == self.extents[2].items:
            return rows * width * channels, 0
        # Room for a partial chunk at both ends, and rows as far out of step as the array's.
        pitch = w * channels + 2 * CHUNK_BYTES
        pitch += (width * channels - pitch) % CHUNK_BYTES
        return rows * pitch, pitch

    def _bytes(self, box: Box) -> dict[str, int]:
        sizes = {}
        for name, element_bytes in self._element_bytes.items():
            elements, _ = self._layout(box, source=name in ("source", "key"))
            sizes[name] = (ceil_div(elements * element_bytes, CHUNK_BYTES) + 2) * CHUNK_BYTES
        if self._scratch:
            sizes["scratch"] = self._scratch(box)
        return sizes


def staged_work(item: Work, threadgroup: int, staging: Staging, box: Box) -> Work:
    """The whole launch's work, from that of one item. `item.threads` counts a box's items."""
    groups, moved = staging.groups(box), staging.staged_bytes(box)
    turns = ceil_div(int(item.threads), 32) * 32 / threadgroup
    chunks = moved / CHUNK_BYTES / threadgroup
    return item._replace(
        threads=groups * threadgroup,
        memory_bytes=sum(traffic(staging.job)),
        cached_bytes=groups * moved + item.cached_bytes,
        setup=turns * item.setup + _ARRAY_SETUP * len(staging.job.streams) + _CHUNK_SETUP * chunks,
        arithmetic=turns * item.arithmetic,
        accesses=turns * item.accesses,
        turns=turns * item.turns + 8 * chunks,
        waits=2 + item.waits,
    )
