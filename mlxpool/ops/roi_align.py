"""Pools of interpolated samples in the bins of boxes. See metal/reducers/roi_align.metal.

In the plain forms an array has the axes (box, row, column, channel), and a box's size is not known
until it is evaluated. So where that size sets the number of samples, they cover the whole map.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.regions import BinRule, Regions
from mlxpool.core.streams import Placed
from mlxpool.ops.regions import Boxes, RegionPool
from mlxpool.ops.winners import winner

_FILE = "reducers/roi_align"
# Adaptive samples are over half a cell apart, so no more than these are near any one cell.
_SAMPLES_NEAR_A_CELL = 6


class Sample(NamedTuple):
    inside: mx.array
    position: mx.array
    cells: tuple[mx.array, mx.array]
    weights: tuple[mx.array, mx.array]


class Side:
    """Some boxes along one axis, `dim`, of their map."""

    def __init__(self, op: "_Aligned", boxes: Boxes, dim: int, bins: int, size: int) -> None:
        self.on, self.dim, self.bins, self.size = boxes.on, dim, bins, size
        on, corners = boxes.on, boxes.top_and_bottom if dim == 1 else boxes.left_and_right
        self.start, end = (on.subtract(corner, 0.5 * op.aligned) for corner in corners)
        extent = on.subtract(end, self.start)
        self.bin = on.divide(extent if op.aligned else on.maximum(extent, 1), bins)
        adaptive = on.astype(on.maximum(on.ceil(self.bin), 0), mx.int32)
        self.count = mx.array(op.ratio) if op.ratio else adaptive
        self.divisor = on.maximum(self.count, 1)
        self.step = on.divide(self.bin, self.divisor)

    def numbers(self, count: int, dim: int | None = None) -> mx.array:
        return self.on.reshape(self.on.arange(count), (-1, *[1] * (3 - (dim or self.dim))))

    def sample(self, bin: mx.array, number: mx.array) -> Sample:
        on = self.on
        start = on.add(self.start, on.multiply(bin, self.bin))
        place = on.add(start, on.multiply(on.add(number, 0.5), self.step))
        on_map = on.equal(place, on.clip(place, -1, self.size))
        exists = on.logical_and(on.greater_equal(number, 0), on.less(number, self.count))
        position = on.clip(place, 0, self.size - 1)
        low, part = on.astype(position, mx.int32), on.subtract(position, on.floor(position))
        cells = low, on.minimum(on.add(low, 1), self.size - 1)
        return Sample(on.logical_and(on_map, exists), position, cells, (on.subtract(1, part), part))

    def first_beyond(self, place: mx.array, start: mx.array) -> mx.array:
        """Counting from `start`, the number of a sample shortly before a place; at least 0."""
        on = self.on
        before = on.floor(on.divide(on.subtract(place, start), on.maximum(self.step, 0.5)))
        return on.where(
            on.greater(self.count, 1), on.astype(on.maximum(on.subtract(before, 1), 0), mx.int32), 0
        )


def _interpolated(boxes: Boxes, x: mx.array, down: Sample, across: Sample) -> mx.array:
    on = boxes.on
    terms = (
        on.multiply(boxes.cells(x, row, column), on.multiply(vertical, horizontal))
        for (row, vertical), (column, horizontal) in product(
            zip(down.cells, down.weights, strict=True),
            zip(across.cells, across.weights, strict=True),
        )
    )
    return on.where(on.logical_and(down.inside, across.inside), reduce(on.add, terms), 0)


@dataclass(frozen=True)
class _Aligned(RegionPool):
    ratio: int  # samples along a bin's side, or 0 for as many as it has cells
    aligned: bool

    def sides(self, regions: Regions, x: mx.array, boxes: Boxes) -> list[Side]:
        return [Side(self, boxes, dim, regions.bins[dim - 1], x.shape[dim]) for dim in (1, 2)]


@dataclass(frozen=True)
class AlignedAverage(_Aligned):
    @property
    def rule(self) -> BinRule:
        return BinRule(f"PoolAlignedAverage<{self.ratio}, {int(self.aligned)}>", _FILE)

    def elements_per_box(self, regions: Regions, height: int, width: int) -> int:
        return math.prod(regions.bins) * self.ratio**2 or regions.bins[0] * width

    def pool(self, regions: Regions, x: mx.array, boxes: Boxes, tags: mx.array | None) -> mx.array:
        on, sides = boxes.on, self.sides(regions, x, boxes)
        if not self.ratio:
            return _by_matrices(boxes, x, *map(_weights, sides))
        down, across = (
            side.sample(*on.divmod(side.numbers(side.bins * self.ratio), self.ratio))
            for side in sides
        )
        shape = (-1, regions.bins[0], self.ratio, regions.bins[1], self.ratio, regions.channels)
        return on.mean(on.reshape(_interpolated(boxes, x, down, across), shape), (2, 4))


def _weights(side: Side) -> mx.array:
    """What each cell weighs in each bin's average, as (box, bin, cell)."""
    on, bins, cells = side.on, side.numbers(side.bins, 1), side.numbers(side.size, 2)
    start = on.add(side.start, on.multiply(bins, side.bin))
    first = side.first_beyond(on.subtract(cells, 1), start)
    sample = side.sample(bins, on.add(first, on.arange(_SAMPLES_NEAR_A_CELL + 1)))
    tent = on.maximum(on.subtract(1, on.abs(on.subtract(sample.position, cells))), 0)
    return on.sum(on.divide(on.where(sample.inside, tent, 0), side.divisor), -1)


def _by_matrices(boxes: Boxes, x: mx.array, down: mx.array, across: mx.array) -> mx.array:
    on, (images, height, width, channels) = boxes.on, x.shape
    own_image = on.equal(boxes.image, on.reshape(on.arange(images), (-1, 1)))
    rows = on.reshape(on.multiply(own_image, on.expand_dims(down, 2)), (-1, images * height))

    def filtered(cells: mx.array) -> mx.array:
        lines = on.matmul(rows, on.reshape(cells, (images * height, -1)))
        return on.matmul(
            on.expand_dims(across, 1), on.reshape(lines, (*down.shape[:2], width, channels))
        )

    # A weight of zero would carry a NaN into every bin, so the cells that have one go separately.
    finite = on.isfinite(on.stop_gradient(x))
    spoilt = on.greater(filtered(on.astype(on.logical_not(finite), x.dtype)), 0)
    return on.add(filtered(on.where(finite, x, 0)), on.where(spoilt, math.nan, 0.0))


@dataclass(frozen=True)
class AlignedMax(_Aligned):
    corners: bool = False  # whether the weighted cells around the samples compete, not the samples

    @property
    def rule(self) -> BinRule:
        flags = f"{int(self.aligned)}, {int(self.corners)}"
        return BinRule(f"PoolAlignedMax<{self.ratio}, {flags}>", _FILE, tags=2)

    def _candidates(self, bins: int, size: int) -> int:
        """A bound on those of one box along an axis that are on the map."""
        samples = bins * self.ratio or max(2 * size + 2 * _SAMPLES_NEAR_A_CELL, bins)
        return samples * (1 + self.corners)

    def elements_per_box(self, regions: Regions, height: int, width: int) -> int:
        return math.prod(map(self._candidates, regions.bins, (height, width)))

    def _candidate(self, side: Side, bin: mx.array, tag: mx.array) -> Sample:
        if not self.corners:
            return side.sample(bin, tag)
        on, (number, corner) = side.on, side.on.divmod(side.on.maximum(tag, 0), 2)
        inside, position, cells, weights = side.sample(bin, on.where(on.less(tag, 0), -1, number))
        cell, weight = (on.where(corner, pair[1], pair[0]) for pair in (cells, weights))
        return Sample(inside, position, (cell, cell), (weight, weight))

    def _values(self, boxes: Boxes, x: mx.array, down: Sample, across: Sample) -> mx.array:
        if not self.corners:
            return _interpolated(boxes, x, down, across)
        on, cells = boxes.on, boxes.cells(x, down.cells[0], across.cells[0])
        values = on.multiply(cells, on.multiply(down.weights[0], across.weights[0]))
        return on.where(on.logical_and(down.inside, across.inside), values, 0)

    def pool(self, regions: Regions, x: mx.array, boxes: Boxes, tags: mx.array | None) -> mx.array:
        on = boxes.on
        down, across = (
            self._candidate(side, side.numbers(side.bins), on.squeeze(tag, 0))
            for side, tag in zip(self.sides(regions, x, boxes), on.split(tags, 2), strict=True)
        )
        return self._values(boxes, x, down, across)

    def finder(self, regions: Regions, on: Placed, x: mx.array) -> Callable[[Boxes], mx.array]:
        return partial(self._find, regions, x)

    def _listed(self, side: Side) -> tuple[mx.array, mx.array]:
        """The bin and the tag of each candidate along an axis."""
        on, each = side.on, 1 + self.corners
        first = mx.array(0) if self.ratio else side.first_beyond(mx.array(-1), side.start)
        numbers = on.add(
            on.multiply(first, each), side.numbers(self._candidates(side.bins, side.size))
        )
        return tuple(on.divmod(numbers, on.multiply(side.divisor, each)))

    def _find(self, regions: Regions, x: mx.array, boxes: Boxes) -> mx.array:
        on, (h, w) = boxes.on, self.sides(regions, x, boxes)
        (row_bins, row_tags), (column_bins, column_tags) = self._listed(h), self._listed(w)
        down = self._candidate(h, row_bins, row_tags)
        across = self._candidate(w, column_bins, column_tags)
        values = self._values(boxes, x, down, across)

        values, columns = _best_in_bins(w, values, column_bins, across.inside)
        column_tags = _taken(on, on.broadcast_to(column_tags, across.inside.shape), columns, 2)
        values, rows = _best_in_bins(h, values, row_bins, down.inside)
        row_tags = _taken(on, on.broadcast_to(row_tags, down.inside.shape), rows, 1)
        column_tags = _taken(on, column_tags, rows, 1)

        # Samples off the map are zeros, which beat negative values.
        ends = [(side, end) for side in (h, w) for end in (mx.array(0), on.subtract(side.count, 1))]
        whole = reduce(on.logical_and, (s.sample(s.numbers(s.bins), end).inside for s, end in ends))
        stands = on.logical_or(whole, on.logical_not(on.less(values, 0)))
        found = on.greater_equal(on.minimum(row_tags, column_tags), 0)
        return on.where(on.logical_and(found, stands), on.stack([row_tags, column_tags]), -1)


def _best_in_bins(
    side: Side, values: mx.array, bins: mx.array, inside: mx.array
) -> tuple[mx.array, mx.array]:
    """Along one axis, each bin's best value and its place, which is -1 if the bin has none."""
    on, dim = side.on, side.dim
    members = (on.logical_and(inside, on.equal(bins, bin)) for bin in range(side.bins))
    places = on.stack([winner(on, values, dim, among) for among in members], dim)
    return on.take_along_axis(values, on.maximum(places, 0), dim), places


def _taken(on: Placed, tags: mx.array, places: mx.array, dim: int) -> mx.array:
    return on.where(on.less(places, 0), -1, on.take_along_axis(tags, on.maximum(places, 0), dim))
