"""Where a model would pool, wait for the GPU and train, found without evaluating anything."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np
import onnx

from mlxpool import Explanation, explain
from mlxpool.api.explanation import recording
from mlxpool.onnx.blueprint import Steps, build_blueprint
from mlxpool.onnx.graph.dtypes import MLX_DTYPES, NUMPY_DTYPES
from mlxpool.onnx.graph.nodes import Graph, Input, Node, walk
from mlxpool.onnx.graph.values import ChannelsLast, Value
from mlxpool.onnx.model import Model
from mlxpool.onnx.ops.spatial.pooling import POOLING_OPS
from mlxpool.onnx.ops.spatial.pytorch_pools import PYTORCH_POOLS
from mlxpool.onnx.passes.parameters import Parameter
from mlxpool.onnx.reading.parsing import parse_graph, parse_input
from mlxpool.onnx.reading.support import find_problems
from mlxpool.onnx.running.clusters import Cluster, as_arrays
from mlxpool.onnx.running.execution import Runner, run_node
from mlxpool.onnx.running.inputs import bind_inputs
from mlxpool.onnx.running.tracing import Shapes, Trace, placeholders, trace
from mlxpool.runtime import backends

EXAMPLE_IMAGE_SIZE = 224

_POOLS = (*POOLING_OPS, *PYTORCH_POOLS, "RoiAlign", "MaxRoiPool")


@dataclass(frozen=True)
class PoolReport:
    """One pooling node. The fields after `node` are None where its input shape is unknown."""

    node: Node
    input_shape: tuple[int, ...] | None = None
    output_shape: tuple[int, ...] | None = None
    channels_last: bool | None = None
    explanation: Explanation | None = None
    cluster: str = ""  # the nodes that share its kernel


@dataclass(frozen=True)
class ModelReport:
    """A model at the given input shapes, and what keeps it from loading.

    Attributes:
        syncs: The nodes that wait for the GPU, each with the tensor that it reads back.
        parameters: Those that the model would have; none if it cannot be loaded.
    """

    input_shapes: dict[str, tuple[int, ...]]
    pools: list[PoolReport]
    syncs: list[tuple[Node, str]]
    parameters: list[Parameter]
    problems: list[str]


def inspect_model(
    model: onnx.ModelProto,
    shapes: Mapping[str, Sequence[int]],
    free_sizes: bool = False,
    outputs: Sequence[str] | None = None,
) -> ModelReport:
    """Report on a model. An input that is not in `shapes` gets its `example_shape`."""
    graph = parse_graph(model, outputs)
    examples = {value.name: example_shape(value) for value in graph.inputs}
    bound = bind_inputs(graph.inputs, (), {**examples, **shapes})
    input_shapes = {x.name: tuple(shape) for x, shape in bound.items()}
    if problems := find_problems(model, graph):
        pools = _pools_one_by_one(model, graph, input_shapes)
        return ModelReport(input_shapes, pools, [], [], problems)
    loaded = Model(*build_blueprint(graph, free_sizes))
    parameters = list(loaded.held_parameters().values())
    pools = _pools_of_a_call(loaded, input_shapes)
    return ModelReport(input_shapes, pools, loaded.blueprint.placement.syncs, parameters, [])


def example_shape(declared: Input) -> tuple[int, ...]:
    """The declared shape, with a free batch size as 1 and any other free size as a usual one."""
    return tuple(
        size if isinstance(size, int) else EXAMPLE_IMAGE_SIZE if axis else 1
        for axis, size in enumerate(declared.shape or ())
    )


def example_input(declared: Input, seed: int = 0, shape: Sequence[int] | None = None) -> np.ndarray:
    """Repeatable random numbers from 0 to 1, in the input's type and, by default, example shape."""
    values = np.random.default_rng(seed).random(example_shape(declared) if shape is None else shape)
    return np.asarray(values).astype(NUMPY_DTYPES[declared.element_type])


def _run_and_report(node: Node, values: Mapping[str, Value]) -> tuple[dict[str, Value], PoolReport]:
    with recording() as log:
        outputs = run_node(node, values)
    if not log and node.op_type not in _POOLS:
        return outputs, PoolReport(node)
    x, y = values[node.inputs[0]], next(iter(outputs.values()))
    channels_last = isinstance(x, ChannelsLast)
    return outputs, PoolReport(node, x.shape, y.shape, channels_last, next(iter(log), None))


def _pools_of_a_call(model: Model, shapes: Shapes) -> list[PoolReport]:
    """Also a reduction counts, if it runs as a pool at these shapes."""
    arguments = model.checked_inputs(**placeholders(model.blueprint.inputs, shapes))
    blueprint, mapped = model.blueprint.for_call(arguments)
    arguments = mapped.samples(arguments)[0] if mapped else arguments
    reports: dict[tuple[str, ...], PoolReport] = {}

    def traced(steps: Steps, runner: Runner) -> Trace:
        values, runner = model.prepared(steps, runner, arguments)
        # The values of an input that decides a shape are not known here.
        for name in blueprint.placement.on_host.intersection(shapes):
            values.pop(name, None)
        return trace(steps.nodes, values, runner)

    def watch(node: Node, values: Mapping[str, Value]) -> dict[str, Value]:
        outputs, reports[node.outputs] = _run_and_report(node, values)
        return outputs

    for error in traced(blueprint.plain, watch).failures.values():
        raise model.error_as_written(blueprint, arguments) or error
    if backends.choose().has_kernels:
        for cluster, explanation in _fused_pools(traced(blueprint.fused, run_node)):
            for key in reports.keys() & {node.outputs for node in cluster.nodes}:
                if reports[key].explanation:
                    reports[key] = replace(
                        reports[key], explanation=explanation, cluster=str(cluster)
                    )
    found = (reports.get(x.outputs, PoolReport(x)) for x in walk(blueprint.plain.nodes))
    return [pool for pool in found if pool.explanation or pool.node.op_type in _POOLS]


def _fused_pools(run: Trace) -> Iterator[tuple[Cluster, Explanation]]:
    for node in (node for node in run.nodes if node.kind == "FusedPool"):
        cluster = node.attributes["cluster"]
        report = explain(cluster.fused, *as_arrays([run.values[name] for name in node.inputs]))
        if not isinstance(report, Explanation) and len(report.kernels) == 1:
            yield cluster, report.kernels[0].how


def _pools_one_by_one(
    model: onnx.ModelProto, graph: Graph, shapes: Mapping[str, tuple[int, ...]]
) -> list[PoolReport]:
    """For a model that cannot be called: each pool alone and channels-first, as under `hook`."""
    values: dict[str, Value] = {**_inferred_placeholders(model, shapes), **graph.constants}
    pools = (node for node in graph.nodes if node.op_type in POOLING_OPS)
    return [_run_and_report(x, values)[1] if _can_run(x, values) else PoolReport(x) for x in pools]


def _can_run(node: Node, values: Mapping[str, Value]) -> bool:
    inputs = [values.get(name) for name in node.inputs]
    known = all(isinstance(values.get(name), np.ndarray) for name in node.host_inputs)
    known &= all(name in values for name in node.operands)
    return known and not any(node.converter.problems(inputs, node.attributes, len(node.outputs)))


def _inferred_placeholders(
    model: onnx.ModelProto, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, mx.array]:
    """Zeros for every tensor whose type and shape ONNX's shape inference can tell."""
    sized = deepcopy(model)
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
