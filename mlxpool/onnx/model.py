"""An ONNX graph as an `mlx.nn.Module`."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxpool.runtime import backends

from .converter import Converter
from .dtypes import is_floating, to_mlx
from .execution import run_node
from .graph import Graph, Input, Node, parse_graph
from .inputs import bind_inputs, checked_input
from .placement import host_input_names, needed_on_host
from .reading import ModelSource, read_model, with_free_sizes
from .rewrites import simplify
from .support import UnsupportedModelError, find_problems
from .values import ChannelsLast, Value, in_onnx_order

NodeRunner = Callable[[Node, Converter, dict[str, Value]], dict[str, Value]]


def load(model: ModelSource, *, free_sizes: bool = False) -> "Model":
    """Import an ONNX model as an `mlx.nn.Module`.

    Args:
        model: The path of an ``.onnx`` file, or an `onnx.ModelProto`, which is left unchanged.
        free_sizes: Accept any batch and spatial sizes, even where the file declares fixed ones.

    Raises:
        UnsupportedModelError: Lists every op, attribute, mode and type that is not implemented.
        FileNotFoundError: The model file or one of its weight files is missing.
        ValueError: A file is damaged, or a weight file lies outside the model's folder.
    """
    proto = read_model(model)
    if free_sizes:
        proto = with_free_sizes(proto)
    graph = parse_graph(proto)
    problems = find_problems(proto, graph)
    if problems:
        raise UnsupportedModelError(problems)
    simplify(graph)
    return Model(graph)


@dataclass(frozen=True)
class _Parameter:
    """Where the module keeps one of the graph's tensors, and the type it had in the file."""

    group: str
    key: str
    channels_last: bool
    dtype: mx.Dtype


@dataclass(frozen=True)
class _Program:
    """All but the parameters, in one object so that `mlx.nn.Module` does not take it for state."""

    inputs: list[Input]
    host_inputs: set[str]
    outputs: list[str]
    steps: list[tuple[Node, Converter]]
    constants: dict[str, np.ndarray]
    parameters: dict[str, _Parameter]

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Program":
        # Nothing here changes after loading, so copies of a model share it.
        return self


class Model(nn.Module):
    """An imported graph; see `load`. Call it with its inputs to get the list of its outputs.

    Inputs go by position or by name, as MLX or NumPy arrays. Inputs and outputs have ONNX's axis
    order. The call is lazy, and works under `mx.compile` and `mlx.nn.value_and_grad`.

    Attributes:
        weights: The trainable parameters. Convolution weights are stored channels-last.
        statistics: The frozen means and variances of batch norms that were not folded.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.weights: dict[str, mx.array] = {}
        self.statistics: dict[str, mx.array] = {}
        on_host = needed_on_host(graph)
        filters = _inputs_of(graph, ("Conv", "ConvTranspose"), slice(1, 2))
        statistics = _inputs_of(graph, ("BatchNormalization",), slice(3, 5))
        constants, parameters = {}, {}
        for name, value in graph.constants.items():
            # Scalars are a formula's own numbers, such as the 6 of ReLU6, and must not be trained.
            if name in on_host or value.ndim == 0 or not is_floating(value.dtype):
                constants[name] = value
                continue
            group = "statistics" if name in statistics else "weights"
            key = _parameter_key(name, self[group])
            channels_last = name in filters and value.ndim >= 3
            self[group][key] = to_mlx(np.moveaxis(value, 1, -1) if channels_last else value)
            parameters[name] = _Parameter(group, key, channels_last, self[group][key].dtype)
        if backends.on_gpu() and backends.gpu_name() == "cuda":
            # An array made on the host stays in managed memory, which kernels read more slowly.
            mx.eval(self.apply(lambda weight: weight * 1).parameters())
        steps = [(node, node.converter) for node in graph.nodes]
        self._program = _Program(
            graph.inputs, host_input_names(graph), graph.outputs, steps, constants, parameters
        )
        self.freeze(keys="statistics", recurse=False)

    @property
    def declared_inputs(self) -> list[Input]:
        """Each input's name, ONNX element type and shape."""
        return list(self._program.inputs)

    @property
    def input_names(self) -> list[str]:
        """The names of the inputs, in the order the call takes them."""
        return [value.name for value in self._program.inputs]

    @property
    def output_names(self) -> list[str]:
        """The names of the outputs, in the order the call returns them."""
        return list(self._program.outputs)

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> list[mx.array]:
        return self.run_with(run_node, *inputs, **named_inputs)

    def checked_inputs(self, /, *inputs: Any, **named_inputs: Any) -> dict[str, Value]:
        """A call's inputs by name: NumPy arrays where they decide a shape, otherwise MLX arrays."""
        program, casts = self._program, self._casts()
        arguments = bind_inputs(program.inputs, inputs, named_inputs)
        return {
            x.name: checked_input(x, arguments[x.name], x.name in program.host_inputs, casts)
            for x in program.inputs
        }

    def run_with(self, runner: NodeRunner, /, *inputs: Any, **named_inputs: Any) -> list[mx.array]:
        """Call the model with `runner` in charge of each node, to watch the nodes as they run."""
        program, casts = self._program, self._casts()
        values: dict[str, Value] = dict(program.constants)
        for name, parameter in program.parameters.items():
            array = self[parameter.group][parameter.key]
            values[name] = ChannelsLast(array) if parameter.channels_last else array
        for name, value in self.checked_inputs(*inputs, **named_inputs).items():
            values[name] = _recast(value, casts)
        for node, converter in program.steps:
            for name, output in runner(node, converter, values).items():
                values[name] = _recast(output, casts)
        outputs = (in_onnx_order(values[name]) for name in program.outputs)
        return [to_mlx(output) if isinstance(output, np.ndarray) else output for output in outputs]

    def unfreeze(self, *args: Any, **kwargs: Any) -> "Model":
        """Unfreeze parameters as any module does, except for the batch norm statistics."""
        super().unfreeze(*args, **kwargs)
        self.freeze(keys="statistics", recurse=False)
        return self

    def _casts(self) -> dict[mx.Dtype, mx.Dtype]:
        """The type that `set_dtype` has put in place of each type of the file."""
        parameters = self._program.parameters.values()
        pairs = ((entry.dtype, self[entry.group][entry.key].dtype) for entry in parameters)
        return {original: current for original, current in pairs if current != original}

    def _extra_repr(self) -> str:
        nodes = len(self._program.steps)
        return f"inputs={self.input_names}, outputs={self.output_names}, nodes={nodes}"


def _inputs_of(graph: Graph, op_types: Collection[str], positions: slice) -> set[str]:
    nodes = (node for node in graph.nodes if node.op_type in op_types)
    return {name for node in nodes for name in node.inputs[positions]}


def _parameter_key(name: str, taken: Collection[str]) -> str:
    """MLX reads a dot as nesting, a number as a list index and a leading underscore as private."""
    key = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    if not key[:1].isalpha():
        key = f"w{key}"
    while key in taken:
        key += "_"
    return key


def _recast(value: Value, casts: dict[mx.Dtype, mx.Dtype]) -> Value:
    """After `set_dtype`, keep activations in the type of the weights."""
    if not casts or isinstance(value, np.ndarray) or value.dtype not in casts:
        return value
    if isinstance(value, ChannelsLast):
        return ChannelsLast(value.stored.astype(casts[value.dtype]))
    return value.astype(casts[value.dtype])
