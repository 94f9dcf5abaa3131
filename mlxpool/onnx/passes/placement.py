"""Which tensors the host can know, which it has to know, and where it must wait for the GPU."""

from dataclasses import dataclass

from ..graph.nodes import Graph, Node, Subgraph, walk
from ..ops.tensors.randomness import RANDOM_OPS

# These read a tensor's shape, or whether it was given, and never its values.
SHAPE_READERS = ("Shape", "Size", "SequenceLength", "OptionalHasElement")


@dataclass(frozen=True)
class HostWork:
    """What running a graph asks of the host.

    Attributes:
        on_host: The tensors that decide a shape or a branch, and that follow from shapes,
            constants and inputs of at most one axis. They stay NumPy arrays.
        syncs: The nodes that must read a tensor back from the device, each with the first such.
    """

    on_host: set[str]
    syncs: list[tuple[Node, str]]


def place(graph: Graph) -> HostWork:
    nodes, known = list(walk(graph.nodes)), known_on_host(graph)
    on_host: set[str] = set()
    for node in reversed(nodes):
        if node.op_type not in SHAPE_READERS and on_host.intersection(node.outputs):
            on_host.update(known.intersection(_operands(node)))
        on_host.update(known.intersection(_host_reads(node)))
    syncs: dict[str, Node] = {}
    for node in nodes:
        for name in _host_reads(node):
            if name not in known:
                syncs.setdefault(name, node)
    first_reads = {node: name for name, node in reversed(syncs.items())}
    return HostWork(on_host, list(first_reads.items())[::-1])


def fixed_tensors(graph: Graph) -> set[str]:
    """The tensors that follow from parameters and constants alone."""
    fixed = set(graph.constants)
    for node in graph.nodes:
        # A user's op may draw random numbers too.
        if node.kind and node.kind not in RANDOM_OPS and fixed.issuperset(node.reads):
            fixed.update(node.outputs)
    return fixed


def known_on_host(graph: Graph) -> set[str]:
    """The tensors that the host can work out without waiting for the device."""
    small_inputs = (x.name for x in graph.inputs if x.shape is None or len(x.shape) <= 1)
    nodes, known = list(walk(graph.nodes)), {*graph.constants, *small_inputs}
    # A loop's body is handed its count and its condition by the host.
    known.update(name for node in nodes if node.kind == "Loop" for name in _body(node).inputs[:2])
    for node in nodes:
        folds = node.converter.folds or node.kind == "If"
        if node.op_type in SHAPE_READERS or (folds and known.issuperset(_operands(node))):
            known.update(node.outputs)
    return known


def _operands(node: Node) -> list[str]:
    """The tensors that decide whether the outputs are on the host or on the device."""
    if node.kind == "If":
        return [name for branch in node.subgraphs.values() for name in branch.outputs]
    return node.operands


def _host_reads(node: Node) -> list[str]:
    return [*node.host_inputs, *(_body(node).outputs[:1] if node.kind == "Loop" else ())]


def _body(loop: Node) -> Subgraph:
    return loop.subgraphs.get("body", Subgraph((), (), (), ()))
