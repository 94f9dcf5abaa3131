"""What every layer shares: options that are checked when set, and shown when printed."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Generic, Literal, overload

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module  # to strict mypy, mlx.nn.Module is Any
from typing_extensions import TypeVar

from mlxpool.core import arguments
from mlxpool.core.arguments import Indexed

Checks = dict[str, Callable[[Any], object]]
# A layer's `return_indices`, from which a type checker tells what a call returns.
Indices = TypeVar("Indices", Literal[False], Literal[True], bool, default=Literal[False])


def _option_checks(rank: int) -> Checks:
    flags = ("ceil_mode", "count_include_pad", "keepdims", "return_indices")
    return {
        "kernel_size": partial(arguments.sizes, "kernel_size", rank=rank),
        "stride": partial(arguments.strides, kernel=(1,) * rank),
        "dilation": partial(arguments.sizes, "dilation", rank=rank),
        "padding": partial(arguments.padding, rank=rank),
        "output_size": partial(arguments.output_size, rank=rank),
        "divisor_override": arguments.divisor_override,
        "norm_type": arguments.norm_type,
        "pad_mode": arguments.pad_mode,
        "ties": arguments.splits_ties,
        "layout": arguments.channels_last,
        **{name: partial(arguments.flag, name) for name in flags},
    }


def _frozen(value: Any) -> Any:
    """Returns `value` with tuples for sequences and Python scalars for NumPy's."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple | range) else value


class Layer(Module):
    """Holds the options of a pooling function as attributes, and calls it with them."""

    _function: ClassVar[Callable[..., Any]]
    _rank: ClassVar[int] = 0  # 0 where the input decides
    _defaults: ClassVar[dict[str, Any]]  # every option, in the constructor's order

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # The parameters of a user's subclass are not options of the function.
        if cls.__module__.startswith("mlxpool.") and "__init__" in vars(cls):
            _, *parameters = inspect.signature(cls.__init__).parameters.values()
            options = [each for each in parameters if each.kind != each.VAR_POSITIONAL]
            cls._defaults = {option.name: option.default for option in options}
            # A layer that was pickled before an option existed finds its default here.
            for option in options:
                if option.default is not option.empty:
                    setattr(cls, option.name, option.default)

    def __init__(self, /, **given: Any) -> None:
        """A subclass passes its constructor's `locals()`, among which are the options."""
        super().__init__()
        for name in self._defaults:
            setattr(self, name, given[name])

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._defaults:
            super().__setattr__(name, value)
            return
        self._checks()[name](value)
        # Module would file a tuple among the layer's children and state.
        vars(self)[name] = _frozen(value)

    def _pool(self, *arrays: Any, **more: Any) -> Any:
        return type(self)._function(*arrays, **more, **self._options())

    def _checks(self) -> Checks:
        return _option_checks(self._rank)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._defaults}

    def _extra_repr(self) -> str:
        shown = {name: repr(value) for name, value in self._options().items()}
        return ", ".join(
            f"{name}={text}" for name, text in shown.items() if text != repr(self._defaults[name])
        )


class UnaryLayer(Layer):
    def __call__(self, x: mx.array) -> mx.array:
        return self._pool(x)


class IndexingLayer(Layer, Generic[Indices]):
    @overload
    def __call__(self: "IndexingLayer[Literal[False]]", x: mx.array) -> mx.array: ...
    @overload
    def __call__(self: "IndexingLayer[Literal[True]]", x: mx.array) -> Indexed: ...
    @overload
    def __call__(self: "IndexingLayer[bool]", x: mx.array) -> mx.array | Indexed: ...
    def __call__(self, x: mx.array) -> mx.array | Indexed:
        return self._pool(x)


def layers_of(module: str) -> list[str]:
    """The names of the public classes that a module defines."""
    classes = inspect.getmembers(sys.modules[module], inspect.isclass)
    return [name for name, kind in classes if kind.__module__ == module and name[0] != "_"]
