"""Finding everything in a model that the importer does not implement."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import mlx.core as mx
import numpy as np
import onnx

from ..graph.converter import NEWEST_OPSET, OLDEST_OPSET
from ..graph.dtypes import MLX_DTYPE_OF, MLX_DTYPES, onnx_type_name
from ..graph.nodes import Graph, Node, Subgraph, printable, walk
from ..passes.placement import place
from .parsing import default_opset

_WRITTEN_BY_ONNXRUNTIME = ("com.microsoft.", "com.ms.", "SimplifiedLayerNormalization")

_AttributeType = onnx.defs.OpSchema.AttrType
_PYTHON_TYPES: dict[object, tuple[type | tuple[type, ...], str]] = {
    _AttributeType.INT: (int, "an integer"),
    _AttributeType.FLOAT: ((int, float), "a number"),
    _AttributeType.STRING: (str, "a string"),
    _AttributeType.INTS: (list, "a list of integers"),
    _AttributeType.FLOATS: (list, "a list of numbers"),
    _AttributeType.TENSOR: (np.ndarray, "a tensor"),
    _AttributeType.STRINGS: (list, "a list of strings"),
    _AttributeType.GRAPH: (Subgraph, "a graph"),
}


class UnsupportedModelError(ValueError):
    """The model uses something that is not implemented. `problems` lists every such use."""

    def __init__(self, problems: Sequence[str]) -> None:
        super().__init__(list(problems))
        self.problems = list(problems)

    def __str__(self) -> str:
        separator = "\n  " if len(self.problems) > 1 else " "
        return separator.join(["the model cannot be imported:", *self.problems])


def find_problems(model: onnx.ModelProto, graph: Graph) -> list[str]:
    """One line for each op, attribute, mode or type that stands in the way of an import."""
    problems = list(_model_problems(model, graph))
    constants = dict(graph.constants)
    culprits: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node in walk(graph.nodes):
        for reason in _node_problems(node, constants):
            culprits[node.op_type, reason].append(node)
        if node.op_type == "Constant" and "value" in node.attributes:
            constants.update(dict.fromkeys(node.outputs, node.attributes["value"]))
    problems += [_describe(nodes, reason) for (_, reason), nodes in culprits.items()]
    if mx.default_device() == mx.gpu:
        problems += _float64_problems(graph, constants)
    return problems


def _describe(nodes: Sequence[Node], reason: str) -> str:
    first, count = nodes[0], len(nodes)
    line = f"{first}: {reason}" if count == 1 else f"{printable(first.op_type)}: {reason}"
    if count > 1 or first.converter.is_missing:
        line += f" ({count} node{'s' * (count > 1)})"
    if first.op_type.startswith(_WRITTEN_BY_ONNXRUNTIME) and first.converter.is_missing:
        return f"{line}; onnxruntime's tools wrote it, so use the model's plain export"
    return f"{line}; add it with mlxpool.onnx.register" if first.converter.is_missing else line


def _model_problems(model: onnx.ModelProto, graph: Graph) -> Iterator[str]:
    opset = default_opset(model)
    if opset is not None and not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        yield (
            f"opset {opset} is not supported (only {OLDEST_OPSET} to {NEWEST_OPSET}): "
            "convert the model with onnx.version_converter"
        )
    uses = graph.use_counts()
    for value in (value for value in graph.inputs if value.name in uses):
        if value.element_type == onnx.TensorProto.UNDEFINED:
            yield f"input {value.name!r}: only tensors of a declared type are supported"
        elif value.element_type not in MLX_DTYPES:
            type_name = onnx_type_name(value.element_type)
            yield f"input {value.name!r}: type {type_name} is not supported"
    for output in model.graph.output:
        if output.name in uses and output.type.WhichOneof("value") not in ("tensor_type", None):
            yield f"output {output.name!r}: only tensors are supported"
    for name, constant in graph.constants.items():
        if name in uses and constant.dtype not in MLX_DTYPE_OF:
            type_name = onnx_type_name(onnx.helper.np_dtype_to_tensor_dtype(constant.dtype))
            yield f"weight {name!r}: type {type_name} is not supported"
    for sparse in model.graph.sparse_initializer:
        yield f"weight {sparse.values.name!r}: sparse tensors are not supported"


def _node_problems(node: Node, constants: dict[str, np.ndarray]) -> Iterator[str]:
    mistyped = [] if node.converter.is_missing else list(_mistyped_attributes(node))
    if mistyped:
        yield from mistyped
        return
    inputs = [constants.get(name, name) if name else None for name in node.inputs]
    yield from node.converter.problems(inputs, node.attributes, len(node.outputs))
    for name, value in node.attributes.items():
        if isinstance(value, np.ndarray) and value.dtype not in MLX_DTYPE_OF:
            yield f"attribute {name!r} has type {value.dtype}, which is not supported"


def _mistyped_attributes(node: Node) -> Iterator[str]:
    if not onnx.defs.has(node.op_type, node.opset):
        return
    declared = onnx.defs.get_schema(node.op_type, node.opset).attributes
    for name, value in node.attributes.items():
        if name in declared and declared[name].type in _PYTHON_TYPES:
            python_type, description = _PYTHON_TYPES[declared[name].type]
            if not isinstance(value, python_type):
                yield f"attribute {name!r} must be {description}"


def _float64_problems(graph: Graph, constants: dict[str, np.ndarray]) -> list[str]:
    """Shape arithmetic may use float64 on any device, since it never leaves the host."""
    double = onnx.TensorProto.DOUBLE
    names = [value.name for value in graph.inputs if value.element_type == double]
    names += [name for name, value in constants.items() if np.asarray(value).dtype == np.float64]
    for node in walk(graph.nodes):
        if node.op_type == "Cast" and node.attributes.get("to") == double:
            names += node.outputs
    needed = place(graph).on_host
    return [
        f"tensor {name!r}: type DOUBLE is not supported on the GPU (use mx.set_default_device)"
        for name in names
        if name not in needed
    ]
