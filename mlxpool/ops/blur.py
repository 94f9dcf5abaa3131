"""Blur pooling. It is linear, so it and its gradient are each other's derivatives."""

import math
from dataclasses import dataclass
from functools import reduce

import mlx.core as mx

from mlxpool.core.job import NO_REDUCER
from mlxpool.core.problem import Arrays, Linear, Op, Windowed
from mlxpool.core.streams import Placed
from mlxpool.core.windows.axes import Sliding
from mlxpool.core.windows.downsampling import BlurJob
from mlxpool.core.windows.planes import Windows
from mlxpool.ops.plain.windows import padded, sliding


@dataclass(frozen=True)
class Blur(Linear[Windows]):
    backward: bool = False

    def plain(self, problem: Windowed, on: Placed, x: mx.array) -> Arrays:
        def blurred(x: mx.array) -> mx.array:
            for dim, axis in sliding(problem.windows):
                x = _filtered(on, padded(problem.windows, on, x, dim, axis), dim, axis)
            return x

        x = on.astype(x, problem.sum_dtype)
        if not self.backward:
            return (on.astype(blurred(x), problem.dtype),)
        (gradient,) = mx.vjp(blurred, [on.zeros(problem.full.shape, x.dtype)], [x])[1]
        return (on.astype(gradient, problem.dtype),)

    def scratch(self, problem: Windowed) -> float:
        return (1 + self.backward) * (2 + sum(axis.overlap for axis in problem.windows.axes) / 2)

    def job(self, problem: Windowed) -> BlurJob:
        name = "blur spread" if self.backward else "blur pool"
        return self.pose(BlurJob, name, problem, NO_REDUCER)

    def transposed(self) -> Op[Windows]:
        return Blur(not self.backward)


def _filtered(on: Placed, x: mx.array, dim: int, axis: Sliding) -> mx.array:
    last = axis.kernel - 1
    weights = (math.comb(last, tap) / 2**last for tap in range(axis.kernel))
    taps = (on.cut(x, dim, tap, axis.out, axis.stride) for tap in range(axis.kernel))
    return reduce(on.add, map(on.multiply, taps, weights))
