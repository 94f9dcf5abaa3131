"""Interpolated samples in the bins of boxes. See metal/reducers/regions/roi_align.metal."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import mlx.core as mx

from mlxpool.core.job import Part, Reducer
from mlxpool.core.streams import Placed
from mlxpool.ops.plain.winners import winner
from mlxpool.ops.regions.base import RegionPool
from mlxpool.ops.regions.bins import Bins, Boxes, Reads, Side, candidates

_FILES = ("reducers/regions/roi_align",)
_ROUNDING = 2.0**-22  # of a sample's place, relative to the box's distance and size
# Adaptive samples are nearly a cell apart. A box has at most so many near the map, beyond one for
# each cell and two for each bin: the rounding allows for 13 cells on either side.
_SPARE_SAMPLES = 30


@dataclass(frozen=True)
class Samples(Side):
    start: mx.array
    step: mx.array
    samples: mx.array
    corners: bool  # whether the candidates are not the samples, but each one's two weighted cells

    def _place(self, numbers: mx.array) -> tuple[mx.array, mx.array]:
        """Where the samples with these numbers lie, and whether each is on the map."""
        on = self.on
        place = on.add(self.start, on.multiply(on.add(numbers, 0.5), self.step))
        exists = on.logical_and(on.greater_equal(numbers, 0), on.less(numbers, self.samples))
        return place, on.logical_and(exists, on.equal(place, on.clip(place, -1, self.size)))

    def taps(self, numbers: mx.array) -> Reads:
        on = self.on
        if self.corners:
            second = on.remainder(numbers, 2)
            numbers = on.floor_divide(on.subtract(numbers, second), 2)
        place, real = self._place(numbers)
        position = on.clip(place, 0, self.size - 1)
        low, part = on.astype(position, mx.int32), on.subtract(position, on.floor(position))
        pairs = [low, on.minimum(on.add(low, 1), self.size - 1)], [on.subtract(1, part), part]
        if self.corners:
            return Reads(real, *(on.expand_dims(on.where(second, b, a), 0) for a, b in pairs))
        return Reads(real, *map(on.stack, pairs))

    def whole(self) -> mx.array:
        ends = (mx.array(0), self.on.subtract(self.samples, 1))
        return self.on.logical_and(*(self._place(end)[1] for end in ends))


@dataclass(frozen=True)
class _Aligned(RegionPool):
    ratio: int  # samples along a bin's side, or 0 for as many as it has cells
    aligned: bool
    corners: bool = False  # for a maximum: see `Samples`

    @property
    def candidates(self) -> int:
        return self.ratio * (1 + self.corners)

    @property
    def taps(self) -> int:
        return 1 if self.corners else 4

    def side(self, boxes: Boxes, corners: tuple[mx.array, mx.array], bins: int, size: int) -> Side:
        on = boxes.on
        low, high = (on.subtract(corner, 0.5 * self.aligned) for corner in corners)
        extent = on.subtract(high, low)
        length = on.divide(extent if self.aligned else on.maximum(extent, 1), bins)
        start = on.add(low, on.multiply(on.arange(bins), length))
        wanted = self.ratio or on.astype(on.maximum(on.ceil(length), 0), mx.int32)
        samples = on.where(boxes.valid, wanted, 0)
        step = on.divide(length, on.maximum(samples, 1))
        first, end = on.zeros_like(samples), samples
        if not self.ratio:  # a box may dwarf the map
            margin = on.add(1, on.multiply(_ROUNDING, on.add(on.abs(start), length)))
            first, end = (
                on.astype(
                    on.clip(on.divide(on.subtract(edge, start), on.maximum(step, 0.5)), 0, samples),
                    mx.int32,
                )
                for edge in (on.subtract(-1, margin), on.add(size, margin))
            )
        first, count = (on.multiply(n, 1 + self.corners) for n in (first, on.subtract(end, first)))
        first, count, start, step, samples = on.broadcast_arrays(first, count, start, step, samples)
        return Samples(on, size, first, count, start, step, samples, self.corners)


@dataclass(frozen=True)
class AlignedAverage(_Aligned):
    name = "roi avg"

    @property
    def rule(self) -> Reducer:
        return Reducer(Part(f"PoolAlignedAverage<{self.ratio}, {int(self.aligned)}>", _FILES))

    def shares(self, bins: Bins, values: mx.array) -> mx.array:
        return bins.on.divide(values, bins.on.multiply(*map(_divisor, bins[2:])))

    def whole_map_costs(self, bins: Bins, images: int) -> tuple[int, int]:
        height, width = bins.down.size, bins.across.size
        return images * height * width, 2 * max(bins.shape[1:]) * (width + _SPARE_SAMPLES + height)

    def over_whole_map(self, on: Placed, x: mx.array, tags: bool) -> Callable[[Bins], mx.array]:
        # In a product of matrices, a weight of zero would carry a NaN into every bin. So the cells
        # that are not finite are counted apart, once with their signs and once without.
        fixed = on.stop_gradient(x)
        signs = on.where(on.isinf(fixed), on.sign(fixed), 0)
        finite = on.isfinite(fixed)
        values, others = on.where(finite, x, 0), on.astype(on.logical_not(finite), x.dtype)

        def pool(bins: Bins) -> mx.array:
            weights, read, marked = zip(_matrices(bins.down), _matrices(bins.across), strict=True)
            signed, count = _filtered(bins, signs, *read), _filtered(bins, others, *marked)
            infinite = on.where(
                on.equal(on.abs(signed), count), on.multiply(signed, math.inf), math.nan
            )
            return on.add(_filtered(bins, values, *weights), on.where(count, infinite, 0))

        return pool


def _divisor(side: Side) -> mx.array:
    assert isinstance(side, Samples)
    return side.on.astype(side.on.maximum(side.samples, 1), mx.float32)


def _matrices(side: Side) -> list[mx.array]:
    """As (box, bin, cell): each cell's weight, whether it is read, and that with 1 more if a sample
    reads it with a weight of zero, which turns an infinity into NaN."""
    on, side = side.on, side.changed(lambda x: side.on.expand_dims(x, 2))
    real, cells, weights = side.taps(on.add(side.first, on.arange(side.size + _SPARE_SAMPLES)))
    room = on.zeros((*cells.shape[1:3], side.size))

    def by_cell(values: mx.array) -> mx.array:
        pairs = (cells, on.astype(on.multiply(real, values), mx.float32))
        places, terms = (on.flatten(on.moveaxis(each, 0, 2), 2) for each in pairs)
        return on.add_along_axis(room, on.stop_gradient(places), terms, 2)

    assert weights is not None
    totals, unweighed = by_cell(weights), on.minimum(by_cell(on.equal(weights, 0)), 1)
    read = on.sign(totals)
    return [on.divide(totals, _divisor(side)), read, on.add(read, unweighed)]


def _filtered(bins: Bins, x: mx.array, down: mx.array, across: mx.array) -> mx.array:
    on, (images, height, width, channels) = bins.on, x.shape
    own_image = on.reshape(on.equal(bins.image, on.arange(images)), (-1, 1, images, 1))
    rows = on.reshape(on.multiply(own_image, on.expand_dims(down, 2)), (-1, images * height))
    lines = on.matmul(rows, on.reshape(x, (images * height, -1)))
    lines = on.reshape(lines, (*down.shape[:2], width, channels))
    return on.flatten(on.matmul(on.expand_dims(across, 1), lines), 0, 2)


@dataclass(frozen=True)
class AlignedMax(_Aligned):
    name = "roi max"

    @property
    def rule(self) -> Reducer:
        flags = f"{int(self.aligned)}, {int(self.corners)}"
        return Reducer(Part(f"PoolAlignedMax<{self.ratio}, {flags}>", _FILES), tags=2)

    def _most(self, side: Side) -> int:
        return (side.size + 2 * side.first.shape[1] + _SPARE_SAMPLES) * (1 + self.corners)

    def whole_map_costs(self, bins: Bins, images: int) -> tuple[int, int]:
        return 0, self.taps * self._most(bins.down) * self._most(bins.across)

    def over_whole_map(self, on: Placed, x: mx.array, tags: bool) -> Callable[[Bins], mx.array]:
        return partial(self._best_listed, on.flatten(x, 0, 2), tags)

    def _listed(self, side: Side, shape: tuple[int, ...]) -> tuple[mx.array, mx.array, Reads]:
        """Each box's candidates in a row, with their bins, their numbers and their taps."""
        on, (boxes, bins) = side.on, side.first.shape
        places, ends = on.arange(self._most(side)), on.cumsum(side.count, 1)
        passed = on.sum(on.greater_equal(places, on.expand_dims(ends, 2)), 1)
        own = on.add(
            on.reshape(on.arange(0, boxes * bins, bins), (-1, 1)), on.minimum(passed, bins - 1)
        )
        own = on.stop_gradient(on.reshape(own, (boxes, *shape, 1)))
        left = on.subtract(on.take(on.flatten(ends), own), on.reshape(places, (*shape, 1)))
        side = side.picked(own)
        numbers = on.subtract(on.add(side.first, side.count), left)
        return own, numbers, side.taps(numbers)

    def _best_listed(self, table: mx.array, tags: bool, bins: Bins) -> mx.array:
        on, count = bins.on, math.prod(bins.shape)
        lines, rows, down = self._listed(bins.down, (-1, 1))
        own, columns, across = self._listed(bins.across, (1, -1))
        taps = bins._replace(image=on.reshape(bins.image, (-1, 1, 1, 1))).joined(down, across)
        values = candidates(on, table, taps, -math.inf)
        owners = on.add(on.multiply(lines, bins.shape[2]), on.remainder(own, bins.shape[2]))
        owners = on.squeeze(owners, 3)

        def greatest(keys: mx.array, lowest: float = 0) -> mx.array:
            room = on.full((count, table.shape[1]), lowest, keys.dtype)
            return on.scattered(room, owners, "maximum", keys)

        # A scattered maximum may drop a NaN, so those count apart.
        nan = on.isnan(values)
        best = greatest(on.where(nan, math.inf, values), -math.inf)
        best = bins.picked(on.arange(count)).with_zeros(best)
        if not tags:
            return on.where(greatest(on.astype(nan, mx.int32)), math.nan, best)
        places = on.reshape(on.arange(owners.size), taps.real.shape)
        place = winner(on, on.take(best, owners, 0), values, taps.real, places, greatest)
        numbers = (on.flatten(each) for each in on.broadcast_arrays(rows, columns))
        found = on.stack([on.take(each, on.maximum(place, 0)) for each in numbers])
        return on.where(on.less(place, 0), -1, found)
