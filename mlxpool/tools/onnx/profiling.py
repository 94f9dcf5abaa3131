"""The time that a model's call spends in each kind of op."""

import time
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import mlx.core as mx

from mlxpool.onnx.graph.nodes import Node
from mlxpool.onnx.graph.values import Value, stored_arrays
from mlxpool.onnx.model import Model
from mlxpool.onnx.running.execution import run_node


class OpTime(NamedTuple):
    op: str
    nodes: int
    milliseconds: float


def profile(model: Model, inputs: Mapping[str, Any]) -> list[OpTime]:
    """The slowest op first. Each node is evaluated alone, so the sum exceeds a whole call."""
    seconds: dict[str, float] = {}
    counts: Counter[str] = Counter()

    def timed(node: Node, values: Mapping[str, Value]) -> dict[str, Value]:
        start, before = time.perf_counter(), sum(seconds.values())
        outputs = run_node(node, values)
        mx.eval(stored_arrays(outputs.values()))
        in_subgraphs = sum(seconds.values()) - before
        spent = time.perf_counter() - start - in_subgraphs
        seconds[node.label] = seconds.get(node.label, 0) + spent
        counts[node.label] += 1
        return outputs

    # The first pass compiles the kernels.
    for _ in range(2):
        seconds.clear()
        counts.clear()
        model.run_with(timed, **inputs)
    times = (OpTime(op, counts[op], 1e3 * spent) for op, spent in seconds.items())
    return sorted(times, key=lambda row: -row.milliseconds)
