"""Channels-last arrays seen as rows of channels, for the work between a network's pools."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import mlx.core as mx

from mlxpool.core.job import Job, Part

# With a formula's operands, these stay within the 31 buffers that Metal binds.
MOST_PARTS = 8


@dataclass(frozen=True)
class Rows:
    """Arrays of shape (*leading, width), one for each of `widths`, joined on the last axis."""

    leading: tuple[int, ...]
    widths: tuple[int, ...]

    @property
    def full_shape(self) -> tuple[int, ...]:
        return (*self.leading, sum(self.widths))

    @property
    def pooled_shape(self) -> tuple[int, ...]:
        return self.full_shape

    def smaller(self) -> Iterator["Rows"]:
        leading = tuple(min(size, 3) for size in self.leading)
        yield Rows(leading, tuple(8 + math.gcd(width, 8) for width in self.widths))


@dataclass(frozen=True)
class RowJob(Job):
    """Every element of the joined parts goes through `formula`, which may read other operands."""

    rows: Rows
    formula: Part
    dtype: mx.Dtype

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(f"parts[{index}]" for index in range(len(self.rows.widths)))

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*self.parts, *(f"formula.{name}" for name, _ in self.formula.operands))

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("target",)
