"""A kernel that is given one array in several roles, as in `pool(x) - x`."""

from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from mlxpool.core.job import Spec
from mlxpool.core.problem import Arrays, Problem, Run
from mlxpool.core.streams import Placed
from mlxpool.fusion.patterns.base import FusedOp
from mlxpool.fusion.patterns.transformed import Transformed


@dataclass(frozen=True)
class Sharing(FusedOp):
    """Takes each array once, so that its gradient is summed inside the backward kernel."""

    kernel: Transformed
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

    def for_training(self, problem: Problem) -> "Sharing":
        return replace(self, kernel=self.kernel.for_training(problem))

    def contents(self, problem: Problem) -> list[str]:
        return self.kernel.contents(problem)
