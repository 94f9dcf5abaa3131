"""The cells that points read, and with what weights, in plain MLX."""

import math
from collections.abc import Iterator
from functools import reduce
from itertools import pairwise, product
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core import limits
from mlxpool.core.problem import Arrays, Problem
from mlxpool.core.slabs import SMALL
from mlxpool.core.streams import Placed
from mlxpool.core.windows.points import FARTHEST, Points

_CUBIC = -0.75
_MOST_PIECES = 64


class Tap(NamedTuple):
    """One that is not `real` is padding, and names the nearest cell."""

    cell: mx.array
    weight: mx.array
    real: mx.array


class Piece(NamedTuple):
    """Some of the queries of all the images. Its arrays have four axes: query, head, map, point."""

    problem: Problem[Points]
    on: Placed
    first: int
    length: int

    def of(self, array: mx.array) -> mx.array:
        """Its part of an array whose first axis is the queries."""
        return self.on.cut(array, 0, self.first, self.length)

    def corners(self, places: mx.array, *weights: mx.array) -> list[Tap]:
        """Their cells number the rows of `map_rows`."""
        on, points, dtype = self.on, self.problem.windows, self.problem.sum_dtype
        index = mx.int64 if points.samples * points.cells > limits.MAX_AXIS else mx.int32
        queries = on.arange(self.first, self.first + self.length, dtype=mx.int64)
        images = on.astype(on.floor_divide(queries, math.prod(points.queries)), index)
        starts = mx.array([[start] for start in points.starts[:-1]], index)
        start = on.add(on.reshape(on.multiply(images, points.cells), (-1, 1, 1, 1)), starts)
        heads = on.reshape(on.arange(points.heads, dtype=index), (-1, 1, 1))
        start = on.add(on.multiply(start, points.heads), heads)
        axes = []
        for axis in range(points.rank):
            sizes = mx.array([[shape[-1 - axis]] for shape in points.maps], dtype)
            steps = [
                [points.heads * math.prod(shape[len(shape) - axis :])] for shape in points.maps
            ]
            coordinates = on.astype(on.squeeze(on.cut(places, 4, axis, 1), 4), dtype)
            axes.append(
                [
                    tap._replace(
                        cell=on.multiply(on.astype(tap.cell, index), mx.array(steps, index))
                    )
                    for tap in _axis_taps(points, on, coordinates, sizes)
                ]
            )
        factors = [on.astype(each, dtype) for each in weights]
        return [
            Tap(
                on.stop_gradient(reduce(on.add, (tap.cell for tap in taps), start)),
                reduce(on.multiply, [*(tap.weight for tap in taps), *factors]),
                on.stop_gradient(reduce(on.logical_and, (tap.real for tap in taps))),
            )
            for taps in product(*reversed(axes))
        ]


def pieces(problem: Problem[Points], on: Placed) -> Iterator[Piece]:
    """MLX holds dozens of intermediate arrays at once, so a large problem goes in pieces."""
    points = problem.windows
    queries = points.images * math.prod(points.queries)
    elements = points.samples * points.sample_points * max(points.channels, 2)
    count = 1 if on.transformable else max(min(elements // (2 * SMALL), _MOST_PIECES, queries), 1)
    for first, end in pairwise(queries * i // count for i in range(count + 1)):
        yield Piece(problem, on, first, end - first)


def by_query(points: Points, on: Placed, arrays: Arrays) -> list[mx.array]:
    """The coordinates and any weights, with a `Piece`'s axes."""
    shape = (-1, points.heads, len(points.maps), points.points)
    return [
        on.reshape(x, to) for x, to in zip(arrays, [(*shape, points.rank), shape], strict=False)
    ]


def map_rows(points: Points, on: Placed, x: mx.array) -> mx.array:
    """Maps or results, with a row of channels for each head of each item."""
    if not points.channels_last:
        x = on.moveaxis(x, len(points.leading), -1)
    return on.packed(on.reshape(x, (-1, points.channels)))


def from_rows(points: Points, on: Placed, rows: mx.array, shape: tuple[int, ...]) -> mx.array:
    if not points.channels_last:
        rows = on.swapaxes(on.reshape(rows, (points.images, -1, points.channels)), 1, 2)
    return on.reshape(rows, shape)


def _axis_taps(points: Points, on: Placed, coordinates: mx.array, sizes: mx.array) -> list[Tap]:
    last = on.subtract(sizes, 1)
    at = _position(points, on, coordinates, sizes)
    if points.taps < 4:  # a cubic pads each tap instead
        at = _padded(points, on, at, last)
    whole = (on.round if points.taps == 1 else on.floor)(on.stop_gradient(at))
    part = on.subtract(at, whole)
    if points.taps == 4:
        cells = [_padded(points, on, on.add(whole, i), last) for i in (-1, 0, 1, 2)]
        distances = [on.add(part, 1), part, on.subtract(1, part), on.subtract(2, part)]
        weights = [_cubic(on, each, i in (1, 2)) for i, each in enumerate(distances)]
    else:
        cells = [whole, on.add(whole, 1)][: points.taps]
        weights = [on.subtract(1, part), part] if points.taps == 2 else [on.ones_like(whole)]
    nearest = [on.clip(cell, 0, last) for cell in cells]
    return list(map(Tap, nearest, weights, map(on.equal, nearest, cells)))


def _position(points: Points, on: Placed, coordinates: mx.array, sizes: mx.array) -> mx.array:
    """In cells, and never far from the map. NaN counts as minus infinity."""
    cells = on.subtract(sizes, 1) if points.range == "centres" else sizes
    if points.range != "fractions":
        coordinates, cells = on.add(coordinates, 1), on.multiply(cells, 0.5)
    at = on.multiply(coordinates, cells)
    at = at if points.range == "centres" else on.subtract(at, 0.5)
    if points.padding == "reflection":
        return on.where(on.less(on.abs(on.stop_gradient(at)), FARTHEST), at, 0)
    return _between(on, at, -4, on.add(sizes, 4))


def _between(on: Placed, x: mx.array, low: float, high: mx.array) -> mx.array:
    """It has no slope at either end."""
    fixed = on.stop_gradient(x)
    return on.where(on.greater(fixed, low), on.where(on.less(fixed, high), x, high), low)


def _padded(points: Points, on: Placed, at: mx.array, last: mx.array) -> mx.array:
    if points.padding == "zeros":
        return at
    if points.padding == "reflection":
        low = 0 if points.range == "centres" else -0.5
        span, shifted = on.maximum(on.subtract(last, 2 * low), 1), on.subtract(at, low)
        distance = on.where(on.less(on.stop_gradient(shifted), 0), on.negative(shifted), shifted)
        flips = on.floor(on.divide(on.stop_gradient(distance), span))
        rest = on.subtract(distance, on.multiply(flips, span))
        back = on.not_equal(on.remainder(flips, 2), 0)
        at = on.add(on.where(back, on.subtract(span, rest), rest), low)
    return _between(on, at, 0, last)


def _cubic(on: Placed, distance: mx.array, inner: bool) -> mx.array:
    a = _CUBIC
    highest, *others = (a + 2, -a - 3, 0, 1) if inner else (a, -5 * a, 8 * a, -4 * a)
    weight = mx.array(highest, distance.dtype)
    for coefficient in others:
        weight = on.add(on.multiply(weight, distance), coefficient)
    return weight
