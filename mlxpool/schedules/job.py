"""One pass of kernels over a problem: its direction, its arrays and its integer widths."""

import math
from typing import Literal, NamedTuple

import mlx.core as mx

from mlxpool.core import limits
from mlxpool.core.problem import Problem
from mlxpool.core.windows import Axis, three_axes

# "winners" is "indices" with no values, for the backward pass; "ties" gives maxima and counts;
# "blend" is the ONNX importer's bilinear resize.
Task = Literal["pool", "indices", "winners", "ties", "spread", "unpool", "blend"]

CHUNK_BYTES = 16
LARGEST_TILE = 64
_SMALL_WINDOW = 16


class Integers(NamedTuple):
    """Which quantities outgrow their usual integers. Wide ones cost time on any GPU."""

    wide_offsets: bool
    wide_items: bool
    wide_positions: bool
    wide_keys: bool


class Job(NamedTuple):
    problem: Problem
    task: Task
    integers: Integers

    @property
    def backward(self) -> bool:
        return self.task in ("spread", "unpool")

    @property
    def has_windows(self) -> bool:
        """False where a thread follows indices, which only the direct variant does."""
        return self.task not in ("unpool", "blend")

    @property
    def is_global(self) -> bool:
        problem = self.problem
        worthwhile = problem.adaptive or problem.taps > _SMALL_WINDOW
        return worthwhile and self.has_windows and all(axis.whole for axis in problem.axes)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The problem's axes, except that a global pool is one long row of any length."""
        problem = self.problem
        if not self.is_global:
            return problem.axes
        if problem.plane <= limits.MAX_AXIS:
            return (Axis(problem.plane, 1),)
        return tuple(Axis(axis.size, 1) for axis in problem.axes)

    @property
    def dhw(self) -> tuple[Axis, ...]:
        return three_axes(self.axes)

    @property
    def sliding(self) -> bool:
        return self.has_windows and not (self.problem.adaptive or self.is_global)

    def source_size(self, axis: Axis) -> int:
        return axis.out if self.backward else axis.size

    def target_size(self, axis: Axis) -> int:
        return axis.size if self.backward else axis.out

    @property
    def target_shape(self) -> tuple[int, ...]:
        return self.problem.full_shape if self.backward else self.problem.pooled_shape

    @property
    def chunk(self) -> int:
        """Elements of the problem's type in the widest load."""
        return min(CHUNK_BYTES // self.problem.dtype.size, 8)

    @property
    def inputs(self) -> dict[str, mx.Dtype]:
        """The kernel's input arrays, by their names in `PoolBuffers`."""
        problem = self.problem
        if self.task == "unpool":
            return {"source": problem.dtype, "key": problem.index_dtype}
        if self.task == "blend":
            return {"source": problem.dtype, "key": mx.int32}
        if self.task != "spread" or problem.reduction.kind != "max":
            return {"source": problem.dtype}
        if problem.reduction.split_ties:
            return {"source": mx.float32, "key": problem.dtype, "cells": problem.dtype}
        return {"source": problem.dtype, "key": self._key_dtype}

    @property
    def outputs(self) -> dict[str, mx.Dtype]:
        if self.task == "winners":
            return {"tags": self._key_dtype}
        tags = {"tags": self.problem.index_dtype} if self.task in ("indices", "ties") else {}
        return {"target": self.problem.dtype, **tags}

    @property
    def value_dtype(self) -> mx.Dtype:
        """The type that a forward pass accumulates in."""
        dtype = self.problem.dtype
        plain_max = self.task == "pool" and self.problem.reduction.kind == "max"
        return dtype if plain_max or mx.issubdtype(dtype, mx.integer) else mx.float32

    @property
    def position_dtype(self) -> mx.Dtype:
        return mx.int64 if self.integers.wide_positions else mx.int32

    @property
    def _key_dtype(self) -> mx.Dtype:
        # The low 16 bits of a position tell apart the cells of any window that spans fewer.
        return self.position_dtype if self.integers.wide_keys else mx.uint16


def job_for(problem: Problem, task: Task) -> Job:
    cells, window_span, overhang = 1, 0, 0
    for axis in reversed(problem.axes):
        window_span += (axis.span - 1) * cells
        # Tiles compute offsets for cells beyond the array's edge, though they never read them.
        beyond = 0 if axis.adaptive else axis.span + axis.before + axis.after
        overhang += (beyond + LARGEST_TILE * min(axis.stride, LARGEST_TILE)) * cells
        cells *= max(axis.size, axis.out)
    elements = (problem.samples * cells + overhang) * problem.channels
    largest = max(math.prod(problem.full_shape), math.prod(problem.pooled_shape))
    bounds = max(
        (a.size + 1) * (a.out + 1) if a.adaptive and a.out > 1 else 0 for a in problem.axes
    )
    wide_items = largest > limits.MAX_AXIS or bounds >= 2**31
    integers = Integers(
        wide_offsets=elements > limits.MAX_AXIS,
        wide_items=wide_items,
        wide_positions=cells + overhang >= 2**31,
        wide_keys=window_span >= 2**16,
    )
    return Job(problem, task, integers)
