"""How much loading may compute. A few bytes of a file can ask for a tensor of any size."""

import math
from collections.abc import Mapping, Sequence
from itertools import zip_longest

import numpy as np

from ..graph.nodes import Graph, Node, walk
from ..graph.values import integers
from ..running.execution import run_node

# Loading computes this many values, and some more for each value that the file holds.
FREE_VALUES = 2**27
VALUES_FOR_EACH_STORED = 8
MOST_IN_A_TENSOR = 2**32
MOST_NODES_FROM_FUNCTIONS = 10**6


class Budget:
    def __init__(self, graph: Graph) -> None:
        given = (x for node in walk(graph.nodes) for x in node.attributes.values())
        stored = [*graph.constants.values(), *(x for x in given if isinstance(x, np.ndarray))]
        self.left = FREE_VALUES + VALUES_FOR_EACH_STORED * sum(x.size for x in stored)

    def allows(self, node: Node, constants: Mapping[str, np.ndarray]) -> bool:
        """Take what running the node costs, if that much is left. Raises if it could never run."""
        try:
            cost = _values(node, constants)
        except (ValueError, TypeError, IndexError, ArithmeticError):
            cost = 0  # The node is malformed, and running it says how.
        if cost > max(MOST_IN_A_TENSOR, self.left):
            raise ValueError(
                f"{node} would compute {cost:,} values, and the limit is {MOST_IN_A_TENSOR:,}"
            )
        if cost > self.left:
            return False
        self.left -= cost
        return True


def _values(node: Node, constants: Mapping[str, np.ndarray]) -> int:
    """At least as many as the node writes, and as it reads if it reads them all."""
    inputs = [constants[name] for name in node.inputs if name]
    kind, shapes = node.kind, [x.shape for x in inputs]
    if kind in ("Constant", "Shape", "Size"):
        return 0
    if kind == "Slice":
        return math.prod(run_node(node, constants)[node.outputs[0]].shape)
    if kind == "ConstantOfShape":
        return _broadcast(integers(inputs[0]), [1] * inputs[0].size)
    if kind == "Expand":
        return _broadcast(shapes[0], integers(inputs[1]))
    if kind == "Tile":
        return inputs[0].size * math.prod(integers(inputs[1]))
    if kind == "Range":
        start, limit, delta = (x.item() for x in inputs)
        return max(math.ceil((limit - start) / delta), 0)
    if kind == "Gather":
        return inputs[0].size // shapes[0][node.attributes.get("axis", 0)] * inputs[1].size
    if kind == "GatherND":
        depth = node.attributes.get("batch_dims", 0) + shapes[1][-1]
        return math.prod(shapes[1][:-1]) * math.prod(shapes[0][depth:]) + inputs[1].size
    if kind == "NonZero":
        return inputs[0].size * inputs[0].ndim
    if kind == "NonMaxSuppression":
        return inputs[1].size * shapes[1][-1]
    if node.converter.layout == "broadcast" and kind != "Concat":
        return _broadcast(*shapes) * max(len(shapes) - 1, 1)
    # A reduction fills an axis that was empty.
    return sum(math.prod(max(size, 1) for size in shape) for shape in shapes)


def _broadcast(*shapes: Sequence[int]) -> int:
    return math.prod(map(max, zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)))
