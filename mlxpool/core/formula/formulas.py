"""Elementwise work without shapes: a graph of scalars whose inputs have names."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import mlx.core as mx

from mlxpool.core.formula import graph, writing
from mlxpool.core.formula.elementwise import ELEMENTWISE, MAPPED
from mlxpool.core.formula.graph import Node
from mlxpool.core.streams import StreamOrDevice

# An M1's instructions for a step, in its precise form and its quick one. Any other takes two.
_LENGTHS = {
    **dict.fromkeys(["Divide", "Rsqrt", "Sqrt"], (12, 3)),
    **dict.fromkeys(["Exp", "Log", "Sigmoid"], (40, 8)),
    **dict.fromkeys(["Erf", "Expm1", "Log10", "Log1p", "Log2", "Tanh"], (70, 70)),
    "LogAddExp": (100, 75),
    "Power": (300, 25),
    **dict.fromkeys(["Cos", "Sin"], (300, 300)),
}
_BFLOAT_ROUNDING = 5


def variable(name: str, dtype: mx.Dtype) -> Node:
    return graph.make("Input", (), (name,), (), dtype)


def operand_name(position: int) -> str:
    return f"operand{position}"


def variables(formulas: Iterable[Node]) -> list[str]:
    return [node.arguments[0] for node in graph.ordered(formulas) if node.primitive == "Input"]


def steps(formulas: Iterable[Node]) -> list[str]:
    return [node.primitive for node in graph.ordered(formulas) if node.inputs]


def on_cells(formula: Node, fixed: Collection[str]) -> Node:
    """Without the work on the `fixed` variables alone, which a thread does once for its cells."""

    def hoisted(node: Node) -> Node:
        is_fixed = node.inputs and {*variables([node])} <= {*fixed, "fixed"}
        return variable("fixed", node.dtype) if is_fixed else node

    return graph.rewrite([formula], hoisted)[0]


def effort(formula: Node) -> float:
    """About the instructions for one value. Plain arithmetic takes 16-bit values in pairs."""

    def of(node: Node) -> float:
        if node.arguments:
            return 10 if node.arguments[0] else 25
        return 2 if ELEMENTWISE[node.primitive].text == MAPPED else node.dtype.size / 4

    return sum(of(node) for node in graph.ordered([formula]) if node.inputs)


def inexact_types(formulas: Iterable[Node]) -> set[mx.Dtype]:
    return {node.dtype for node in graph.ordered(formulas) if node.inputs and node.arguments}


def length(formulas: Iterable[Node]) -> int:
    """About the instructions in their code for one value on an M1, which has none for bfloat16."""

    def of(node: Node) -> int:
        name = "Multiply" if writing.is_whole_power(node) else node.primitive
        precise, quick = _LENGTHS.get(name, (2, 2))
        rounding = _BFLOAT_ROUNDING * (node.dtype == mx.bfloat16)
        return rounding + (quick if True in node.arguments else precise)

    return sum(of(node) for node in graph.ordered(formulas) if node.inputs)


def precise(formula: Node) -> Node:
    """Without quick forms."""

    def slowed(node: Node) -> Node:
        arguments = (False,) if node.inputs and node.arguments else node.arguments
        return graph.make(node.primitive, node.inputs, arguments, node.shape, node.dtype)

    return graph.rewrite([formula], slowed)[0]


def named(arrays: Sequence[mx.array]) -> dict[str, mx.array]:
    return {operand_name(position): array for position, array in enumerate(arrays)}


def evaluate(
    formulas: Sequence[Node], given: Mapping[str, mx.array], stream: StreamOrDevice = None
) -> list[mx.array]:
    """With MLX's own operations, which broadcast."""
    values: dict[Node, mx.array] = {}
    for node in graph.ordered(formulas):
        inputs = [values[source] for source in node.inputs]
        if node.primitive == "Input":
            values[node] = given[node.arguments[0]]
        elif node.primitive == "Constant":
            values[node] = mx.array(graph.value_of(node), node.dtype)
        elif node.primitive == "AsType":
            values[node] = inputs[0].astype(node.dtype, stream=stream)
        else:
            values[node] = ELEMENTWISE[node.primitive].function(*inputs, stream=stream)
    return [values[node] for node in formulas]
