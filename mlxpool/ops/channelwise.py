"""What follows a convolution, as one pass: a join, a bias or a norm, a residual, an activation.

`mx.compile` fuses the arithmetic too, but reads one element at a time once a vector is broadcast,
copies each part of a join apart, and on CUDA takes seconds to compile each kernel.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import mlx.core as mx

from mlxpool.core.job import Part, Spec, float_bits, type_name
from mlxpool.core.problem import Arrays, Op, Problem
from mlxpool.core.streams import Placed
from mlxpool.core.windows.rows import RowJob, Rows

# An operand has a value for each element, for each channel of each sample, or for each channel.
Spread = Literal["cell", "sample", "channel"]


class Step(NamedTuple):
    """An argument is a float, or the number of a value: 0 for the joined parts, then the operands,
    then the steps before this one."""

    function: str
    arguments: tuple[int | float, ...]

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)  # Python takes the value 1 for the number 1.0.

    def __hash__(self) -> int:
        return tuple.__hash__(self)


_TEXTS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "maximum": "pool_larger({}, {})",
    "minimum": "pool_smaller({}, {})",
    "sigmoid": "1.0f / (1.0f + pool_exp(-{}))",
    "tanh": "pool_tanh({})",
    "erf": "pool_erf({})",
}


@dataclass(frozen=True)
class Channelwise(Op):
    """Takes the parts of its `Rows` and then the operands. Computes in float32, and rounds once."""

    batches: ClassVar[bool] = False

    spreads: tuple[tuple[Spread, mx.Dtype], ...]
    formula: tuple[Step, ...]

    def operands(self, problem: Problem) -> tuple[Spec, ...]:
        rows: Rows = problem.windows
        parts = (Spec((*rows.leading, width), problem.dtype) for width in rows.widths)
        return (*parts, *(Spec(shape_of(spread, rows), dtype) for spread, dtype in self.spreads))

    def plain(self, problem: Problem, on: Placed, *arrays: mx.array) -> Arrays:
        parts = len(problem.windows.widths)
        given = [on.concatenate(list(arrays[:parts]), -1), *arrays[parts:]]
        values = [on.astype(x, mx.float32) for x in given]
        for step in self.formula:
            values.append(getattr(on, step.function)(*_arguments(step, values.__getitem__, float)))
        return (on.astype(values[-1], problem.dtype),)

    def job(self, problem: Problem) -> RowJob | None:
        if math.prod(problem.full.shape) >= 2**31 - 2**12:
            return None
        operands = tuple((f"operand{i}", dtype) for i, (_, dtype) in enumerate(self.spreads, 1))
        files, source = ("dialect_math", "schedules/fused/rows"), "\n".join(self._struct())
        formula = Part("PoolFormula", files, source, operands=operands)
        return RowJob(problem.windows, formula, problem.dtype)

    def _struct(self) -> Iterator[str]:
        operands, vector = list(enumerate(self.spreads, 1)), "pool_vec<float, N>"
        yield "struct PoolFormula {"
        yield from (f"  const device {type_name(dtype)}* operand{i};" for i, (_, dtype) in operands)
        yield "  template <int N>"
        yield f"  static POOL_FN {vector}"
        yield f"  apply(PoolFormula self, PoolRowOffsets at, {vector} x0) {{"
        for i, (spread, _) in operands:
            load = f"pool_load<N>(self.operand{i} + at.{spread})"
            yield f"    const {vector} x{i} = pool_convert({load}, 0.0f);"
        yield "    POOL_UNROLL\n    for (int i = 0; i < N; i++) {"
        yield from (
            f"      const float v{i} = pool_get(x{i}, i);" for i in range(len(operands) + 1)
        )
        for i, step in enumerate(self.formula, len(operands) + 1):
            arguments = _arguments(step, "v{}".format, lambda x: f"pool_from_bits({float_bits(x)})")
            yield f"      const float v{i} = {_TEXTS[step.function].format(*arguments)};"
        yield f"      pool_set(x0, i, v{len(operands) + len(self.formula)});"
        yield "    }\n    return x0;\n  }\n};"


def shape_of(spread: Spread, rows: Rows) -> tuple[int, ...]:
    samples, *cells = rows.leading
    kept = {"cell": rows.leading, "sample": (samples, *(1 for _ in cells)), "channel": ()}
    return (*kept[spread], sum(rows.widths))


def _arguments(step: Step, value: Callable[[int], Any], number: Callable[[float], Any]) -> list:
    return [value(x) if isinstance(x, int) else number(x) for x in step.arguments]
