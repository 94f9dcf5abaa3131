"""The backward pass of a fused kernel: MLX and the ops write it, and it is fused too."""

from collections.abc import Sequence
from functools import lru_cache, partial

import mlx.core as mx

from mlxpool.core.derivatives import pulled_back
from mlxpool.core.formula import graph
from mlxpool.core.formula.graph import Node
from mlxpool.core.job import Spec
from mlxpool.core.problem import Arrays, Call, Gradients, Problem
from mlxpool.core.streams import Placed
from mlxpool.fusion.graph import replay, tracing
from mlxpool.fusion.graph.simplify import with_deviations
from mlxpool.fusion.patterns.base import FusedOp
from mlxpool.fusion.patterns.sweep import SUMS
from mlxpool.fusion.program import Program
from mlxpool.fusion.refusals import Unfusable
from mlxpool.runtime import backends
from mlxpool.runtime.plain import Backend


def _is_float(value: Node | Spec) -> bool:
    return mx.issubdtype(value.dtype, mx.floating)


def _is_kept(node: Node) -> bool:
    """Whether it is a result that a pool keeps for its gradient, and has none of its own."""
    return node.primitive == "Pool" and (node.result > 0 or not _is_float(node))


class FusedBackward:
    """From a problem's operands, results and cotangents, to the operands' gradients.

    It reads keys, notes and sums from the results, and computes all else of the forward pass again.
    A maximum that it compares cells with then has the same last bit as they do.
    """

    def __init__(self, problem: Problem, backend: Backend) -> None:
        op, operands = problem.op, problem.op.operands(problem)
        assert isinstance(op, FusedOp)
        forward = tracing.trace_on(lambda xs: op.unfused(problem, replay.pool, *xs), operands)
        forward = with_deviations(replay.Replay(forward).prove().results)
        self._present: list[int] = []

        def pull_back(arrays: Sequence[mx.array]) -> list[mx.array]:
            found = _pull_back(forward, arrays[: len(operands)], arrays[len(operands) :])
            self._present = list(found)
            return list(found.values())

        gradients = tracing.trace_on(pull_back, [*operands, *forward])
        kept = {
            node: graph.placeholder(position, node)
            for position, node in enumerate(forward, len(operands) + len(forward))
            if node.primitive in SUMS or _is_kept(node)
        }
        gradients = graph.redirect(gradients, kept)
        pairs = list(zip(self._present, gradients, strict=True))
        floats = {position: node for position, node in pairs if _is_float(operands[position])}
        # MLX passes a gradient on through a cast to an integer or a mask. Hardly any program asks
        # for one, so they stay out of the kernels, where they would always be computed.
        others = {position: node for position, node in pairs if position not in floats}
        self._present = [*floats, *others]
        self._fused = Program(list(floats.values()), backend, derive, backward=True).replay
        self._unfused = replay.Replay(list(others.values())).prove()

    def __call__(self, operands: Arrays, results: Arrays, cotangents: Arrays) -> Gradients:
        arrays = [*operands, *cotangents, *results]
        gradients = [*self._fused(arrays), *self._unfused(arrays)]
        found = dict(zip(self._present, gradients, strict=True))
        return tuple(map(found.get, range(len(operands))))


@lru_cache(maxsize=1024)
def derive(problem: Problem, backend: Backend) -> FusedBackward | None:
    """None if the derivatives hold something that cannot be traced."""
    try:
        with backends.using(backend):
            return FusedBackward(problem, backend)
    except Unfusable:
        return None


def _pull_back(
    results: Sequence[Node], arrays: Sequence[mx.array], cotangents: Sequence[mx.array]
) -> dict[int, mx.array]:
    """Node by node, because a pool is only a marker in a trace, which MLX cannot differentiate."""
    values = replay.Replay(results).values(arrays)
    varying: set[Node] = set()
    for node in values:
        moves = node.primitive == "Input" or any(source in varying for source in node.inputs)
        if moves and not _is_kept(node) and node.primitive != "StopGradient":
            varying.add(node)
    totals: dict[Node, mx.array] = {}

    def add(nodes: Sequence[Node], terms: Sequence[mx.array | None]) -> None:
        for node, term in zip(nodes, terms, strict=False):
            if node in varying and term is not None:
                totals[node] = totals[node] + term if node in totals else term

    add(results, cotangents)
    for node in reversed(list(values)):
        if node in totals and node.inputs:
            inputs = [values[source] for source in node.inputs]
            if node.primitive == "Pool":
                add(node.inputs, _pool_vjp(node, inputs, totals[node]))
            elif node.primitive == "Deviation":
                add(node.inputs, [_deviation_vjp(inputs[0], node.arguments, totals[node])])
            else:
                moving = [i for i, source in enumerate(node.inputs) if source in varying]
                terms = pulled_back(partial(_result, node), inputs, moving, [totals[node]])
                add([node.inputs[i] for i in moving], terms)
    return {node.arguments[0]: total for node, total in totals.items() if not node.inputs}


def _result(node: Node, *inputs: mx.array) -> list[mx.array]:
    return [replay.run(node, list(inputs))[node.result]]


def _deviation_vjp(x: mx.array, axes: Sequence[int], cotangent: mx.array) -> mx.array:
    """What passes through the mean adds up to zero, or to NaN, which needs no sweep to tell."""
    mean = mx.mean(x, axes, keepdims=True)
    return (x - (mean + 0 * mean)) * 2 * (cotangent + 0 * cotangent)


def _pool_vjp(node: Node, inputs: list[mx.array], cotangent: mx.array) -> Sequence[mx.array | None]:
    (problem,) = node.arguments
    on = Placed(None)

    def run(posed: Problem, *arrays: mx.array) -> Arrays:
        # An op of several passes is taken apart, so that each pass can fuse.
        return posed.op.steps(posed, on, replay.pool, *arrays)

    outputs = replay.pool(problem, *inputs)
    cotangents = [
        cotangent if i == node.result else mx.zeros_like(y) for i, y in enumerate(outputs)
    ]
    return problem.op.vjp(Call(problem, tuple(inputs), on, run, True), outputs, tuple(cotangents))
