"""What all fused kernels share: the work that they stand for gives them their derivatives."""

from abc import abstractmethod
from functools import partial, reduce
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
        """Only by the operands that move: a tangent of zeros makes NaN of an infinite slope."""

        def moved(*arrays: mx.array) -> list[mx.array]:
            given = dict(zip(call.moving, arrays, strict=True))
            return self._listed(call, *(given.get(i, x) for i, x in enumerate(call.inputs)))

        primals, given = ([each[i] for i in call.moving] for each in (call.inputs, tangents))
        return tuple(mx.jvp(moved, primals, given)[1])

    def vjp_by_result(self, call: Call, cotangents: Arrays) -> Arrays:
        """Leaves out each result that nothing uses, to which MLX gives a cotangent of zeros."""

        def through(position: int) -> list[mx.array]:
            def result(*arrays: mx.array) -> mx.array:
                return self._listed(call, *arrays)[position]

            gradients = mx.vjp(result, list(call.inputs), [cotangents[position]])[1]
            is_used = mx.stop_gradient(mx.any(cotangents[position]))
            return [mx.where(is_used, gradient, mx.zeros_like(gradient)) for gradient in gradients]

        terms = zip(*map(through, range(len(cotangents))), strict=True)
        return tuple(reduce(mx.add, each) for each in terms)

    def _listed(self, call: Call, *arrays: mx.array) -> list[mx.array]:
        return list(self.unfused(call.problem, call.run, *arrays))
