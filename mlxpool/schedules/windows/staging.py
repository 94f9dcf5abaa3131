"""Cuts a job into zones whose data fits threadgroup memory. See metal/common/staging.metal."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.job import CHUNK_BYTES, WindowJob
from mlxpool.core.windows.axes import ceil_div, evenly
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


class Zone(NamedTuple):
    """Work items along each axis. Several samples only if each is whole."""

    samples: int
    d: int
    h: int
    w: int


class Staging:
    """The zones of one job. `staged` gives the arrays that are copied, and their types there.

    `scratch` gives the bytes that a zone needs besides.
    """

    def __init__(
        self,
        job: WindowJob,
        extents: Sequence[Extent],
        staged: Mapping[str, mx.Dtype],
        scratch: Callable[[Zone], int] | None = None,
    ) -> None:
        self.job, self.extents, self._scratch = job, extents, scratch
        self._element_bytes = {name: dtype.size for name, dtype in staged.items()}
        self._sizes = {
            True: [job.source_size(axis) for axis in job.dhw],
            False: [job.target_size(axis) for axis in job.dhw],
        }

    def best_zone(self, capacity: int, threadgroup: int, one_turn: bool = False) -> Zone | None:
        """The zone that moves the fewest bytes in all, counting overlaps and threadgroups.

        With `one_turn`, no thread gets a second item.
        """
        everything = Zone(self.job.windows.samples, *(extent.items for extent in self.extents))
        # Small jobs get small zones, so that there are still enough groups to go round.
        spread_out = max(self._items(everything) // _FEWEST_GROUPS, self.job.windows.channels)
        most_items = threadgroup if one_turn else max(threadgroup, spread_out)

        def fits(zone: Zone) -> bool:
            return self._items(zone) <= most_items and sum(self._bytes(zone).values()) <= capacity

        def cost(zone: Zone) -> int:
            return self.groups(zone) * (sum(self._bytes(zone).values()) + _GROUP_COST)

        return min(self._largest_zones(fits), key=cost, default=None)

    def staged_bytes(self, zone: Zone) -> int:
        """What a group moves between device and threadgroup memory."""
        return sum(size for name, size in self._bytes(zone).items() if name != "scratch")

    def pitches(self, zone: Zone, source: bool) -> tuple[int, int, int]:
        """Elements from one sample, slice and row to the next, in threadgroup memory."""
        depth, height, width = self._sizes[source]
        row = self._layout(zone, source)[1] or width * self.job.windows.channels
        return depth * height * row, height * row, row

    def groups(self, zone: Zone) -> int:
        counts = [self.job.windows.samples, *(extent.items for extent in self.extents)]
        return math.prod(map(ceil_div, counts, zone))

    def describe(self, builder: WindowBuilder, zone: Zone) -> None:
        builder.items(zone[1:])
        for name, extent, items in zip(AXIS_NAMES, self.extents, zone[1:], strict=True):
            builder.divisor(f"{name}.by_zones", ceil_div(extent.items, items))
        builder.field("zone_samples", zone.samples)
        builder.field("source_pitch", self._layout(zone, source=True)[1])
        offset = 0
        for name, size in self._bytes(zone).items():
            if name != "source":
                builder.field(f"{name}_slot", offset // CHUNK_BYTES)
            offset += size
        if not self._element_bytes.keys().isdisjoint(["target", "tags"]):
            builder.field("target_pitch", self._layout(zone, source=False)[1])

    def _largest_zones(self, fits: Callable[[Zone], bool]) -> Iterator[Zone]:
        def grown(zone: Zone, field: str, limit: int) -> Zone | None:
            # No zone holds more items along an axis than threadgroup memory holds bytes.
            sizes = range(1, min(limit, 2**15) + 1)
            most = bisect_right(sizes, False, key=lambda n: not fits(zone._replace(**{field: n})))
            return zone._replace(**{field: evenly(limit, most)}) if most else None

        depth, height, width = (extent.items for extent in self.extents)
        whole = grown(Zone(1, depth, height, width), "samples", self.job.windows.samples)
        if whole := whole or grown(Zone(1, 1, height, width), "d", depth):
            yield whole
            return
        if band := grown(Zone(1, 1, 1, width), "h", height):
            yield band
        for rows in (1, 2, 4, 8):
            if rows <= height and (patch := grown(Zone(1, 1, rows, 1), "w", width - 1)):
                yield patch

    def _items(self, zone: Zone) -> int:
        return math.prod(zone) * self.job.windows.channels

    def _layout(self, zone: Zone, source: bool) -> tuple[int, int]:
        """Elements of threadgroup memory, and the pitch of rows there (0: as in the array)."""
        depth, height, width = self._sizes[source]
        d, h, w = (
            min(size, (extent.source_cells if source else extent.target_cells)(items))
            for size, extent, items in zip(
                (depth, height, width), self.extents, zone[1:], strict=True
            )
        )
        rows = ((zone.samples - 1) * depth + d - 1) * height + h
        channels = self.job.windows.channels
        if zone.w == self.extents[2].items:
            return rows * width * channels, 0
        # Room for a partial chunk at both ends, and rows as far out of step as the array's.
        pitch = w * channels + 2 * CHUNK_BYTES
        pitch += (width * channels - pitch) % CHUNK_BYTES
        return rows * pitch, pitch

    def _bytes(self, zone: Zone) -> dict[str, int]:
        sizes = {}
        for name, element_bytes in self._element_bytes.items():
            elements, _ = self._layout(zone, source=name in ("source", "key"))
            sizes[name] = (ceil_div(elements * element_bytes, CHUNK_BYTES) + 2) * CHUNK_BYTES
        if self._scratch:
            sizes["scratch"] = self._scratch(zone)
        return sizes


def staged_work(item: Work, threadgroup: int, staging: Staging, zone: Zone) -> Work:
    """The whole launch's work, from that of one item. `item.threads` counts a zone's items."""
    groups, moved = staging.groups(zone), staging.staged_bytes(zone)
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
        imbalance=math.ceil(turns) / turns,
    )
