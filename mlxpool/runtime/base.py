"""What every back end provides."""

from dataclasses import dataclass
from typing import Protocol

import mlx.core as mx

from mlxpool.core.problem import Problem


@dataclass(frozen=True)
class Explanation:
    """How one pooling call runs. The kernel fields are None where no kernel is involved."""

    backend: str
    variant: str
    vector_width: int | None = None
    threadgroup: int | None = None
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        parts = [f"{self.backend} back end", f"variant {self.variant}"]
        if self.threadgroup is not None:
            parts += [f"vector width {self.vector_width}", f"threadgroup {self.threadgroup}"]
        return ", ".join([*parts, *self.notes])


class Backend(Protocol):
    """Lazy operations on the current stream, with no derivative rules of their own."""

    name: str

    def __hash__(self) -> int: ...

    def pool(self, problem: Problem, x: mx.array) -> mx.array: ...

    def pool_with_indices(self, problem: Problem, x: mx.array) -> tuple[mx.array, mx.array]: ...

    def select(self, problem: Problem, tangent: mx.array, x: mx.array) -> mx.array:
        """The change of the pooled array when `x` changes by `tangent`."""

    def spread(self, problem: Problem, cotangent: mx.array, x: mx.array) -> mx.array:
        """The gradient of `x`, given the gradient of the pooled array."""

    def unpool(self, problem: Problem, values: mx.array, indices: mx.array) -> mx.array: ...

    def explain(self, problem: Problem, name: str) -> Explanation:
        """How the method called `name` would run."""
