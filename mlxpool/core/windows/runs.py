"""Runs of tokens as windows, and the job that reduces them. See metal/geometry/runs.metal."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import mlx.core as mx

from mlxpool.core.job import Job, Spec
from mlxpool.core.windows.axes import ceil_div
from mlxpool.core.windows.geometry import Frame, Shape, channel_trait, magnitude
from mlxpool.core.windows.planes import ENOUGH_SAMPLES

Bounds = Literal["all", "leading", "trailing", "single", "packed", "ids"]
# A mask weighs tokens too, but is taken to hold runs of zeros, which are worth not loading.
Weights = Literal["unweighted", "mask", "token_weights", "cell_weights"]


def window_count(length: int, size: int, stride: int) -> int:
    """A partial last window counts, if it has a token that none before it has."""
    return min(ceil_div(max(length - size, 0), stride) + 1, ceil_div(length, stride))


class Runs(NamedTuple):
    """Over an array that is seen as (sequences, rows of each, length, channels).

    The operands are that array and then, if there are any, bounds, weights and parameters.
    """

    sizes: tuple[int, int, int, int]
    full_shape: Shape
    pooled_shape: Shape  # of all of an op's results together
    bounds: Bounds = "all"
    segments: int = 1
    weights: Weights = "unweighted"
    weight_dtype: mx.Dtype = mx.float32
    parameters: int = 0
    logits: bool = False  # whether the weights are logarithms, so that -inf marks padding
    window: tuple[int, int] | None = None  # the size and stride of segments of a padded row

    @property
    def rows(self) -> int:
        return self.sizes[0] * self.sizes[1]

    @property
    def length(self) -> int:
        return self.sizes[2]

    @property
    def channels(self) -> int:
        return self.sizes[3]

    @property
    def packed(self) -> bool:
        """Whether an operand says which tokens each segment has."""
        return self.bounds in ("packed", "ids")

    @property
    def reduced_sizes(self) -> Shape:
        return (*self.sizes[:2], self.segments, self.channels)

    @property
    def traits(self) -> str:
        length = f"length={math.gcd(self.length, 8)}n,{magnitude(self.length)}"
        segments = f"segments={magnitude(self.segments)}"
        segments += f" window={self.window[0]}s{self.window[1]}" if self.window else ""
        return f"{self.bounds} {self.weights} {channel_trait(self.channels)} {length} {segments}"

    def operands(self, dtype: mx.Dtype) -> dict[str, Spec]:
        sequences = self.sizes[0]
        specs = {"source": Spec(self.full_shape, dtype)}
        if self.bounds != "all":
            shapes = {"packed": (self.segments + 1,), "ids": (sequences, self.length)}
            specs["bounds"] = Spec(shapes.get(self.bounds, (sequences,)), mx.int32)
        if self.weights != "unweighted":
            shape = self.full_shape if self.weights == "cell_weights" else (sequences, self.length)
            specs["weights"] = Spec(shape, self.weight_dtype)
        if self.parameters:
            specs["parameters"] = Spec((self.parameters,), mx.float32)
        return specs

    @property
    def separable(self) -> int:
        """The sequences or else, if those are few, the rows of each or the channels."""
        sequences, rows, _, channels = self.sizes
        return sequences if sequences >= ENOUGH_SAMPLES else max(sequences, rows, channels)

    def narrowed(self, count: int) -> "Runs":
        dim = next(dim for dim in (0, 1, 3) if self.sizes[dim] == self.separable)
        sequences, rows, length, channels = (
            count if i == dim else n for i, n in enumerate(self.sizes)
        )
        results = math.prod(self.pooled_shape) // math.prod(self.reduced_sizes)
        return self._replace(
            sizes=(sequences, rows, length, channels),
            full_shape=(sequences, rows, length, channels),
            pooled_shape=(sequences, results, rows, self.segments, channels),
            parameters=rows * channels if self.parameters > 1 else self.parameters,
        )

    def resized(self, change: Callable[[int], Any]) -> "Runs":
        sequences, rows, length = map(change, self.sizes[:3])
        full, pooled = ((*map(change, shape),) for shape in (self.full_shape, self.pooled_shape))
        return Runs((sequences, rows, length, self.channels), full, pooled, *self[3:])

    def smaller(self) -> Iterator["Runs"]:
        results = math.prod(self.pooled_shape) // math.prod(self.reduced_sizes)
        channels = min(self.channels, 8 + self.channels % 8)
        sizes = (4, 2, min(self.length, 40 + self.length % 8), channels)
        segments, window = min(self.segments, 5), self.window
        if window:
            window = (min(window[0], 11), min(window[1], 11 if window[1] >= window[0] else 7))
            segments = window_count(sizes[2], *window)
        yield self._replace(
            sizes=sizes,
            full_shape=sizes,
            pooled_shape=(4, results * 2, segments, channels),
            segments=segments,
            window=window,
            parameters=2 * channels if self.parameters > 1 else self.parameters,
        )


class RunJob(Job[Runs]):
    @property
    def frames(self) -> tuple[Frame, Frame]:
        sequences, rows, _, channels = self.windows.sizes
        pooled = (sequences, self.reducer.results, rows, self.windows.segments, channels)
        return Frame(self.windows.sizes, 2, True), Frame(pooled, 3, True)


class RunGradientJob(Job[Runs]):
    """Its source is the pool's, and its target has that shape too."""

    @property
    def full_dtype(self) -> mx.Dtype:
        return self.source

    @property
    def frames(self) -> tuple[Frame, Frame]:
        return Frame(self.windows.sizes, 2, True), Frame(self.windows.sizes, 2, True)
