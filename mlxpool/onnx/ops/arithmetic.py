"""Elementwise arithmetic. It runs in NumPy on shapes and constants, and in MLX on the rest."""

from collections.abc import Iterator, Mapping
from functools import partial, reduce
from typing import Any

import mlx.core as mx
import numpy as np

from ..converter import builtin
from ..dtypes import MLX_DTYPES, NUMPY_DTYPES, is_floating, onnx_type_name
from ..values import Tensor, library_of

elementwise = partial(builtin, layout="broadcast", folds=True)


@elementwise("Add")
def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


@elementwise("Sub")
def subtract(a: Tensor, b: Tensor) -> Tensor:
    return a - b


@elementwise("Mul")
def multiply(a: Tensor, b: Tensor) -> Tensor:
    return a * b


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


@elementwise("Neg")
def negate(x: Tensor) -> Tensor:
    return -x


@elementwise("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return library_of(x).reciprocal(x)


@elementwise("Sqrt")
def sqrt(x: Tensor) -> Tensor:
    return library_of(x).sqrt(x)


@elementwise("Exp")
def exp(x: Tensor) -> Tensor:
    return library_of(x).exp(x)


@elementwise("Floor")
def floor(x: Tensor) -> Tensor:
    return library_of(x).floor(x)


@elementwise("Ceil")
def ceil(x: Tensor) -> Tensor:
    return library_of(x).ceil(x)


@elementwise("Sum")
def total(first: Tensor, *others: Tensor) -> Tensor:
    return reduce(library_of(first).add, others, first)


@elementwise("Max")
def maximum(first: Tensor, *others: Tensor) -> Tensor:
    return reduce(library_of(first).maximum, others, first)


@elementwise("Min")
def minimum(first: Tensor, *others: Tensor) -> Tensor:
    return reduce(library_of(first).minimum, others, first)


@elementwise("Equal")
def equal(a: Tensor, b: Tensor) -> Tensor:
    return a == b


@elementwise("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return library_of(x).where(condition, x, y)


@elementwise("Identity")
def identity(x: Tensor) -> Tensor:
    return x


def _check_cast(attributes: Mapping[str, Any]) -> Iterator[str]:
    if "to" in attributes and attributes["to"] not in MLX_DTYPES:
        yield f"type {onnx_type_name(attributes['to'])} is not supported"


@elementwise("Cast", check=_check_cast)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> mx.array | np.ndarray:
    """`saturate` and `round_mode` apply only to 8-bit floats, which are refused."""
    return x.astype(MLX_DTYPES[to] if isinstance(x, mx.array) else NUMPY_DTYPES[to])
