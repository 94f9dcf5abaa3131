"""What all fused kernels share: the work that they stand for gives them their derivatives."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import mlx.core as mx

from mlxpool.core.derivatives import pushed_on
from mlxpool.core.problem import Arrays, Call, Gradients, Op, Problem, Run, plain_steps
from mlxpool.core.streams import Placed
from mlxpool.core.windows.geometry import G
from mlxpool.runtime import backends
from mlxpool.runtime.plain import Backend

# From a problem's operands, results and cotangents, to the operands' gradients.
Backward = Callable[[Arrays, Arrays, Arrays], Gradients]
Derive = Callable[[Problem, Backend], Backward | None]


@dataclass(frozen=True)
class FusedOp(Op[G]):
    # Makes the fused backward pass. It is handed in, since it cuts graphs into these very ops.
    derive: Derive | None = field(default=None, kw_only=True, repr=False)

    @abstractmethod
    def unfused(self, problem: Problem[G], run: Run, *arrays: mx.array) -> Arrays:
        """The results from MLX's operations, with `run` for each pool."""

    @abstractmethod
    def contents(self, problem: Problem[G]) -> list[str]:
        """The names of the steps that the kernel takes, in order."""

    def plain(self, problem: Problem[G], on: Placed, /, *arrays: Any, **kwargs: Any) -> Arrays:
        with mx.stream(on.stream):
            return self.unfused(problem, plain_steps(on), *arrays)

    def vjp(self, call: Call[G], outputs: Arrays, cotangents: Arrays) -> Gradients:
        if self.derive and (backward := self.derive(call.problem, backends.choose())):
            return backward(call.inputs, outputs, cotangents)
        return tuple(mx.vjp(partial(self._listed, call), list(call.inputs), list(cotangents))[1])

    def jvp(self, call: Call[G], tangents: Arrays) -> Gradients:
        """Only by the operands that move: a tangent of zeros makes NaN of an infinite slope."""
        return tuple(pushed_on(partial(self._listed, call), call.inputs, call.moving, tangents))

    def vjp_by_result(self, call: Call[G], cotangents: Arrays) -> Arrays:
        """Leaves out each result that nothing uses, to which MLX gives a cotangent of zeros."""

        def through(position: int) -> list[mx.array]:
            def result(*arrays: mx.array) -> mx.array:
                return self._listed(call, *arrays)[position]

            gradients = mx.vjp(result, list(call.inputs), [cotangents[position]])[1]
            is_used = mx.stop_gradient(mx.any(cotangents[position]))
            return [mx.where(is_used, gradient, mx.zeros_like(gradient)) for gradient in gradients]

        terms = zip(*map(through, range(len(cotangents))), strict=True)
        return tuple(reduce(mx.add, each) for each in terms)

    def _listed(self, call: Call[G], *arrays: mx.array) -> list[mx.array]:
        return list(self.unfused(call.problem, call.run, *arrays))
