"""Finds how a module calls its children, without changing it."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import mlx.core as mx
import mlx.nn

from mlxpool.fusion import models
from mlxpool.fusion.capture.calls import drawing_from, random_key
from mlxpool.runtime import backends
from mlxpool.runtime.plain import PLAIN

# Sees a child's call before it runs. It answers whether it wants that child's children too.
Visit = Callable[[mlx.nn.Module, tuple[Any, ...], dict[str, Any]], bool]


def visit_children(
    module: mlx.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], visit: Visit
) -> None:
    """Runs a copy of `module`, unfused, as far as it runs on this machine."""
    module, args, kwargs = _duplicate((module, args, kwargs), {})
    _announce_children(module, visit)
    with drawing_from(random_key()), backends.using(PLAIN), suppress(RuntimeError):
        module(*args, **kwargs)


def _announce_children(module: mlx.nn.Module, visit: Visit) -> None:
    for child in models.fusable_children(module):
        kind: Any = type(child)

        def call(self: Any, /, *args: Any, _kind: Any = kind, **kwargs: Any) -> Any:
            announcing = type(self)
            object.__setattr__(self, "__class__", _kind)
            if visit(self, args, kwargs):
                _announce_children(self, visit)
            result = self(*args, **kwargs)
            object.__setattr__(self, "__class__", announcing)
            return result

        if "_announces" not in vars(kind):
            members = {"__call__": call, "_announces": True}
            object.__setattr__(child, "__class__", type(kind.__name__, (kind,), members))


def _duplicate(value: Any, known: dict[int, Any]) -> Any:
    """Of modules, their containers and their arrays. Anything else is shared."""
    if id(value) in known:
        return known[id(value)]
    if isinstance(value, mlx.nn.Module):
        module = known[id(value)] = dict.__new__(type(value))
        vars(module).update(vars(value))
        dict.update(module, _duplicate(dict(value), known))
        return module
    if type(value) is dict:
        return {key: _duplicate(item, known) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_duplicate(item, known) for item in value)
    return copy.copy(value) if isinstance(value, mx.array) else value
