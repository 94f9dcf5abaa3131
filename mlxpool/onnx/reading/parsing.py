"""From ONNX's protocol buffers to a `Graph`."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError
from onnx import helper, inliner, numpy_helper

from ..graph.converter import CONVERTERS, converter_for, decode_text
from ..graph.dtypes import onnx_type_name
from ..graph.nodes import Graph, Input, Node, Subgraph, printable
from ..passes.budget import MOST_NODES_FROM_FUNCTIONS
from .ordering import in_running_order, nodes_within, subgraphs_of
from .upgrading import upgrade

_DEFAULT_DOMAINS = ("", "ai.onnx")

# From a tensor's name in the file to its name in the graph, innermost subgraph first.
Scope = ChainMap[str, str]


def default_opset(model: onnx.ModelProto) -> int | None:
    """The version of the standard op set that the model uses, if it uses it."""
    versions = (entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS)
    return next(versions, None)


def input_names(model: onnx.ModelProto) -> list[str]:
    """The inputs that a caller supplies. Older files list their weights as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value.name for value in model.graph.input if value.name not in weights]


def op_type_of(domain: str, name: str) -> str:
    """An op's key in `CONVERTERS`."""
    return name if domain in _DEFAULT_DOMAINS else f"{domain}.{name}"


def parse_graph(model: onnx.ModelProto, outputs: Sequence[str] | None = None) -> Graph:
    """The model's graph, cut at `outputs` if they are given.

    Raises `ValueError` if a tensor is damaged or never produced, or if the graph has a cycle.
    """
    model = in_running_order(model)
    model = _inlined(model) if model.functions else model
    # After no trip, only inference can tell the shapes of a Loop's scan outputs.
    loops = (node for node in nodes_within(model.graph.node) if node.op_type == "Loop")
    if any(len(loop.output) > max(len(loop.input) - 2, 0) for loop in loops):
        # If the model is inconsistent or over 2 GB, what it declares has to do.
        with suppress(onnx.shape_inference.InferenceError, EncodeError, ValueError):
            model = onnx.shape_inference.infer_shapes(model)
    return _Parser(model).parse(outputs)


def parse_input(value: onnx.ValueInfoProto) -> Input:
    """The declared type and shape of a tensor."""
    optional = value.type.HasField("optional_type")
    declared = (value.type.optional_type.elem_type if optional else value.type).tensor_type
    # Some exporters write a free size as -1.
    sizes = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in declared.shape.dim
    )
    shape = sizes if declared.HasField("shape") else None
    return Input(value.name, declared.elem_type, shape, optional)


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its own functions written out, but for those that have a converter."""
    names = ((function.domain, function.name) for function in model.functions)
    kept = [name for name in names if op_type_of(*name) in CONVERTERS]
    try:
        if (count := _nodes_written_out(model, kept)) > MOST_NODES_FROM_FUNCTIONS:
            raise RuntimeError(
                f"{count:,} nodes are above the limit of {MOST_NODES_FROM_FUNCTIONS:,}"
            )
        return inliner.inline_selected_functions(model, kept, exclude=True)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        cause = printable(" ".join(str(error).split()))
        raise ValueError(f"the model's functions cannot be written out: {cause}") from None


def _nodes_written_out(model: onnx.ModelProto, kept: Sequence[tuple[str, str]]) -> int:
    """Functions that each call the next twice double the count with every few bytes."""
    bodies = {
        (x.domain, x.name, x.overload): x for x in model.functions if (x.domain, x.name) not in kept
    }
    counts: dict[tuple[str, str, str], int] = {}

    def count(node: onnx.NodeProto) -> int:
        key = node.domain, node.op_type, node.overload
        if key in bodies and key not in counts:
            counts[key] = 0  # The inliner refuses a function that calls itself.
            counts[key] = sum(map(count, bodies[key].node))
        return counts.get(key, 1) + sum(count(x) for each in subgraphs_of(node) for x in each.node)

    return sum(map(count, model.graph.node))


class _Parser:
    """Gives every tensor a name of its own, so that subgraphs share the graph's constants."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.source = source = model.graph
        self.from_pytorch = model.producer_name == "pytorch"
        self.opsets = {entry.domain: entry.version for entry in model.opset_import}
        self.opsets.update(dict.fromkeys(_DEFAULT_DOMAINS, default_opset(model) or 0))
        names = {value.name for value in source.input}
        names.update(tensor.name for tensor in source.initializer)
        names.update(name for node in source.node for name in node.output)
        self.graph = Graph([], [], [], {}, names=names)

    def parse(self, outputs: Sequence[str] | None) -> Graph:
        graph, scope = self.graph, Scope({"": ""})
        for value in map(parse_input, self.source.input):
            self.define([value.name], scope)
            graph.inputs.append(value)
        graph.nodes = self.nodes(self.source, scope)
        graph.overridable = [value for value in graph.inputs if value.name in graph.constants]
        graph.inputs = [value for value in graph.inputs if value.name not in graph.constants]
        names = [value.name for value in self.source.output] if outputs is None else outputs
        graph.outputs = _outputs(names, scope)
        upgrade(graph)
        if outputs is not None:
            graph.drop_unused()
        return graph

    def define(self, names: Iterable[str], scope: Scope) -> tuple[str, ...]:
        nested = len(scope.maps) > 1
        defined = tuple(self.graph.fresh_name(name) if nested and name else name for name in names)
        scope.update(zip(names, defined, strict=True))
        return defined

    def nodes(self, source: onnx.GraphProto, scope: Scope) -> list[Node]:
        for tensor in source.initializer:
            [name] = self.define([tensor.name], scope)
            self.graph.constants[name] = _parse_tensor(tensor)
        self.define([sparse.values.name for sparse in source.sparse_initializer], scope)
        return [self.node(node, scope) for node in source.node]

    def node(self, source: onnx.NodeProto, scope: Scope) -> Node:
        attributes = {each.name: self.attribute(each, scope) for each in source.attribute}
        missing = [name for name in source.input if name not in scope]
        node = Node(
            converter_for(op_type_of(source.domain, source.op_type)),
            source.name or next(iter(source.output), ""),
            tuple(scope.get(name, name) for name in _without_trailing_blanks(source.input)),
            self.define(_without_trailing_blanks(source.output), scope),
            attributes,
            self.opsets.get(source.domain, 0),
            self.was_adaptive(source, attributes),
        )
        if missing:
            raise ValueError(f"{node} reads {missing[0]!r}, which nothing produces")
        return node

    def was_adaptive(self, source: onnx.NodeProto, attributes: Mapping[str, Any]) -> bool:
        if source.op_type not in ("MaxPool", "AveragePool") or not self.from_pytorch:
            return False
        # One exporter notes the source line, and the other leaves out what no adaptive pool has.
        notes = (x.value for x in source.metadata_props if x.key.endswith("stack_trace"))
        lines = (line for note in notes for line in note.strip().splitlines()[-1:])
        is_bare = "ceil_mode" not in attributes and self.opsets[""] >= 10
        return is_bare or any("adaptive_" in line for line in lines)

    def attribute(self, attribute: onnx.AttributeProto, scope: Scope) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, onnx.GraphProto):
            inner = scope.new_child()
            inputs = self.define([declared.name for declared in value.input], inner)
            nodes = tuple(self.nodes(value, inner))
            outputs = tuple(_outputs([y.name for y in value.output], inner))
            declared = tuple(map(parse_input, [*value.input, *value.output]))
            return Subgraph(inputs, outputs, nodes, declared)
        return _parse_tensor(value) if isinstance(value, onnx.TensorProto) else decode_text(value)


def _outputs(names: Sequence[str], scope: Scope) -> list[str]:
    for name in names:
        if not name or name not in scope:
            similar = ", ".join(map(repr, get_close_matches(name, filter(None, scope))))
            hint = f"; similar names are {similar}" if similar else ""
            raise ValueError(f"no node produces the output {name!r}{hint}")
    return [scope[name] for name in names]


def _without_trailing_blanks(names: Iterable[str]) -> list[str]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _parse_tensor(tensor: onnx.TensorProto) -> np.ndarray:
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError):
        raise ValueError(
            f"tensor {tensor.name!r} is truncated or damaged: its data is not "
            f"{onnx_type_name(tensor.data_type)} of shape {tuple(tensor.dims)}"
        ) from None
