"""Reroute the pooling layers and `Upsample` of `mlx.nn` through mlxpool."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, ValuesView
from typing import Any, TypeVar, overload

import mlx.core as mx
import mlx.nn

from mlxpool.api import functional, upsampling
from mlxpool.core.errors import Declined
from mlxpool.runtime.reliance import Reliance, relies_on

__all__ = ["patch", "unpatch"]

_Model = TypeVar("_Model", bound=mlx.nn.Module)

_MARK = ", patched by mlxpool"


@relies_on("the private attributes of mlx.nn's pooling layers", "patch leaves them as they are")
def pooling_layers_show_their_windows() -> bool:
    window = {"_kernel_size": [3, 4], "_stride": [2, 1], "_padding": [(1, 1), (0, 0)]}
    kinds = [(mlx.nn.MaxPool2d, mx.max, -float("inf")), (mlx.nn.AvgPool2d, mx.mean, 0)]
    for kind, function, padding in kinds:
        layer = kind((3, 4), (2, 1), (1, 0))
        known = {*window, "_pooling_function", "_padding_value", "_axes", *vars(mlx.nn.Module())}
        if (
            any(list(getattr(layer, name)) != value for name, value in window.items())
            or (layer._pooling_function, layer._padding_value) != (function, padding)
            # An attribute that is new may be a setting that the patch would ignore.
            or {*layer, *vars(layer)} != known
        ):
            return False
    return True


class _Takeover:
    """MLX's methods for some classes that share them, and those that take their place."""

    def __init__(
        self,
        classes: tuple[Any, ...],
        compute: Callable[[Any, mx.array], mx.array | None],
        reliance: Reliance,
    ) -> None:
        mlx_call, mlx_repr = classes[0].__call__, classes[0]._extra_repr

        def computed(self: Any, x: mx.array) -> mx.array:
            """What mlxpool refuses, mlx.nn answers or refuses in its own way."""
            with contextlib.suppress(Declined):
                if isinstance(x, mx.array) and (result := compute(self, x)) is not None:
                    return result
            return mlx_call(self, x)

        def call(self: Any, x: mx.array) -> mx.array:
            return (computed if type(self).__call__ is call else mlx_call)(self, x)

        def shown(self: Any, unpatched: Callable[[Any], str] = mlx_repr) -> str:
            return unpatched(self).removesuffix(_MARK) + _MARK * (type(self).__call__ is call)

        self.classes, self.reliance = classes, reliance
        self.mlx_call, self.mlx_repr = mlx_call, mlx_repr
        self.computed, self.call, self.shown = computed, call, shown
        self.is_inherited = "__call__" not in vars(classes[0])


def _pooled(self: Any, x: mx.array) -> mx.array | None:
    rank = len(self._kernel_size)
    if rank > 3 or x.ndim != rank + 2:
        return None

    # mlx.nn pads only when some axis has leading padding.
    padded = any(before > 0 for before, _ in self._padding)
    window = tuple(self._kernel_size), tuple(self._stride), tuple(self._padding) if padded else 0
    if self._pooling_function is mx.max and self._padding_value == -math.inf:
        return getattr(functional, f"max_pool{rank}d")(x, *window, ties="split")
    if self._pooling_function is mx.mean and self._padding_value == 0:
        floats = x.astype(mx.float32) if mx.issubdtype(x.dtype, mx.integer) else x
        return getattr(functional, f"avg_pool{rank}d")(floats, *window)
    return None


_POOLS = tuple(getattr(mlx.nn, f"{op}Pool{rank}d") for op in ("Max", "Avg") for rank in (1, 2, 3))
_TAKEOVERS = (
    _Takeover(_POOLS, _pooled, pooling_layers_show_their_windows),
    _Takeover((mlx.nn.Upsample,), upsampling.upsampled, upsampling.upsampling_is_as_known),
)
_TAKEN = {kind: takeover for takeover in _TAKEOVERS for kind in takeover.classes}


@overload
def patch() -> None: ...
@overload
def patch(model: _Model) -> _Model: ...
def patch(model: mlx.nn.Module | None = None) -> mlx.nn.Module | None:
    """Make the max and average pools of `mlx.nn`, and its `Upsample`, compute with mlxpool.

    Outputs, gradients (ties are split), parameters and saved weights stay as they were, except
    that padding never wins a maximum. An input that mlxpool does not take, such as a complex
    array, still goes to `mlx.nn`. Subclasses that override `__call__` are left alone, and
    patching twice is harmless. Patch before the first call of a compiled function: `mx.compile`
    keeps the graph that it has traced.

    Args:
        model: Reroute the layers that this module holds, in place. Without it, reroute the
            classes themselves, which also reaches layers built inside a forward pass.

    Returns:
        `model`.
    """
    if model is None:
        for kind, takeover in _TAKEN.items():
            if kind.__call__ is takeover.mlx_call and takeover.reliance.holds():
                kind.__call__, kind._extra_repr = takeover.call, takeover.shown
        return None
    for layer in _layers_of_mlx(model):
        if not _is_rerouted(layer) and replacement_for(type(layer).__call__):
            # Changing the class, not the layer, keeps every reference to a shared layer valid.
            layer.__class__ = _rerouted_class(layer.__class__)
    return model


@overload
def unpatch() -> None: ...
@overload
def unpatch(model: _Model) -> _Model: ...
def unpatch(model: mlx.nn.Module | None = None) -> mlx.nn.Module | None:
    """Undo `patch(model)` and return `model`, or undo `patch()`. Neither undoes the other."""
    if model is None:
        for kind, takeover in _TAKEN.items():
            if kind.__call__ is takeover.call and takeover.is_inherited:
                del kind.__call__, kind._extra_repr
            elif kind.__call__ is takeover.call:
                kind.__call__, kind._extra_repr = takeover.mlx_call, takeover.mlx_repr
        return None
    for layer in _layers_of_mlx(model):
        if _is_rerouted(layer):
            layer.__class__ = layer._original_class
    return model


def _layers_of_mlx(model: mlx.nn.Module) -> Iterator[Any]:
    if not isinstance(model, mlx.nn.Module):
        raise TypeError(f"model must be an mlx.nn.Module, got {type(model).__name__}")
    return (module for module in modules_in(model) if isinstance(module, (*_TAKEN,)))


def modules_in(tree: Any, inside_modules: bool = True) -> Iterator[Any]:
    """Yield each module once. `Module.modules()` would miss those in tuples."""
    pending, seen = [tree], set()
    while pending:
        node = pending.pop()
        if id(node) in seen or not isinstance(node, dict | list | tuple | ValuesView):
            continue
        seen.add(id(node))
        if is_module := isinstance(node, mlx.nn.Module):
            yield node
        if inside_modules or not is_module:
            pending.extend(dict.values(node) if isinstance(node, dict) else node)


def replacement_for(function: Any) -> Callable[..., mx.array] | None:
    """For the `__call__` of a layer that `patch` takes over, one that always reroutes."""
    for each in _TAKEOVERS:
        if any(function is call for call in (each.mlx_call, each.call, each.computed)):
            return each.computed if each.reliance.holds() else None
    return None


def _is_rerouted(layer: Any) -> bool:
    return "_original_class" in vars(type(layer))


@functools.cache
def _rerouted_class(original: Any) -> type:
    takeover = next(_TAKEN[base] for base in original.__mro__ if base in _TAKEN)
    members = {
        "__module__": __name__,
        "__call__": takeover.call,
        "_extra_repr": lambda layer: takeover.shown(layer, original._extra_repr),
        "__reduce__": _reduce_layer,
        "__setstate__": _restore_layer,
        "_original_class": original,
    }
    return type(original.__name__, (original,), members)


def _reduce_layer(layer: Any) -> tuple[Any, ...]:
    """Serve `pickle` and `copy`, which can name neither the class nor an MLX function."""
    state = dict(vars(layer))
    name = getattr(state.get("_pooling_function"), "__name__", "")
    if hasattr(mx, name) and getattr(mx, name) is state["_pooling_function"]:
        state["_pooling_function"] = name
    return patch, (dict.__new__(layer._original_class),), state, None, iter(layer.items())


def _restore_layer(layer: Any, state: dict[str, Any]) -> None:
    if isinstance(name := state.get("_pooling_function"), str):
        state = {**state, "_pooling_function": getattr(mx, name)}
    inherited = super(_rerouted_class(layer._original_class), layer)
    getattr(inherited, "__setstate__", vars(layer).update)(state)
