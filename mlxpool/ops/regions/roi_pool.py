"""The largest cell in each bin of boxes that are rounded to cells.

Where the sizes of the bins are not known, the plain form finds the best of every block whose sides
are powers of two, and covers each bin with four blocks.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce

import mlx.core as mx

from mlxpool.core.job import Part, Reducer
from mlxpool.core.streams import Placed
from mlxpool.ops.regions.base import RegionPool
from mlxpool.ops.regions.bins import Bins, Boxes, Reads, Side


@dataclass(frozen=True)
class RoundedSide(Side):
    """A candidate's number is its cell."""

    def taps(self, numbers: mx.array) -> Reads:
        on, rest = self.on, self.on.subtract(numbers, self.first)
        real = on.logical_and(on.greater_equal(rest, 0), on.less(rest, self.count))
        return Reads(real, on.expand_dims(on.clip(numbers, 0, self.size - 1), 0), None)

    def whole(self) -> mx.array:
        return self.on.greater(self.count, 0)


def _rounded(on: Placed, corner: mx.array) -> mx.array:
    """Rounds to whole cells, with halves away from zero."""
    size = on.abs(corner)
    cells = on.add(on.floor(size), on.greater_equal(on.subtract(size, on.floor(size)), 0.5))
    return on.astype(on.multiply(on.sign(corner), cells), mx.int64)


@dataclass(frozen=True)
class RoundedMax(RegionPool):
    name = "rounded roi max"

    @property
    def rule(self) -> Reducer:
        return Reducer(Part("PoolRoundedMax", ("reducers/regions/roi_pool",)), tags=1)

    def side(self, boxes: Boxes, corners: tuple[mx.array, mx.array], bins: int, size: int) -> Side:
        on = boxes.on
        first, last = (_rounded(on, corner) for corner in corners)
        count = on.maximum(on.add(on.subtract(last, first), 1), 1)
        before = on.multiply(on.arange(bins), count)
        begin, end = (
            on.astype(on.clip(on.add(first, on.floor_divide(share, bins)), 0, size), mx.int32)
            for share in (before, on.add(before, on.add(count, bins - 1)))
        )
        return RoundedSide(on, size, begin, on.where(boxes.valid, on.subtract(end, begin), 0))

    def tagged(self, bins: Bins, rows: mx.array, columns: mx.array) -> mx.array:
        on = bins.on
        positions = on.add(on.multiply(rows, bins.across.size), columns)
        return on.expand_dims(on.maximum(positions, -1), 0)

    def untagged(self, bins: Bins, tags: mx.array) -> tuple[mx.array, mx.array]:
        on, positions = bins.on, bins.on.squeeze(tags, 0)
        rows, columns = on.divmod(on.maximum(positions, 0), bins.across.size)
        return on.where(on.less(positions, 0), -1, rows), columns

    def whole_map_costs(self, bins: Bins, images: int) -> tuple[int, int]:
        cells = images * bins.down.size * bins.across.size
        # All boxes go at once, since every piece would keep all the tables alive.
        return 3 * cells * bins.across.size.bit_length() + 6 * math.prod(bins.shape), 0

    def over_whole_map(self, on: Placed, x: mx.array, tags: bool) -> Callable[[Bins], mx.array]:
        return partial(_winners if tags else _best, x)


def _cover(side: Side) -> tuple[mx.array, mx.array]:
    """A power of two, and the starts of two blocks of that size that together hold each bin."""
    on = side.on
    doublings = (on.greater_equal(side.count, 1 << n) for n in range(1, side.size.bit_length()))
    power = reduce(on.add, doublings, on.zeros_like(side.count))
    # Not a shift: under mx.vmap, MLX does not broadcast one.
    second = on.subtract(on.add(side.first, side.count), on.power(2, power))
    return power, on.clip(on.stack([side.first, second]), 0, side.size - 1)


def _blocks(on: Placed, x: mx.array, dim: int) -> Iterator[mx.array]:
    """The best of 1, 2, 4 and more cells from each place on. Those that wrap are never read."""
    for power in range(x.shape[dim].bit_length()):
        yield x
        x = on.maximum(x, on.roll(x, -(1 << power), dim))


def _best(x: mx.array, bins: Bins, empty: int = 0) -> mx.array:
    on, bins = bins.on, bins.picked(bins.on.arange(math.prod(bins.shape)))
    (tall, rows), (wide, columns) = _cover(bins.down), _cover(bins.across)
    stacked = bins._replace(image=on.add(on.multiply(wide, len(x)), bins.image))
    taps = stacked.joined(
        Reads(bins.down.whole(), rows, None), Reads(bins.across.whole(), columns, None)
    )
    best = on.zeros((), x.dtype)
    for power, strips in enumerate(_blocks(on, x, 1)):
        table = on.concatenate(list(_blocks(on, on.after([strips], [best])[0], 2)))
        blocks = on.take(on.flatten(table, 0, 2), on.squeeze(taps.cells, 2), 0)
        best = on.where(on.equal(tall, power), on.max(blocks, 0), best)
    return on.where(taps.real, best, empty)


def _winners(x: mx.array, bins: Bins) -> mx.array:
    """Each bin's winning cell, found by the cells' ranks in their planes."""
    on, planes = bins.on, bins.on.flatten(x, 1, 2)
    cells = planes.shape[1]
    # A stable sort of the planes reversed, so that the first of equal cells ranks highest.
    backwards = on.subtract(cells - 1, on.arange(cells))
    order = on.take(backwards, on.argsort(on.take(planes, backwards, 1), 1))
    # NaNs sort last, and of those the last ranks highest.
    places = on.expand_dims(on.arange(cells), 1)
    numbers = on.subtract(cells, on.sum(on.isnan(planes), 1, keepdims=True))
    turned = on.add(numbers, on.expand_dims(backwards, 1))
    order = on.take_along_axis(order, on.where(on.less(places, numbers), places, turned), 1)
    ranks = _best(on.reshape(on.astype(on.argsort(order, 1), mx.int32), x.shape), bins, -1)
    images = on.repeat(bins.image, math.prod(bins.shape[1:]), 0)
    places = on.add(on.multiply(images, cells), on.maximum(ranks, 0))
    positions = on.take_along_axis(on.flatten(order, 0, 1), places, 0)
    return on.expand_dims(on.where(on.less(ranks, 0), -1, positions), 0)
