"""Rewrites that make a graph cheaper to run and leave its outputs as they are."""

from dataclasses import replace

import numpy as np

from .execution import run_node
from .graph import Graph, Node
from .ops.normalization import DEFAULT_EPSILON
from .values import along


def simplify(graph: Graph) -> None:
    """Apply every rewrite, in place."""
    fold_constants(graph)
    fold_batch_norms(graph)
    pool_before_relu(graph)
    drop_unused(graph)


def fold_constants(graph: Graph) -> None:
    """Compute, once and with NumPy, the nodes that read only constants."""
    remaining = []
    for node in graph.nodes:
        if node.converter.folds and all(name in graph.constants for name in node.inputs if name):
            outputs = run_node(node, node.converter, graph.constants)
            graph.constants.update({name: np.asarray(value) for name, value in outputs.items()})
        else:
            remaining.append(node)
    graph.nodes = remaining


def fold_batch_norms(graph: Graph) -> None:
    """Merge a BatchNormalization into the weights of the Conv that feeds only it."""
    feeders = _sole_feeders(graph)
    for index, norm in enumerate(graph.nodes):
        if norm.op_type != "BatchNormalization" or norm.inputs[0] not in feeders:
            continue
        conv = graph.nodes[feeders[norm.inputs[0]]]
        operands = [*norm.inputs[1:], *conv.inputs[1:]]
        if conv.op_type != "Conv" or not all(name in graph.constants for name in operands):
            continue
        scale, shift, mean, variance, weight, *bias = (
            graph.constants[name].astype(np.float64) for name in operands
        )
        if any(vector.shape != weight.shape[:1] for vector in (scale, shift, mean, variance)):
            raise ValueError(f"{norm} does not have the {len(weight)} channels of {conv}")
        gain = scale / np.sqrt(variance + norm.attributes.get("epsilon", DEFAULT_EPSILON))
        folded = {
            conv.inputs[1]: weight * along(gain, 0, weight.ndim),
            norm.inputs[2]: (sum(bias) - mean) * gain + shift,
        }
        dtype = graph.constants[conv.inputs[1]].dtype
        names = []
        for name, value in folded.items():
            # The originals may be shared with other nodes, so they are left in place.
            names.append(graph.unused_name(f"{name}_folded"))
            graph.constants[names[-1]] = value.astype(dtype)
        graph.nodes[index] = replace(conv, inputs=(conv.inputs[0], *names), outputs=norm.outputs)


def pool_before_relu(graph: Graph) -> None:
    """Move a Relu that feeds only a MaxPool behind it, where there are fewer cells.

    The bias of a Conv that feeds only that Relu moves too. Left behind, it would cost a pass of
    its own over the large tensor, where `mx.compile` would have fused it with the Relu.
    """
    feeders = _sole_feeders(graph)
    inserted: dict[int, list[Node]] = {}
    for index, pool in enumerate(graph.nodes):
        if pool.op_type != "MaxPool" or pool.inputs[0] not in feeders:
            continue
        relu_index = feeders[pool.inputs[0]]
        relu = graph.nodes[relu_index]
        if relu.op_type != "Relu" or not _commutes_with_relu(pool):
            continue
        graph.nodes[relu_index] = replace(pool, inputs=relu.inputs, outputs=relu.outputs)
        pooled = relu.outputs[0]
        conv = graph.nodes[feeders[relu.inputs[0]]] if relu.inputs[0] in feeders else None
        if conv is not None and conv.op_type == "Conv" and len(conv.inputs) == 3:
            graph.nodes[feeders[relu.inputs[0]]] = replace(conv, inputs=conv.inputs[:2])
            bias, biased = (graph.unused_name(f"{pooled}_{end}") for end in ("bias", "biased"))
            axes = [axis + 1 for axis in range(len(pool.attributes["kernel_shape"]))]
            inserted[index] = [
                Node("Unsqueeze", conv.name, conv.inputs[2:], (bias,), {"axes": axes}, conv.opset),
                Node("Add", conv.name, (pooled, bias), (biased,), {}, conv.opset),
            ]
            pooled = biased
        graph.nodes[index] = replace(relu, inputs=(pooled,), outputs=pool.outputs)
    graph.nodes = [
        node for index, old in enumerate(graph.nodes) for node in (*inserted.get(index, ()), old)
    ]


def drop_unused(graph: Graph) -> None:
    """Remove the nodes and constants that no output depends on."""
    live = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if live.intersection(node.outputs):
            kept.append(node)
            live.update(filter(None, node.inputs))
    graph.nodes = kept[::-1]
    graph.constants = {name: value for name, value in graph.constants.items() if name in live}


def _sole_feeders(graph: Graph) -> dict[str, int]:
    """For each tensor that is read exactly once, the position of the node that produces it."""
    uses = graph.use_counts()
    return {
        name: index
        for index, node in enumerate(graph.nodes)
        for name in node.outputs
        if uses[name] == 1
    }


def _commutes_with_relu(pool: Node) -> bool:
    """Relu changes which cell wins a tie, and would lift a window wholly in padding to 0."""
    attributes = pool.attributes
    pads = attributes.get("pads", ())
    windows_hold_input = max(attributes.get("dilations", ()), default=1) == 1 and all(
        pad < kernel for pad, kernel in zip(pads, 2 * attributes["kernel_shape"], strict=False)
    )
    return len(pool.outputs) == 1 and windows_hold_input
