"""What mlxpool relies on in MLX that MLX does not document."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from mlxpool.core.job import Spec

Function = Callable[..., Any]


def replayed(function: Function, bare: Function, operands: Sequence[Spec]) -> Function:
    """`function`, at a third of its cost in Python when no transform is watching.

    Given ordinary arrays, mx.compile replays what it traced, which here is the bare launch. Given
    a transform's arrays, or on any cache miss, it calls the Python function, which has the rules.
    """
    current = bare
    compiled = mx.compile(lambda *arrays: current(*arrays))
    compiled(*(mx.zeros(*spec) for spec in operands))
    current = function
    return compiled


def is_traced(arrays: Sequence[mx.array]) -> bool:
    """Whether a transform may be watching any of the arrays. It errs toward True."""
    calls: list[None] = []

    def count(*given: mx.array) -> mx.array:
        calls.append(None)
        return given[0]

    compiled = mx.compile(count)
    for _ in range(2):
        compiled(*arrays)
    return len(calls) > 1
