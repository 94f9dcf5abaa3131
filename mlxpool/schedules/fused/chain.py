"""Same-size pools, joined along the channels. See metal/schedules/fused/chain.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlxpool.core.job import CHUNK_BYTES, Job
from mlxpool.core.launch import Launch
from mlxpool.core.windows.axes import ceil_div, evenly
from mlxpool.core.windows.geometry import Frame
from mlxpool.core.windows.planes import Windows
from mlxpool.schedules.builder import Builder
from mlxpool.schedules.choice import SIMD_WIDTH, Choice
from mlxpool.schedules.tables import LINE, SECTOR, Table

_MOST_STATE_BYTES = 320  # of registers, for the rows above
_FEWEST_ROWS = 8  # in a band, to pay for its margins
_MOST_ROWS = 256  # in a band, so that a packed winner can number its taps
_REGISTERS = 80  # more would leave too few threads to wait at the barriers in turn

Margins = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class ChainJob(Job[Windows]):
    """Its windows are single cells, and its state is what the links keep of the rows above."""

    role, headroom = "links", 1
    parts: int
    margins: tuple[Margins, Margins]  # the cells before and after its own that a result depends on
    shared: int  # bytes that a thread shows its neighbours for each lane

    @property
    def task(self) -> str:
        return "chaingradient" if self.backward else "chain"

    @property
    def frames(self) -> tuple[Frame | None, None]:
        return None if self.backward else self.windows.frames()[0], None

    @property
    def traits(self) -> str:
        down, across = map(sum, self.margins)
        return f"parts={self.parts} margins={down}x{across} {self.windows.traits}"

    @property
    def plane(self) -> tuple[int, int]:
        *_, height, width = 1, *(axis.size for axis in self.windows.axes)
        return height, width


@dataclass(frozen=True)
class Chained(Choice):
    """The threadgroup is the most that a launch uses."""

    name = variant = "chain"
    job_type = ChainJob
    unrolling = ("width",)

    width: int = 1
    vectors: int = 1  # of one cell, in a threadgroup
    bands: int = 1  # threadgroups to a column

    @classmethod
    def offers(cls, job: ChainJob, table: Table) -> Iterator["Chained"]:
        channels, (height, columns) = job.windows.channels, job.plane
        width = math.gcd(channels, CHUNK_BYTES // max(job.source.size, job.shared))
        while width > 1 and width * job.reducer.state_bytes > _MOST_STATE_BYTES:
            width //= 2
        threads = job.windows.samples * columns * channels // width
        bands = max(min(table.busy_threads // 2 // threads, height // _FEWEST_ROWS), 1)
        counts = range(1, LINE // (width * job.target.size) + 1)
        choices = [cls(2 * table.threadgroup, width, count, min(bands, 1024)) for count in counts]
        yield min(choices, key=lambda choice: choice.cost(job))

    def _columns(self, job: ChainJob) -> tuple[int, int] | None:
        """The columns that a zone holds, and those that it stores."""
        (_, width), margin = job.plane, sum(job.margins[1])
        room = self.threadgroup // self.vectors
        if job.windows.channels % (self.width * self.vectors) or room < min(width, margin + 1):
            return None
        owned = width if width <= room else evenly(width, room - margin)
        return min(owned + margin, width), owned

    def cost(self, job: ChainJob) -> float:
        """Roughly the time, over that of moving the arrays once."""
        columns = self._columns(job)
        if columns is None or self.width * job.reducer.state_bytes > _MOST_STATE_BYTES:
            return math.inf
        vector = self.width * job.target.size
        is_whole = self.width * self.vectors == job.windows.channels
        together = LINE if is_whole else self.vectors * vector
        memory = max(SECTOR / together, 1) ** 2 + SECTOR / together / 4
        return max(memory, columns[0] / columns[1] * max(SECTOR / vector / 8, 0.8))

    def launches(self, job: ChainJob) -> list[Launch] | None:
        if (across := self._columns(job)) is None or self.width * job.shared > CHUNK_BYTES:
            return None
        windows, (columns, owned) = job.windows, across
        builder = Builder(job, "Chain")
        builder.buffers = "PoolRoutesBuffers<PoolKernel>" if job.backward else builder.buffers
        builder.widest_load = self.width
        builder.trusted_lanes = self.width if job.backward else 1
        if self.width * job.reducer.state_bytes <= 2.5 * _REGISTERS and not job.load:
            builder.registers = _REGISTERS
        builder.constants(lanes=self.width, parts=job.parts, channels_last=windows.channels_last)
        builder.constants(tapped=max(sum(name.startswith("taps") for name in job.buffers), 1))

        slabs = windows.channels // (self.width * self.vectors)
        planes = min(self.threadgroup // (columns * self.vectors), windows.samples)
        groups = slabs * ceil_div(windows.samples, planes)
        stored = min(ceil_div(job.plane[0], self.bands), _MOST_ROWS), owned
        for name, size, cells, margins in zip("hw", job.plane, stored, job.margins, strict=True):
            groups *= ceil_div(size, cells)
            builder.field(f"pool.{name}.source", size)
            builder.field(f"{name}.owned", cells)
            builder.field(f"{name}.before", margins[0], fixed=True)
            builder.field(f"{name}.after", margins[1], fixed=True)
            builder.divisor(f"{name}.by_zones", ceil_div(size, cells))
        builder.field("pool.d.source", 1, fixed=True)
        builder.field("pool.samples", windows.samples)
        builder.field("pool.channels", windows.channels, fixed=not windows.channels_last)
        builder.field("planes", planes)
        builder.divisor("by_columns", columns)
        builder.divisor("by_vectors", self.vectors, fixed=job.backward or not windows.channels_last)
        builder.divisor("by_slabs", slabs, fixed=not windows.channels_last)
        if not windows.channels_last:
            builder.divisor("by_block", windows.leading[-1])
        busy = planes * columns * self.vectors
        threadgroup = min(busy + -busy % SIMD_WIDTH, self.threadgroup)
        room = 2 * self.threadgroup * (self.width * job.shared + 4 * job.backward)
        name = "chain_routes" if job.backward else "chain"
        return [builder.launch(f"pool_{name}", f"fused/{name}", groups, threadgroup, room)]
