"""The bins of boxes as windows, and the jobs over them. See metal/geometry/regions.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mlxpool.core.job import Job
from mlxpool.core.windows.geometry import Frame, Shape, channel_trait, magnitude

MOST_LEVELS = 8
MOST_BINS = 4096  # along a side
MOST_SAMPLES = 128  # along a bin's side
FARTHEST_CORNER = 2.0**24  # in cells: floats stop numbering them here
_FEW_BINS = 2**20  # elements, which take less time than another launch


class Level(NamedTuple):
    height: int
    width: int
    scale: float
    least_area: float = 0.0  # of the boxes that this level, or a coarser one, takes


class Regions(NamedTuple):
    """Boxes over a pyramid of feature maps. The operands are the maps, and then the boxes."""

    levels: tuple[Level, ...]
    images: int
    channels: int
    boxes: int
    bins: tuple[int, int]
    channels_last: bool

    def shape(self, count: int, height: int, width: int) -> Shape:
        if self.channels_last:
            return (count, height, width, self.channels)
        return (count, self.channels, height, width)

    @property
    def map_shapes(self) -> list[Shape]:
        return [self.shape(self.images, level.height, level.width) for level in self.levels]

    @property
    def full_shape(self) -> Shape:
        return self.map_shapes[0]

    @property
    def pooled_shape(self) -> Shape:
        return self.shape(self.boxes, *self.bins)

    @property
    def last(self) -> "Regions":
        return self._replace(channels_last=True)

    @property
    def traits(self) -> str:
        counts = f"levels={len(self.levels)} boxes={magnitude(self.boxes)}"
        channels = channel_trait(self.channels if self.channels_last else 1)
        return f"bins={self.bins[0]}x{self.bins[1]} {counts} {channels}"

    def frame(self, shape: Shape) -> Frame:
        return Frame(shape, 1 if self.channels_last else 2, self.channels_last)

    @property
    def separable(self) -> int:
        return self.channels

    def narrowed(self, count: int) -> "Regions":
        return self._replace(channels=count)

    def smaller(self) -> Iterator["Regions"]:
        levels = [Level(5 + i, 7 - i % 3, 1.0, 3.0 * i) for i in range(len(self.levels))]
        channels = min(self.channels, 8 + self.channels % 8)
        yield self._replace(levels=tuple(levels), images=2, channels=channels, boxes=6)


class RegionJob(Job[Regions]):
    role = "rule"

    @property
    def frames(self) -> tuple[Frame | None, Frame]:
        """A load is worked out anew for each sample, which pays only while bins are few.

        It could also leave flat areas, in which rounding would pick the winning sample.
        """
        regions = self.windows
        few = math.prod(regions.pooled_shape) <= max(math.prod(regions.full_shape), _FEW_BINS)
        loads = few and len(regions.levels) == 1 and self.reducer.tags < 2
        source = regions.frame(regions.full_shape) if loads else None
        return source, regions.frame(regions.pooled_shape)


@dataclass(frozen=True, kw_only=True)
class RegionGradientJob(Job[Regions]):
    """Gathers the gradient of one level's map, which is channels last."""

    role = "rule"
    level: int

    @property
    def frames(self) -> tuple[Frame, Frame]:
        regions = self.windows
        return regions.frame(regions.pooled_shape), regions.frame(regions.map_shapes[self.level])

    @property
    def traits(self) -> str:
        return f"{self.windows.traits} level={self.level}"


class Relayout(NamedTuple):
    """An array of images, on its way to the other layout."""

    full_shape: Shape
    to_last: bool

    @property
    def order(self) -> tuple[int, ...]:
        return (0, 2, 3, 1) if self.to_last else (0, 3, 1, 2)

    @property
    def pooled_shape(self) -> Shape:
        return tuple(self.full_shape[axis] for axis in self.order)

    @property
    def traits(self) -> str:
        return "to last" if self.to_last else "to first"

    def smaller(self) -> Iterator["Relayout"]:
        yield self._replace(full_shape=(2, 3, 5, 17))


class TransposeJob(Job[Relayout]):
    """Moves an array's channels to the other side of its cells."""
