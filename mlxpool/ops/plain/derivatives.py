"""Derivatives of an op's plain form, for ops that also take masks, offsets or boxes."""

from collections.abc import Callable, Sequence

import mlx.core as mx

from mlxpool.core.problem import Arrays, Call

Function = Callable[..., Sequence[mx.array]]


def _of_some(function: Function, arrays: Arrays, varying: Sequence[int]) -> Function:
    """The first result, as a function of the operands at the places `varying`."""

    def restricted(*given: mx.array) -> list[mx.array]:
        replaced = dict(zip(varying, given, strict=True))
        return [function(*(replaced.get(place, x) for place, x in enumerate(arrays)))[0]]

    return restricted


def pulled_back(
    function: Function, arrays: Arrays, varying: Sequence[int], cotangent: mx.array
) -> Arrays:
    primals = [arrays[place] for place in varying]
    return tuple(mx.vjp(_of_some(function, arrays, varying), primals, [cotangent])[1])


def plain_vjp(
    call: Call, varying: Sequence[int], cotangent: mx.array
) -> tuple[mx.array | None, ...]:
    gradients = pulled_back(call.plain, _others_fixed(call, varying), varying, cotangent)
    return tuple(map(dict(zip(varying, gradients, strict=True)).get, range(len(call.inputs))))


def plain_jvp(call: Call, varying: Sequence[int], tangents: Arrays) -> Arrays:
    function = _of_some(call.plain, _others_fixed(call, varying), varying)
    primals, moved = ([arrays[place] for place in varying] for arrays in (call.inputs, tangents))
    return tuple(mx.jvp(function, primals, moved)[1])


def _others_fixed(call: Call, varying: Sequence[int]) -> Arrays:
    return tuple(
        x if place in varying else call.fixed(place) for place, x in enumerate(call.inputs)
    )
