"""Elementwise arithmetic. It runs in NumPy on shapes and constants, and in MLX on the rest."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from typing import Any

import mlx.core as mx
import numpy as np

from ...graph.converter import builtin
from ...graph.dtypes import MLX_DTYPES, NUMPY_DTYPES, is_floating, onnx_type_name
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


def _unary(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: getattr(library_of(x), name)(x)


def _binary(name: str) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: getattr(library_of(a), name)(a, b)


def _variadic(name: str) -> Callable[..., Tensor]:
    return lambda first, *others: reduce(_binary(name), others, first)


# The ops that are one function, which has the same name in NumPy and in MLX.
_FUNCTIONS: dict[Callable[[str], Callable[..., Tensor]], dict[str, str]] = {
    _unary: {
        "Abs": "abs",
        "Acos": "arccos",
        "Acosh": "arccosh",
        "Asin": "arcsin",
        "Asinh": "arcsinh",
        "Atan": "arctan",
        "Atanh": "arctanh",
        "Ceil": "ceil",
        "Cos": "cos",
        "Cosh": "cosh",
        "Exp": "exp",
        "Expm1": "expm1",
        "Floor": "floor",
        "IsNaN": "isnan",
        "Log": "log",
        "Log1p": "log1p",
        "Neg": "negative",
        "Not": "logical_not",
        "Reciprocal": "reciprocal",
        "Round": "round",
        "Sign": "sign",
        "Sin": "sin",
        "Sinh": "sinh",
        "Sqrt": "sqrt",
        "Tan": "tan",
    },
    _binary: {
        "Add": "add",
        "And": "logical_and",
        "BitwiseAnd": "bitwise_and",
        "BitwiseOr": "bitwise_or",
        "BitwiseXor": "bitwise_xor",
        "Equal": "equal",
        "Greater": "greater",
        "GreaterOrEqual": "greater_equal",
        "Less": "less",
        "LessOrEqual": "less_equal",
        "Mul": "multiply",
        "Or": "logical_or",
        "Sub": "subtract",
        "Xor": "not_equal",
    },
    _variadic: {"Max": "maximum", "Min": "minimum", "Sum": "add"},
}
for _wrap, _names in _FUNCTIONS.items():
    for _op_type, _name in _names.items():
        elementwise(_op_type)(_wrap(_name))


@elementwise("Mean")
def mean(first: Tensor, *others: Tensor) -> Tensor:
    return (reduce(_binary("add"), others, first) / (1 + len(others))).astype(first.dtype)


@elementwise("BitwiseNot")
def bitwise_not(x: Tensor) -> Tensor:
    return ~x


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


def _check_cast(attributes: Mapping[str, Any]) -> Iterator[str]:
    if "to" in attributes and attributes["to"] not in MLX_DTYPES:
        yield f"type {onnx_type_name(attributes['to'])} is not supported"


@elementwise("Cast", check=_check_cast)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> mx.array | np.ndarray:
    """`saturate` and `round_mode` apply only to 8-bit floats, which are refused."""
    return x.astype(MLX_DTYPES[to] if isinstance(x, mx.array) else NUMPY_DTYPES[to])


@builtin("CastLike", layout="first_input", folds=True)
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.astype(like.dtype)
