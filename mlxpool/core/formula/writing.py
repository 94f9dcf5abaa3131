"""Writes formulas as kernel text, in the steps of metal/transforms/elementwise.metal."""

from collections.abc import Iterable, Sequence

import mlx.core as mx

from mlxpool.core.formula import graph
from mlxpool.core.formula.elementwise import ELEMENTWISE, MAPPED
from mlxpool.core.formula.graph import Node
from mlxpool.core.job import float_bits, type_name

FILES = ("transforms/cuts", "transforms/elementwise")
_WHOLE_POWERS = range(9)


def vector(dtype: mx.Dtype) -> str:
    return f"pool_vec<{type_name(dtype)}, N>"


def statements(formulas: Sequence[Node]) -> tuple[list[str], list[str]]:
    """Lines that compute N lanes of the formulas from their variables, and each result's name."""
    lines: list[str] = []
    names: dict[Node, str] = {}
    for node in graph.ordered(formulas):
        if node.primitive == "Input":
            names[node] = node.arguments[0]
        elif node.primitive == "Constant":
            bits = float_bits(float(graph.value_of(node)))
            names[node] = f"pool_splat<N>({type_name(node.dtype)}(pool_from_bits({bits})))"
        else:
            names[node] = f"step{len(lines)}"
            expression = _expression(node, [names[source] for source in node.inputs])
            lines.append(f"const {vector(node.dtype)} {names[node]} = {expression};")
    return lines, [names[node] for node in formulas]


def is_whole_power(node: Node) -> bool:
    """Such a power is a few products."""
    if node.primitive != "Power" or node.inputs[-1].primitive != "Constant":
        return False
    return graph.value_of(node.inputs[-1]) in _WHOLE_POWERS


def _expression(node: Node, inputs: list[str]) -> str:
    result = type_name(node.dtype)
    if is_whole_power(node):
        power = int(graph.value_of(node.inputs[-1]))
        return f"pool_map<{result}, PoolWholePower<{power}>>({inputs[0]})"
    name, text = node.primitive, ELEMENTWISE[node.primitive].text
    if "loose" in node.arguments:
        name, text = f"Loose{name}", MAPPED
    assert text is not None
    quick = "true" if True in node.arguments else "false"
    return text.format(*inputs, name=name, result=result, quick=quick, operands=", ".join(inputs))


def block(opening: str, lines: Iterable[str], closing: str = "}") -> list[str]:
    return [f"{opening} {{", *(f"  {line}" for line in lines), closing]


def method(signature: str, lines: Iterable[str], parameters: str = "int N") -> list[str]:
    return [f"template <{parameters}>", *block(f"static POOL_FN {signature}", lines)]


def struct(name: str, lines: Iterable[str]) -> str:
    return "\n".join(block(f"struct {name}", lines, "};\n"))
