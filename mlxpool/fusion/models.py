"""Fuses an `mlx.nn.Module` in place, so that its parameters keep their names and identity."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import mlx.nn

from mlxpool.api import patching
from mlxpool.fusion.fused import Fused
from mlxpool.fusion.refusals import Refusal


class FusedCall(Fused):
    """A module's `__call__`. Where the whole cannot be fused, its children are."""

    _has_rerouted = False

    def _refused(self, refusal: Refusal, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for child in fusable_children(args[0]):
            fuse_module(child)
        return super()._refused(refusal, args, kwargs)

    def _put_off(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The layers that `patch` would take over still get their kernels."""
        if not self._has_rerouted:
            self._has_rerouted = True
            for layer in filter(patching.would_reroute, patching.modules_in(args[0])):
                layer.__class__ = _fused_class(layer.__class__, traced=False)
        return super()._put_off(args, kwargs)


def fuse_module(module: mlx.nn.Module) -> None:
    if not isinstance(type(module).__call__, Fused):
        object.__setattr__(module, "__class__", _fused_class(unfused_class(type(module))))


def unfuse_module(module: mlx.nn.Module) -> None:
    for each in patching.modules_in(module):
        object.__setattr__(each, "__class__", unfused_class(type(each)))


def unfused_class(kind: type) -> Any:
    return kind.__bases__[0] if kind.__module__ == __name__ else kind


def fusable_children(module: mlx.nn.Module) -> Iterator[mlx.nn.Module]:
    """Those that may gain from it. A layer such as a convolution has no neighbours of its own."""
    for child in patching.modules_in(dict.values(module), inside_modules=False):
        is_layer = type(child).__module__.startswith(("mlx.", "mlxpool.api.", "mlxpool.nn."))
        holds_modules = any(True for _ in patching.modules_in(dict.values(child)))
        if not callable(child):
            yield from fusable_children(child)
        elif not is_layer or holds_modules or patching.would_reroute(child):
            yield child


@functools.cache
def _fused_class(original: Any, traced: bool = True) -> type:
    rerouted = patching.replacement_for(original.__call__)

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (rerouted or original.__call__)(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        """The module's own answer to `pickle` and `copy`, which cannot name this class."""
        make, arguments, *rest = original.__reduce_ex__(self, max(protocol, 2))
        arguments = tuple(original if each is type(self) else each for each in arguments)
        return fused_module, (make, *arguments), *rest

    call.__name__, call.__qualname__ = "__call__", original.__qualname__
    members = {"__module__": __name__, "__reduce_ex__": reduce}
    members["__call__"] = FusedCall(call) if traced else call
    return type(original.__name__, (original,), members)


def fused_module(make: Callable[..., mlx.nn.Module], *arguments: Any) -> mlx.nn.Module:
    """Pickles name this function."""
    module = make(*arguments)
    fuse_module(module)
    return module
