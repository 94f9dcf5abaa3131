"""Rehearse launches on arrays too large to hold, to find offsets that overflow 32 bits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from .buffers import Buffer, Operand, layout_buffers
from .kernel import EmulatedKernel
from .launch import Launch
from .runner import Walk

# Inputs up to this size, such as parameters and tables, keep their values. The rest read as zero.
_LARGEST_REAL_INPUT = 1 << 20
_EDGE_GROUPS = 2


class Reach(NamedTuple):
    kernel: str
    operand: Operand
    # One past the highest element that was touched.
    elements: int


class Rehearsal:
    """Stands in for `mx.fast.metal_kernel`, and runs only the first and last threadgroups.

    A signed overflow or a negative offset is a fault as usual. An unsigned offset that wraps
    stays in bounds, and shows in `reaches` instead. Results are zeros, and are not to be evaluated.
    """

    def __init__(self) -> None:
        self.reaches: list[Reach] = []

    def __call__(self, *arguments: Any, **options: Any) -> EmulatedKernel:
        return EmulatedKernel(*arguments, **options, submit=self._run)

    def _run(self, launch: Launch, inputs: Sequence[mx.array], _: Sequence[mx.array]) -> None:
        operands = [*launch.inputs, *launch.outputs]
        bound = {x.name: Buffer(b"", zeros=x.size * x.dtype.size) for x in operands}
        for operand, array in zip(launch.inputs, inputs, strict=True):
            bound |= layout_buffers(operand, operand.row_strides)
            if operand.size <= _LARGEST_REAL_INPUT:
                bound[operand.name] = Buffer(bytes(memoryview(array)))
        reaches = launch.walk(bound, Walk(edge_groups=_EDGE_GROUPS)).reaches
        name = launch.program.name
        self.reaches += [Reach(name, x, reaches[x.name] // x.dtype.size) for x in operands]
