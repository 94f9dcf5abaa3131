"""The registry of ONNX ops, and how a node's inputs and attributes reach an op's function."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal, TypeVar

import mlx.core as mx
import numpy as np

from .values import ChannelsLast, Value, in_channels_last, in_onnx_order, on_device, on_host

OLDEST_OPSET = 1
NEWEST_OPSET = 29
# No machine holds more, and MLX ends the process when it cannot allocate an array.
_MOST_IN_A_RESULT = 2**37

# Keyword arguments that the importer supplies to a function that asks for them. A node may have an
# attribute of such a name only if the converter lists its choices.
_CONTEXT = ("opset", "output_count", "channels_last")

Function = TypeVar("Function", bound=Callable[..., Any])


def fields_only(value: Any) -> dict[str, Any]:
    """A dataclass's `__getstate__`, so that a pickle holds nothing that was only cached."""
    return {each.name: getattr(value, each.name) for each in fields(value)}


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
            channels-last if any is. ``"channels_last"``: always that. ``"own"``, for
            built-in ops: values come and go in whichever form the importer holds them.
        host_inputs: Inputs that decide a shape. They arrive as NumPy arrays, which means
            waiting for the device if they follow from tensor data.
        host_if_known: Inputs that arrive as NumPy arrays when the host knows them.
        folds: Whether `function` also works on NumPy arrays, for shape arithmetic.
        max_outputs: How many outputs a node may ask for; None for any number.
        choices: The implemented values of attributes and constant inputs that select a mode.
        check: Yields what else is wrong with a node's attributes.
    """

    op_type: str
    function: Callable[..., Any]
    layout: Literal["onnx", "first_input", "broadcast", "channels_last", "own"] = "onnx"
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
        values = self._fetched(inputs)
        problems = list(self.problems(values, attributes, output_count))
        if problems:
            raise ValueError(f"{self.op_type}: {'; '.join(problems)}")
        outputs = self.apply(values, attributes, opset, output_count)
        return [in_onnx_order(on_device(output)) for output in outputs]

    __getstate__ = fields_only

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Many built-in functions are closures, which pickle cannot name.
        if self.is_builtin:
            return Converter.builtin, (self.op_type,)
        return super().__reduce_ex__(protocol)

    @classmethod
    def builtin(cls, op_type: str) -> "Converter":
        """This package's own converter of an op, whatever has been registered in its place."""
        return BUILTINS[op_type]

    @property
    def is_builtin(self) -> bool:
        return BUILTINS.get(self.op_type) is self

    @property
    def is_missing(self) -> bool:
        """Whether this only stands in for an op that has no converter."""
        return self.function is _missing

    @cached_property
    def host_slots(self) -> frozenset[int]:
        """The positions of `host_inputs`."""
        return frozenset(map(self._input_names.index, self.host_inputs))

    def problems(
        self, inputs: Sequence[Any], attributes: Mapping[str, Any], output_count: int
    ) -> Iterator[str]:
        """Why a node cannot be converted. An input is None if absent, NumPy if constant."""
        if self.is_missing:
            yield "this op is not supported"
            return
        kinds = {parameter.kind for parameter in self._parameters.values()}
        named_inputs = zip(self._input_names, inputs, strict=False)
        given = {name: value for name, value in named_inputs if value is not None}
        if len(inputs) > len(self._input_names) and inspect.Parameter.VAR_POSITIONAL not in kinds:
            yield f"it has {len(inputs)} inputs, and at most {len(self._input_names)} are supported"
        if self.max_outputs is not None and output_count > self.max_outputs:
            yield f"it has {output_count} outputs, and at most {self.max_outputs} are supported"
        for name in attributes:
            accepted = name in self._parameters or inspect.Parameter.VAR_KEYWORD in kinds
            if not accepted or name in given or (name in _CONTEXT and name not in self.choices):
                yield f"attribute {name!r} is not supported"
        for name, x in self._parameters.items():
            is_named = x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
            if is_named and name not in (*self.defaults, *_CONTEXT, *given, *attributes):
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
        arguments = self._fetched(inputs)
        ndim = None if self.layout == "own" else self._arrange(arguments)
        context = zip(_CONTEXT, (opset, output_count, ndim is not None), strict=True)
        wanted = {name: value for name, value in context if name in self._parameters}
        with np.errstate(all="ignore"):
            result = self.function(*arguments, **{**wanted, **attributes})

        outputs: list[Value] = []
        for output in result if isinstance(result, list | tuple) else [result]:
            if (size := getattr(output, "size", 0)) > _MOST_IN_A_RESULT:
                raise ValueError(f"its result of {size:,} values is too large for any memory")
            if isinstance(output, mx.array):
                # An op that drops axes returns what is left in ONNX's order.
                outputs.append(ChannelsLast(output) if output.ndim == ndim else output)
            else:
                outputs.append(np.asarray(output) if np.isscalar(output) else output)
        if len(outputs) < output_count:
            raise ValueError(f"the node has {output_count} outputs and got {len(outputs)}")
        return outputs

    def _fetched(self, inputs: Sequence[Any]) -> list[Any]:
        return [on_host(x) if slot in self.host_slots else x for slot, x in enumerate(inputs)]

    def _arrange(self, arguments: list[Any]) -> int | None:
        """Put the operands in the function's layout. Returns their rank if it is channels-last."""
        operands = {
            index: value
            for index, value in enumerate(arguments)
            if value is not None and index not in self.host_slots
        }
        if not (self.folds and all(isinstance(x, np.ndarray) for x in operands.values())):
            stay = list(map(self._input_names.index, self.host_if_known))
            operands = {n: x if n in stay else on_device(x) for n, x in operands.items()}
        moved, ndim = self._channels_last_operands(operands)
        for index, value in operands.items():
            arguments[index] = (
                in_channels_last(value, ndim) if index in moved else in_onnx_order(value)
            )
        return ndim if moved else None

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
        return [name for name, x in self._parameters.items() if x.kind < x.VAR_POSITIONAL]

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {name: x.default for name, x in self._parameters.items() if x.default is not x.empty}


CONVERTERS: dict[str, Converter] = {}

# This package's own ops, whatever users register, and the internal ones that rewrites introduce.
BUILTINS: dict[str, Converter] = {}


def converter_for(op_type: str) -> Converter:
    """The converter of an op in a file, or a stand-in that refuses every node."""
    return CONVERTERS.get(op_type) or Converter(op_type, _missing)


def register(op_type: str, **options: Any) -> Callable[[Function], Function]:
    """Return a decorator that adds a function to `CONVERTERS`, or replaces the one there.

    The function takes the node's inputs by position, as MLX arrays in ONNX's axis order, and its
    attributes by name. It returns one array or a list. A node with an attribute that the function
    does not name is refused. It may also ask for the keywords `opset` and `output_count`::

        @mlxpool.onnx.register("com.example.Snake", layout="broadcast")
        def snake(x, *, alpha=1.0):
            return x + mx.sin(alpha * x) ** 2 / alpha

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


def builtin(op_type: str, internal: bool = False, **options: Any) -> Callable[[Function], Function]:
    """`register` for the ops of this package. No file can ask for an `internal` one."""

    def add(function: Function) -> Function:
        BUILTINS[op_type] = Converter(op_type, function, **{"max_outputs": 1, **options})
        if not internal:
            CONVERTERS[op_type] = BUILTINS[op_type]
        return function

    return add


def attributes_of(other: Callable[..., Any]) -> Callable[[Function], Function]:
    """For a function that hands its `**attributes` on: only those that `other` takes are valid."""

    def declare(function: Any) -> Any:
        own, theirs = (inspect.signature(x).parameters.values() for x in (function, other))
        shared = [x for x in theirs if x.kind == x.KEYWORD_ONLY]
        function.__signature__ = inspect.Signature([*list(own)[:-1], *shared])
        return function

    return declare


def decode_text(value: Any) -> Any:
    """Turn the bytes in a string attribute into text, and leave any other value alone."""
    if isinstance(value, list):
        return list(map(decode_text, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _missing(*inputs: Any, **attributes: Any) -> None:
    raise ValueError("this op is not supported")
