"""Which of a graph's constants are parameters, under what keys, and which of them train."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ..graph.dtypes import is_floating
from ..graph.nodes import Graph, Node, following, needed_for, walk
from ..ops.layers.onnxruntime_quantized import SCALES
from .placement import place

_CONVOLUTIONS = ("Conv", "ConvTranspose", "com.microsoft.FusedConv")
_FILTERS = {**{name: [1] for name in _CONVOLUTIONS}, "FoldedBatchNormalization": [0]}
_STATISTICS = {"BatchNormalization": [3, 4], "FoldedBatchNormalization": [3, 4]}
_BUFFERS: dict[str, Mapping[str, Collection[int]]] = {
    "batch norm statistic": _STATISTICS,
    "quantisation scale": SCALES,
    "initial state": {"LSTM": [5, 6], "GRU": [5], "RNN": [5]},
}
_LAYERS = (*_CONVOLUTIONS, "Gemm", "com.microsoft.FusedGemm", "MatMul", "LSTM", "GRU", "RNN")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")


@dataclass(frozen=True)
class Parameter:
    """Where a model keeps one of the graph's tensors, and the type and shape it is loaded with.

    Attributes:
        buffer: Why the tensor does not train, or None if it does.
        copy_of: The parameter that the file, and so older saved weights, hold in its place.
        only_if_tied: Weights that were saved untied hold what was folded from it, and not itself.
    """

    group: str
    key: str
    channels_last: bool
    dtype: np.dtype
    shape: tuple[int, ...]
    buffer: str | None = None
    copy_of: str | None = None
    only_if_tied: bool = False

    @property
    def path(self) -> str:
        """The name in `tree_flatten(model.parameters())` and in saved weights."""
        return f"{self.group}.{self.key}"

    def blank(self) -> np.ndarray:
        """Zeros of its type, and of the shape that ONNX sees. They take no memory."""
        zeros = np.broadcast_to(np.zeros((), self.dtype), self.shape)
        return np.moveaxis(zeros, -1, 1) if self.channels_last else zeros


def name_parameters(graph: Graph, named: Mapping[str, Parameter]) -> dict[str, Parameter]:
    """`named`, and after it every other constant in use that is a parameter."""
    on_host, uses = place(graph).on_host, graph.use_counts()
    filters, statistics = set(_inputs_at(graph, _FILTERS)), set(_inputs_at(graph, _STATISTICS))
    parameters = dict(named)
    clashes = Counter((entry.group, entry.key.rstrip("_")) for entry in named.values())
    for name, value in graph.constants.items():
        # Scalars are a formula's own numbers, such as the 6 of ReLU6, and must not be trained.
        is_weight = name not in on_host and value.ndim > 0 and is_floating(value.dtype)
        if is_weight and name in uses and name not in named:
            group, stem = "statistics" if name in statistics else "weights", _key_stem(name)
            key = stem + "_" * clashes[group, stem]
            clashes[group, stem] += 1
            last = name in filters and value.ndim >= 3
            shape = np.moveaxis(value, 1, -1).shape if last else value.shape
            parameters[name] = Parameter(group, key, last, value.dtype, shape)
    return parameters


def mark_buffers(graph: Graph, parameters: Mapping[str, Parameter]) -> dict[str, Parameter]:
    """A file does not say which tensors were buffers, so this goes by what they are used for."""
    reasons = {name: why for why, table in _BUFFERS.items() for name in _inputs_at(graph, table)}
    reasons.update(dict.fromkeys(_input_normalisers(graph), "input normalisation"))
    reasons.update(dict.fromkeys(_fixed_filters(graph), "fixed filter"))
    return {name: replace(entry, buffer=reasons.get(name)) for name, entry in parameters.items()}


def _inputs_at(graph: Graph, positions: Mapping[str, Collection[int]]) -> Iterator[str]:
    for node in walk(graph.nodes):
        wanted = positions.get(node.op_type, ())
        yield from (name for index, name in enumerate(node.inputs) if index in wanted)


def _input_normalisers(graph: Graph) -> Iterator[str]:
    """Vectors that shift or scale an input on its way to the first layer."""

    def is_layer(node: Node) -> bool:
        embeds = node.op_type == "Gather" and node.inputs[0] in graph.constants
        return node.op_type in _LAYERS or node.op_type.endswith("Normalization") or embeds

    nodes, shapes = graph.nodes, ["Shape"]
    learned = following((y for x in filter(is_layer, nodes) for y in x.outputs), nodes, shapes)
    raw = following((x.name for x in graph.inputs), nodes, shapes) - learned
    for node in needed_for((y for x in nodes if x.op_type in _LAYERS for y in x.reads), nodes):
        if node.op_type in _ARITHMETIC and node.outputs[0] in raw:
            operands = ((x, graph.constants[x]) for x in node.inputs if x in graph.constants)
            yield from (name for name, value in operands if value.size in value.shape)


def _fixed_filters(graph: Graph) -> Iterator[str]:
    """Depthwise filters that are the same for every channel, as a blur is."""
    for node in walk(graph.nodes):
        if node.op_type in _CONVOLUTIONS and node.inputs[1] in graph.constants:
            weight = graph.constants[node.inputs[1]]
            if node.attributes.get("group", 1) == len(weight) > 1 and (weight == weight[0]).all():
                yield node.inputs[1]


def _key_stem(name: str) -> str:
    """MLX reads a dot as nesting, a number as a list index and a leading underscore as private."""
    stem = re.sub(r"[^A-Za-z0-9]+", "_", name.rstrip("_")).strip("_")
    return stem if stem[:1].isalpha() else f"w{stem}"
