"""Gives a problem the derivative and vmap rules of its op, as one mx.custom_function."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, cast

import mlx.core as mx

from mlxpool.core.job import Spec
from mlxpool.core.problem import Arrays, Call, Problem, Run
from mlxpool.core.streams import Placed
from mlxpool.core.windows.geometry import Mappable


def with_rules(
    problem: Problem, on: Placed, bare: Callable[..., Arrays], run: Run, has_kernels: bool
) -> Callable[..., Arrays]:
    """`bare` computes the results. `run` serves the other problems that the rules pose."""
    op = problem.op

    def call(inputs: Any, moving: tuple[int, ...] = ()) -> Call:
        return Call(problem, _as_tuple(inputs), on, run, has_kernels, moving)

    def vjp(inputs: Any, cotangents: Arrays, outputs: Arrays) -> Any:
        return _filled(on, op.vjp(call(inputs), outputs, cotangents), problem.operands)

    def jvp(inputs: Any, tangents: Any) -> Arrays:
        given = _filled(on, _as_tuple(tangents), problem.operands)
        moving = tuple(i for i, each in enumerate(_as_tuple(tangents)) if each is not None)
        return _filled(on, op.jvp(call(inputs, moving), given), problem.results)

    def vmap(inputs: Any, axes: Any) -> tuple[Arrays, tuple[int, ...]]:
        results = _mapped(call(inputs), _as_tuple(axes))
        return results, (0,) * len(results)

    function: Any = mx.custom_function(bare)
    function.vjp(vjp)
    function.jvp(jvp)
    function.vmap(vmap)
    exact = [not mx.issubdtype(spec.dtype, mx.inexact) for spec in problem.results]
    return partial(_stopping, on, function, exact) if any(exact) else function


def _stopping(
    on: Placed, function: Callable[..., Arrays], stopped: Sequence[bool], *arrays: mx.array
) -> Arrays:
    """MLX would ask for the gradient of whatever an index is used in."""
    pairs = zip(function(*arrays), stopped, strict=True)
    return tuple(on.stop_gradient(array) if stop else array for array, stop in pairs)


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return values if type(values) is tuple else (values,)


def _filled(on: Placed, arrays: Sequence[mx.array | None], specs: Sequence[Spec]) -> Arrays:
    return (*[on.zeros(*spec) if a is None else a for a, spec in zip_longest(arrays, specs)],)


def _mapped(call: Call, axes: Sequence[int | None]) -> Arrays:
    """The mapped axis becomes one more leading axis."""
    problem, on = call.problem, call.on
    if not problem.op.batches:
        return tuple(mx.vmap(call.plain, tuple(axes))(*call.inputs))
    pairs = list(zip(call.inputs, axes, strict=True))
    count = next(array.shape[axis] for array, axis in pairs if axis is not None)
    stacked = [
        on.broadcast_to(array, (count, *array.shape))
        if axis is None
        else on.moveaxis(array, axis, 0)
        for array, axis in pairs
    ]
    return call.apply(problem.op, *stacked, windows=cast(Mappable, problem.windows).mapped(count))
