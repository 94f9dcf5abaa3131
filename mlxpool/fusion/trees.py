"""Takes a call's arguments or results apart, and puts them together again."""

import enum
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

_COMPARED = (
    type(None),
    type(NotImplemented),
    int,
    str,
    bytes,
    range,
    PurePath,
    enum.Enum,
    mx.Dtype,
    np.dtype,
)
# Their text tells -0.0 from 0.0, and makes a NaN, or a stream, equal to itself.
_SPELLED = (float, complex, np.generic, type(...), mx.Device, mx.Stream, mx.DtypeCategory)
_ARRAY, _OTHER = "array", "other"
_NO_KEYWORDS = dict, (list, ())


def immutable(value: Any) -> tuple[type, Any] | None:
    """A key that only equal values share, or None if `value` might change or hold an array."""
    if isinstance(value, _COMPARED):
        return type(value), value
    if isinstance(value, _SPELLED):
        return type(value), repr(value)
    return None


class Tree(NamedTuple):
    structure: Any  # containers, and the values of immutable leaves
    arrays: list[Any]
    others: list[Any]  # every leaf that is not an array
    objects: list[Any]  # those of `others` that are not immutable

    def holding(self, arrays: Sequence[mx.array]) -> Any:
        """A copy of the tree with other arrays in it."""
        if self.structure is _ARRAY:
            return arrays[0]
        return _build(self.structure, iter(arrays), iter(self.others))


def flatten(value: Any) -> Tree:
    leaves: tuple[list[Any], ...] = [], [], []
    return Tree(_describe(value, *leaves), *leaves)


def flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    """`flatten((args, kwargs))`, quickly where all but the first argument are arrays."""
    if kwargs or not {*map(type, args[1:])} <= {mx.array}:
        return flatten((args, kwargs))
    leaves: tuple[list[Any], ...] = [], [], []
    first = (_describe(args[0], *leaves),) if args else ()
    leaves[0].extend(args[1:])
    return Tree((tuple, ((tuple, first + (_ARRAY,) * (len(args) - 1)), _NO_KEYWORDS)), *leaves)


def _describe(value: Any, arrays: list[Any], others: list[Any], objects: list[Any]) -> Any:
    kind = type(value)
    if kind is mx.array:
        arrays.append(value)
        return _ARRAY
    if kind is dict:
        return dict, _describe(list(value.items()), arrays, others, objects)
    if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return kind, tuple([_describe(item, arrays, others, objects) for item in value])
    others.append(value)
    if (key := immutable(value)) is None:
        objects.append(value)
    return _OTHER, key


def _build(structure: Any, arrays: Iterator[mx.array], others: Iterator[Any]) -> Any:
    if structure is _ARRAY:
        return next(arrays)
    kind, contents = structure
    if kind is _OTHER:
        return next(others)
    if kind is dict:
        return dict(_build(contents, arrays, others))
    return getattr(kind, "_make", kind)([_build(item, arrays, others) for item in contents])
