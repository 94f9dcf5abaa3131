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
from mlxpool.core.formula.elementwise import ELEMENTWISE, has_text
from mlxpool.core.formula.graph import Node
from mlxpool.core.problem import Problem
from mlxpool.fusion import models, preview
from mlxpool.fusion.cache import Prepared
from mlxpool.fusion.fused import Fused
from mlxpool.fusion.graph.views import VIEWS
from mlxpool.fusion.patterns.base import FusedOp
from mlxpool.fusion.patterns.cutting import Cutting
from mlxpool.fusion.program import Program
from mlxpool.runtime import backends
from mlxpool.runtime.explanation import Explanation

_FREE = (*VIEWS, "Constant", "Input", "Pool", "StopGradient", "Literal")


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
    # Why the whole runs unfused, if it does. A module's kernels are then those of its children.
    refusal: str = ""

    def __str__(self) -> str:
        lines = [f"not fused: {self.refusal}"] * bool(self.refusal)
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
    if isinstance(function, mlx.nn.Module) and callable(function):
        function = function.__call__
    if isinstance(function, MethodType):
        function, args = function.__func__, (function.__self__, *args)
    if not isinstance(function, Fused):
        return None
    whole = _alone(function, args, kwargs)
    backend = backends.choose()
    if not (whole.refusal and backend.has_kernels and isinstance(function, models.FusedCall)):
        return whole
    kernels, left_out = list[FusedKernel](), list[LeftOut]()

    def visit(child: mlx.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        with backends.using(backend):
            part = _alone(models.FusedCall(type(child)), (child, *args), kwargs)
        kernels.extend(part.kernels)
        left_out.extend([LeftOut(type(child).__name__, part.refusal)] if part.refusal else [])
        left_out.extend(part.left_out)
        return bool(part.refusal)

    preview.visit_children(args[0], args[1:], kwargs, visit)
    return FusionExplanation(tuple(kernels), tuple(left_out), whole.refusal)


def _alone(function: Fused, args: tuple[Any, ...], kwargs: dict[str, Any]) -> FusionExplanation:
    if not (backend := backends.choose()).has_kernels:
        hint = 'pass backend="metal" or "cuda" to see what a GPU would do'
        return FusionExplanation(refusal=f"the mlx back end has no kernels; {hint}")
    plan = function.plan(args, kwargs, backend)
    if not isinstance(plan, Prepared):
        return FusionExplanation(refusal=str(plan))
    return _of_program(plan.traced.program)


def _of_program(program: Program) -> FusionExplanation:
    problems: list[Problem] = []
    for node in {node.call: node for node in program.replay.nodes}.values():
        if node.primitive in ("Call", "Pool"):
            problems += node.arguments if node.primitive == "Pool" else node.arguments[0].pools
    cutting = program.cutting
    rest = {node.call: node for node in cutting.left_over() if node.primitive not in _FREE}
    return FusionExplanation(
        tuple(map(_kernel, problems)),
        tuple(LeftOut(_name(node), _reason(node, cutting)) for node in rest.values()),
    )


def _name(node: Node) -> str:
    return node.arguments[0].name if node.primitive == "Call" else node.primitive


def _kernel(problem: Problem) -> FusedKernel:
    op, job = problem.op, problem.op.job(problem)
    name = job.name if job else type(op).__name__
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
    return "its result is returned, or read by something that cannot take it in"


def _is_spread(node: Node, cutting: Cutting) -> bool:
    """Whether elementwise work leads from `node` to a broadcast."""
    while readers := cutting.readers[node]:
        node = readers[0]
        if node.primitive not in (*ELEMENTWISE, "Reshape"):
            return node.primitive == "Broadcast"
    return False
