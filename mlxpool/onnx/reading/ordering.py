"""Putting a file's nodes in running order, which many tools do not write them in."""

from collections import ChainMap
from collections.abc import Container, Iterable, Iterator, Sequence
from copy import deepcopy

import onnx

from ..graph.nodes import printable

Body = onnx.GraphProto | onnx.FunctionProto


def in_running_order(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself if it is in order, or else a sorted copy. A cycle is a `ValueError`."""
    if all(order == sorted(order) for _, order in _orders([model.graph, *model.functions])):
        return model
    copy = deepcopy(model)
    for body, order in _orders([copy.graph, *copy.functions]):
        nodes = [body.node[index] for index in order]
        del body.node[:]
        body.node.extend(nodes)
    return copy


def subgraphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def nodes_within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield from (node, *nodes_within(x for graph in subgraphs_of(node) for x in graph.node))


def _orders(
    bodies: Iterable[Body], outer: ChainMap[str, None] | None = None
) -> Iterator[tuple[Body, list[int]]]:
    """Each body with the order of its nodes, after the subgraphs that it holds."""
    for body in bodies:
        known = (outer or ChainMap()).new_child(dict.fromkeys(_given(body)))
        nodes = list(body.node)
        order = _order(nodes, known)
        for index in order:
            yield from _orders(subgraphs_of(nodes[index]), known)
            known.update(dict.fromkeys(nodes[index].output))
        yield body, order


def _order(nodes: Sequence[onnx.NodeProto], given: Container[str]) -> list[int]:
    """The file's order, but with each node's makers moved ahead of it."""
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        makers.update({x: index for x in node.output if x not in makers and x not in given})

    def needs(index: int) -> Iterator[int]:
        return (makers[name] for name in _reads(nodes[index]) if name in makers)

    done: dict[int, None] = {}
    for start in range(len(nodes)):
        path = {} if start in done else {start: needs(start)}
        while path:
            index, wanted = path.popitem()
            maker = next((each for each in wanted if each not in done), None)
            if maker is None:
                done[index] = None
                continue
            path[index] = wanted
            if maker in path:
                node = nodes[maker]
                raise ValueError(
                    f"the graph has a cycle: {printable(node.op_type)} node "
                    f"{node.name or node.output[0]!r} depends on its own output"
                )
            path[maker] = needs(maker)
    return list(done)


def _given(body: Body) -> list[str]:
    if isinstance(body, onnx.FunctionProto):
        return ["", *body.input]
    return ["", *(each.name for each in (*body.input, *body.initializer))]


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and the outer tensors that its subgraphs use."""
    yield from node.input
    for graph in subgraphs_of(node):
        own = {*_given(graph), *(name for inner in graph.node for name in inner.output)}
        used = [
            *(x for inner in graph.node for x in _reads(inner)),
            *(y.name for y in graph.output),
        ]
        yield from (name for name in used if name not in own)
