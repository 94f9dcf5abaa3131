"""Fuses an `mlx.nn.Module` in place, so that it keeps its class, attributes and identity.

Python looks `__call__` up on the class. So the class gets an overlay, which serves the instances
that are marked here and leaves every other as it was.
"""

import inspect
import pkgutil
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any

import mlx.nn

from mlxpool.api import patching
from mlxpool.fusion.capture.guards import MISSING
from mlxpool.fusion.capture.reading import Overlay
from mlxpool.fusion.fused import Fused
from mlxpool.fusion.refusals import Refusal

Method = Callable[..., Any]
# By the identity of a module, for as long as it lives: the methods that it has in place of its own.
_marks: dict[int, tuple[dict[str, Method], weakref.ref[Any]]] = {}


class _Marked(Overlay):
    def __init__(self, kind: type, name: str) -> None:
        self._kind, self._name, self.beneath = kind, name, vars(kind).get(name, MISSING)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if type(instance) is self._kind and (method := _methods(instance).get(self._name)):
            return MethodType(method, instance)
        if self.beneath is MISSING:
            return getattr(super(self._kind, owner if instance is None else instance), self._name)
        bind = getattr(type(self.beneath), "__get__", None)
        return bind(self.beneath, instance, owner) if bind else self.beneath


def _methods(module: Any) -> dict[str, Method]:
    return _marks.get(id(module), ({},))[0]


def mark(module: mlx.nn.Module, **methods: Method) -> None:
    kind = type(module)
    for name in methods:
        if not isinstance(vars(kind).get(name), _Marked):
            setattr(kind, name, _Marked(kind, name))
    _marks[id(module)] = methods, weakref.ref(module, partial(_marks.pop, id(module)))


def call_unmarked(module: mlx.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module.__class__.__call__(module, *args, **kwargs)


class FusedCall(Fused):
    """One module's `__call__`. Where the whole cannot be fused, its children are."""

    def __init__(self, kind: type) -> None:
        super().__init__(patching.replacement_for(kind.__call__) or call_unmarked)
        self.__name__, self.__qualname__ = "__call__", kind.__qualname__
        self.__signature__ = inspect.signature(kind.__call__)
        self._has_rerouted = False

    def _refused(self, refusal: Refusal, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for child in fusable_children(args[0]):
            fuse_module(child)
        return super()._refused(refusal, args, kwargs)

    def _put_off(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The layers that `patch` would take over still get their kernels."""
        for layer in () if self._has_rerouted else patching.modules_in(args[0]):
            if not _methods(layer) and (call := _rerouted(layer)):
                mark(layer, __call__=call)
        self._has_rerouted = True
        return super()._put_off(args, kwargs)


def _rerouted(layer: mlx.nn.Module) -> Method | None:
    return patching.replacement_for(type(layer).__call__)


def fuse_module(module: mlx.nn.Module) -> None:
    if not isinstance(getattr(module.__call__, "__func__", None), Fused):
        mark(module, __call__=FusedCall(type(module)), __reduce_ex__=_reduce)


def unfuse_module(module: mlx.nn.Module) -> None:
    for each in patching.modules_in(module):
        _marks.pop(id(each), None)


def fusable_children(module: mlx.nn.Module) -> Iterator[mlx.nn.Module]:
    """Those that may gain from it. A layer such as a convolution has no neighbours of its own."""
    for child in patching.modules_in(dict.values(module), inside_modules=False):
        is_layer = type(child).__module__.startswith(("mlx.", "mlxpool.api.", "mlxpool.nn"))
        holds_modules = any(True for _ in patching.modules_in(dict.values(child)))
        if not callable(child):
            yield from fusable_children(child)
        elif not is_layer or holds_modules or _rerouted(child):
            yield child


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    """The module's own answer to `pickle` and `copy`, with `fuse` around the blank it makes."""
    own = partial(module.__class__.__reduce_ex__, module, max(protocol, 2))
    make, arguments, *rest = own()
    mark(blank := make(*arguments), __reduce_ex__=lambda *_: own()[:2])
    return pkgutil.resolve_name("mlxpool:fuse"), (blank,), *rest
