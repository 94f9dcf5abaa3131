"""What the pools over boxes share: their operands, their layouts and their gradient."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import ClassVar, NamedTuple

import mlx.core as mx
import numpy as np

from mlxpool.core.job import Spec
from mlxpool.core.problem import Arrays, Call, Op, Problem, Run
from mlxpool.core.regions import (
    FARTHEST_CORNER,
    BinRule,
    RegionGradientJob,
    RegionJob,
    Regions,
    Relayout,
    TransposeJob,
)
from mlxpool.core.streams import Placed
from mlxpool.ops.derivatives import plain_jvp, plain_vjp

# Channels first, a bin's loads are scattered. That costs as much as moving so many cells of a map.
_CELLS_PER_SCATTERED_BIN = 5
_ELEMENTS_AT_ONCE = 2**24  # in a plain form's largest array


@dataclass(frozen=True)
class Transpose(Op):
    batches: ClassVar[bool] = False

    def plain(self, problem: Problem, on: Placed, x: mx.array) -> Arrays:
        return (on.transpose(x, problem.windows.order),)

    def job(self, problem: Problem) -> TransposeJob:
        return TransposeJob(problem.windows, problem.dtype)


def _moved(run: Run, x: mx.array, to_last: bool) -> mx.array:
    return run(Problem(Transpose(), Relayout(x.shape, to_last), x.dtype), x)[0]


class Boxes(NamedTuple):
    """Some boxes on one map, in plain MLX. Each array has the shape (boxes, 1, 1, 1).

    A box that is not `valid`, or is on another level, has been moved to the origin.
    """

    on: Placed
    valid: mx.array
    image: mx.array
    top_and_bottom: tuple[mx.array, mx.array]
    left_and_right: tuple[mx.array, mx.array]

    def cells(self, x: mx.array, rows: mx.array, columns: mx.array) -> mx.array:
        """A channels-last map, at rows and columns whose last axis is 1 or the channels."""
        on, (_, height, width, channels) = self.on, x.shape
        cells = on.add(on.multiply(on.add(on.multiply(self.image, height), rows), width), columns)
        table, cells = on.reshape(x, (-1, channels)), on.stop_gradient(cells)
        if cells.shape[-1] == 1:
            return on.take(table, on.squeeze(cells, -1), 0)
        values = on.take_along_axis(table, on.reshape(cells, (-1, channels)), 0)
        return on.reshape(values, cells.shape)


def _boxes_on(regions: Regions, on: Placed, table: mx.array, level: int) -> Boxes:
    image, *corners = on.split(on.reshape(on.stop_gradient(table), (-1, 5, 1, 1)), 5, 1)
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


@dataclass(frozen=True)
class RegionPool(Op):
    """In training, a maximum's second result is its tags, which are channels last."""

    batches: ClassVar[bool] = False
    training: bool = field(default=False, kw_only=True)

    @property
    @abstractmethod
    def rule(self) -> BinRule:
        """With all the tags that its gradient needs."""

    @abstractmethod
    def pool(self, regions: Regions, x: mx.array, boxes: Boxes, tags: mx.array | None) -> mx.array:
        """The bins of some boxes on a channels-last map. It is linear in the map."""

    def finder(self, regions: Regions, on: Placed, x: mx.array) -> Callable[[Boxes], mx.array]:
        """A function that gives the tags of some boxes on a map, if the rule has any."""
        raise NotImplementedError

    def elements_per_box(self, regions: Regions, height: int, width: int) -> int:
        """In the plain form's largest array, for each channel."""
        return math.prod(regions.bins)

    def _kept(self, regions: Regions) -> tuple[Spec, ...]:
        tags = Spec((self.rule.tags, *regions.last.pooled_shape), mx.int32)
        return (tags,) if self.training and self.rule.tags else ()

    def operands(self, problem: Problem) -> tuple[Spec, ...]:
        maps = (Spec(shape, problem.dtype) for shape in problem.windows.map_shapes)
        return *maps, Spec((problem.windows.boxes, 5), mx.float32)

    def results(self, problem: Problem) -> tuple[Spec, ...]:
        return problem.pooled, *self._kept(problem.windows)

    def plain(self, problem: Problem, on: Placed, *arrays: mx.array) -> Arrays:
        regions, (*maps, table) = problem.windows, arrays
        values, all_tags = [], list[mx.array]()
        for level, x in enumerate(maps):
            x = on.astype(x if regions.channels_last else on.moveaxis(x, 1, 3), problem.sum_dtype)
            tags = self._tags_on(regions, on, on.stop_gradient(x), table, level)
            values.append(self.pool_level(regions, on, x, table, level, tags))
            all_tags += [] if tags is None else [tags]
        y = on.astype(reduce(on.add, values), problem.dtype)
        kept = [reduce(on.maximum, all_tags) for _ in self._kept(regions)]
        return y if regions.channels_last else on.moveaxis(y, 3, 1), *kept

    def _cuts(self, regions: Regions, x: mx.array) -> list[int]:
        elements = self.elements_per_box(regions, *x.shape[1:3]) * regions.channels
        step = max(_ELEMENTS_AT_ONCE // elements, 1)
        return list(range(step, regions.boxes, step))

    def _tags_on(
        self, regions: Regions, on: Placed, x: mx.array, table: mx.array, level: int
    ) -> mx.array | None:
        if not self.rule.tags:
            return None
        find = self.finder(regions, on, x)
        parts = (
            _boxes_on(regions, on, part, level) for part in on.split(table, self._cuts(regions, x))
        )
        return on.concatenate([on.where(boxes.valid, find(boxes), -1) for boxes in parts], 1)

    def pool_level(
        self,
        regions: Regions,
        on: Placed,
        x: mx.array,
        table: mx.array,
        level: int,
        tags: mx.array | None,
    ) -> mx.array:
        """Zeros for the boxes on other levels."""
        cuts = self._cuts(regions, x) if tags is None else []
        parts = (_boxes_on(regions, on, part, level) for part in on.split(table, cuts))
        pooled = [on.where(boxes.valid, self.pool(regions, x, boxes, tags), 0) for boxes in parts]
        return on.concatenate(pooled)

    def job(self, problem: Problem) -> RegionJob:
        rule = self.rule if self.training else self.rule._replace(tags=0)
        return RegionJob(problem.windows, rule, problem.dtype)

    def steps(self, problem: Problem, on: Placed, run: Run, *arrays: mx.array) -> Arrays:
        regions, (*maps, table) = problem.windows, arrays
        cells = sum(x.size for x in maps)
        few = _CELLS_PER_SCATTERED_BIN * math.prod(regions.pooled_shape) < cells
        if regions.channels_last or (few and not self._kept(regions)):
            return run(problem, *arrays)
        maps = [_moved(run, x, to_last=True) for x in maps]
        y, *kept = run(problem.replace(windows=regions.last), *maps, table)
        return _moved(run, y, to_last=False), *kept

    def for_training(self, problem: Problem) -> "RegionPool":
        return replace(self, training=True) if self.rule.tags else self

    def vjp(self, call: Call, outputs: Arrays, cotangents: Arrays) -> tuple[mx.array | None, ...]:
        regions, on = call.problem.windows, call.on
        levels = range(len(regions.levels))
        if not call.has_kernels:
            return plain_vjp(call, levels, cotangents[0])
        trained = self.for_training(call.problem)
        if trained != self:
            outputs = call.apply(trained, *map(on.stop_gradient, call.inputs))
        cotangent = (
            cotangents[0] if regions.channels_last else _moved(call.run, cotangents[0], True)
        )
        given = (cotangent, call.fixed(-1), *map(on.stop_gradient, outputs[1:]))
        gradients = [
            call.apply(RegionGradient(trained, level), *given, windows=regions.last)[0]
            for level in levels
        ]
        return tuple(x if regions.channels_last else _moved(call.run, x, False) for x in gradients)

    def jvp(self, call: Call, tangents: Arrays) -> Arrays:
        if self.rule.tags:
            return plain_jvp(call, range(len(tangents) - 1), tangents)
        return call.apply(self, *tangents[:-1], call.fixed(-1))

    def example(self, problem: Problem, on: Placed, rng: np.random.Generator) -> Arrays:
        regions = problem.windows
        corners = rng.uniform(-2, 3, (regions.boxes, 2))
        sides = rng.uniform(0, 6, (regions.boxes, 2))
        images = rng.integers(0, regions.images, (regions.boxes, 1))
        maps = [mx.array(rng.uniform(-1, 1, shape)) for shape in regions.map_shapes]
        table = mx.array(np.hstack([images, corners, corners + sides]).astype(np.float32))
        return *(on.astype(x, problem.dtype) for x in maps), table


@dataclass(frozen=True)
class RegionGradient(Op):
    """Takes the cotangent, the boxes and any tags. Gives one level's gradient, channels last."""

    batches: ClassVar[bool] = False
    pool: RegionPool
    level: int

    def operands(self, problem: Problem) -> tuple[Spec, ...]:
        pooled, *kept = self.pool.results(problem)
        return pooled, self.pool.operands(problem)[-1], *kept

    def results(self, problem: Problem) -> tuple[Spec, ...]:
        return (self.pool.operands(problem)[self.level],)

    def plain(
        self,
        problem: Problem,
        on: Placed,
        cotangent: mx.array,
        table: mx.array,
        tags: mx.array | None = None,
    ) -> Arrays:
        regions, dtype = problem.windows, problem.sum_dtype
        pool = partial(self.pool.pool_level, regions, on, table=table, level=self.level, tags=tags)
        zeros = on.zeros(regions.map_shapes[self.level], dtype)
        (gradient,) = mx.vjp(pool, [zeros], [on.astype(cotangent, dtype)])[1]
        return (on.astype(gradient, problem.dtype),)

    def job(self, problem: Problem) -> RegionGradientJob:
        return RegionGradientJob(problem.windows, self.pool.rule, problem.dtype, self.level)

    def vjp(self, call: Call, outputs: Arrays, cotangents: Arrays) -> Arrays:
        problem, on = call.problem, call.on
        x, tags = (
            on.astype(cotangents[0], problem.sum_dtype),
            call.fixed(2) if self.pool.rule.tags else None,
        )
        pooled = self.pool.pool_level(problem.windows, on, x, call.fixed(1), self.level, tags)
        return (on.astype(pooled, problem.dtype),)

    def jvp(self, call: Call, tangents: Arrays) -> Arrays:
        return call.apply(self, tangents[0], *map(call.on.stop_gradient, call.inputs[1:]))

    def example(self, problem: Problem, on: Placed, rng: np.random.Generator) -> Arrays:
        operands = self.pool.example(problem, on, rng)
        pooled, *kept = self.pool.plain(problem, on, *operands)
        cotangent = mx.array(rng.uniform(-1, 1, pooled.shape) / max(problem.windows.bins))
        return on.astype(cotangent, problem.dtype), operands[-1], *kept
