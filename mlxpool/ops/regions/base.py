"""What the pools over boxes share: their operands, their layouts and their gradient."""

import math
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import ClassVar

import mlx.core as mx
import numpy as np

from mlxpool.core.job import NO_REDUCER, Spec
from mlxpool.core.problem import Arrays, Call, Gradients, Linear, Op, Problem, Run
from mlxpool.core.slabs import in_slabs
from mlxpool.core.streams import Placed
from mlxpool.core.windows.regions import (
    RegionGradientJob,
    RegionJob,
    Regions,
    Relayout,
    TransposeJob,
)
from mlxpool.ops.regions.box_work import BinPool, LevelWork

# Channels first, a bin's loads are scattered. That costs as much as moving so many cells of a map.
_CELLS_PER_SCATTERED_BIN = 5


@dataclass(frozen=True)
class Transpose(Op[Relayout]):
    batches = False

    def plain(self, problem: Problem[Relayout], on: Placed, x: mx.array) -> Arrays:
        return (on.transpose(x, problem.windows.order),)

    def job(self, problem: Problem[Relayout]) -> TransposeJob:
        return self.pose(TransposeJob, "transpose", problem, NO_REDUCER)


def _moved(run: Run, x: mx.array, to_last: bool) -> mx.array:
    return run(Problem(Transpose(), Relayout(x.shape, to_last), x.dtype), x)[0]


@dataclass(frozen=True)
class RegionPool(Op[Regions], BinPool):
    """In training, a maximum's second result is its tags, which are channels last."""

    batches = False
    smooth_results = 1
    name: ClassVar[str]
    training: bool = field(default=False, kw_only=True)

    def _kept(self, regions: Regions) -> tuple[Spec, ...]:
        tags = Spec((self.rule.tags, *regions.last.pooled_shape), mx.int32)
        return (tags,) if self.training and self.rule.tags else ()

    def operands(self, problem: Problem[Regions]) -> tuple[Spec, ...]:
        maps = (Spec(shape, problem.dtype) for shape in problem.windows.map_shapes)
        return *maps, Spec((problem.windows.boxes, 5), mx.float32)

    def results(self, problem: Problem[Regions]) -> tuple[Spec, ...]:
        return problem.pooled, *self._kept(problem.windows)

    def plain(self, problem: Problem[Regions], on: Placed, *arrays: mx.array) -> Arrays:
        regions = problem.windows
        levels = [LevelWork(self, problem, on, arrays[-1], n) for n in range(len(regions.levels))]
        kept = self._kept(regions)
        # MLX's own gradient of a maximum would not go to the winner alone.
        by_tags = self.rule.tags and (kept or on.transformable)

        def pool(slab: Problem[Regions], *operands: mx.array) -> Arrays:
            values, tags = list[mx.array](), list[mx.array]()
            for level, x in zip(levels, operands[:-1], strict=True):
                (x,) = on.after([x if regions.channels_last else on.moveaxis(x, 1, 3)], values)
                x = on.packed(on.astype(x, problem.sum_dtype))
                tags += [level.tags(x)] if by_tags else []
                values = [reduce(on.add, values, level.pooled(x, *tags[-1:]))]
            y = on.reshape(values[0], slab.windows.last.pooled_shape)
            all_tags = [on.reshape(reduce(on.maximum, tags), (-1, *y.shape)) for _ in kept]
            return y if regions.channels_last else on.moveaxis(y, 3, 1), *all_tags

        return in_slabs(problem, on, arrays, max(level.slabs for level in levels), pool)

    def job(self, problem: Problem[Regions]) -> RegionJob:
        rule = self.rule if self.training else self.rule._replace(tags=0)
        reads = [*(f"maps[{level}]" for level in range(len(problem.windows.levels))), "boxes"]
        return self.pose(RegionJob, f"{self.name} pool", problem, rule, reads)

    def steps(self, problem: Problem[Regions], on: Placed, run: Run, *arrays: mx.array) -> Arrays:
        regions, (*maps, table) = problem.windows, arrays
        cells = sum(x.size for x in maps)
        few = _CELLS_PER_SCATTERED_BIN * math.prod(regions.pooled_shape) < cells
        if regions.channels_last or (few and not self._kept(regions)):
            return run(problem, *arrays)
        maps = [_moved(run, x, to_last=True) for x in maps]
        y, *kept = run(problem.replace(windows=regions.last), *maps, table)
        return _moved(run, y, to_last=False), *kept

    def for_training(self, problem: Problem[Regions]) -> "RegionPool":
        return replace(self, training=True) if self.rule.tags else self

    def vjp(self, call: Call[Regions], outputs: Arrays, cotangents: Arrays) -> Gradients:
        regions, on = call.problem.windows, call.on
        levels = range(len(regions.levels))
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

    def varying(self, problem: Problem[Regions]) -> range:
        return range(len(problem.windows.levels))

    def jvp(self, call: Call[Regions], tangents: Arrays) -> Gradients:
        if self.rule.tags:
            return super().jvp(call, tangents)
        return call.apply(self, *tangents[:-1], call.fixed(-1))

    def example(self, problem: Problem[Regions], on: Placed, rng: np.random.Generator) -> Arrays:
        regions = problem.windows
        corners = rng.uniform(-2, 3, (regions.boxes, 2))
        sides = rng.uniform(0, 6, (regions.boxes, 2))
        images = rng.integers(0, regions.images, (regions.boxes, 1))
        maps = [mx.array(rng.uniform(-1, 1, shape)) for shape in regions.map_shapes]
        table = mx.array(np.hstack([images, corners, corners + sides]).astype(np.float32))
        return *(on.astype(x, problem.dtype) for x in maps), table


@dataclass(frozen=True)
class RegionGradient(Linear[Regions]):
    """Takes the cotangent, the boxes and any tags. Gives one level's gradient, channels last."""

    batches = False
    backward = True
    pool: RegionPool
    level: int

    def operands(self, problem: Problem[Regions]) -> tuple[Spec, ...]:
        pooled, *kept = self.pool.results(problem)
        return pooled, self.pool.operands(problem)[-1], *kept

    def results(self, problem: Problem[Regions]) -> tuple[Spec, ...]:
        return (self.pool.operands(problem)[self.level],)

    def plain(self, problem: Problem[Regions], on: Placed, *arrays: mx.array) -> Arrays:
        level = LevelWork(self.pool, problem, on, arrays[1], self.level)

        def gradient(
            slab: Problem[Regions], cotangent: mx.array, _: mx.array, *tags: mx.array
        ) -> Arrays:
            zeros = on.zeros(slab.windows.map_shapes[self.level], problem.sum_dtype)
            total = level.gradient(
                zeros, on.flatten(cotangent, 0, 2), *(on.flatten(each, 1, 3) for each in tags)
            )
            return (on.astype(total, problem.dtype),)

        return in_slabs(problem, on, arrays, 1 if self.pool.rule.tags else level.slabs, gradient)

    def job(self, problem: Problem[Regions]) -> RegionGradientJob:
        name, reads = f"{self.pool.name} spread", ("source", "boxes", "key")
        return self.pose(RegionGradientJob, name, problem, self.pool.rule, reads, level=self.level)

    def vjp(self, call: Call[Regions], outputs: Arrays, cotangents: Arrays) -> Arrays:
        problem, on = call.problem, call.on
        level = LevelWork(self.pool, problem, on, call.fixed(1), self.level)
        tags = on.flatten(call.fixed(2), 1, 3) if self.pool.rule.tags else None
        pooled = level.pooled(on.astype(cotangents[0], problem.sum_dtype), tags)
        return (on.reshape(pooled, problem.pooled.shape),)

    def example(self, problem: Problem[Regions], on: Placed, rng: np.random.Generator) -> Arrays:
        operands = self.pool.example(problem, on, rng)
        pooled, *kept = self.pool.plain(problem, on, *operands)
        cotangent = mx.array(rng.uniform(-1, 1, pooled.shape) / max(problem.windows.bins))
        return on.astype(cotangent, problem.dtype), operands[-1], *kept
