"""A cheap convolution, then a transformed pool, with nothing stored in between."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlxpool.core.job import Spec
from mlxpool.core.problem import Arrays, Run, Windowed
from mlxpool.core.streams import Placed
from mlxpool.core.windows.axes import UNIT_AXIS, Sliding
from mlxpool.core.windows.planes import Windows
from mlxpool.fusion.patterns.base import FusedOp
from mlxpool.fusion.patterns.transformed import Transformed
from mlxpool.schedules.builder import identity
from mlxpool.schedules.fused.convolved import ConvolvedJob, Filter


@dataclass(frozen=True)
class ConvolvedPool(FusedOp[Windows]):
    """Operands: the weights with their output channel last, the input, and the rest of `then`'s."""

    batches = False
    filter: Filter
    then: Transformed

    def _fitted(self, problem: Windowed) -> Filter:
        """With sizes that follow the pool's, which the first-use check shrinks."""

        def fitted(axis: Sliding, out: int) -> Sliding:
            if out == axis.out:
                return axis
            size = max(axis.size - (axis.out - out) * axis.stride, 1)
            after = (out - 1) * axis.stride + axis.span - axis.before - size
            return axis._replace(size=size, out=out, after=max(after, 0))

        outputs = (axis.size for axis in problem.windows.axes)
        return self.filter._replace(axes=tuple(map(fitted, self.filter.axes, outputs)))

    def operands(self, problem: Windowed) -> tuple[Spec, ...]:
        (axes, depth, depthwise), windows = self._fitted(problem), problem.windows
        (_, dtype), *rest = self.then.operands(problem)
        weights = (*(axis.kernel for axis in axes), depth, windows.channels)
        channels = windows.channels if depthwise else depth
        x = (*windows.leading, *(axis.size for axis in axes), channels)
        return Spec(weights, dtype), Spec(x, dtype), *rest

    def results(self, problem: Windowed) -> tuple[Spec, ...]:
        return self.then.results(problem)

    def unfused(self, problem: Windowed, run: Run, *arrays: mx.array) -> Arrays:
        (weights, x, *rest), (axes, _, depthwise) = arrays, self._fitted(problem)
        convolved = mx.conv_general(
            x,
            mx.moveaxis(weights, -1, 0),
            stride=[axis.stride for axis in axes],
            padding=([axis.before for axis in axes], [axis.after for axis in axes]),
            kernel_dilation=[axis.dilation for axis in axes],
            groups=problem.windows.channels if depthwise else 1,
        )
        return self.then.unfused(problem, run, convolved, *rest)

    def job(self, problem: Windowed) -> ConvolvedJob:
        """The pool's own load goes inside one that carries the weights and the input's sizes."""
        pool, fitted = self.then.job(problem), self._fitted(problem)
        after, (*_, down, across) = pool.load or identity("Source"), (UNIT_AXIS, *fitted.axes)
        fields = ((f"after.{name}", value) for name, value in after.fields)
        load = after._replace(
            struct=f"PoolConvolving<Source, {after.struct}>",
            fields=(("height", down.size), ("width", across.size), *fields),
        )
        reads = ["load.weights", *(name.replace("load.", "load.after.") for name, _ in pool.reads)]
        more: dict[str, Any] = {"load": load, "store": pool.store, "filter": fitted}
        return self.pose(ConvolvedJob, pool.name, problem, pool.reducer, reads, **more)

    def example(self, problem: Windowed, on: Placed, rng: np.random.Generator) -> Arrays:
        """With finite weights: MLX's own convolutions differ on whether padding meets a weight."""
        weights, *rest = super().example(problem, on, rng)
        return on.nan_to_num(weights, 0.5, 1, -1), *rest

    def inexact_types(self) -> set[mx.Dtype]:
        return self.then.inexact_types()

    def contents(self, problem: Windowed) -> list[str]:
        return ["Convolution", *self.then.contents(problem)]
