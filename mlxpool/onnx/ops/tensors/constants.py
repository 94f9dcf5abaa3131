"""Ops whose results the host always knows."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from ...graph.converter import builtin
from ...graph.dtypes import is_floating
from ...graph.values import Value, integers

_VALUE_TYPES = {
    "value": None,
    **dict.fromkeys(("value_float", "value_floats"), np.float32),
    **dict.fromkeys(("value_int", "value_ints"), np.int64),
}


def _check_constant(attributes: Mapping[str, Any]) -> Iterator[str]:
    for name in attributes.keys() - _VALUE_TYPES.keys():
        yield f"attribute {name!r} is not supported"
    if len(attributes) != 1:
        yield f"it must have exactly one value attribute, and has {len(attributes)}"


@builtin("Constant", folds=True, check=_check_constant)
def constant(**attributes: Any) -> np.ndarray:
    [(name, value)] = attributes.items()
    return np.asarray(value, _VALUE_TYPES[name])


@builtin("ConstantOfShape", folds=True, host_inputs=["shape"])
def constant_of_shape(shape: np.ndarray, *, value: np.ndarray | None = None) -> np.ndarray:
    fill = np.float32(0) if value is None else value.reshape(())
    return np.broadcast_to(fill, integers(shape))


@builtin("Shape", layout="own", folds=True)
def shape(x: Value, *, start: int = 0, end: int | None = None) -> np.ndarray:
    return np.array(x.shape[start:end], np.int64)


@builtin("Size", layout="own", folds=True)
def size(x: Value) -> np.ndarray:
    return np.array(math.prod(x.shape), np.int64)


@builtin(
    "Range",
    folds=True,
    host_inputs=["start", "limit", "delta"],
    choices={"stash_type": [TensorProto.FLOAT]},
)
def arange(
    start: np.ndarray, limit: np.ndarray, delta: np.ndarray, *, stash_type: int = TensorProto.FLOAT
) -> np.ndarray:
    first, last, step = start.item(), limit.item(), delta.item()
    if step == 0:
        raise ValueError("delta must not be 0")
    if not is_floating(start.dtype):
        return np.arange(first, last, step, dtype=start.dtype)
    count = max(math.ceil((last - first) / step), 0)
    return (first + step * np.arange(count)).astype(start.dtype)
