"""Resizing. It is linear, so it and its gradient are each other's derivatives."""

from dataclasses import dataclass, replace

import mlx.core as mx

from mlxpool.core.job import NO_REDUCER, Spec
from mlxpool.core.problem import Arrays, Linear, Op, Problem
from mlxpool.core.streams import Placed
from mlxpool.core.windows.resizing import ResizeJob, Resizing
from mlxpool.core.windows.taps import taps_of
from mlxpool.ops.plain.resampling import resampled


@dataclass(frozen=True)
class Resize(Linear[Resizing]):
    """The problem's type is the input's, and `resized` the result's."""

    resized: mx.Dtype
    backward: bool = False

    def _ends(self, problem: Problem[Resizing]) -> tuple[Spec, Spec]:
        ends = problem.full, Spec(problem.windows.pooled_shape, self.resized)
        return ends[::-1] if self.backward else ends

    def operands(self, problem: Problem[Resizing]) -> tuple[Spec, ...]:
        return self._ends(problem)[:1]

    def results(self, problem: Problem[Resizing]) -> tuple[Spec, ...]:
        return self._ends(problem)[1:]

    def plain(self, problem: Problem[Resizing], on: Placed, x: mx.array) -> Arrays:
        windows = problem.windows
        tables = {
            dim: taps_of(axis, self.backward)
            for dim, axis in enumerate(windows.axes, len(windows.leading))
            if axis.filter != "same"
        }
        return (resampled(on, x, tables, self._ends(problem)[1].dtype),)

    def is_cheap_to_compile(self, problem: Problem[Resizing]) -> bool:
        return problem.windows.copies and not self.backward

    def job(self, problem: Problem[Resizing]) -> ResizeJob:
        name = "resize spread" if self.backward else "resize"
        return self.pose(ResizeJob, name, problem, NO_REDUCER)

    def transposed(self) -> Op[Resizing]:
        return replace(self, backward=not self.backward)
