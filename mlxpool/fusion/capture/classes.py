"""Copies of classes, whose methods see copied globals, and whose instances fill in when read."""

import sys
from abc import ABCMeta
from collections import OrderedDict
from collections.abc import Iterator
from types import GetSetDescriptorType, MemberDescriptorType, SimpleNamespace
from typing import Any, Generic

import mlx.nn

from mlxpool.fusion.capture import trust
from mlxpool.fusion.capture.guards import MISSING
from mlxpool.fusion.capture.reading import Overlay
from mlxpool.fusion.capture.stand_ins import fetched

_LAYOUTS = (object, SimpleNamespace, dict, OrderedDict, list, tuple, set, frozenset)
_AT_CREATION = ("__module__", "__doc__", "__slots__", "__orig_bases__")
# What Python keeps there for itself, and the hooks that would register a copy.
_LEFT_OUT = ("__abstractmethods__", "__init_subclass__", "__subclasshook__", "_abc_impl")
COPYING_NOTES = "__slotnames__"


def can_copy(kind: type) -> bool:
    is_plain = type(kind) in (type, ABCMeta) and "__del__" not in vars(kind)
    return is_plain and trust.is_python_class(kind)


def layout_of(kind: type) -> type | None:
    """The built-in type that holds an instance's contents, if it can be copied."""
    built_in = (x for x in kind.__mro__ if not can_copy(x) and x is not Generic)
    layout = next(built_in)
    return layout if layout in _LAYOUTS else None


def slots_of(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in filter(can_copy, reversed(kind.__mro__))
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    }


def fetches_on_demand(kind: type) -> bool:
    """Whether its copy can be given the `__getattribute__` that does so."""
    bases = [*filter(can_copy, kind.__mro__)]
    return bool(bases) and not any("__getattribute__" in vars(base) for base in bases)


def members_of(kind: type) -> Iterator[tuple[str, Any]]:
    """Those that `blank` leaves to be filled in."""
    for name, member in vars(kind).items():
        is_storage = type(member) in (GetSetDescriptorType, MemberDescriptorType)
        is_empty = issubclass(type(member), Overlay) and member.beneath is MISSING
        if not (is_storage or is_empty or name in (*_AT_CREATION, *_LEFT_OUT, COPYING_NOTES)):
            yield name, member


def blank(kind: type, bases: tuple[type, ...]) -> type:
    namespace = {name: vars(kind)[name] for name in _AT_CREATION if name in vars(kind)}
    if fetches_on_demand(kind):
        namespace["__getattribute__"] = _attribute
    if kind is mlx.nn.Module:
        bases = (_Items,)
    namespace["__qualname__"] = kind.__qualname__
    watch = sys.gettrace()
    sys.settrace(None)  # Generic's hook runs here, and is no part of the traced function
    try:
        copy: Any = type(kind)(kind.__name__, bases, namespace)
    finally:
        sys.settrace(watch)
    copy.__abstractmethods__ = getattr(kind, "__abstractmethods__", frozenset())
    return copy


def _attribute(self: Any, name: str) -> Any:
    value = object.__getattribute__(self, name)
    if name == "__dict__":
        _fetch_all(value)
    return fetched(value)


def _fetch_all(entries: dict[Any, Any]) -> None:
    for key, value in list(dict.items(entries)):
        dict.__setitem__(entries, key, fetched(value))


class _Items(dict[Any, Any]):
    """A module's parameters and children, of which a call may need few."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        return fetched(super().__getitem__(key))

    def get(self, key: Any, default: Any = None) -> Any:
        return fetched(super().get(key, default))

    def __iter__(self) -> Iterator[Any]:
        # With this defined, `dict(module)` goes through __getitem__.
        return super().__iter__()

    def items(self) -> Any:
        _fetch_all(self)
        return super().items()

    def values(self) -> Any:
        _fetch_all(self)
        return super().values()
