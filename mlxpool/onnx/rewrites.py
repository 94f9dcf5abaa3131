"""Rewrites that make a graph cheaper to run and leave its outputs as they are."""

from dataclasses import replace

from .graph import Graph, Node


def pool_before_relu(graph: Graph) -> None:
    """Move a Relu that feeds only a MaxPool behind it, where there are fewer cells.

    The bias of a Conv that feeds only that Relu moves too. Left behind, it would cost a pass of
    its own over the large tensor, where `mx.compile` would have fused it with the Relu.
    """
    producers, readers = graph.producers(), graph.sole_readers()
    replacements: dict[Node, list[Node]] = {}
    for relu in (node for node in graph.nodes if node.kind == "Relu"):
        pool = readers.get(relu.outputs[0])
        if pool is None or pool.kind != "MaxPool" or not _commutes_with_relu(pool):
            continue
        nodes = [replace(pool, inputs=relu.inputs, outputs=relu.outputs)]
        conv = producers.get(relu.inputs[0]) if relu.inputs[0] in readers else None
        if conv is not None and conv.kind == "Conv" and len(conv.inputs) == 3:
            replacements[conv] = [replace(conv, inputs=conv.inputs[:2])]
            bias, biased = (graph.fresh_name(f"{relu.name}_{end}") for end in ("bias", "biased"))
            axes = [axis + 1 for axis in range(len(pool.attributes["kernel_shape"]))]
            nodes.append(conv.becomes("Unsqueeze", conv.inputs[2:], [bias], axes=axes))
            nodes.append(conv.becomes("Add", [*relu.outputs, bias], [biased]))
        replacements[relu] = []
        replacements[pool] = [*nodes, replace(relu, inputs=nodes[-1].outputs, outputs=pool.outputs)]
    graph.substitute(replacements)


def _commutes_with_relu(pool: Node) -> bool:
    """Relu changes which cell wins a tie, and would lift a window wholly in padding to 0."""
    attributes = pool.attributes
    pads = attributes.get("pads", ())
    windows_hold_input = max(attributes.get("dilations", ()), default=1) == 1 and all(
        pad < kernel for pad, kernel in zip(pads, 2 * attributes["kernel_shape"], strict=False)
    )
    return len(pool.outputs) == 1 and windows_hold_input
