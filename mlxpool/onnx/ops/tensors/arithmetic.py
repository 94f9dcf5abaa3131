"""Elementwise arithmetic. It runs in NumPy on shapes and constants, and in MLX on the rest."""

from collections.abc import Callable
from functools import partial, reduce

import mlx.core as mx
import numpy as np

from ...graph.converter import builtin
from ...graph.dtypes import MLX_DTYPES, NUMPY_DTYPES, check_types, is_floating
from ...graph.values import Tensor, Value, library_of

elementwise = partial(builtin, layout="broadcast", folds=True)


@elementwise("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    if is_floating(a.dtype):
        return a / b
    # ONNX rounds an integer quotient toward zero, so the remainder must have the sign of `a`.
    quotient = a // b
    remainder = a - quotient * b
    return quotient + ((remainder != 0) & ((remainder < 0) != (a < 0))).astype(a.dtype)


@elementwise("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    if is_floating(base.dtype) == is_floating(exponent.dtype):
        return (base ** exponent.astype(base.dtype)).astype(base.dtype)
    return (base**exponent).astype(base.dtype)


@elementwise("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    """With `fmod` the result has the sign of `a`, and otherwise that of `b`."""
    if not fmod:
        return a % b
    if not is_floating(a.dtype):
        return a - divide(a, b) * b
    size = abs(a) % abs(b)
    return library_of(a).where(a < 0, -size, size)


def unary(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: getattr(library_of(x), name)(x)


def _binary(name: str) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: getattr(library_of(a), name)(a, b)


def _variadic(name: str) -> Callable[..., Tensor]:
    return lambda first, *others: reduce(_binary(name), others, first)


# These ops are one function, which NumPy and MLX both name as ONNX does, but in lower case.
_UNARY = ("Abs", "Ceil", "Floor", "IsNaN", "Reciprocal", "Round", "Sign", "Sqrt")
_EXPONENTIAL = ("Exp", "Expm1", "Log", "Log1p", "Cos", "Cosh", "Sin", "Sinh", "Tan")
for _name in (*_UNARY, *_EXPONENTIAL):
    elementwise(_name)(unary(_name.lower()))
for _name in ("Add", "Equal", "Greater", "Less"):
    elementwise(_name)(_binary(_name.lower()))

for _name in ("cos", "cosh", "sin", "sinh", "tan", "tanh"):
    elementwise(f"A{_name}")(unary(f"arc{_name}"))
for _name in ("And", "Or", "Xor"):
    elementwise(f"Bitwise{_name}")(_binary(f"bitwise_{_name.lower()}"))
elementwise("BitwiseNot")(lambda x: ~x)
elementwise("Neg")(unary("negative"))
elementwise("Not")(unary("logical_not"))
elementwise("And")(_binary("logical_and"))
elementwise("Or")(_binary("logical_or"))
elementwise("Xor")(_binary("not_equal"))
elementwise("GreaterOrEqual")(_binary("greater_equal"))
elementwise("LessOrEqual")(_binary("less_equal"))
elementwise("Mul")(_binary("multiply"))
elementwise("Sub")(_binary("subtract"))
elementwise("Max")(_variadic("maximum"))
elementwise("Min")(_variadic("minimum"))
elementwise("Sum")(_variadic("add"))


@elementwise("Mean")
def mean(first: Tensor, *others: Tensor) -> Tensor:
    return (reduce(_binary("add"), others, first) / (1 + len(others))).astype(first.dtype)


@elementwise("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return library_of(x).isinf(x) & library_of(x).where(
        x < 0, bool(detect_negative), bool(detect_positive)
    )


@elementwise("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return library_of(x).where(condition, x, y)


@builtin("Identity", layout="own", folds=True)
def identity(x: Value) -> Value:
    return x


@elementwise("Cast", check=check_types("to"))
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> mx.array | np.ndarray:
    """`saturate` and `round_mode` apply only to 8-bit floats, which are refused."""
    return x.astype(MLX_DTYPES[to] if isinstance(x, mx.array) else NUMPY_DTYPES[to])


@builtin("CastLike", layout="first_input", folds=True)
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.astype(like.dtype)
