"""The grid of an affine map. See metal/reducers/affine.metal."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxpool.core.job import CellJob, Part, Reducer, Spec, type_name
from mlxpool.core.problem import Arrays, Linear, Windowed
from mlxpool.core.streams import Placed
from mlxpool.core.windows.planes import Windows


@dataclass(frozen=True)
class AffineGrid(Linear[Windows]):
    """Takes the matrices. The pooled array is the grid, with a channel for each axis."""

    aligned: bool

    def operands(self, problem: Windowed) -> tuple[Spec, ...]:
        leading, rank = problem.windows.leading, len(problem.windows.axes)
        return (Spec((*leading, rank, rank + 1), problem.dtype),)

    def plain(self, problem: Windowed, on: Placed, theta: mx.array) -> Arrays:
        """A matrix product would be rounded to TF32 on CUDA."""
        axes, dtype = problem.windows.axes, problem.sum_dtype
        theta = on.reshape(on.astype(theta, dtype), (-1, *[1] * len(axes), *theta.shape[-2:]))
        *slopes, total = (
            on.squeeze(on.cut(theta, theta.ndim - 1, i, 1), -1) for i in range(len(axes) + 1)
        )
        for behind, (slope, axis) in enumerate(zip(slopes, reversed(axes), strict=True), 1):
            steps = on.astype(on.arange(1 - axis.out, axis.out, 2), dtype)
            centres = on.divide(steps, max(axis.out - self.aligned, 1))
            total = on.add(total, on.multiply(slope, on.reshape(centres, (-1, *[1] * behind))))
        return (on.reshape(on.astype(total, problem.dtype), problem.pooled.shape),)

    def job(self, problem: Windowed) -> CellJob:
        rank, aligned = len(problem.windows.axes), int(self.aligned)
        rule = Part(
            f"PoolAffine<{type_name(problem.dtype)}, {rank}, {aligned}>", ("reducers/affine",)
        )
        return self.pose(CellJob, "affine grid", problem, Reducer(rule), ["rule.theta"])

    def example(self, problem: Windowed, on: Placed, rng: np.random.Generator) -> Arrays:
        (theta,) = self.operands(problem)
        return (on.astype(mx.array(rng.uniform(-1, 1, theta.shape)), theta.dtype),)
