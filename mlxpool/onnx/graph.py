"""An ONNX graph as plain Python objects."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .converter import CONVERTERS, Converter, decode_text
from .dtypes import onnx_type_name

_DEFAULT_DOMAINS = ("", "ai.onnx")


@dataclass(frozen=True)
class Node:
    """One operation. An optional input or output that is left out has the name ``""``."""

    op_type: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    opset: int

    @property
    def converter(self) -> Converter:
        return CONVERTERS[self.op_type]

    def __str__(self) -> str:
        op_type = self.op_type if self.op_type.isprintable() else repr(self.op_type)
        return f"{op_type} node {self.name!r}"


@dataclass(frozen=True)
class Input:
    """A graph input as declared: a free size is its name, and an unknown shape is None."""

    name: str
    element_type: int
    shape: tuple[int | str, ...] | None


@dataclass
class Graph:
    """Nodes in running order, with the constants and inputs that they start from."""

    inputs: list[Input]
    outputs: list[str]
    nodes: list[Node]
    constants: dict[str, np.ndarray]

    def use_counts(self) -> Counter[str]:
        """How many times each tensor is read. Being a graph output counts as once."""
        return Counter([*self.outputs, *(name for node in self.nodes for name in node.inputs)])

    def unused_name(self, wanted: str) -> str:
        """`wanted`, with underscores added until no tensor has that name."""
        taken = {*self.constants, *(value.name for value in self.inputs)}
        taken.update(name for node in self.nodes for name in node.outputs)
        while wanted in taken:
            wanted += "_"
        return wanted


def default_opset(model: onnx.ModelProto) -> int | None:
    """The version of the standard op set that the model uses, if it uses it."""
    versions = (entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS)
    return next(versions, None)


def input_names(model: onnx.ModelProto) -> list[str]:
    """The inputs that a caller supplies. Older files list their weights as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value.name for value in model.graph.input if value.name not in weights]


def parse_graph(model: onnx.ModelProto) -> Graph:
    """The model's graph. Raises `ValueError` if a tensor is damaged or never produced."""
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    opsets.update(dict.fromkeys(_DEFAULT_DOMAINS, default_opset(model) or 0))
    constants = {tensor.name: _parse_tensor(tensor) for tensor in model.graph.initializer}
    graph = Graph(
        inputs=[parse_input(value) for value in model.graph.input if value.name not in constants],
        outputs=[value.name for value in model.graph.output],
        nodes=[_parse_node(node, opsets.get(node.domain, 0)) for node in model.graph.node],
        constants=constants,
    )
    known = {"", *constants, *(value.name for value in graph.inputs)}
    known.update(sparse.values.name for sparse in model.graph.sparse_initializer)
    for node in graph.nodes:
        for name in node.inputs:
            if name not in known:
                raise ValueError(f"{node} reads {name!r}, which nothing before it produces")
        known.update(node.outputs)
    for name in graph.outputs:
        if name not in known:
            raise ValueError(f"no node produces the output {name!r}")
    return graph


def parse_input(value: onnx.ValueInfoProto) -> Input:
    """The declared type and shape of a tensor."""
    declared = value.type.tensor_type
    # Some exporters write a free size as -1.
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in declared.shape.dim
    )
    return Input(value.name, declared.elem_type, shape if declared.HasField("shape") else None)


def _parse_node(node: onnx.NodeProto, opset: int) -> Node:
    standard = node.domain in _DEFAULT_DOMAINS
    return Node(
        op_type=node.op_type if standard else f"{node.domain}.{node.op_type}",
        name=node.name or next(iter(node.output), ""),
        inputs=_without_trailing_blanks(list(node.input)),
        outputs=_without_trailing_blanks(list(node.output)),
        attributes={attribute.name: _parse_attribute(attribute) for attribute in node.attribute},
        opset=opset,
    )


def _without_trailing_blanks(names: list[str]) -> tuple[str, ...]:
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _parse_attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return _parse_tensor(value) if isinstance(value, onnx.TensorProto) else decode_text(value)


def _parse_tensor(tensor: onnx.TensorProto) -> np.ndarray:
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError):
        raise ValueError(
            f"tensor {tensor.name!r} is truncated or damaged: its data is not "
            f"{onnx_type_name(tensor.data_type)} of shape {tuple(tensor.dims)}"
        ) from None
