"""Finds how a module calls its children, without changing it."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import mlx.core as mx
import mlx.nn

from mlxpool.fusion import models
from mlxpool.fusion.capture.calls import drawing_from, random_key
from mlxpool.fusion.capture.trees import has_only_attributes
from mlxpool.fusion.refusals import LIBRARIES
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
        models.call_unmarked(module, *args, **kwargs)


def _announce_children(module: mlx.nn.Module, visit: Visit) -> None:
    def call(child: mlx.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if visit(child, args, kwargs):
            _announce_children(child, visit)
        return models.call_unmarked(child, *args, **kwargs)

    for child in models.fusable_children(module):
        models.mark(child, __call__=call)


def _duplicate(value: Any, known: dict[int, Any]) -> Any:
    """Of modules, arrays, containers and the user's plain objects, such as a cache."""
    kind: Any = type(value)
    if id(value) in known:
        return known[id(value)]
    if kind is tuple:
        return tuple(_duplicate(item, known) for item in value)
    is_theirs = kind.__module__.partition(".")[0] not in LIBRARIES and has_only_attributes(kind)
    if not (kind in (dict, list) or is_theirs or isinstance(value, mlx.nn.Module)):
        return copy.copy(value) if kind is mx.array else value
    twin = known[id(value)] = (dict if isinstance(value, dict) else kind).__new__(kind)
    if kind is list:
        twin += [_duplicate(item, known) for item in value]
    elif isinstance(value, dict):
        dict.update(twin, {key: _duplicate(item, known) for key, item in dict.items(value)})
    if kind not in (dict, list):
        vars(twin).update(_duplicate(vars(value), known))
    return twin
