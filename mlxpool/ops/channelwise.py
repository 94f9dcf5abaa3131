"""What follows a convolution, as one pass: a join, a bias or a norm, a residual, an activation.

`mx.compile` fuses the arithmetic too, but reads one element at a time once a vector is broadcast,
copies each part of a join apart, and on CUDA takes seconds to compile each kernel.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Literal

import mlx.core as mx

from mlxpool.core.formula import formulas, writing
from mlxpool.core.formula.graph import Node
from mlxpool.core.job import Part, Reducer, Spec, type_name
from mlxpool.core.problem import Arrays, Op, Problem
from mlxpool.core.streams import Placed
from mlxpool.core.windows.rows import RowJob, Rows

# An operand has a value for each element, for each channel of each sample, or for each channel.
Spread = Literal["cell", "sample", "channel"]


@dataclass(frozen=True)
class Channelwise(Op[Rows]):
    """Takes the parts of its `Rows` and then the operands. Computes in float32, and rounds once."""

    batches: ClassVar[bool] = False

    spreads: tuple[tuple[Spread, mx.Dtype], ...]
    formula: Node  # of the joined parts and then of each operand, as `Term.variable` numbers them

    def operands(self, problem: Problem[Rows]) -> tuple[Spec, ...]:
        rows = problem.windows
        parts = (Spec((*rows.leading, width), problem.dtype) for width in rows.widths)
        return (*parts, *(Spec(shape_of(spread, rows), dtype) for spread, dtype in self.spreads))

    def plain(self, problem: Problem[Rows], on: Placed, *arrays: mx.array) -> Arrays:
        parts = len(problem.windows.widths)
        given = [on.concatenate(list(arrays[:parts]), -1), *arrays[parts:]]
        values = formulas.named([on.astype(x, mx.float32) for x in given])
        return (on.astype(formulas.evaluate([self.formula], values, on.stream)[0], problem.dtype),)

    def job(self, problem: Problem[Rows]) -> RowJob | None:
        if math.prod(problem.full.shape) >= 2**31 - 2**12:
            return None
        reads = [f"parts[{i}]" for i in range(len(problem.windows.widths))]
        reads += [f"formula.{formulas.operand_name(i + 1)}" for i in range(len(self.spreads))]
        return self.pose(RowJob, "channelwise", problem, Reducer(_part(self)), reads)


@lru_cache(maxsize=512)
def _part(op: Channelwise) -> Part:
    vector, members, reads = writing.vector(mx.float32), [], []
    for position, (spread, dtype) in enumerate(op.spreads, 1):
        name = formulas.operand_name(position)
        members.append(f"const device {type_name(dtype)}* {name};")
        load = f"pool_load<N>(self.{name} + at.{spread})"
        reads.append(f"const {vector} {name} = pool_convert({load}, 0.0f);")
    lines, [result] = writing.statements([op.formula])
    given = f"PoolFormula self, PoolRowOffsets at, {vector} {formulas.operand_name(0)}"
    members += writing.method(f"{vector} apply({given})", [*reads, *lines, f"return {result};"])
    files, source = (*writing.FILES, "schedules/fused/rows"), writing.struct("PoolFormula", members)
    return Part("PoolFormula", files, source)


def shape_of(spread: Spread, rows: Rows) -> tuple[int, ...]:
    samples, *cells = rows.leading
    kept = {"cell": rows.leading, "sample": (samples, *(1 for _ in cells)), "channel": ()}
    return (*kept[spread], sum(rows.widths))
