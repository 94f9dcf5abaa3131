"""Bounds the memory of a plain form, by computing a few planes at a time.

MLX allocates the results of some fifty operations ahead of the one that it runs. So a plain form
of many steps holds about as many arrays, however soon each is dead.
"""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import cast

import mlx.core as mx

from mlxpool.core.job import Spec
from mlxpool.core.problem import Arrays, Problem, Run
from mlxpool.core.streams import Placed
from mlxpool.core.windows.geometry import Divisible

SMALL = 2**16  # elements that are not worth cutting up
_SLABS = 16
_MOST_SCRATCH = 6  # times the bytes of the input and the pooled array


def plainly(problem: Problem, on: Placed, *arrays: mx.array) -> Arrays:
    """The op's plain form, in slabs if it would otherwise take too much memory."""
    op, count = problem.op, 1
    if not on.transformable and (copies := op.scratch(problem)):
        full, pooled = (math.prod(spec.shape) for spec in (problem.full, problem.pooled))
        scratch = copies * max(full, pooled) * problem.sum_dtype.size
        if scratch > _MOST_SCRATCH * (full + pooled) * problem.dtype.size:
            count = min(_SLABS, 2 * max(full, pooled) // SMALL)
    return in_slabs(problem, on, arrays, count, lambda slab, *some: op.plain(slab, on, *some))


def in_slabs(problem: Problem, on: Placed, arrays: Arrays, count: int, compute: Run) -> Arrays:
    """`compute` of up to `count` smaller problems, one after the other.

    An operand that narrower windows leave whole goes to every slab. Such a result is their sum.
    """
    op, windows = problem.op, cast(Divisible, problem.windows)
    if count < 2 or (count := min(count, windows.separable)) < 2:
        return compute(problem, *arrays)
    whole, one = (problem.replace(windows=windows.narrowed(n)) for n in (windows.separable, 1))
    arrays = tuple(map(on.reshape, arrays, (spec.shape for spec in op.operands(whole))))
    dims, slabs = _cut_axes(op.operands(whole), op.operands(one)), list[Arrays]()
    for start, end in pairwise(windows.separable * i // count for i in range(count + 1)):
        parts = (
            x if dim is None else on.packed(on.cut(x, dim, start, end - start))
            for x, dim in zip(on.after(arrays, slabs[-1] if slabs else ()), dims, strict=True)
        )
        slabs.append(compute(problem.replace(windows=windows.narrowed(end - start)), *parts))
    results = (
        reduce(on.add, parts) if dim is None else on.concatenate(list(parts), dim)
        for dim, *parts in zip(_cut_axes(op.results(whole), op.results(one)), *slabs, strict=True)
    )
    return tuple(map(on.reshape, results, (spec.shape for spec in op.results(problem))))


def _cut_axes(whole: Sequence[Spec], narrow: Sequence[Spec]) -> list[int | None]:
    return [
        next((dim for dim, size in enumerate(a.shape) if size != b.shape[dim]), None)
        for a, b in zip(whole, narrow, strict=True)
    ]
