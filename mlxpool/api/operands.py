"""Checks for the arrays and options of the pools that are not plain windows."""

import math
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import mlx.core as mx
import numpy as np

from mlxpool.core import limits
from mlxpool.core.errors import BadType, BadValue
from mlxpool.core.windows.geometry import Shape

Integers = mx.array | np.ndarray | Sequence[int] | Sequence[Sequence[int]]
Weights = mx.array | np.ndarray | Sequence[Any]

LARGEST_FLOAT = 1e38


def array(name: str, value: Any) -> mx.array:
    if not isinstance(value, mx.array):
        raise BadType(
            f"{name} must be an mx.array, but is a {type(value).__name__}; use mx.array()"
        )
    return value


def floating(name: str, value: Any) -> mx.array:
    if not mx.issubdtype(array(name, value).dtype, mx.floating):
        raise BadType(
            f"{name} must have a floating-point type, but is {value.dtype}; "
            f"use {name}.astype(mx.float32)"
        )
    return value


def within_limits(what: str, shape: Shape, *counts: int) -> None:
    """`counts` are products of axes that a kernel sees as one."""
    if max(*shape, *counts, 0) > limits.MAX_AXIS or math.prod(shape) > limits.MAX_ELEMENTS:
        raise BadValue(
            f"{what} shape {shape}, beyond the limits of {limits.MAX_AXIS:,} planes or cells to an "
            f"axis and {limits.MAX_ELEMENTS:,} elements; pool it in parts"
        )


def number(name: str, value: Any, lowest: float, highest: float = LARGEST_FLOAT) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise BadType(f"{name} must be a number, but got {value!r}")
    given: Any = value
    if not lowest <= given <= highest:
        raise BadValue(f"{name} must be from {lowest:g} to {highest:g}, but got {value!r}")
    return float(given)


class Later:
    """Stands in a trace for a list of integers, which is checked and converted at each call."""

    def converted(self, convert: Callable[[Any], mx.array]) -> mx.array:
        raise NotImplementedError


def positions(
    name: str, value: Integers, highest: int, stream: Any, rising: bool = False
) -> mx.array:
    """One axis of int32. Values on the host are checked; those of an mx.array are only clipped."""
    if issubclass(later := type(value), Later):
        convert = partial(positions, name, highest=highest, stream=None, rising=rising)
        return later.converted(cast(Later, value), convert)
    if not isinstance(value, mx.array):
        value = mx.array(_checked_on_host(name, value, highest, rising).astype(np.int32))
    if not mx.issubdtype(value.dtype, mx.integer):
        raise BadType(f"{name} must have an integer type, but is {value.dtype}")
    if value.ndim != 1:
        raise BadValue(f"{name} must have one axis, but has shape {value.shape}")
    if value.dtype.size >= 4 and value.dtype != mx.int32:
        value = mx.clip(value, 0, highest, stream=stream)
    return value.astype(mx.int32, stream=stream)


def labels(name: str, value: Integers, count: int, stream: Any) -> mx.array:
    """As int32. Any number that is not from 0 to `count - 1` stays so."""
    if issubclass(later := type(value), Later):
        return later.converted(cast(Later, value), partial(labels, name, count=count, stream=None))
    if not isinstance(value, mx.array):
        given = _numbers(list(value) if isinstance(value, range) else value)
        if given is None or (given.size and given.dtype.kind not in "iu"):
            raise BadType(f"{name} must be an array of integers, but got {value!r:.80}")
        return mx.array(np.clip(given.astype(np.int64), -1, count).astype(np.int32))
    if not mx.issubdtype(value.dtype, mx.integer):
        raise BadType(f"{name} must have an integer type, but is {value.dtype}")
    if value.dtype.size > 4:
        value = mx.clip(value.astype(mx.int64, stream=stream), -1, count, stream=stream)
    return value.astype(mx.int32, stream=stream)


def weights(name: str, value: Weights, floats: mx.Dtype) -> mx.array:
    """Values on the host are checked, and become `floats` unless they are booleans."""
    if isinstance(value, mx.array):
        if value.dtype == mx.complex64:
            raise BadType(f"{name} must be real, but is {value.dtype}")
        return value
    given = _numbers(value)
    if given is None or given.dtype.kind not in "biuf":
        raise BadType(f"{name} must be an array of real numbers, but got {value!r:.80}")
    if len(wrong := given[~(given >= 0)]):
        raise BadValue(
            f"{name} must hold weights of 0 or more, with 0 on the padding, but holds {wrong[0]}; "
            f"for an additive attention mask, pass {name} == 0"
        )
    return mx.array(given) if given.dtype == bool else mx.array(given.astype(np.float64), floats)


def _numbers(value: Any) -> np.ndarray | None:
    """None unless it is a NumPy array, or lists of equal length that need nothing evaluated."""
    if not isinstance(value, list | tuple):
        return (
            np.asarray(value) if isinstance(value, np.ndarray | np.generic | float | int) else None
        )
    if {*map(type, value)} <= {bool, int, float}:
        return np.asarray(value)
    rows = [row for row in map(_numbers, value) if row is not None]
    even = len(rows) == len(value) and len({row.shape for row in rows}) == 1
    return np.stack(rows) if even else None


def _checked_on_host(name: str, value: Any, highest: int, rising: bool) -> np.ndarray:
    flat = isinstance(value, (list, tuple, range)) and all(np.ndim(each) == 0 for each in value)
    given = np.asarray(value) if flat or isinstance(value, np.ndarray) else None
    if given is None or given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise BadType(f"{name} must be integers along one axis, but got {value!r:.80}")
    if len(outside := given[(given < 0) | (given > highest)]):
        raise BadValue(f"{name} must be from 0 to {highest:,}, but holds {outside[0]}")
    if rising and len(falls := np.flatnonzero(given[1:] < given[:-1])):
        raise BadValue(f"{name} must not fall, but {given[falls[0] + 1]} follows {given[falls[0]]}")
    return given
