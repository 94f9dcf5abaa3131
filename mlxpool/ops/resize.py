"""Bilinear resizing. Its windows come from a table: two cells and two weights along each axis."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxpool.core.examples import draw
from mlxpool.core.job import CellJob, Part, Reducer, Spec, type_name
from mlxpool.core.problem import Arrays, Linear, Windowed
from mlxpool.core.streams import Placed
from mlxpool.core.windows.planes import Windows
from mlxpool.ops.plain.windows import spatial


def table_of(cells: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The entries of one axis. Both arrays have the shape (2, out)."""
    return np.concatenate([cells, weights.astype(np.float32).view(np.int32)]).T.astype(np.int32)


@dataclass(frozen=True)
class Bilinear(Linear[Windows]):
    """Takes the array, and the entries for its two axes one after the other."""

    batches = False

    def operands(self, problem: Windowed) -> tuple[Spec, ...]:
        return problem.full, Spec((sum(axis.out for axis in problem.windows.axes), 4), mx.int32)

    def plain(self, problem: Windowed, on: Placed, x: mx.array, table: mx.array) -> Arrays:
        (down, rows), (across, _) = spatial(problem.windows)
        parts = on.split(table, [rows.out])
        x = on.astype(x, problem.sum_dtype)
        for dim, entries in zip((across, down), parts[::-1], strict=True):
            first, second, *bits = (on.flatten(each) for each in on.split(entries, 4, 1))
            shape = (-1, *[1] * (x.ndim - dim - 1))
            terms = [
                on.multiply(on.take(x, cells, dim), on.reshape(on.view(weight, mx.float32), shape))
                for cells, weight in zip((first, second), bits, strict=True)
            ]
            x = on.add(*terms)
        return (on.astype(x, problem.dtype),)

    def job(self, problem: Windowed) -> CellJob:
        rule = Reducer(Part(f"PoolBilinear<{type_name(problem.dtype)}>", ("reducers/resize",)))
        return self.pose(CellJob, "resize", problem, rule, ("rule.source", "rule.table"))

    def example(self, problem: Windowed, on: Placed, rng: np.random.Generator) -> Arrays:
        entries = [
            table_of(
                rng.integers(0, axis.size, (2, axis.out)), rng.integers(1, 8, (2, axis.out)) / 8
            )
            for axis in problem.windows.axes
        ]
        return draw(problem.full, on, rng), mx.array(np.concatenate(entries))
