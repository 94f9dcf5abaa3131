"""What all fused kernels share: the work that they stand for gives them their derivatives."""

from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar

import mlx.core as mx

from mlxpool.core.problem import Arrays, Call, Op, Problem, Run
from mlxpool.core.streams import Placed
from mlxpool.runtime import backends


class FusedOp(Op):
    fuses_backward: ClassVar[bool] = True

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

        if self.fuses_backward and (
            backward := gradients.backward(call.problem, backends.choose())
        ):
            return backward(call.inputs, outputs, cotangents)
        return tuple(mx.vjp(partial(self._listed, call), list(call.inputs), list(cotangents))[1])

    def jvp(self, call: Call, tangents: Arrays) -> tuple[mx.array | None, ...]:
        return tuple(mx.jvp(partial(self._listed, call), list(call.inputs), list(tangents))[1])

    def _listed(self, call: Call, *arrays: mx.array) -> list[mx.array]:
        return list(self.unfused(call.problem, call.run, *arrays))
