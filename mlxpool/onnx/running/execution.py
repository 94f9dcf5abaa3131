"""Running nodes."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace

from ..graph.nodes import Node, Subgraph
from ..graph.values import Tensor, Value, in_onnx_order

Values = MutableMapping[str, Value]
Runner = Callable[[Node, Mapping[str, Value]], dict[str, Value]]

_FAILURES = (ValueError, TypeError, IndexError, ArithmeticError, AttributeError, MemoryError)


def run_node(node: Node, values: Mapping[str, Value]) -> dict[str, Value]:
    """The node's outputs by name. An error names the node and the shapes it was given."""
    inputs = [values.get(name) for name in node.inputs]
    try:
        outputs = node.converter.apply(inputs, node.attributes, node.opset, len(node.outputs))
    except _FAILURES as error:
        shapes = ", ".join(str(x.shape) for x in inputs if x is not None and hasattr(x, "shape"))
        given = f", with inputs of shape {shapes}" if shapes else ""
        kind = TypeError if isinstance(error, TypeError) else ValueError
        cause = " ".join(str(error).split())
        raise kind(f"{node}{given}: {cause}") from error
    return {name: output for name, output in zip(node.outputs, outputs, strict=False) if name}


def run_as_written(node: Node, values: Mapping[str, Value]) -> dict[str, Tensor]:
    """`run_node` on tensors in ONNX's order, so that MLX's own errors show the file's shapes."""
    return run_node(
        node, {name: in_onnx_order(values[name]) for name in node.inputs if name in values}
    )


def run_nodes(
    nodes: Iterable[Node],
    values: Values,
    runner: Runner = run_node,
    last_reads: Mapping[Node, Sequence[str]] | None = None,
) -> None:
    """Add the nodes' outputs to `values`. A tensor that is there already keeps its value.

    `last_reads` says which tensors to let go after each node. Otherwise a graph that is evaluated
    midway would hold every activation before that point.
    """
    for node in nodes:
        bodies = {name: Body(x, values, runner) for name, x in node.subgraphs.items()}
        ready = replace(node, attributes={**node.attributes, **bodies}) if bodies else node
        for name, output in runner(ready, values).items():
            values.setdefault(name, output)
        for name in last_reads.get(node, ()) if last_reads else ():
            values.pop(name, None)


def find_last_reads(nodes: Sequence[Node], outputs: Iterable[str]) -> dict[Node, list[str]]:
    """For each node, the tensors that nothing after it needs."""
    needed, last_reads = set(outputs), {}
    for node in reversed(nodes):
        last_reads[node] = list(set(node.reads) - needed)
        needed.update(node.reads)
    return last_reads


@dataclass(frozen=True)
class Body:
    """A subgraph as the op that holds it gets it: a function from its inputs to its outputs."""

    subgraph: Subgraph
    outer: Values
    runner: Runner

    def __call__(self, *inputs: Value) -> list[Value]:
        values = ChainMap(dict(zip(self.subgraph.inputs, inputs, strict=True)), self.outer)
        run_nodes(self.subgraph.nodes, values, self.runner)
        return [values[name] for name in self.subgraph.outputs]
