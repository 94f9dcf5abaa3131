"""Fuses an `mlx.nn.Module` in place, so that its parameters keep their names and identity."""

import functools
from typing import Any

import mlx.nn

from mlxpool.fusion.function import Fused


def fuse_module(module: mlx.nn.Module) -> None:
    if not isinstance(type(module).__call__, Fused):
        module.__class__ = _fused_class(type(module))


@functools.cache
def _fused_class(original: Any) -> type:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original.__call__(self, *args, **kwargs)

    members = {"__module__": __name__, "__call__": Fused(call), "__reduce_ex__": _reduce}
    return type(original.__name__, (original,), members)


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    """Serves `pickle` and `copy`, which cannot name the class."""
    return _blank, (type(module).__base__,), dict(vars(module)), None, iter(module.items())


def _blank(original: type) -> Any:
    return dict.__new__(_fused_class(original))
