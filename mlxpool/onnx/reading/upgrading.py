"""Respelling the nodes of opsets 1 to 6 as opset 7 has them.

`onnx.version_converter` does not serve here: it lacks the steps up from opset 1 for most ops,
and needs fixed shapes to convert a broadcast.
"""

from dataclasses import replace

from ..graph.nodes import Graph, Node

_CURRENT_SPELLING = 7

# Attributes that say nothing about a result outside training.
_OBSOLETE = ("consumed_inputs", "is_test", "broadcast", "output_sequence")
_RENAMED = {"paddings": "pads"}


def upgrade(graph: Graph) -> None:
    graph.nodes = [new for node in graph.nodes for new in _upgraded(node, graph)]


def _upgraded(node: Node, graph: Graph) -> list[Node]:
    if not node.kind or node.opset >= _CURRENT_SPELLING:
        return [node]
    given = node.attributes.items()
    attributes = {_RENAMED.get(name, name): x for name, x in given if name not in _OBSOLETE}
    if node.kind == "Concat":
        attributes.setdefault("axis", 1)
    # A second operand was lined up with a named axis of the first, and not with its last.
    axis = 1 if node.kind == "PRelu" else None
    if node.converter.layout == "broadcast" and "broadcast" in node.attributes:
        axis = attributes.pop("axis", None)
    if axis is None or len(node.inputs) != 2:
        return [replace(node, attributes=attributes)]
    first, second = node.inputs
    aligned = graph.fresh_name(f"{second}_aligned")
    return [
        node.becomes("Align", [second, first], [aligned], axis=axis),
        replace(node, inputs=(first, aligned), attributes=attributes),
    ]
