"""Arrays that are read more than once, whose gradients a backward kernel then adds up."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from mlxpool.core.formula import graph
from mlxpool.core.formula.elementwise import FLOATS
from mlxpool.core.formula.graph import Node
from mlxpool.core.job import Spec
from mlxpool.core.problem import Arrays, Problem, Run
from mlxpool.core.streams import Placed
from mlxpool.fusion.patterns.base import FusedOp
from mlxpool.fusion.patterns.sweep import Sweep


@dataclass(frozen=True)
class _Around(FusedOp):
    """Runs a kernel with other operands or results than its own."""

    kernel: FusedOp

    def for_training(self, problem: Problem) -> "_Around":
        trained = self.kernel.for_training(problem)
        assert isinstance(trained, FusedOp)
        return replace(self, kernel=trained)

    def contents(self, problem: Problem) -> list[str]:
        return self.kernel.contents(problem)


@dataclass(frozen=True)
class Sharing(_Around):
    """Takes once an array that its kernel has in several roles, as in `pool(x) - x`."""

    sources: tuple[int, ...]  # for each of the kernel's operands, which of this op's it is

    @property
    def batches(self) -> bool:  # type: ignore[override]
        return self.kernel.batches

    def operands(self, problem: Problem) -> tuple[Spec, ...]:
        specs = self.kernel.operands(problem)
        return tuple(dict(zip(self.sources, specs, strict=True)).values())

    def results(self, problem: Problem) -> tuple[Spec, ...]:
        return self.kernel.results(problem)

    def unfused(self, problem: Problem, run: Run, *arrays: mx.array) -> Arrays:
        return self.kernel.unfused(problem, run, *(arrays[i] for i in self.sources))

    def steps(
        self, problem: Problem, on: Placed, run: Run, /, *arrays: Any, **kwargs: Any
    ) -> Arrays:
        return run(problem.replace(op=self.kernel), *(arrays[i] for i in self.sources))


@dataclass(frozen=True)
class PassingOn(_Around):
    """Its first result is its kernel's only operand, for a later kernel to read."""

    def operands(self, problem: Problem) -> tuple[Spec, ...]:
        return self.kernel.operands(problem)

    def results(self, problem: Problem) -> tuple[Spec, ...]:
        return *self.operands(problem), *self.kernel.results(problem)

    def unfused(self, problem: Problem, run: Run, *arrays: mx.array) -> Arrays:
        return *arrays, *self.kernel.unfused(problem, run, *arrays)

    def steps(
        self, problem: Problem, on: Placed, run: Run, /, *arrays: Any, **kwargs: Any
    ) -> Arrays:
        return *arrays, *run(problem.replace(op=self.kernel), *arrays)


def pass_on(results: Sequence[Node]) -> list[Node]:
    """A kernel that reads an array and its statistics, as a norm does, gets both from their sweep.

    Whatever differentiates that kernel differentiates the sweep too, so no zeros pass through it.
    """
    changes: dict[Node, Node] = {}
    sweeps: dict[Node, set[Node]] = {}  # the statistics that each node's gradient reaches
    readers = graph.readers(results)
    position = {node: position for position, node in enumerate(readers)}
    for node in readers:
        is_followed = node.dtype in FLOATS and node.primitive not in ("Call", "StopGradient")
        met = set[Node]().union(*(sweeps[x] for x in node.inputs))
        sweeps[node] = met if is_followed else set()
        if _is_statistic(node):
            sweeps[node].add(node)
        elif node.primitive == "Pool":
            own = {graph.unshaped(x.inputs[0]): x for x in sorted(met, key=position.__getitem__)}
            given = [own.get(graph.unshaped(x)) for x in node.inputs]
            pairs = zip(node.inputs, given, strict=True)
            inputs = [graph.view("Reshape", _passing(y, 0), x.shape) if y else x for x, y in pairs]
            for sweep in filter(None, given):
                changes[node] = node.reading(inputs)
                siblings = (x for x in readers[sweep.inputs[0]] if x.call == sweep.call)
                changes.update({x: _passing(x, x.result + 1) for x in siblings})
    return graph.redirect(results, changes)


def _is_statistic(node: Node) -> bool:
    op = node.arguments[0].op if node.primitive == "Pool" else None
    is_reduction = isinstance(op, Sweep) and op.apart and not op.stored
    return is_reduction and len(node.inputs) == 1 and node.inputs[0].dtype in FLOATS


def _passing(sweep: Node, result: int) -> Node:
    (problem,) = sweep.arguments
    problem = problem.replace(op=PassingOn(problem.op, derive=problem.op.derive))
    shape, dtype = problem.results[result]
    return graph.make("Pool", sweep.inputs, (problem,), shape, dtype, result)
