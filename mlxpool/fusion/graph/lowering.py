"""From the nodes of a traced function to the formulas of a kernel."""

from collections.abc import Collection, Mapping

from mlxpool.core.formula import graph
from mlxpool.core.formula.elementwise import ELEMENTWISE
from mlxpool.core.formula.formulas import operand_name, variable
from mlxpool.core.formula.graph import Node, Shape
from mlxpool.fusion.graph.views import VIEWS, Layout, NeedsCopy, View, Views, viewed

# Metal binds 31 buffers, and a kernel may have two formulas besides its own arrays.
MOST_OPERANDS = 8
_MOST_STEPS = 96


class TooLarge(Exception):
    """A kernel cannot hold this node as well, so MLX has to compute it."""

    def __init__(self, node: Node) -> None:
        self.node = node


def stopped(operand: Node) -> Node:
    """Not yet a StopGradient, which may be a node of the graph that its own kernel replaces."""
    return graph.arithmetic("Stopped", operand)


def for_mlx(node: Node) -> Node:
    """Rewrites each node of a graph that has been cut."""
    if node.primitive == "Stopped":
        return graph.arithmetic("StopGradient", *node.inputs)
    return node.reading(map(_as_broadcast, node.inputs)) if node.primitive in ELEMENTWISE else node


def _as_broadcast(node: Node) -> Node:
    """`mx.compile` merges a broadcast into its kernel, but stops at a reshape."""
    source = graph.unshaped(node)
    is_same = node.shape == (1,) * (len(node.shape) - len(source.shape)) + source.shape
    return graph.view("Broadcast", source, node.shape) if is_same and source is not node else node


class Lowering:
    """Turns nodes into formulas, and collects the arrays that those read.

    Views move down to the operands, each of which gets the rank of the kernel's shape. An inexact
    step's argument says whether its quick form will do.
    """

    def __init__(self, inlined: Collection[Node], compared: Collection[Node]) -> None:
        self.operands: dict[Node, Node] = {}  # each array's variable
        self._inlined, self._compared = inlined, compared
        self._known: dict[tuple[Node, Views], Node] = {}
        self._steps, self._most_operands = 0, MOST_OPERANDS

    def allow_more(self) -> None:
        """Makes room for a kernel's second formula."""
        self._steps, self._most_operands = 0, len(self.operands) + MOST_OPERANDS // 2

    def formula(
        self,
        node: Node,
        shape: Shape | None = None,
        given: Mapping[Node, Node] = {},
        also: Collection[Node] = (),
    ) -> Node:
        """Of `node`, reshaped. It stops at the formulas `given`, and inlines `also` too."""

        def lower(node: Node, views: Views, reader: Node) -> Node:
            if node in given:
                return given[node]
            if node.primitive in VIEWS:
                return lower(node.inputs[0], (View.of(node), *views), reader)
            if node.primitive == "Constant":
                return node
            if node not in also and node not in self._inlined:
                return self._operand(node, views, reader)
            if (node, views) not in self._known:
                self._steps += 1
                if self._steps > _MOST_STEPS:
                    raise TooLarge(node)
                inputs = [lower(source, views, node) for source in node.inputs]
                self._known[node, views] = self._step(node, inputs)
            return self._known[node, views]

        same = shape is None or shape == node.shape
        return lower(node, () if same else (View("Reshape", shape or ()),), node)

    def _step(self, node: Node, inputs: list[Node]) -> Node:
        exact = ELEMENTWISE[node.primitive].exact
        quick = node.dtype.size == 2 and node not in self._compared
        return graph.make(node.primitive, inputs, () if exact else (quick,), (), node.dtype)

    def _operand(self, node: Node, views: Views, reader: Node) -> Node:
        try:
            array = Layout.dense(node.shape).through(views).packed(node)
        except NeedsCopy:
            array = viewed(node, views)
        if array not in self.operands:
            if len(self.operands) == self._most_operands:
                raise TooLarge(reader)
            self.operands[array] = variable(operand_name(len(self.operands)), node.dtype)
        return self.operands[array]
