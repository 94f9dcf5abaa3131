"""Points in maps as windows, and the jobs over them. See metal/geometry/points.metal."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Literal, NamedTuple

import mlx.core as mx

from mlxpool.core.job import Job, Spec
from mlxpool.core.windows.geometry import Frame, Shape, channel_trait, magnitude

MOST_LEVELS = 8
MOST_POINTS = 64  # of a query in one map
MOST_IN_IMAGE = 2**30  # cells, and points
FARTHEST = 2.0**25  # in cells: a position beyond it has no reflection

# Where a coordinate's range lies: -1 to 1 from edge to edge or from centre to centre, or 0 to 1.
Range = Literal["edges", "centres", "fractions"]


class Points(NamedTuple):
    """The operands are the maps, the points' coordinates and, for attention, their weights.

    A grid has one map, one head and a point to a query. Attention is channels last.
    """

    leading: Shape
    maps: tuple[Shape, ...]
    queries: Shape
    channels: int
    channels_last: bool
    place_dtype: mx.Dtype
    taps: int = 2  # along each axis: 1 is nearest, 2 linear and 4 cubic
    padding: str = "zeros"
    range: Range = "edges"
    heads: int = 1
    points: int = 1  # of a query, in each map
    weight_dtype: mx.Dtype | None = None

    @property
    def weighted(self) -> bool:
        return self.weight_dtype is not None

    @property
    def rank(self) -> int:
        return len(self.maps[0])

    @property
    def corners(self) -> int:
        """The cells that a point reads."""
        return self.taps**self.rank

    @property
    def images(self) -> int:
        return math.prod(self.leading)

    @property
    def samples(self) -> int:
        return self.images * self.heads

    @property
    def starts(self) -> list[int]:
        """Each map's first cell, and then the number of cells."""
        return list(accumulate(map(math.prod, self.maps), initial=0))

    @property
    def cells(self) -> int:
        return self.starts[-1]

    @property
    def query_points(self) -> int:
        return len(self.maps) * self.points

    @property
    def sample_points(self) -> int:
        return math.prod(self.queries) * self.query_points

    def _shape(self, items: Shape, *channels: int) -> Shape:
        inner = (*items, *channels) if self.channels_last else (*channels, *items)
        return (*self.leading, *inner)

    @property
    def full_shape(self) -> Shape:
        if self.weighted:
            return self._shape((self.cells,), self.heads, self.channels)
        return self._shape(self.maps[0], self.channels)

    @property
    def pooled_shape(self) -> Shape:
        return self._shape(self.queries, self.heads * self.channels)

    @property
    def point_specs(self) -> dict[str, Spec]:
        shape = (*self.leading, *self.queries)
        if self.weight_dtype is None:
            return {"places": Spec((*shape, self.rank), self.place_dtype)}
        shape = (*shape, self.heads, len(self.maps), self.points)
        places = Spec((*shape, self.rank), self.place_dtype)
        return {"places": places, "weights": Spec(shape, self.weight_dtype)}

    @property
    def traits(self) -> str:
        layout = "last" if self.channels_last else "first"
        kind = f"{self.rank}d taps={self.taps} points={len(self.maps)}x{self.points} {layout}"
        sizes = f"cells={magnitude(self.cells)} queries={magnitude(math.prod(self.queries))}"
        return f"{kind} {channel_trait(self.channels)} {sizes} samples={magnitude(self.samples)}"

    def mapped(self, count: int) -> "Points":
        return self._replace(leading=(count, *self.leading))

    def smaller(self) -> Iterator["Points"]:
        maps = tuple((2, 5 + i, 7 - i % 3)[-self.rank :] for i in range(len(self.maps)))
        queries = (1 + 150 // self.query_points,) if self.weighted else (2, 5, 15)[-self.rank :]
        if not self.weighted and self.rank == 2:
            queries = (10, 15)
        small = self._replace(leading=(3,), maps=maps, queries=queries, heads=min(self.heads, 2))
        for channels in (*range(24 + self.channels % 8, min(self.channels, 512), 8), self.channels):
            yield small._replace(channels=channels)


class SampleJob(Job[Points]):
    @property
    def frames(self) -> tuple[None, Frame]:
        """It takes no load, which would be worked out again for every point that reads a cell."""
        points = self.windows
        items, channels = (
            (math.prod(points.queries[:-1]), points.queries[-1]),
            points.heads * points.channels,
        )
        if points.channels_last:
            return None, Frame((points.images, *items, channels), 1, True)
        return None, Frame((points.images, channels, *items), 2, False)


class PointGradientJob(Job[Points]):
    """Its results are the gradients of the coordinates and of any weights."""

    @property
    def full_dtype(self) -> mx.Dtype:
        return self.source


class MapGradientJob(Job[Points]):
    """Its source is the cotangent."""
