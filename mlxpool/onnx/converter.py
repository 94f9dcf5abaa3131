"""The registry of ONNX ops, and how a node's inputs and attributes reach an op's function."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar

import mlx.core as mx
import numpy as np

from mlxpool.core.dtypes import to_numpy

from .dtypes import to_mlx
from .values import ChannelsLast, Value, in_channels_last, in_onnx_order

OLDEST_OPSET = 9
NEWEST_OPSET = 29

# Keyword arguments that the importer supplies to a function that asks for them.
_CONTEXT = ("opset", "output_count", "channels_last")

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    """One ONNX op. Call it with the node's inputs and attributes to get a list of MLX arrays.

    Inputs and outputs are in ONNX's axis order, and attributes have ONNX's names and defaults::

        [y] = CONVERTERS["MaxPool"](x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
        y, indices = CONVERTERS["MaxPool"](x, kernel_shape=[2, 2], output_count=2)

    Attributes:
        op_type: The op's name.
        function: Takes inputs by position and attributes by name.
        layout: The axis order that `function` works in. ``"onnx"``: ONNX's. ``"first_input"``:
            whichever its first input is stored in. ``"broadcast"``: one order for all inputs,
            channels-last if any is. ``"channels_last"``: always that.
        host_inputs: Inputs that decide a shape. They arrive as NumPy arrays.
        host_if_known: Inputs that arrive as NumPy arrays when the host knows them.
        folds: Whether `function` also works on NumPy arrays, for shape arithmetic.
        max_outputs: How many outputs a node may ask for; None for any number.
        choices: The implemented values of attributes and constant inputs that select a mode.
        check: Yields what else is wrong with a node's attributes.
    """

    op_type: str
    function: Callable[..., Any]
    layout: Literal["onnx", "first_input", "broadcast", "channels_last"] = "onnx"
    host_inputs: Collection[str] = ()
    host_if_known: Collection[str] = ()
    folds: bool = False
    max_outputs: int | None = None
    choices: Mapping[str, Collection[Any]] = field(default_factory=dict)
    check: Callable[[Mapping[str, Any]], Iterable[str]] | None = None

    def __call__(
        self, *inputs: Any, opset: int = NEWEST_OPSET, output_count: int = 1, **attributes: Any
    ) -> list[mx.array]:
        attributes = {name: decode_text(value) for name, value in attributes.items()}
        values = [
            to_numpy(value) if index in self.host_slots and isinstance(value, mx.array) else value
            for index, value in enumerate(inputs)
        ]
        problems = list(self.problems(values, attributes, output_count))
        if problems:
            raise ValueError(f"{self.op_type}: {'; '.join(problems)}")
        outputs = self.apply(values, attributes, opset, output_count)
        return [in_onnx_order(_on_device(output)) for output in outputs]

    @cached_property
    def host_slots(self) -> frozenset[int]:
        """The positions of `host_inputs`."""
        return frozenset(map(self._input_names.index, self.host_inputs))

    def problems(
        self, inputs: Sequence[Any], attributes: Mapping[str, Any], output_count: int
    ) -> Iterator[str]:
        """Why a node cannot be converted. An input is None if absent, NumPy if constant."""
        kinds = {parameter.kind for parameter in self._parameters.values()}
        named_inputs = zip(self._input_names, inputs, strict=False)
        given = {name: value for name, value in named_inputs if value is not None}
        if len(inputs) > len(self._input_names) and inspect.Parameter.VAR_POSITIONAL not in kinds:
            yield f"it has {len(inputs)} inputs, and at most {len(self._input_names)} are supported"
        if self.max_outputs is not None and output_count > self.max_outputs:
            yield f"it has {output_count} outputs, and at most {self.max_outputs} are supported"
        for name in attributes:
            accepted = name in self._parameters or inspect.Parameter.VAR_KEYWORD in kinds
            if not accepted or name in _CONTEXT or name in given:
                yield f"attribute {name!r} is not supported"
        for name in self._required:
            if name not in given and name not in attributes:
                yield f"{name!r} is missing"
        modes = dict(attributes)
        for name in given.keys() & self.choices.keys():
            if isinstance(given[name], np.ndarray) and given[name].size == 1:
                modes[name] = given[name].item()
            else:
                yield f"{name!r} must be a constant"
        for name, value in modes.items():
            if name in self.choices and value not in self.choices[name]:
                supported = ", ".join(map(repr, self.choices[name]))
                yield f"{name}={value!r} is not supported (only {supported})"
        if self.check is not None:
            yield from self.check(attributes)

    def apply(
        self,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, Any],
        opset: int,
        output_count: int,
    ) -> list[Value]:
        """Run a checked node, on the host if it can be, and keep channels last if they are."""
        operands = {
            index: value
            for index, value in enumerate(inputs)
            if value is not None and index not in self.host_slots
        }
        if not (self.folds and all(isinstance(x, np.ndarray) for x in operands.values())):
            operands = {
                index: value if index in self._host_if_known_slots else _on_device(value)
                for index, value in operands.items()
            }
        moved, ndim = self._channels_last_operands(operands)
        arguments = list(inputs)
        for index, value in operands.items():
            arguments[index] = (
                in_channels_last(value, ndim) if index in moved else in_onnx_order(value)
            )
        context = zip(_CONTEXT, (opset, output_count, bool(moved)), strict=True)
        wanted = {name: value for name, value in context if name in self._parameters}
        with np.errstate(all="ignore"):
            result = self.function(*arguments, **attributes, **wanted)

        outputs: list[Value] = []
        for output in result if isinstance(result, list | tuple) else [result]:
            if not isinstance(output, mx.array):
                outputs.append(np.asarray(output))
            else:
                # An op that drops axes returns what is left in ONNX's order.
                outputs.append(ChannelsLast(output) if moved and output.ndim == ndim else output)
        if len(outputs) < output_count:
            raise ValueError(f"the node has {output_count} outputs and got {len(outputs)}")
        return outputs

    def _channels_last_operands(self, operands: Mapping[int, Value]) -> tuple[Collection[int], int]:
        """Which operands the function gets channels-last, and with how many axes."""
        if self.layout == "channels_last":
            ndim = operands[0].ndim
            return [index for index, x in operands.items() if x.ndim == ndim >= 3], ndim
        if self.layout == "first_input" and isinstance(operands[0], ChannelsLast):
            return [0], operands[0].ndim
        if self.layout == "broadcast":
            ndim = max(x.ndim for x in operands.values())
            if any(isinstance(x, ChannelsLast) and x.ndim == ndim for x in operands.values()):
                return operands.keys(), ndim
        return [], 0

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return dict(inspect.signature(self.function).parameters)

    @cached_property
    def _input_names(self) -> list[str]:
        return [
            name
            for name, parameter in self._parameters.items()
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        ]

    @cached_property
    def _required(self) -> list[str]:
        return [
            name
            for name, parameter in self._parameters.items()
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and name not in _CONTEXT
        ]

    @cached_property
    def _host_if_known_slots(self) -> frozenset[int]:
        return frozenset(map(self._input_names.index, self.host_if_known))


CONVERTERS: dict[str, Converter] = {}


def register(op_type: str, **options: Any) -> Callable[[Function], Function]:
    """Return a decorator that adds a function to `CONVERTERS`, or replaces the one there.

    The function takes the node's inputs by position, as MLX arrays in ONNX's axis order, and its
    attributes by name. It returns one array or a list. A node with an attribute that the function
    does not name is refused. It may also ask for the keywords `opset` and `output_count`::

        @mlxpool.onnx.register("Elu", layout="broadcast")
        def elu(x, *, alpha=1.0):
            return mlx.nn.elu(x, alpha)

    Args:
        op_type: The op's name, as ``"domain.Name"`` outside the default domain.
        **options: Further fields of `Converter`.
    """
    if not isinstance(op_type, str):
        raise TypeError(f"op_type must be a string, as in @register('Elu'); got {op_type!r}")

    def add(function: Function) -> Function:
        CONVERTERS[op_type] = Converter(op_type, function, **options)
        return function

    return add


def builtin(op_type: str, *, max_outputs: int | None = 1, **options: Any) -> Callable[..., Any]:
    """`register` for the ops of this package, most of which have one output."""
    return register(op_type, max_outputs=max_outputs, **options)


def decode_text(value: Any) -> Any:
    """Turn the bytes of a string attribute into text, and leave any other value alone."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _on_device(value: Value) -> Value:
    return to_mlx(value) if isinstance(value, np.ndarray) else value
