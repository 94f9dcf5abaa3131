"""MLX's derivatives of a function, by only the operands at the places `varying`."""

from collections.abc import Callable, Sequence

import mlx.core as mx

Arrays = Sequence[mx.array]
Function = Callable[..., Arrays]


def of_some(function: Function, arrays: Arrays, varying: Sequence[int]) -> Function:
    def restricted(*given: mx.array) -> Arrays:
        replaced = dict(zip(varying, given, strict=True))
        return list(function(*(replaced.get(place, x) for place, x in enumerate(arrays))))

    return restricted


def pulled_back(
    function: Function, arrays: Arrays, varying: Sequence[int], cotangents: Arrays
) -> Arrays:
    primals = [arrays[place] for place in varying]
    return mx.vjp(of_some(function, arrays, varying), primals, list(cotangents))[1]


def pushed_on(
    function: Function, arrays: Arrays, varying: Sequence[int], tangents: Arrays
) -> Arrays:
    """There is a tangent for every operand, varying or not."""
    primals, moved = ([each[place] for place in varying] for each in (arrays, tangents))
    return mx.jvp(of_some(function, arrays, varying), primals, moved)[1]
