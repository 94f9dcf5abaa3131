"""What the kernels over points share: their traits, and how threads are dealt items."""

import math
from collections.abc import Collection

from mlxpool.core.job import Job
from mlxpool.core.windows.axes import ceil_div
from mlxpool.core.windows.geometry import Shape
from mlxpool.core.windows.points import Points
from mlxpool.schedules.builder import Builder

MOST_SUMS = 64  # that a thread holds
_WORDS_IN_FLIGHT = 32


def widest(job: Job[Points]) -> int:
    """The most channels in one load."""
    points = job.windows
    return math.gcd(job.chunk, points.channels) if points.channels_last else 1


def room(job: Job[Points]) -> int:
    """How many of the widest vectors a thread may have in flight from each cell of a point."""
    words = ceil_div(widest(job) * job.source.size, 4)
    return max(_WORDS_IN_FLIGHT // (max(job.windows.corners, 4) * words), 1)


def usual_band(job: Job[Points]) -> int:
    """A SIMD group should cover a line of the cache along a row, and a threadgroup a patch."""
    return 16 if job.windows.channels_last and job.windows.channels > 4 else 32


def point_builder(
    job: Job[Points],
    lanes: int = 1,
    batch: int = 1,
    team: int = 0,
    rows: int = 1,
    without: Collection[str] = (),
) -> Builder:
    """Without `team`, a team has enough threads to take all of an item's channels at once."""
    points = job.windows
    vectors = points.channels // lanes
    team = team or ceil_div(vectors, batch)
    builder = Builder(job, "Point", without)
    builder.trusted_lanes = lanes
    weight = points.weight_dtype or job.source
    builder.types(Coordinate=points.place_dtype, Weight=weight)
    builder.constants(
        rank=points.rank,
        taps=points.taps,
        corners=points.corners,
        padding=f"POOL_{points.padding.upper()}",
        range=f"POOL_{points.range.upper()}",
        levels=len(points.maps),
        points=points.points,
        weighted=points.weighted,
        channels_last=points.channels_last,
        lanes=lanes,
        batch=batch,
        rows=rows,
        ragged=vectors % (team * batch) > 0,
    )
    for number, (sizes, start) in enumerate(zip(points.maps, points.starts, strict=False)):
        builder.field(f"maps[{number}].start", start, fixed=not number)
        for axis, size in enumerate(reversed(sizes)):
            builder.field(f"maps[{number}].size[{axis}]", size)
    # So few channels are all in one thread's batch, which is compiled in already.
    few = points.channels == batch * lanes
    builder.field("channels", points.channels, few)
    builder.field("images", points.images)
    builder.field("cells", points.cells)
    builder.field("queries", math.prod(points.queries))
    builder.divisor("by_heads", points.heads, not points.weighted)
    builder.divisor("by_team", team, few)
    return builder


def seat(builder: Builder, job: Job[Points], items: Shape, band: int, rows_each: int = 1) -> int:
    """Sets out a sample's items in bands of about so many columns. Returns the number of seats."""
    columns, rows = items[-1], math.prod(items[:-1])
    if rows == 1 or columns < 2 * band:
        band = columns
    elif columns % band and columns < 4 * band:
        band = ceil_div(columns, columns // band)
    bands, down = ceil_div(columns, band), ceil_div(rows, rows_each)
    builder.field("rows", rows)
    builder.field("columns", columns)
    builder.divisor("by_band", band)
    builder.divisor("by_bands", bands)
    builder.divisor("by_rows", down)
    return job.windows.samples * bands * band * down
