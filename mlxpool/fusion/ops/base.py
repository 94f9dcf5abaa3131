"""What all fused kernels share: the work that they stand for gives them their derivatives."""

from abc import abstractmethod
from typing import Any

import mlx.core as mx

from mlxpool.core.problem import Arrays, Call, Op, Problem, Run
from mlxpool.core.streams import Placed


class FusedOp(Op):
    @abstractmethod
    def unfused(self, problem: Problem, run: Run, *arrays: mx.array) -> Arrays:
        """The results from MLX's operations, with `run` for each pool."""

    @abstractmethod
    def contents(self, problem: Problem) -> list[str]:
        """The names of the steps that the kernel takes, in order."""

    def plain(self, problem: Problem, on: Placed, /, *arrays: Any, **kwargs: Any) -> Arrays:
        with mx.stream(on.stream):
            return self.unfused(problem, lambda pool, *xs: pool.op.plain(pool, on, *xs), *arrays)

    def vjp(self, call: Call, outputs: Arrays, cotangents: Arrays) -> tuple[mx.array | None, ...]:
        from mlxpool.fusion import gradients  # which partitions into these ops

        return gradients.backward(call.problem)(call.inputs, outputs, cotangents)

    def jvp(self, call: Call, tangents: Arrays) -> tuple[mx.array | None, ...]:
        def unfused(*arrays: mx.array) -> list[mx.array]:
            return list(self.unfused(call.problem, call.run, *arrays))

        return tuple(mx.jvp(unfused, list(call.inputs), list(tangents))[1])
