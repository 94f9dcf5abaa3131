"""How the plain form of a pool over boxes cuts its work into pieces that bound its memory.

MLX's shapes are fixed before any value is known, yet a box's size may set how many candidates its
bins have. Where the host can read those counts, bins of a like size are pooled together, at their
own cost. Otherwise the op has to allow for boxes as large as the map.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxpool.core import host, slabs
from mlxpool.core.job import Reducer
from mlxpool.core.problem import Problem
from mlxpool.core.streams import Placed
from mlxpool.core.windows.axes import ceil_div
from mlxpool.core.windows.regions import Regions
from mlxpool.ops.regions.bins import (
    Bins,
    Boxes,
    Side,
    added,
    boxes_on,
    candidates,
    greatest,
    winners,
)

# In elements: what a tap needs besides its channels, and what a candidate needs along one axis.
_TAP_OVERHEAD = 4
_CANDIDATE_OVERHEAD = 16
_LARGEST_PIECE = 2**22  # elements; more would leave a CPU's caches
_SIZE_RATIO = 1.6  # between the classes that bins are rounded up to


class BinPool(ABC):
    """What the plain form asks of an op. One whose rule has tags takes a maximum."""

    @property
    @abstractmethod
    def rule(self) -> Reducer:
        """The kernel's rule, with all the tags that its gradient needs."""

    @property
    def candidates(self) -> int:
        """How many lie along each side of a bin, or 0 if that depends on the box."""
        return 0

    @property
    def taps(self) -> int:
        """The cells that one candidate reads."""
        return 1

    @abstractmethod
    def side(
        self, boxes: Boxes, corners: tuple[mx.array, mx.array], bins: int, size: int
    ) -> Side: ...

    def shares(self, bins: Bins, values: mx.array) -> mx.array:
        """Turns the sums of picked bins into their results."""
        return values

    def tagged(self, bins: Bins, rows: mx.array, columns: mx.array) -> mx.array:
        """The winners' numbers, as the kernels write them."""
        return bins.on.stack([rows, columns])

    def untagged(self, bins: Bins, tags: mx.array) -> tuple[mx.array, mx.array]:
        rows, columns = (bins.on.squeeze(each, 0) for each in bins.on.split(tags, 2))
        return rows, columns

    @abstractmethod
    def over_whole_map(self, on: Placed, x: mx.array, tags: bool) -> Callable[[Bins], mx.array]:
        """A function for the results, or the tags, of some boxes of any size."""

    @abstractmethod
    def whole_map_costs(self, bins: Bins, images: int) -> tuple[int, int]:
        """The elements that it takes for each channel: once, and for each box."""


class _Group(NamedTuple):
    """Bins, by their numbers, that have at most so many candidates."""

    numbers: np.ndarray
    height: int
    width: int


class LevelWork:
    """The boxes on one map. It gives (bins, channels), with zeros for the boxes on other maps."""

    def __init__(
        self, op: BinPool, problem: Problem[Regions], on: Placed, table: mx.array, level: int
    ) -> None:
        regions = problem.windows
        self.op, self.on, self.dtype = op, on, problem.dtype
        self.images, self.channels = regions.images, regions.channels
        boxes, (height, width, *_) = boxes_on(regions, on, table, level), regions.levels[level]
        down = op.side(boxes, boxes.top_and_bottom, regions.bins[0], height)
        across = op.side(boxes, boxes.left_and_right, regions.bins[1], width)
        self.bins = Bins(on, boxes.image, down, across)
        self.count = math.prod(self.bins.shape)
        # In elements of the type of sums, for the largest array of a piece.
        job = sum(map(math.prod, (*regions.map_shapes, regions.pooled_shape))) * problem.dtype.size
        self.room = 2 * max(job // problem.sum_dtype.size, 2 * slabs.SMALL)
        # Reading also spares a pyramid's level the boxes of the others.
        wanted = not op.candidates or len(regions.levels) > 1
        self.groups = self._by_size() if wanted else None
        if self.groups is None and op.candidates:
            self.groups = [_Group(np.arange(self.count), op.candidates, op.candidates)]

    def _by_size(self) -> list[_Group] | None:
        on, rows = self.on, self.bins.shape[1]
        counts = host.read(on, on.concatenate([self.bins.down.count, self.bins.across.count], 1))
        if counts is None:
            return None
        heights, widths = (
            each.ravel()
            for each in np.broadcast_arrays(counts[:, :rows, None], counts[:, None, rows:])
        )
        numbers = np.flatnonzero(np.minimum(heights, widths))
        tall, wide = (np.ceil(np.emath.logn(_SIZE_RATIO, n[numbers])) for n in (heights, widths))
        classes = tall * (wide.max(initial=0) + 1) + wide
        order = np.argsort(classes, kind="stable")
        groups = np.split(numbers[order], np.flatnonzero(np.diff(classes[order])) + 1)
        return [_Group(g, int(heights[g].max()), int(widths[g].max())) for g in groups if len(g)]

    @property
    def slabs(self) -> int:
        """How many the channels must be cut into, for one bin or box to fit."""
        if self.groups is None:
            most = sum(self.op.whole_map_costs(self.bins, self.images))
        else:
            most = self.op.taps * max((g.height * g.width for g in self.groups), default=0)
        return ceil_div(most * self.channels, self.room)

    def pooled(self, x: mx.array, tags: mx.array | None = None) -> mx.array:
        """Of a channels-last map. With tags, or if the op has none, it is linear in the map."""
        on, op, table = self.on, self.op, self.on.flatten(x, 0, 2)
        if tags is not None:

            def at_tags(numbers: mx.array) -> mx.array:
                bins = self.bins.picked(numbers)
                taps = bins.taps(*op.untagged(bins, on.take(tags, numbers, 1)))
                return on.astype(candidates(on, table, taps, 0), self.dtype)

            return self._in_turn((numbers, at_tags) for numbers in self._tagged_pieces(tags))
        if self.groups is None:
            return on.astype(self._by_boxes(x, op.over_whole_map(on, x, False)), self.dtype)

        def pool(bins: Bins, height: int, width: int) -> mx.array:
            if op.rule.tags:
                return on.astype(greatest(bins, table, height, width), self.dtype)
            values = candidates(on, table, bins.taps(*bins.grid(height, width)), 0)
            return on.astype(op.shares(bins, on.sum(on.sum(values, 0), 0)), self.dtype)

        return self._by_groups(pool, on.zeros((1, x.shape[3]), self.dtype), 1)

    def tags(self, x: mx.array) -> mx.array:
        on, op, x = self.on, self.op, self.on.stop_gradient(x)
        table = on.flatten(x, 0, 2)
        if self.groups is None:
            return self._by_boxes(x, op.over_whole_map(on, x, True))

        def find(bins: Bins, height: int, width: int) -> mx.array:
            return op.tagged(bins, *winners(bins, table, height, width))

        return self._by_groups(find, on.full((op.rule.tags, 1, x.shape[3]), -1, mx.int32), 3)

    def gradient(
        self, zeros: mx.array, cotangent: mx.array, tags: mx.array | None = None
    ) -> mx.array:
        """That of `pooled`, where it is linear. The pieces add to one array."""
        on, op, total = self.on, self.op, self.on.flatten(zeros, 0, 2)

        def given(numbers: mx.array) -> mx.array:
            return on.astype(on.take(cotangent, numbers, 0), total.dtype)

        if tags is not None:
            for piece in self._tagged_pieces(tags):
                (numbers,) = on.after([mx.array(piece)], [total])
                bins = self.bins.picked(numbers)
                taps = bins.taps(*op.untagged(bins, on.take(tags, numbers, 1)))
                total = added(on, total, taps, given(numbers))
        elif self.groups is not None:
            for piece, height, width in self._pieces(zeros.shape[3], 1):
                (numbers,) = on.after([mx.array(piece)], [total])
                bins = self.bins.picked(numbers)
                taps = bins.taps(*bins.grid(height, width))
                total = added(on, total, taps, op.shares(bins, given(numbers)))
        else:
            cotangent = on.unflatten(cotangent, 0, (len(self.bins.image), -1))
            for piece in self._box_pieces(zeros):
                (boxes,) = on.after([mx.array(piece)], [total])
                pool = partial(_over_whole_map, op, self.bins.of_boxes(boxes))
                (part,) = mx.vjp(pool, [zeros], [on.flatten(given(boxes), 0, 1)])[1]
                total = on.add(total, on.reshape(part, total.shape))
        return on.reshape(total, zeros.shape)

    def _cut(self, numbers: np.ndarray, cost: int) -> list[np.ndarray]:
        pieces = min(
            max(ceil_div(len(numbers) * cost, min(self.room, _LARGEST_PIECE)), 1), len(numbers)
        )
        return np.array_split(numbers.astype(np.int32), pieces)

    def _pieces(self, channels: int, copies: int) -> Iterator[_Group]:
        """`copies` is how many arrays of all the candidates are made."""
        for numbers, height, width in self.groups or ():
            each = self.op.taps * (channels + _TAP_OVERHEAD) + copies * channels
            cost = height * width * each + (height + width) * _CANDIDATE_OVERHEAD
            yield from (_Group(piece, height, width) for piece in self._cut(numbers, cost))

    def _tagged_pieces(self, tags: mx.array) -> list[np.ndarray]:
        cost = tags.shape[2] * (self.op.taps * _TAP_OVERHEAD + _CANDIDATE_OVERHEAD // 2)
        return self._cut(np.arange(self.count), cost)

    def _box_pieces(self, x: mx.array) -> list[np.ndarray]:
        cost = self.op.whole_map_costs(self.bins, self.images)[1] * (x.shape[3] + _TAP_OVERHEAD)
        return self._cut(np.arange(len(self.bins.image)), cost)

    def _by_boxes(self, x: mx.array, pool: Callable[[Bins], mx.array]) -> mx.array:
        return self._in_turn(
            (piece, lambda boxes: pool(self.bins.of_boxes(boxes))) for piece in self._box_pieces(x)
        )

    def _by_groups(self, pool: Callable[..., mx.array], empty: mx.array, copies: int) -> mx.array:
        """Bins that are in no group get the row `empty`."""

        def picked(height: int, width: int, numbers: mx.array) -> mx.array:
            return pool(self.bins.picked(numbers), height, width)

        pieces = list(self._pieces(empty.shape[-1], copies))
        tasks = [(numbers, partial(picked, height, width)) for numbers, height, width in pieces]
        order = np.concatenate([np.arange(0), *(piece.numbers for piece in pieces)])
        if np.array_equal(order, np.arange(self.count)):
            return self._in_turn(iter(tasks))
        places = np.full(self.count, len(order), np.int32)
        places[order] = np.arange(len(order))
        return self.on.take(self._in_turn(iter(tasks), empty), mx.array(places), -2)

    def _in_turn(
        self, tasks: Iterator[tuple[np.ndarray, Callable[[mx.array], mx.array]]], *more: mx.array
    ) -> mx.array:
        results: list[mx.array] = []
        for numbers, compute in tasks:
            results.append(compute(*self.on.after([mx.array(numbers)], results[-1:])))
        return self.on.concatenate([*results, *more], -2)


def _over_whole_map(op: BinPool, bins: Bins, x: mx.array) -> mx.array:
    return op.over_whole_map(bins.on, x, False)(bins)
