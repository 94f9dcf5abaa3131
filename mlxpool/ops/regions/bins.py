"""The bins of boxes on one map, in plain MLX.

A bin pools a grid of candidates, which are samples or cells, and a candidate is the weighted sum
of a few taps. The map is a table with a row of channels for each cell.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core import limits
from mlxpool.core.streams import Placed
from mlxpool.core.windows.regions import FARTHEST_CORNER, Regions
from mlxpool.ops.plain.winners import winner


class Boxes(NamedTuple):
    """Each array has the shape (boxes, 1).

    A box that is not `valid`, or is on another level, has been moved to the origin.
    """

    on: Placed
    valid: mx.array
    image: mx.array
    top_and_bottom: tuple[mx.array, mx.array]
    left_and_right: tuple[mx.array, mx.array]


def boxes_on(regions: Regions, on: Placed, table: mx.array, level: int) -> Boxes:
    image, *corners = on.split(on.stop_gradient(table), 5, 1)
    left, top, right, bottom = corners
    area = on.multiply(on.subtract(right, left), on.subtract(bottom, top))
    reached = [on.greater_equal(area, each.least_area) for each in regions.levels[1:]]
    # Not a scalar: mx.compile prints those to seven digits.
    scale = on.full(image.shape, regions.levels[level].scale, mx.float32)
    corners = [on.multiply(corner, scale) for corner in corners]
    tests = [
        on.equal(reduce(on.add, reached, mx.array(0)), level),
        on.greater_equal(area, 0) if reached else mx.array(True),
        on.greater_equal(image, 0),
        on.less(image, regions.images),
        *(on.less_equal(on.abs(corner), FARTHEST_CORNER) for corner in corners),
    ]
    valid = reduce(on.logical_and, tests)
    image, left, top, right, bottom = (on.where(valid, each, 0) for each in (image, *corners))
    return Boxes(on, valid, on.astype(image, mx.int32), (top, bottom), (left, right))


class Reads(NamedTuple):
    """What some candidates read. Cells and weights have one more axis, in front."""

    real: mx.array  # whether a candidate exists, and is on the map
    cells: mx.array
    weights: mx.array | None


@dataclass(frozen=True)
class Side(ABC):
    """Bins along one axis of their map. Every array has the shape (box, bin), or else (bin, 1)."""

    on: Placed
    size: int
    first: mx.array  # with `count`, the numbers of the candidates that may be real
    count: mx.array

    @abstractmethod
    def taps(self, numbers: mx.array) -> Reads: ...

    @abstractmethod
    def whole(self) -> mx.array:
        """Whether the bin has candidates, and none of them is a zero from off the map."""

    def changed(self, change: Callable[[mx.array], mx.array]) -> "Side":
        arrays = {name: x for name, x in vars(self).items() if isinstance(x, mx.array)}
        return replace(self, **{name: change(x) for name, x in arrays.items()})  # type: ignore[arg-type]

    def picked(self, places: mx.array) -> "Side":
        return self.changed(lambda x: self.on.take(self.on.flatten(x), places))


class Bins(NamedTuple):
    on: Placed
    image: mx.array
    down: Side
    across: Side

    @property
    def shape(self) -> tuple[int, int, int]:
        """Boxes, rows and columns."""
        return len(self.image), self.down.first.shape[1], self.across.first.shape[1]

    def of_boxes(self, boxes: mx.array) -> "Bins":
        on = self.on
        down, across = (side.changed(lambda x: on.take(x, boxes, 0)) for side in self[2:])
        return Bins(on, on.take(self.image, boxes, 0), down, across)

    def picked(self, numbers: mx.array) -> "Bins":
        """Single bins, counted through boxes, rows and columns. Arrays are then (n, 1)."""
        on, (_, rows, columns) = self.on, self.shape
        line, column = on.divmod(on.expand_dims(numbers, 1), columns)
        box, _ = on.divmod(line, rows)
        across = self.across.picked(on.add(on.multiply(box, columns), column))
        return Bins(on, on.take(on.flatten(self.image), box), self.down.picked(line), across)

    def grid(self, height: int, width: int) -> tuple[mx.array, mx.array]:
        """The numbers of picked bins' candidates, to broadcast to (height, width, n, 1)."""
        on = self.on
        return (
            on.add(self.down.first, on.reshape(on.arange(height), (-1, 1, 1, 1))),
            on.add(self.across.first, on.reshape(on.arange(width), (1, -1, 1, 1))),
        )

    def taps(self, rows: mx.array, columns: mx.array) -> Reads:
        return self.joined(self.down.taps(rows), self.across.taps(columns))

    def joined(self, down: Reads, across: Reads) -> Reads:
        on = self.on

        def paired(combine: Callable[..., mx.array], a: mx.array, b: mx.array) -> mx.array:
            return on.flatten(combine(on.expand_dims(a, 1), b), 0, 1)

        lines = on.add(on.multiply(self.image, self.down.size), down.cells)
        cells = paired(on.add, on.multiply(lines, self.across.size), across.cells)
        weights = None
        if down.weights is not None and across.weights is not None:
            weights = paired(on.multiply, down.weights, across.weights)
        return Reads(on.logical_and(down.real, across.real), on.stop_gradient(cells), weights)

    def with_zeros(self, best: mx.array) -> mx.array:
        """Candidates off the map are zeros, which beat negative values. So is an empty bin."""
        on = self.on
        whole = on.logical_and(self.down.whole(), self.across.whole())
        return on.maximum(best, on.where(whole, -math.inf, 0.0))


def candidates(on: Placed, table: mx.array, taps: Reads, elsewhere: float) -> mx.array:
    """Their values. The last axis of `taps` is 1, or has an entry for each channel."""
    source, places = _addressed(on, table, taps.cells)
    terms = on.take(source, places, 0)
    if taps.weights is not None:
        terms = on.multiply(terms, taps.weights)
    # Selects, since a weight of zero would let a NaN in.
    return on.where(
        taps.real, on.sum(terms, 0) if len(terms) > 1 else on.squeeze(terms, 0), elsewhere
    )


def added(on: Placed, table: mx.array, taps: Reads, values: mx.array) -> mx.array:
    """The table plus the gradient of `candidates`, whose cotangents are the values."""
    terms = on.where(taps.real, values, 0)
    terms = terms if taps.weights is None else on.multiply(terms, taps.weights)
    target, places = _addressed(on, table, taps.cells)
    return on.reshape(on.scattered(target, places, "add", terms), table.shape)


def _addressed(on: Placed, table: mx.array, cells: mx.array) -> tuple[mx.array, mx.array]:
    if cells.shape[-1] == 1:
        return table, on.squeeze(cells, -1)
    dtype, channels = mx.int64 if table.size > limits.MAX_AXIS else mx.int32, table.shape[1]
    places = on.add(on.multiply(on.astype(cells, dtype), channels), on.arange(channels))
    return on.flatten(table), places


def greatest(bins: Bins, table: mx.array, height: int, width: int) -> mx.array:
    """The maximum of each picked bin, as (n, channels)."""
    on = bins.on
    values = candidates(on, table, bins.taps(*bins.grid(height, width)), -math.inf)
    return bins.with_zeros(on.max(values, (0, 1)))


def winners(bins: Bins, table: mx.array, height: int, width: int) -> tuple[mx.array, mx.array]:
    """The row and the column of each picked bin's best candidate, or -1 where a zero wins."""
    on, taps = bins.on, bins.taps(*bins.grid(height, width))
    values = candidates(on, table, taps, -math.inf)
    best = bins.with_zeros(on.max(values, (0, 1)))
    places = on.reshape(on.arange(height * width), (height, width, 1, 1))
    place = winner(on, best, values, taps.real, places, lambda ranks: on.max(ranks, (0, 1)))
    down, across = (
        on.where(on.less(place, 0), -1, on.add(side.first, each))
        for side, each in zip(bins[2:], on.divmod(on.maximum(place, 0), width), strict=True)
    )
    return down, across
