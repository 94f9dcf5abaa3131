"""Matching a call's arguments to a graph's declared inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlxpool.core.dtypes import dtype_name, to_numpy

from ..graph.dtypes import MLX_DTYPES, to_mlx
from ..graph.nodes import Input, printable


def bind_inputs(
    declared: Sequence[Input],
    positional: Sequence[Any],
    named: Mapping[str, Any],
    only_by_name: Sequence[Input] = (),
) -> dict[Input, Any]:
    """The argument for each input that is given."""
    names = [value.name for value in declared]
    expected = describe_inputs(names)
    if len(positional) > len(names):
        raise TypeError(f"got {len(positional)} inputs, but {expected}")
    bound = dict(zip(declared, positional, strict=False))
    known = {value.name: value for value in (*declared, *only_by_name)} if named else {}
    for name, argument in named.items():
        if name not in known:
            raise TypeError(f"unknown input {name!r}: {expected}")
        if known[name] in bound:
            raise TypeError(f"input {name!r} is given both by position and by name")
        bound[known[name]] = argument
    for value in declared:
        if value not in bound and not value.optional:
            raise TypeError(f"input {value.name!r} is missing: {expected}")
    return {
        value: argument
        for value, argument in bound.items()
        # An input of a type that MLX lacks is one that no node reads.
        if not value.optional or (argument is not None and value.element_type in MLX_DTYPES)
    }


def describe_inputs(names: Sequence[str]) -> str:
    """The end of a message about a wrong input: which inputs there are."""
    return f"the model takes {', '.join(map(repr, names)) or 'no input'}"


def checked_input(
    declared: Input, argument: Any, on_host: bool, casts: Mapping[mx.Dtype, mx.Dtype]
) -> np.ndarray | mx.array:
    """The argument as a NumPy array if `on_host`, else as an MLX array.

    Its type must be the declared one, the one that `casts` puts in its place, or an integer type
    that fits.
    """
    label = f"input {declared.name!r}"
    if isinstance(argument, np.generic):
        argument = np.asarray(argument)
    if not isinstance(argument, np.ndarray | mx.array):
        raise TypeError(f"{label} must be an MLX or NumPy array, got {type(argument).__name__}")

    dtype = MLX_DTYPES[declared.element_type]
    if _fits_integer_type(argument, dtype):
        argument = argument.astype(dtype if isinstance(argument, mx.array) else dtype_name(dtype))  # type: ignore[arg-type]
    if dtype_name(argument.dtype) not in map(dtype_name, (dtype, casts.get(dtype, dtype))):
        raise TypeError(
            f"{label} has type {dtype_name(argument.dtype)}, "
            f"but the model takes {dtype_name(dtype)}: convert it with astype"
        )
    _check_shape(label, declared.shape, tuple(argument.shape))

    if isinstance(argument, np.ndarray):
        return argument if on_host else to_mlx(argument)
    if not on_host:
        return argument
    try:
        return to_numpy(argument)
    except ValueError as error:
        raise ValueError(
            f"{label} decides a shape, so mx.compile and mx.vmap cannot trace it: "
            "give the model a NumPy array from outside the traced function"
        ) from error


def _fits_integer_type(argument: np.ndarray | mx.array, dtype: mx.Dtype) -> bool:
    """A NumPy array goes by its values. An MLX array goes by its type, to avoid a wait."""
    given, wanted = dtype_name(argument.dtype), dtype_name(dtype)
    if given == wanted or "int" not in given or "int" not in wanted:
        return False
    if np.can_cast(given, wanted):
        return True
    if isinstance(argument, mx.array):
        return False
    limits = np.iinfo(wanted)
    return limits.min <= int(argument.min(initial=0)) and int(argument.max(initial=0)) <= limits.max


def format_shape(shape: Sequence[int | str]) -> str:
    """A shape whose free sizes appear by name, such as ``(batch, 3, 224, 224)``."""
    return f"({', '.join(map(printable, shape))})"


def _check_shape(label: str, declared: Sequence[int | str] | None, shape: Sequence[int]) -> None:
    if declared is None or _fits(declared, shape):
        return
    message = (
        f"{label} has shape {format_shape(shape)}, but the model takes {format_shape(declared)}"
    )
    if len(shape) == len(declared) >= 2:
        if _fits(declared[1:2], shape[1:2]):
            message += ": free_sizes=True (--free-sizes) allows other sizes where the graph does"
        elif _fits(declared[1:2], shape[-1:]):
            message += ": ONNX models take channels first"
    raise ValueError(message)


def _fits(declared: Sequence[int | str], shape: Sequence[int]) -> bool:
    return len(declared) == len(shape) and all(
        isinstance(wanted, str) or wanted == size
        for wanted, size in zip(declared, shape, strict=True)
    )
