"""Where each pooling node of a model would run, found without evaluating anything."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
import onnx

from mlxpool import Explanation
from mlxpool.api.explanation import recording

from .dtypes import MLX_DTYPES, NUMPY_DTYPES
from .execution import run_node
from .graph import Graph, Input, Node
from .inputs import bind_inputs
from .model import load
from .ops.pooling import POOLING_OPS
from .parsing import parse_graph, parse_input
from .placement import place
from .support import find_problems
from .values import ChannelsLast, Value

EXAMPLE_IMAGE_SIZE = 224


@dataclass(frozen=True)
class PoolReport:
    """One pooling node. The fields after `node` are None where its input shape is unknown."""

    node: Node
    input_shape: tuple[int, ...] | None = None
    output_shape: tuple[int, ...] | None = None
    channels_last: bool | None = None
    explanation: Explanation | None = None


@dataclass(frozen=True)
class ModelReport:
    """A model's pooling nodes at the given input shapes, and what keeps it from loading."""

    graph: Graph
    input_shapes: dict[str, tuple[int, ...]]
    pools: list[PoolReport]
    problems: list[str]


def inspect_model(model: onnx.ModelProto, shapes: Mapping[str, Sequence[int]]) -> ModelReport:
    """Report on a model. An input that is not in `shapes` gets its `example_shape`."""
    graph = parse_graph(model)
    examples = {value.name: example_shape(value) for value in graph.inputs}
    bound = bind_inputs(graph.inputs, (), {**examples, **shapes})
    input_shapes = {x.name: tuple(shape) for x, shape in bound.items()}
    problems = find_problems(model, graph)
    if problems or place(graph).on_host.intersection(input_shapes):
        pools = _pools_one_by_one(model, graph, input_shapes)
    else:
        pools = _pools_of_a_call(model, graph, input_shapes)
    return ModelReport(graph, input_shapes, pools, problems)


def example_shape(declared: Input) -> tuple[int, ...]:
    """The declared shape, with a free batch size as 1 and any other free size as a usual one."""
    return tuple(
        size if isinstance(size, int) else EXAMPLE_IMAGE_SIZE if axis else 1
        for axis, size in enumerate(declared.shape or ())
    )


def example_input(declared: Input, seed: int = 0) -> np.ndarray:
    """Repeatable random numbers from 0 to 1, in the input's type and `example_shape`."""
    values = np.random.default_rng(seed).random(example_shape(declared))
    return np.asarray(values).astype(NUMPY_DTYPES[declared.element_type])


def _run_and_report(node: Node, values: Mapping[str, Value]) -> tuple[dict[str, Value], PoolReport]:
    with recording() as log:
        outputs = run_node(node, values)
    x, y = values[node.inputs[0]], next(iter(outputs.values()))
    channels_last = isinstance(y, ChannelsLast)
    return outputs, PoolReport(node, x.shape, y.shape, channels_last, next(iter(log), None))


def _pools_of_a_call(
    model: onnx.ModelProto, graph: Graph, shapes: Mapping[str, tuple[int, ...]]
) -> list[PoolReport]:
    reports = []

    def watch(node: Node, values: Mapping[str, Value]) -> dict[str, Value]:
        if node.op_type not in POOLING_OPS:
            return run_node(node, values)
        outputs, report = _run_and_report(node, values)
        reports.append(report)
        return outputs

    zeros = {x.name: mx.zeros(shapes[x.name], MLX_DTYPES[x.element_type]) for x in graph.inputs}
    load(model).run_with(watch, **zeros)
    return reports


def _pools_one_by_one(
    model: onnx.ModelProto, graph: Graph, shapes: Mapping[str, tuple[int, ...]]
) -> list[PoolReport]:
    """For a model that cannot be called: each pool alone and channels-first, as under `hook`."""
    values: dict[str, Value] = {**_inferred_placeholders(model, shapes), **graph.constants}
    reports = []
    for node in graph.nodes:
        if node.op_type in POOLING_OPS:
            report = PoolReport(node)
            if _can_run(node, values):
                report = _run_and_report(node, values)[1]
            reports.append(report)
    return reports


def _can_run(node: Node, values: Mapping[str, Value]) -> bool:
    inputs = [values.get(name) for name in node.inputs]
    known = all(
        isinstance(value, np.ndarray) if index in node.converter.host_slots else value is not None
        for index, value in enumerate(inputs)
    )
    return known and not any(node.converter.problems(inputs, node.attributes, len(node.outputs)))


def _inferred_placeholders(
    model: onnx.ModelProto, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, mx.array]:
    """Zeros for every tensor whose type and shape ONNX's shape inference can tell."""
    sized = onnx.ModelProto()
    sized.CopyFrom(model)
    for value in sized.graph.input:
        if value.name in shapes and value.type.HasField("tensor_type"):
            element_type = value.type.tensor_type.elem_type
            value.type.CopyFrom(
                onnx.helper.make_tensor_type_proto(element_type, shapes[value.name])
            )
    try:
        graph = onnx.shape_inference.infer_shapes(sized, data_prop=True).graph
    except onnx.shape_inference.InferenceError:
        graph = sized.graph
    return {
        value.name: mx.zeros(example_shape(value), MLX_DTYPES[value.element_type])
        for value in map(parse_input, [*graph.input, *graph.value_info, *graph.output])
        if value.element_type in MLX_DTYPES and value.shape == example_shape(value)
    }
