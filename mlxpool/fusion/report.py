"""What `explain` says of a fused function."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from types import MethodType
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn

from mlxpool.api.explanation import explanation_of
from mlxpool.core.dtypes import dtype_name
from mlxpool.fusion.cutting import Cutting
from mlxpool.fusion.elementwise import ELEMENTWISE, has_text
from mlxpool.fusion.function import Fused
from mlxpool.fusion.graph import Node, Unfusable
from mlxpool.fusion.ops.base import FusedOp
from mlxpool.fusion.views import VIEWS
from mlxpool.runtime import backends
from mlxpool.runtime.explanation import Explanation

_FREE = (*VIEWS, "Constant", "Input", "Pool", "StopGradient", "Table")


class FusedKernel(NamedTuple):
    steps: tuple[str, ...]  # MLX's names for its operations, and the pools
    how: Explanation


class LeftOut(NamedTuple):
    step: str
    reason: str


@dataclass(frozen=True)
class FusionExplanation:
    """The kernels of one call, in order, and the steps that MLX runs instead."""

    kernels: tuple[FusedKernel, ...] = ()
    left_out: tuple[LeftOut, ...] = ()
    refusal: str = ""  # why the whole function runs unfused, if it does

    def __str__(self) -> str:
        if self.refusal:
            return f"not fused: {self.refusal}"
        lines = []
        for number, (steps, how) in enumerate(self.kernels, 1):
            lines += [f"kernel {number}: {' > '.join(steps)}", f"  {how}"]
        by_reason = sorted(Counter(self.left_out).items(), key=lambda item: item[0].reason)
        for reason, group in groupby(by_reason, lambda item: item[0].reason):
            names = (step + f" x{count}" * (count > 1) for (step, _), count in group)
            lines += [f"left to MLX: {', '.join(names)}", f"  {reason}"]
        return "\n".join(lines) or "nothing to compute"


def describe(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> FusionExplanation | None:
    """None if `function` is not fused."""
    if isinstance(function, mlx.nn.Module):
        function = function.__call__
    if isinstance(function, MethodType):
        function, args = function.__func__, (function.__self__, *args)
    if not isinstance(function, Fused):
        return None
    try:
        traced = function.traced(args, kwargs)
    except Unfusable as reason:
        return FusionExplanation(refusal=str(reason))
    if traced.program is None:
        return FusionExplanation(refusal=traced.refusal)
    if (cutting := traced.program.cutting) is None:
        return FusionExplanation(refusal="the mlx back end has no kernels; it is only compiled")
    calls = {node.call: node for node in traced.program.nodes if node.primitive == "Pool"}
    rest = [node for node in cutting.left_over() if node.primitive not in _FREE]
    return FusionExplanation(
        tuple(_kernel(node) for node in calls.values()),
        tuple(LeftOut(node.primitive, _reason(node, cutting)) for node in rest),
    )


def _kernel(node: Node) -> FusedKernel:
    (problem,) = node.arguments
    op = problem.op
    name = getattr(op.job(problem), "name", type(op).__name__)
    steps = op.contents(problem) if isinstance(op, FusedOp) else [name]
    return FusedKernel(
        tuple(steps), explanation_of(backends.choose(), problem, mx.default_device())
    )


def _reason(node: Node, cutting: Cutting) -> str:
    if node in cutting.reasons:
        return cutting.reasons[node]
    if node.primitive not in ELEMENTWISE:
        return "it is neither elementwise nor a pool that fuses with its neighbours"
    if not has_text(node):
        return f"kernels lack this operation on {dtype_name(node.inputs[-1].dtype)}"
    if node in cutting.left_to_mlx:
        return "its kernel has no room for more steps or operands"
    if _is_spread(node, cutting):
        return "it is computed once, on a small array"
    return "its result is returned, or needed by something other than a pool"


def _is_spread(node: Node, cutting: Cutting) -> bool:
    """Whether elementwise work leads from `node` to a broadcast."""
    while readers := cutting.readers[node]:
        node = readers[0]
        if node.primitive not in (*ELEMENTWISE, "Reshape"):
            return node.primitive == "Broadcast"
    return False
