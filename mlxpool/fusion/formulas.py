"""Elementwise work without shapes: a graph of scalars whose inputs have names."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.formula import graph
from mlxpool.core.formula.elementwise import ELEMENTWISE
from mlxpool.core.formula.graph import Node, Shape
from mlxpool.core.job import Spec
from mlxpool.fusion.graph.views import VIEWS, Layout, NeedsCopy, View, Views, viewed

# Metal binds 31 buffers, and a kernel may have two formulas besides its own arrays.
MOST_OPERANDS = 8
_MOST_STEPS = 96


class TooLarge(Exception):
    """A kernel cannot hold this node as well, so MLX has to compute it."""

    def __init__(self, node: Node) -> None:
        self.node = node


class Operand(NamedTuple):
    """An array that broadcasts to a kernel's shape."""

    dtype: mx.Dtype
    repeats: tuple[int, ...]  # its axes of size 1. They count from the end, as vmap adds in front.

    @staticmethod
    def of(node: Node, shape: Shape) -> "Operand":
        ones = [axis - len(shape) for axis, size in enumerate(node.shape) if size == 1]
        return Operand(node.dtype, () if node.shape == shape else tuple(ones))

    def spec(self, shape: Shape) -> Spec:
        sizes = (
            1 if axis in self.repeats else size for axis, size in enumerate(shape, -len(shape))
        )
        return Spec(tuple(sizes), self.dtype)


def variable(name: str, dtype: mx.Dtype) -> Node:
    return graph.make("Input", (), (name,), (), dtype)


def operand_name(position: int) -> str:
    return f"operand{position}"


def variables(formulas: Iterable[Node]) -> list[str]:
    return [node.arguments[0] for node in graph.ordered(formulas) if node.primitive == "Input"]


def steps(formulas: Iterable[Node]) -> list[str]:
    return [node.primitive for node in graph.ordered(formulas) if node.inputs]


def effort(formula: Node) -> float:
    """About the instructions for one value. Plain arithmetic takes 16-bit values in pairs."""

    def of(node: Node) -> float:
        if node.arguments:
            return 10 if node.arguments[0] else 25
        return 2 if "pool_map" in (ELEMENTWISE[node.primitive].text or "") else node.dtype.size / 4

    return sum(of(node) for node in graph.ordered([formula]) if node.inputs)


def precise(formula: Node) -> Node:
    """Without quick forms."""

    def slowed(node: Node) -> Node:
        is_inexact = node.inputs and node.arguments
        return (
            graph.make(node.primitive, node.inputs, (False,), (), node.dtype)
            if is_inexact
            else node
        )

    return graph.rewrite([formula], slowed)[0]


def named(arrays: Sequence[mx.array]) -> dict[str, mx.array]:
    return {operand_name(position): array for position, array in enumerate(arrays)}


def evaluate(formulas: Sequence[Node], given: Mapping[str, mx.array]) -> list[mx.array]:
    """With MLX's own operations, which broadcast."""
    values: dict[Node, mx.array] = {}
    for node in graph.ordered(formulas):
        inputs = [values[source] for source in node.inputs]
        if node.primitive == "Input":
            values[node] = given[node.arguments[0]]
        elif node.primitive == "Constant":
            values[node] = mx.array(graph.value_of(node), node.dtype)
        elif node.primitive == "AsType":
            values[node] = inputs[0].astype(node.dtype)
        else:
            values[node] = ELEMENTWISE[node.primitive].function(*inputs)
    return [values[node] for node in formulas]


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
