"""Which tensors the host can know, and which it has to know because they decide a shape."""

from .converter import CONVERTERS
from .graph import Graph


def computable_on_host(graph: Graph, roots: set[str]) -> set[str]:
    """The tensors that follow from `roots` and from shapes by ops that fold."""
    known = {"", *roots}
    for node in graph.nodes:
        # An unknown op is refused for itself, so its outputs raise no second complaint.
        folds = node.op_type not in CONVERTERS or node.converter.folds
        if node.op_type == "Shape" or (folds and known.issuperset(node.inputs)):
            known.update(node.outputs)
    return known


def needed_on_host(graph: Graph) -> set[str]:
    """The tensors whose values, and not only whose shapes, decide the shape of another."""
    needed: set[str] = set()
    for node in reversed(graph.nodes):
        if node.op_type == "Shape" or node.op_type not in CONVERTERS:
            continue
        if needed.intersection(node.outputs):
            needed.update(node.inputs)
        slots = node.converter.host_slots
        needed.update(name for index, name in enumerate(node.inputs) if index in slots)
        needed.discard("")
    return needed


def host_input_names(graph: Graph) -> set[str]:
    """The graph inputs that are sizes, axes or scales: at most a vector, and deciding a shape."""
    needed = needed_on_host(graph)
    return {
        value.name
        for value in graph.inputs
        if value.name in needed and (value.shape is None or len(value.shape) <= 1)
    }
