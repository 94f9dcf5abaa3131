"""The bins of boxes as windows, and the jobs over them. See metal/common/regions.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core import limits
from mlxpool.core.job import Job
from mlxpool.core.windows.planes import Shape

MOST_LEVELS = 8
MOST_BINS = 4096  # along a side
MOST_SAMPLES = 128  # along a bin's side
FARTHEST_CORNER = 2.0**24  # in cells: floats stop numbering them here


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
    def wide_index(self) -> bool:
        largest = max(5 * self.boxes, *map(math.prod, (*self.map_shapes, self.pooled_shape)))
        return largest > limits.MAX_AXIS // 2

    @property
    def separable(self) -> int:
        return self.channels

    def narrowed(self, count: int) -> "Regions":
        return self._replace(channels=count)

    def smaller(self) -> Iterator["Regions"]:
        levels = [Level(5 + i, 7 - i % 3, 1.0, 3.0 * i) for i in range(len(self.levels))]
        channels = min(self.channels, 8 + self.channels % 8)
        yield self._replace(levels=tuple(levels), images=2, channels=channels, boxes=6)


class BinRule(NamedTuple):
    struct: str
    file: str
    tags: int = 0  # the planes of them that are kept, each of the pooled shape


@dataclass(frozen=True)
class RegionJob(Job):
    regions: Regions
    rule: BinRule
    dtype: mx.Dtype

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*(f"maps[{level}]" for level in range(len(self.regions.levels))), "boxes")

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("target", "tags") if self.rule.tags else ("target",)


@dataclass(frozen=True)
class RegionGradientJob(Job):
    """For one level, channels last."""

    regions: Regions
    rule: BinRule
    dtype: mx.Dtype
    level: int

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("cotangents", "boxes", "key") if self.rule.tags else ("cotangents", "boxes")

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("target",)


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

    def smaller(self) -> Iterator["Relayout"]:
        yield self._replace(full_shape=(2, 3, 5, 17))


@dataclass(frozen=True)
class TransposeJob(Job):
    layouts: Relayout
    dtype: mx.Dtype

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("source",)

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("target",)
