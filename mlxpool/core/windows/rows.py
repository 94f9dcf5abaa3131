"""Channels-last arrays seen as rows of channels, for the work between a network's pools."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlxpool.core.job import Job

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

    @property
    def traits(self) -> str:
        return f"parts={len(self.widths)} channels={math.gcd(8, *self.widths)}n"

    def smaller(self) -> Iterator["Rows"]:
        leading = tuple(min(size, 3) for size in self.leading)
        yield Rows(leading, tuple(8 + math.gcd(width, 8) for width in self.widths))


class RowJob(Job[Rows]):
    """Every element of the joined parts goes through a formula, which may read other operands."""

    role, headroom = "formula", 1
