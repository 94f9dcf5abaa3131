"""Takes arguments or results apart, and puts them together again around other leaves."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

_COMPARED = {type(None), type(NotImplemented), type(...), bool, int, str, bytes, range, mx.Dtype}
# Their text tells -0.0 from 0.0, and makes a NaN, or a stream, equal to itself.
_SPELLED = {float, complex, mx.Device, mx.DeviceType, mx.Stream, mx.DtypeCategory}


class NotATree(Exception):
    """Its argument is the value that cannot be taken apart."""


def constant_key(value: Any) -> tuple[type, Any] | None:
    """A key that only equal values share, or None if `value` might change or hold an array."""
    kind = type(value)
    if kind in _COMPARED or issubclass(kind, np.dtype) or is_plain_enum(kind):
        return kind, value
    if kind in _SPELLED or issubclass(kind, np.number | np.bool_):
        return kind, repr(value)
    if kind is tuple and all(keys := tuple(map(constant_key, value))):
        return kind, keys
    return None


def is_plain_enum(kind: type) -> bool:
    """Whether its members are constants. A trace ends if one of its own methods runs."""
    return issubclass(kind, enum.Enum) and all(constant_key(each._value_) for each in kind)


@dataclass(frozen=True)
class _Constant:
    key: tuple[type, Any]
    value: Any = field(compare=False)


class _Branch(NamedTuple):
    kind: type
    parts: tuple["Tree", ...]


Tree = int | _Constant | _Branch  # an int is the position of a leaf


def describe(
    value: Any,
    position_of: Callable[[Any], int | None],
    original: Callable[[type], type | None] = lambda kind: None,
) -> Tree:
    """`position_of` knows the leaves. `original` knows the classes, besides the built-in ones."""
    mutable: set[int] = set()

    def branch(kind: type, parts: Any) -> _Branch:
        return _Branch(kind, tuple(map(visit, parts)))

    def visit(value: Any) -> Tree:
        kind = type(value)
        if key := constant_key(value):
            return _Constant(key, value)
        if (position := position_of(value)) is not None:
            return position
        real = original(kind)
        if kind is tuple or (real and isinstance(value, tuple) and not kind.__dictoffset__):
            return branch(real or tuple, value)
        # Built twice, it would no longer be one object.
        if id(value) not in mutable:
            mutable.add(id(value))
            if kind is list or kind is dict:
                return branch(kind, value.items() if kind is dict else value)
            if kind is SimpleNamespace or (real and has_only_attributes(real)):
                return branch(real or kind, vars(value).items())
        raise NotATree(value)

    return visit(value)


def has_only_attributes(kind: type) -> bool:
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return kind.__new__ is object.__new__ and bool(kind.__dictoffset__) and not has_slots


def with_arrays(value: Any) -> tuple[Tree, list[mx.array]]:
    """A tree whose leaves are its arrays, and those."""
    arrays: list[mx.array] = []

    def position_of(leaf: Any) -> int | None:
        if type(leaf) is not mx.array:
            return None
        arrays.append(leaf)
        return len(arrays) - 1

    return describe(value, position_of), arrays


def build(tree: Tree, leaves: Sequence[Any]) -> Any:
    if isinstance(tree, int):
        return leaves[tree]
    if isinstance(tree, _Constant):
        return tree.value
    kind, parts = tree.kind, [build(part, leaves) for part in tree.parts]
    if kind is list or kind is dict:
        return kind(parts)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts)
    instance: Any = kind.__new__(kind)  # type: ignore[call-overload]
    vars(instance).update(parts)
    return instance


def renumbered(tree: Tree, positions: Sequence[int]) -> Tree:
    if isinstance(tree, _Branch):
        return _Branch(tree.kind, tuple(renumbered(part, positions) for part in tree.parts))
    return positions[tree] if isinstance(tree, int) else tree
