"""What `set_dtype` leaves alone: coordinates, scales and positions.

In float16, 601.2 becomes 601, and in bfloat16 600. A file does not say which tensors are
positions, so this goes by where they come from and what they are used for.
"""

from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence

import mlx.core as mx

from ..graph.dtypes import MLX_DTYPES, is_floating
from ..graph.nodes import Graph, Node, following, walk
from ..graph.values import ChannelsLast, Value, cast_floats
from ..ops.layers.onnxruntime_fused import DOMAIN
from ..ops.layers.onnxruntime_quantized import SCALES
from ..running.execution import Runner
from .placement import SHAPE_READERS, fixed_tensors

Casts = Mapping[mx.Dtype, mx.Dtype]

# Besides these, so is whatever decides a shape or is cast to an integer.
_POSITION_INPUTS: dict[str, Sequence[int]] = {
    **SCALES,
    **dict.fromkeys(("GridSample", "MaxRoiPool", "RoiAlign"), (1,)),
    **dict.fromkeys(("Cos", "OneHot", "Sin", "Tan"), (0,)),
}
# The outputs that count or place things, whatever they are found from.
_POSITION_OUTPUTS = {
    **dict.fromkeys((*SHAPE_READERS, "ArgMax", "ArgMin", "NonZero", "Range"), slice(None)),
    **dict.fromkeys(("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger"), slice(None)),
    **dict.fromkeys(("MaxPool", "TopK", "torch.max_pool"), slice(1, None)),
}
# The inputs that these copy their cells from.
_COPIED_INPUTS = {
    **dict.fromkeys(("Gather", "GatherElements", "GatherND"), slice(1)),
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND"), slice(0, None, 2)),
    "Concat": slice(None),
    "Where": slice(1, None),
}
_LAYERS = ("Attention", "Conv", "ConvTranspose", "GRU", "LSTM", "RNN")
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
# A matrix that takes rows this short transforms points or boxes, and is not a layer.
_MOST_COORDINATES = 5


def precise_tensors(graph: Graph) -> frozenset[str]:
    """What leads to a position, back to the nearest layer, and what follows from positions."""
    nodes, fixed = list(walk(graph.nodes)), fixed_tensors(graph)
    layers = {node for node in nodes if _is_layer(node, graph, fixed)}
    activations = {name for node in layers for name in node.outputs}
    sources = dict(pair for node in nodes for pair in _sources(node))
    precise: set[str] = set()
    pending = [node.inputs[slot] for node in nodes for slot in _position_slots(node)]
    # What is compared ahead of any layer, as a length is with each position to make a mask.
    learned = following(activations, nodes, but=SHAPE_READERS)
    compared = (node.inputs for node in nodes if node.kind in _COMPARISONS)
    pending += (name for pair in compared if learned.isdisjoint(pair) for name in pair)
    while pending:
        if (name := pending.pop()) and name not in precise and name not in activations:
            precise.add(name)
            pending += sources.get(name, ())

    types = ((x.name, MLX_DTYPES.get(x.element_type, mx.float32)) for x in graph.inputs)
    precise.update(name for name, dtype in types if not is_floating(dtype))
    for node in (node for node in nodes if node not in layers):
        operands = set(node.operands)
        if node.kind in _POSITION_OUTPUTS:
            precise.update(node.outputs[_POSITION_OUTPUTS[node.kind]])
        elif node.kind in _COPIED_INPUTS:
            if precise.intersection(node.inputs[_COPIED_INPUTS[node.kind]]):
                precise.update(node.outputs)
        elif node.kind == "Cast" and _position_slots(node):
            precise.update(node.outputs)
        elif (
            node.kind not in _POSITION_INPUTS and precise & operands and operands - precise <= fixed
        ):
            precise.update(operands, node.outputs)
    return frozenset(precise - {""})


class Caster:
    """After `set_dtype`: keeps activations in the type of the weights, and the rest precise."""

    def __init__(self, casts: Casts, precise: Collection[str], runner: Runner) -> None:
        self.casts, self.precise, self.runner = casts, precise, runner
        by_size = sorted(casts.items(), key=lambda pair: pair[0].size)
        self.kept = dict((a, b) if b.size > a.size else (b, a) for a, b in by_size)

    def cast(self, value: Value, is_precise: bool) -> Value:
        casts = self.kept if is_precise else self.casts
        is_cast = isinstance(value, mx.array | ChannelsLast) and value.dtype in casts
        return cast_floats(value, casts[value.dtype]) if is_cast else value  # type: ignore[index]

    def __call__(self, node: Node, values: Mapping[str, Value]) -> dict[str, Value]:
        is_precise = node.outputs[0] in self.precise
        positions = {node.inputs[slot] for slot in _position_slots(node)}
        # The nodes of a loop's body cast what they read themselves.
        read = {
            name: self.cast(values[name], is_precise or name in positions)
            for name in (() if node.kind == "Loop" else node.inputs)
            if name in values
        }
        outputs = self.runner(node, ChainMap(read, values))  # type: ignore[arg-type]
        return {name: self.cast(y, name in self.precise) for name, y in outputs.items()}


def _position_slots(node: Node) -> list[int]:
    if node.kind == "Cast":
        return [] if is_floating(MLX_DTYPES[node.attributes["to"]]) else [0]
    named, on_host = _POSITION_INPUTS.get(node.op_type, ()), node.converter.host_slots
    return [slot for slot in range(len(node.inputs)) if slot in named or slot in on_host]


def _is_layer(node: Node, graph: Graph, fixed: Collection[str]) -> bool:
    kind = node.op_type.removeprefix(f"{DOMAIN}Fused")
    if kind in ("Gemm", "MatMul") and node.inputs[1] in fixed:
        weight = graph.constants.get(node.inputs[1])
        if weight is None or weight.ndim != 2:
            return weight is None or weight.size > _MOST_COORDINATES**2
        return weight.shape[bool(node.attributes.get("transB"))] > _MOST_COORDINATES
    return kind in _LAYERS


def _sources(node: Node) -> Iterator[tuple[str, Sequence[str]]]:
    """Each tensor that the node gives a value to, with those that the value comes from."""
    if node.kind == "If":
        for index, name in enumerate(node.outputs):
            yield name, [x for each in node.subgraphs.values() for x in each.outputs[index:][:1]]
    elif node.kind == "Loop":
        body, first = node.subgraphs["body"], node.inputs[2:]
        for index, (name, last) in enumerate(zip(node.outputs, body.outputs[1:], strict=False)):
            yield name, [last, *first[index:][:1]]
        for name, *origins in zip(body.inputs[2:], first, body.outputs[1:], strict=False):
            yield name, origins
    elif node.kind not in SHAPE_READERS:
        yield from ((name, node.inputs) for name in node.outputs)
