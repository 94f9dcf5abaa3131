"""How a trace reads each kind of object, and a guard after it. None runs the user's code."""

import gc
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from types import FunctionType, MethodType, ModuleType
from typing import Any

import mlx.core as mx

from mlxpool.api import origins
from mlxpool.fusion.capture.guards import MISSING
from mlxpool.fusion.refusals import UNFUSED
from mlxpool.runtime.reliance import relies_on


class Transparent:
    """A wrapper that a trace leaves out, as it does `mx.compile`."""

    __wrapped__: Callable[..., Any]


class Overlay:
    """A member of a class that a trace looks through, to what was there before it, if anything."""

    beneath: Any


def binds(function: Any) -> bool:
    """Whether a class that holds `function` passes it the instance."""
    inner = function.__wrapped__ if isinstance(function, Transparent) else function
    is_bound = isinstance(inner, MethodType | partial | staticmethod)
    return hasattr(type(inner), "__get__") and not is_bound


def itself(namespace: dict[str, Any]) -> dict[str, Any]:
    return namespace


def attributes(instance: Any) -> dict[str, Any]:
    return object.__getattribute__(instance, "__dict__")


def set_attribute(instance: Any, name: str, value: Any) -> None:
    attributes(instance)[name] = value


def items(module: dict[Any, Any]) -> dict[Any, Any]:
    return dict(dict.items(module))


def length(layout: Any, container: Any) -> int:
    return layout.__len__(container) if hasattr(layout, "__len__") else 0


def in_order(layout: Any, container: Any) -> dict[Any, Any]:
    if issubclass(layout, dict):
        return dict(layout.items(container))
    return dict(enumerate(layout.__iter__(container)))


def contents(container: Any, layout: Any) -> Iterable[Any]:
    if not (count := layout.__len__(container)):
        return (0,)
    if issubclass(layout, dict):
        return count, *chain.from_iterable(layout.items(container))
    return count, *layout.__iter__(container)


def fields(owner: Any, names: Iterable[str]) -> Iterable[Any]:
    return [object.__getattribute__(owner, name) for name in names]


def namespace(module: ModuleType, _: None) -> Iterable[Any]:
    return (module.__dict__,)


def slots(owner: Any, descriptors: Iterable[Any]) -> Iterable[Any]:
    for descriptor in descriptors:
        try:
            yield descriptor.__get__(owner)
        except (AttributeError, ValueError):  # an empty cell raises ValueError
            yield MISSING


def bases(kind: type, _: None) -> Iterable[Any]:
    return len(kind.__bases__), *kind.__bases__


def function_parts(f: FunctionType, _: None) -> Iterable[Any]:
    own = f.__code__, f.__globals__, f.__defaults__, f.__kwdefaults__, f.__dict__ or None
    return own + (f.__closure__ or ())


def integers(values: list[Any], _: None) -> Iterable[Any]:
    return len(values), {*map(type, values)} == {int}


def origin(indices: mx.array, _: None) -> Iterable[Any]:
    return (origins.origin(indices),)


def referents(owner: Any, _: None) -> Iterable[Any]:
    return gc.get_referents(owner)


def wrapped(wrapper: Any, _: None) -> Iterable[Any]:
    """The function within."""
    if isinstance(wrapper, Transparent):
        return (wrapper.__wrapped__,)
    _, *held = gc.get_referents(wrapper)
    if type(wrapper) is mx.custom_function:
        return held[:1]
    # mx.compile holds its `inputs` and `outputs` too. The axes of mx.vmap are never None.
    return (held[2] if len(held) == 3 and held[0] is None else MISSING,)


@relies_on("the garbage collector showing what MLX's transforms wrap", UNFUSED)
def wrappers_show_their_functions() -> bool:
    wrappers = mx.compile(wrapped), mx.custom_function(wrapped), mx.vmap(wrapped)
    return [[*wrapped(each, None)] for each in wrappers] == [[wrapped], [wrapped], [MISSING]]
