"""Reads maps at points: a grid sample, or deformable attention. Its two gradients are ops too."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

import mlx.core as mx
import numpy as np

from mlxpool.core.examples import draw
from mlxpool.core.job import NO_REDUCER, Job, Spec
from mlxpool.core.problem import Arrays, Call, Gradients, Op, Problem
from mlxpool.core.streams import Placed
from mlxpool.core.windows.points import MapGradientJob, PointGradientJob, Points, SampleJob
from mlxpool.ops.points.footprints import Piece, Tap, by_query, from_rows, map_rows, pieces

_MOST_CORNERS = 16  # that a kernel unrolls


def _posed(
    op: Op[Points], kind: type[Job], name: str, problem: Problem[Points], *names: Sequence[str]
) -> Job | None:
    if problem.windows.rank > 3 or problem.windows.corners > _MOST_CORNERS:
        return None
    return op.pose(kind, name, problem, NO_REDUCER, *names)


def _read(piece: Piece, rows: mx.array, corner: Tap) -> mx.array:
    return piece.on.astype(piece.on.take(rows, corner.cell, 0), piece.problem.sum_dtype)


def _weights(piece: Piece, *located: mx.array) -> list[mx.array]:
    return [corner.weight for corner in piece.corners(*located)]


def _cotangents(problem: Problem[Points], on: Placed, cotangents: mx.array) -> mx.array:
    points = problem.windows
    return on.reshape(map_rows(points, on, cotangents), (-1, points.heads, 1, 1, points.channels))


def _example_points(points: Points, on: Placed, rng: np.random.Generator) -> list[mx.array]:
    """Some lie outside or nowhere, and the first image has most of its own in one cell."""
    places, *weights = points.point_specs.values()
    at = rng.integers(-80, 81, (points.images, math.prod(places.shape[len(points.leading) :]))) / 64
    at[0, : at.shape[1] * 3 // 4] = 0.25
    at[-1, -8::2] = [np.nan, np.inf, -np.inf, 1e4][-len(at[-1, -8::2]) :]
    values = [at, *(rng.integers(-8, 9, spec.shape) / 8 for spec in weights)]
    pairs = zip(values, (places, *weights), strict=True)
    return [on.astype(mx.array(x.reshape(spec.shape)), spec.dtype) for x, spec in pairs]


@dataclass(frozen=True)
class Sample(Op[Points]):
    def operands(self, problem: Problem[Points]) -> tuple[Spec, ...]:
        return problem.full, *problem.windows.point_specs.values()

    def plain(
        self, problem: Problem[Points], on: Placed, x: mx.array, *located: mx.array
    ) -> Arrays:
        points, parts = problem.windows, list[mx.array]()
        rows, given = map_rows(points, on, x), by_query(points, on, located)
        for piece in pieces(problem, on):
            # It selects, since a weight of zero would let a NaN out of a cell that is not read.
            terms = (
                on.multiply(
                    on.where(on.expand_dims(corner.real, 4), _read(piece, rows, corner), 0),
                    on.expand_dims(corner.weight, 4),
                )
                for corner in piece.corners(*map(piece.of, on.after(given, parts[-1:])))
            )
            parts.append(on.astype(on.sum(reduce(on.add, terms), (2, 3)), problem.dtype))
        return (from_rows(points, on, on.concatenate(parts), points.pooled_shape),)

    def job(self, problem: Problem[Points]) -> Job | None:
        reads = ("source", *problem.windows.point_specs)
        return _posed(self, SampleJob, "sample", problem, reads, ["target"])

    def vjp(self, call: Call[Points], outputs: Arrays, cotangents: Arrays) -> Gradients:
        of_maps = call.apply(MapGradient(), *cotangents, *call.inputs[1:])
        return *of_maps, *_point_gradients(call, *call.inputs, *cotangents)

    def example(self, problem: Problem[Points], on: Placed, rng: np.random.Generator) -> Arrays:
        return draw(problem.full, on, rng), *_example_points(problem.windows, on, rng)


def _point_gradients(call: Call[Points], *operands: mx.array) -> Arrays:
    return () if call.problem.windows.taps == 1 else call.apply(PointGradient(), *operands)


@dataclass(frozen=True)
class MapGradient(Op[Points]):
    """Takes the cotangent, the coordinates and any weights. It is `Sample`, transposed."""

    backward = True

    def operands(self, problem: Problem[Points]) -> tuple[Spec, ...]:
        return problem.pooled, *problem.windows.point_specs.values()

    def plain(
        self, problem: Problem[Points], on: Placed, cotangent: mx.array, *located: mx.array
    ) -> Arrays:
        points = problem.windows
        count = points.samples * points.cells
        given = [_cotangents(problem, on, cotangent), *by_query(points, on, located)]
        total = on.zeros((count + 1, points.channels), problem.sum_dtype)  # the last is padding
        for piece in pieces(problem, on):
            values, *own = map(piece.of, on.after(given, [total]))
            for corner in piece.corners(*own):
                terms = on.multiply(values, on.expand_dims(corner.weight, 4))
                total = on.scattered(total, on.where(corner.real, corner.cell, count), "add", terms)
        rows = on.astype(on.cut(total, 0, 0, count), problem.dtype)
        return (from_rows(points, on, rows, points.full_shape),)

    def job(self, problem: Problem[Points]) -> Job | None:
        reads = ("cotangents", *problem.windows.point_specs)
        return _posed(self, MapGradientJob, "map gradient", problem, reads, ["target"])

    def vjp(self, call: Call[Points], outputs: Arrays, cotangents: Arrays) -> Gradients:
        given, *located = call.inputs
        sampled = call.apply(Sample(), *cotangents, *located)
        return *sampled, *_point_gradients(call, *cotangents, *located, given)

    def jvp(self, call: Call[Points], tangents: Arrays) -> Gradients:
        """MLX's scatter has none, so this transposes the `vjp`, which is linear."""
        zeros = call.on.zeros(*call.problem.full)
        moved = list(tangents[: 1 if call.problem.windows.taps == 1 else None])
        return tuple(mx.vjp(lambda given: self.vjp(call, (), (given,)), [zeros], moved)[1])

    def example(self, problem: Problem[Points], on: Placed, rng: np.random.Generator) -> Arrays:
        return draw(problem.pooled, on, rng), *_example_points(problem.windows, on, rng)


@dataclass(frozen=True)
class PointGradient(Op[Points]):
    """Takes `Sample`'s operands and its cotangent. Gives the gradients of all but the maps."""

    def operands(self, problem: Problem[Points]) -> tuple[Spec, ...]:
        return *Sample().operands(problem), problem.pooled

    def results(self, problem: Problem[Points]) -> tuple[Spec, ...]:
        return tuple(problem.windows.point_specs.values())

    def plain(self, problem: Problem[Points], on: Placed, x: mx.array, *others: mx.array) -> Arrays:
        points, parts = problem.windows, list[list[mx.array]]()
        rows = map_rows(points, on, x)
        given = [_cotangents(problem, on, others[-1]), *by_query(points, on, others[:-1])]
        for piece in pieces(problem, on):
            own = map(piece.of, on.after(given, parts[-1] if parts else ()))
            values, *located = (on.astype(each, problem.sum_dtype) for each in own)
            products = [
                on.where(corner.real, on.sum(on.multiply(_read(piece, rows, corner), values), 4), 0)
                for corner in piece.corners(*located)
            ]
            parts.append(mx.vjp(partial(_weights, piece), located, products)[1])
        return tuple(
            on.reshape(on.concatenate([on.astype(x, spec.dtype) for x in gradients]), spec.shape)
            for spec, *gradients in zip(self.results(problem), *parts, strict=True)
        )

    def job(self, problem: Problem[Points]) -> Job | None:
        reads = ("source", *problem.windows.point_specs, "cotangents")
        writes = ("place_gradients", "weight_gradients")
        return _posed(self, PointGradientJob, "point gradient", problem, reads, writes)

    def example(self, problem: Problem[Points], on: Placed, rng: np.random.Generator) -> Arrays:
        x, cotangent = (
            on.astype(mx.array(rng.integers(-8, 9, spec.shape) / 8), spec.dtype)
            for spec in (problem.full, problem.pooled)
        )
        return x, *_example_points(problem.windows, on, rng), cotangent
