"""Blur pooling. It is linear, so it and its gradient are each other's derivatives."""

import math
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxpool.core.job import Spec
from mlxpool.core.problem import Arrays, Call, Op, Problem
from mlxpool.core.streams import Placed
from mlxpool.core.windows.axes import Sliding
from mlxpool.core.windows.downsampling import BlurJob


@dataclass(frozen=True)
class Blur(Op):
    pad_mode: str
    backward: bool = False

    def operands(self, problem: Problem) -> tuple[Spec, ...]:
        return (problem.pooled if self.backward else problem.full,)

    def results(self, problem: Problem) -> tuple[Spec, ...]:
        return (problem.full if self.backward else problem.pooled,)

    def plain(self, problem: Problem, on: Placed, x: mx.array) -> Arrays:
        def blurred(x: mx.array) -> mx.array:
            for dim, axis in enumerate(problem.windows.axes, len(problem.windows.leading)):
                x = _filtered(on, self._padded(on, x, dim, axis), dim, axis)
            return x

        x = on.astype(x, problem.sum_dtype)
        if not self.backward:
            return (on.astype(blurred(x), problem.dtype),)
        (gradient,) = mx.vjp(blurred, [on.zeros(problem.full.shape, x.dtype)], [x])[1]
        return (on.astype(gradient, problem.dtype),)

    def _padded(self, on: Placed, x: mx.array, dim: int, axis: Sliding) -> mx.array:
        if self.pad_mode == "constant":
            return on.pad(
                x, [(axis.before, axis.after) if i == dim else (0, 0) for i in range(x.ndim)]
            )
        last = axis.size - 1
        places = np.r_[-axis.before : 0, axis.size : axis.size + axis.after]
        if self.pad_mode == "reflect":
            places = np.minimum(abs(places), 2 * last - places)
        edges = [on.cut(x, dim, cell, 1) for cell in np.clip(places, 0, last).tolist()]
        return on.concatenate([*edges[: axis.before], x, *edges[axis.before :]], dim)

    def scratch(self, problem: Problem) -> float:
        return (1 + self.backward) * (2 + sum(axis.overlap for axis in problem.windows.axes) / 2)

    def job(self, problem: Problem) -> BlurJob:
        return BlurJob(problem.windows, self.pad_mode, problem.dtype, self.backward)

    def vjp(self, call: Call, outputs: Arrays, cotangents: Arrays) -> Arrays:
        return call.apply(Blur(self.pad_mode, not self.backward), *cotangents)

    def jvp(self, call: Call, tangents: Arrays) -> Arrays:
        return call.apply(self, *tangents)


def _filtered(on: Placed, padded: mx.array, dim: int, axis: Sliding) -> mx.array:
    total = None
    for tap in range(axis.kernel):
        weight = math.comb(axis.kernel - 1, tap) / 2 ** (axis.kernel - 1)
        term = on.multiply(on.cut(padded, dim, tap, axis.out, axis.stride), weight)
        total = term if total is None else on.add(total, term)
    assert total is not None
    return total
