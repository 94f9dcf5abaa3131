"""The largest cell in each bin of boxes that are rounded to cells.

A bin's size is not known until it is evaluated. So the plain form ranks the cells of each plane,
finds the best of every block whose sides are powers of two, and covers each bin with four blocks.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.regions import BinRule, Regions
from mlxpool.core.streams import Placed
from mlxpool.ops.regions import Boxes, RegionPool


class _Cover(NamedTuple):
    """Two blocks of 2 ** power cells that together hold each bin along an axis."""

    empty: mx.array
    power: mx.array
    starts: tuple[mx.array, mx.array]


def _rounded(on: Placed, corner: mx.array) -> mx.array:
    """Halves go away from zero."""
    size = on.abs(corner)
    cells = on.add(on.floor(size), on.greater_equal(on.subtract(size, on.floor(size)), 0.5))
    return on.astype(on.multiply(on.sign(corner), cells), mx.int64)


def _cover(on: Placed, corners: tuple[mx.array, ...], dim: int, bins: int, size: int) -> _Cover:
    first, last = (_rounded(on, corner) for corner in corners)
    count = on.maximum(on.add(on.subtract(last, first), 1), 1)
    before = on.multiply(on.reshape(on.arange(bins), (-1, *[1] * (3 - dim))), count)
    begin, end = (
        on.astype(on.clip(on.add(first, on.floor_divide(share, bins)), 0, size), mx.int32)
        for share in (before, on.add(before, on.add(count, bins - 1)))
    )
    cells = on.subtract(end, begin)
    doublings = (on.greater_equal(cells, 1 << power) for power in range(1, size.bit_length()))
    power = reduce(on.add, doublings, on.zeros_like(cells))
    # Not a shift: under mx.vmap, MLX does not broadcast one.
    starts = (on.clip(each, 0, size - 1) for each in (begin, on.subtract(end, on.power(2, power))))
    return _Cover(on.less_equal(cells, 0), power, (next(starts), next(starts)))


def _blocks(on: Placed, ranks: mx.array, dim: int) -> Iterator[mx.array]:
    """The best of 1, 2, 4 and more cells from each place on. Those that wrap are never read."""
    for power in range(ranks.shape[dim].bit_length()):
        yield ranks
        ranks = on.maximum(ranks, on.roll(ranks, -(1 << power), dim))


@dataclass(frozen=True)
class RoundedMax(RegionPool):
    @property
    def rule(self) -> BinRule:
        return BinRule("PoolRoundedMax", "reducers/roi_pool", tags=1)

    def elements_per_box(self, regions: Regions, height: int, width: int) -> int:
        return 1  # every piece would keep all the tables alive

    def pool(self, regions: Regions, x: mx.array, boxes: Boxes, tags: mx.array | None) -> mx.array:
        on, positions = boxes.on, boxes.on.squeeze(tags, 0)
        positions = on.where(boxes.valid, positions, -1)
        return on.where(
            on.less(positions, 0), 0, boxes.cells(x, mx.array(0), on.maximum(positions, 0))
        )

    def finder(self, regions: Regions, on: Placed, x: mx.array) -> Callable[[Boxes], mx.array]:
        images, height, width, channels = x.shape
        planes = on.reshape(x, (images, -1, channels))
        # A stable sort of the planes reversed, so that the first of equal cells ranks highest.
        backwards = on.subtract(height * width - 1, on.arange(height * width))
        order = on.take(backwards, on.argsort(on.take(planes, backwards, 1), 1))
        ranks = on.reshape(on.astype(on.argsort(order, 1), mx.int32), x.shape)

        def find(boxes: Boxes) -> mx.array:
            down = _cover(on, boxes.top_and_bottom, 1, regions.bins[0], height)
            across = _cover(on, boxes.left_and_right, 2, regions.bins[1], width)
            stacked = boxes._replace(image=on.add(on.multiply(across.power, images), boxes.image))
            best = mx.array(0)
            for power, tall in enumerate(_blocks(on, ranks, 1)):
                table = on.concatenate(list(_blocks(on, tall, 2)))
                blocks = (stacked.cells(table, *at) for at in product(down.starts, across.starts))
                best = on.where(on.equal(down.power, power), reduce(on.maximum, blocks), best)
            positions = boxes.cells(on.reshape(order, x.shape), mx.array(0), best)
            return on.expand_dims(
                on.where(on.logical_or(down.empty, across.empty), -1, positions), 0
            )

        return find
