"""Elementwise nodes as the steps of a `Channelwise` kernel."""

import math
from collections.abc import Callable
from functools import lru_cache, partial, reduce
from typing import TYPE_CHECKING, Any

from mlxpool.ops.channelwise import Step

if TYPE_CHECKING:
    from .clusters import Block

# The number of a value, or a float.
Term = int | float
Emit = Callable[..., Any]


def _clip(f: Emit, x: Term, min: Term | None = None, max: Term | None = None) -> Term:
    x = x if min is None else f("maximum", x, min)
    return x if max is None else f("minimum", x, max)


def _leak(f: Emit, x: Term, alpha: Term = 0.01) -> Term:
    return f("add", f("maximum", x, 0.0), f("multiply", alpha, f("minimum", x, 0.0)))


def _hard_sigmoid(f: Emit, x: Term, alpha: float = 0.2, beta: float = 0.5) -> Term:
    return _clip(f, f("add", f("multiply", x, alpha), beta), 0.0, 1.0)


def _gelu(f: Emit, x: Term, approximate: str = "none") -> Term:
    if approximate == "tanh":
        cubic = f("add", f("multiply", f("multiply", x, x), 0.044715), 1.0)
        gate = f("tanh", f("multiply", f("multiply", x, math.sqrt(2 / math.pi)), cubic))
    else:
        gate = f("erf", f("multiply", x, math.sqrt(0.5)))
    return f("multiply", x, f("multiply", f("add", gate, 1.0), 0.5))


def _step(function: str) -> Callable[..., Term]:
    return lambda f, *terms: f(function, *terms)


# Each takes the function that adds a step, the node's inputs, and its attributes.
FORMULAS: dict[str, Any] = {
    "Add": _step("add"),
    "Sub": _step("subtract"),
    "Mul": _step("multiply"),
    "Div": _step("divide"),
    "Sigmoid": _step("sigmoid"),
    "Tanh": _step("tanh"),
    "Erf": _step("erf"),
    "Bias": _step("add"),
    "Affine": lambda f, x, gain, offset: f("add", f("multiply", x, gain), offset),
    "Sum": lambda f, *terms: reduce(partial(f, "add"), terms),
    "Relu": lambda f, x: f("maximum", x, 0.0),
    "Clip": _clip,
    "LeakyRelu": _leak,
    "PRelu": _leak,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda f, x: f("multiply", x, _hard_sigmoid(f, x, 1 / 6)),
    "Swish": lambda f, x, alpha=1.0: f("multiply", x, f("sigmoid", f("multiply", x, alpha))),
    "Gelu": _gelu,
}


@lru_cache(maxsize=4096)
def formula_of(block: "Block", first: str) -> tuple[tuple[str, ...], tuple[Step, ...]]:
    """The names of the operands besides `first`, and the steps."""
    nodes = [node for node in block.nodes if node is not block.join]
    read = {name for node in nodes for name in node.inputs}
    names = tuple(name for name in block.inputs if name in read and name != first)
    terms: dict[str, Term] = {name: float(x) for name, x in block.numbers.items()}
    terms.update({name: number for number, name in enumerate([first, *names])})
    steps: list[Step] = []

    def emit(function: str, *arguments: Term) -> int:
        steps.append(Step(function, arguments))
        return len(names) + len(steps)

    for node in nodes:
        given = {k: x if isinstance(x, str) else float(x) for k, x in node.attributes.items()}
        terms[node.outputs[0]] = FORMULAS[node.kind](emit, *map(terms.get, node.inputs), **given)
    # The kernel stores its last value, and a node such as a Clip with no bounds adds none.
    if (result := terms[block.nodes[-1].outputs[0]]) != len(names) + len(steps):
        emit("multiply", result, 1.0)
    return names, tuple(steps)
