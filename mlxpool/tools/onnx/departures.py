"""Following a call node by node beside onnxruntime, to find where the two part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from mlxpool.onnx.graph.converter import CONVERTERS
from mlxpool.onnx.graph.dtypes import is_floating, to_mlx
from mlxpool.onnx.graph.nodes import Node, printable
from mlxpool.onnx.graph.values import Value, on_host
from mlxpool.onnx.model import Model
from mlxpool.onnx.ops.layers.onnxruntime_quantized import SCALES
from mlxpool.onnx.ops.tensors.randomness import RANDOM_OPS
from mlxpool.onnx.reading.ordering import in_running_order
from mlxpool.onnx.running.execution import run_node
from mlxpool.tools.onnx.crosscheck import largest_error, run_onnxruntime

# onnxruntime runs again for each so many tensors, which bounds the memory that they take.
_TENSORS_AT_ONCE = 128
_CLUSTERS = ("Elementwise", "FusedPool")


@dataclass
class Comparison:
    """A call that takes over what two right runtimes need not agree on.

    That is random numbers, and a quantiser's result where it is one step off: a value that all but
    ties is rounded either way, and later layers make much of one step.

    Attributes:
        errors: Of each output.
        records: Each node whose error is above the tolerance and above all before it, with that
            error. Where the model has merged or reordered nodes, it names all of those.
    """

    errors: dict[str, float] = field(default_factory=dict)
    records: list[tuple[str, float]] = field(default_factory=list)
    drawn: int = 0
    rounded: int = 0


def compare_nodes(
    model: Model, proto: onnx.ModelProto, inputs: Mapping[str, np.ndarray], tolerance: float
) -> Comparison:
    reference, found = _Reference(proto, inputs), Comparison()
    # The nodes behind each tensor that a rewrite has made, and that onnxruntime therefore lacks.
    unchecked: dict[str, list[Node]] = {}

    def follow(node: Node, values: Mapping[str, Value]) -> dict[str, Value]:
        outputs = run_node(node, values)
        behind = dict.fromkeys(each for x in node.inputs for each in unchecked.get(x, ()))
        for name, y in outputs.items():
            if not hasattr(y, "shape") or (expected := reference.get(name)) is None:
                unchecked[name] = [*behind, node]
                continue
            actual = on_host(y)
            error, take = largest_error(actual, expected), False
            if node.kind in RANDOM_OPS and actual.shape == expected.shape:
                found.drawn, take = found.drawn + expected.size, True
            elif error == 1 and _rounds(node, expected) and not found.records:
                found.rounded, take = found.rounded + int((actual != expected).sum()), True
            elif error > (found.records[-1][1] if found.records else tolerance):
                found.records.append((_as_in_file([*behind, node], proto), error))
            if take:
                outputs[name] = to_mlx(expected)
        return outputs

    outputs = model.run_with(follow, **inputs)
    expected = run_onnxruntime(proto, inputs, model.output_names)
    errors = map(largest_error, map(on_host, outputs), expected)
    found.errors = dict(zip(model.output_names, errors, strict=True))
    return found


def _as_in_file(nodes: Sequence[Node], proto: onnx.ModelProto) -> str:
    """An internal op has the name of the node whose work it does."""
    op_types = {node.name or "".join(node.output[:1]): node.op_type for node in proto.graph.node}
    names = []
    for node in nodes:
        for x in node.attributes["cluster"].nodes if node.kind in _CLUSTERS else [node]:
            op_type = x.op_type if x.op_type in CONVERTERS else op_types.get(x.name, x.op_type)
            names.append(f"{printable(op_type)} node {x.name!r}")
    return " with ".join(dict.fromkeys(names))


def _rounds(node: Node, result: np.ndarray) -> bool:
    quantizes = node.kind in SCALES or node.kind in ("DynamicQuantizeLinear", "Resize", "Upsample")
    return quantizes and not is_floating(result.dtype)


class _Reference:
    """onnxruntime's value of each tensor of the main graph, fetched a stretch at a time."""

    def __init__(self, proto: onnx.ModelProto, inputs: Mapping[str, np.ndarray]) -> None:
        self.proto, self.inputs = in_running_order(proto), inputs
        self.pending = {y: None for node in self.proto.graph.node for y in node.output if y}
        self.fetched: dict[str, np.ndarray] = {}

    def get(self, name: str) -> np.ndarray | None:
        if name in self.pending and name not in self.fetched:
            names = list(self.pending)
            start = max(names.index(name) - _TENSORS_AT_ONCE // 4, 0)
            names = names[start : start + _TENSORS_AT_ONCE]
            values = run_onnxruntime(self.proto, self.inputs, names)
            self.fetched = dict(zip(names, values, strict=True))
        self.pending.pop(name, None)
        return self.fetched.pop(name, None)
