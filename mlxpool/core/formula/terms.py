"""Writes down a formula by running a function on terms in place of arrays."""

from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import mlx.core as mx

from mlxpool.core.formula import formulas, graph
from mlxpool.core.formula.elementwise import LOOSE
from mlxpool.core.formula.graph import Node


@dataclass(frozen=True)
class Term:
    """A row of float32 values. The class has MLX's names for its functions: `Term.maximum(x, 0)`.

    Its arithmetic is `LOOSE`, for a kernel that rounds once.
    """

    formula: Node

    dtype = mx.float32
    ndim = 1

    @staticmethod
    def of(value: Any) -> "Term":
        return value if isinstance(value, Term) else Term(graph.constant(float(value), mx.float32))

    @staticmethod
    def variable(position: int) -> "Term":
        return Term(formulas.variable(formulas.operand_name(position), mx.float32))

    def _step(self, primitive: str, *others: Any) -> "Term":
        inputs = [Term.of(x).formula for x in (self, *others)]
        arguments = ("loose",) if primitive in LOOSE else ()
        return Term(graph.make(primitive, inputs, arguments, (), mx.float32))

    add = __add__ = __radd__ = partialmethod(_step, "Add")
    multiply = __mul__ = __rmul__ = partialmethod(_step, "Multiply")
    subtract = partialmethod(_step, "Subtract")
    maximum = partialmethod(_step, "Maximum")
    minimum = partialmethod(_step, "Minimum")
    erf = partialmethod(_step, "Erf")
    sigmoid = partialmethod(_step, "Sigmoid")
    tanh = partialmethod(_step, "Tanh")

    def __truediv__(self, other: "Term | float") -> "Term":
        """A function's own divisor becomes a factor, which is cheaper."""
        return self._step("Divide", other) if isinstance(other, Term) else self * (1 / other)

    def astype(self, dtype: mx.Dtype) -> "Term":
        return self
