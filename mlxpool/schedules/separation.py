"""Splits a very large overlapping window into one pass for each axis."""

import math

import mlx.core as mx

from mlxpool.core.problem import Problem
from mlxpool.core.windows import Axis, ceil_div

# How many windows must hold each cell before rereading it costs more than the extra passes. A sum
# needs more, since its passes go through float32.
_LEAST_OVERLAP = {"max": 400, "avg": 1000}


def passes(problem: Problem) -> list[Problem]:
    """Problems that give the same values when run in order. Usually just the problem itself."""
    reduction, axes = problem.reduction, problem.axes
    if problem.adaptive or reduction.kind not in _LEAST_OVERLAP:
        return [problem]
    overlaps = [min(ceil_div(axis.kernel, axis.stride), axis.out) for axis in axes]
    if math.prod(overlaps) < _LEAST_OVERLAP[reduction.kind] or math.prod(overlaps) == max(overlaps):
        return [problem]
    dtype = problem.dtype if reduction.kind == "max" else mx.float32
    steps = []
    for moving, axis in enumerate(axes):
        done = [Axis(each.out, each.out, 1) for each in axes[:moving]]
        waiting = [Axis(each.size, each.size, 1) for each in axes[moving + 1 :]]
        # Counted divisors multiply up axis by axis; a fixed one is applied once.
        rule = reduction._replace(divisor=1) if waiting and reduction.divisor else reduction
        steps.append(problem._replace(reduction=rule, axes=(*done, axis, *waiting), dtype=dtype))
    return steps
