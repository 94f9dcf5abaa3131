"""A resize that writes into its concatenation with other arrays, as in a U-Net's decoder."""

from dataclasses import dataclass, replace

import mlx.core as mx

from mlxpool.core.formula.graph import Node
from mlxpool.core.job import Spec
from mlxpool.core.problem import Arrays, Problem, Run
from mlxpool.core.windows.resizing import LONGEST_ROW, ResizeJob, Resizing
from mlxpool.fusion.patterns.base import FusedOp
from mlxpool.fusion.patterns.cutting import Cutting
from mlxpool.fusion.patterns.transformed import Transformed

_MOST_NEIGHBOURS = 7
_MOST_OPERANDS = 24  # Metal has 31 buffers, and the arguments need a few


@dataclass(frozen=True)
class Joined(FusedOp[Resizing]):
    """The kernel's operands, and then the other parts in order."""

    kernel: Transformed
    neighbours: tuple[int, ...]  # their channels
    place: int  # how many come before the resized part

    def job(self, problem: Problem[Resizing]) -> ResizeJob:
        job = self.kernel.job(problem.replace(op=self.kernel))
        assert isinstance(job, ResizeJob)
        job = replace(job, neighbours=self.neighbours, place=self.place)
        shape, axis = job.writes[0][1].shape, problem.windows.channel_axis

        def part(channels: int) -> Spec:
            return Spec((*shape[:axis], channels, *shape[axis + 1 :]), job.target)

        beside = ((f"neighbour[{i}]", part(count)) for i, count in enumerate(self.neighbours))
        return replace(
            job, reads=(*job.reads, *beside), writes=(("target", part(sum(job.widths))),)
        )

    def operands(self, problem: Problem[Resizing]) -> tuple[Spec, ...]:
        return tuple(spec for _, spec in self.job(problem).reads)

    def results(self, problem: Problem[Resizing]) -> tuple[Spec, ...]:
        return (self.job(problem).writes[0][1],)

    def unfused(self, problem: Problem[Resizing], run: Run, *arrays: mx.array) -> Arrays:
        own = len(arrays) - len(self.neighbours)
        parts = list(arrays[own:])
        parts.insert(self.place, *self.kernel.unfused(problem, run, *arrays[:own]))
        return (mx.concatenate(parts, problem.windows.channel_axis),)

    def inexact_types(self) -> set[mx.Dtype]:
        return self.kernel.inexact_types()

    def contents(self, problem: Problem[Resizing]) -> list[str]:
        return [*self.kernel.contents(problem), "Concatenate"]


def join(cutting: Cutting, last: Node, fused: Problem, operands: list[Node]) -> bool:
    """Whether a resize's `last` value only goes into a concatenation, which it then replaces."""
    op, windows, readers = fused.op, fused.windows, list(cutting.readers[last])
    if not (isinstance(windows, Resizing) and isinstance(op, Transformed)) or op.backward:
        return False
    if last in cutting.needed or len(readers) != 1 or last.shape != windows.pooled_shape:
        return False
    (node,), axis = readers, windows.channel_axis
    if node.primitive != "Concatenate" or node in cutting.replaced:
        return False
    others = [part for part in node.inputs if part is not last]
    if node.arguments[0] % len(node.shape) != axis or len(others) != len(node.inputs) - 1:
        return False
    is_few = 0 < len(others) <= min(_MOST_NEIGHBOURS, _MOST_OPERANDS - len(operands))
    if not (is_few and all(part.size for part in others) and node.size <= LONGEST_ROW):
        return False
    joined = Joined(op, tuple(part.shape[axis] for part in others), node.inputs.index(last))
    operands = [*operands, *others]
    cutting.replace([node], cutting.launch(fused.replace(op=joined), operands, [node]), operands)
    return True
