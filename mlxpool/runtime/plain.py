"""The "mlx" back end, and what every back end provides."""

import mlx.core as mx

from mlxpool.core.problem import Arrays, Problem
from mlxpool.core.slabs import plainly
from mlxpool.core.streams import Placed
from mlxpool.runtime.explanation import Explanation


class Backend:
    """Lazy operations on a stream, with no derivative rules. This one composes plain MLX."""

    name = "mlx"
    has_kernels = False
    serves_any_stream = False  # otherwise a CPU stream gets plain MLX, whatever was asked for

    def run(self, problem: Problem, on: Placed, *arrays: mx.array) -> Arrays:
        return tuple(plainly(problem, on, *arrays))

    def explain(self, problem: Problem, device: mx.Device) -> Explanation:
        return Explanation(Backend.name, "plain")


PLAIN = Backend()
