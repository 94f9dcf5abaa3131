"""Same-size pools, joined along the channels. See metal/schedules/chain.metal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core import limits
from mlxpool.core.axes import ceil_div
from mlxpool.core.job import CHUNK_BYTES, Job, Part, Spec
from mlxpool.core.launch import Launch
from mlxpool.core.windows import Windows
from mlxpool.schedules.builder import Builder
from mlxpool.schedules.choice import MOST_SHARED_BYTES, Choice, stage_detail
from mlxpool.schedules.tables import Table

RUN = 4  # results that a thread takes along a row or a column
_SECTOR, _LINE = 32, 128  # bytes that memory moves at least, and at best

Margins = tuple[int, int]


@dataclass(frozen=True)
class ChainJob(Job):
    windows: Windows  # of the source, with windows of one cell
    source: mx.Dtype
    target: Spec
    parts: int
    load: Part | None
    links: Part
    margins: tuple[Margins, Margins]  # the cells before and after its own that a result depends on
    state_bytes: int

    @property
    def inputs(self) -> tuple[str, ...]:
        return "source", *(f"load.{name}" for name, _ in (self.load.operands if self.load else ()))

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("target",)

    @property
    def plane(self) -> tuple[int, int]:
        *_, height, width = 1, *(axis.size for axis in self.windows.axes)
        return height, width


class _Box(NamedTuple):
    vectors: int
    cells: tuple[int, int]
    owned: tuple[int, int]


def _owned(cells: int, size: int, margins: Margins) -> int:
    return size if cells == size else cells - sum(margins)


@dataclass(frozen=True)
class Chained(Choice):
    name = variant = "chain"
    runs = ChainJob

    width: int = 1
    stage: int = MOST_SHARED_BYTES

    @classmethod
    def offers(cls, job: ChainJob, table: Table) -> Iterator["Chained"]:
        widest = CHUNK_BYTES // max(job.source.size, job.target.dtype.size)
        widths = {math.gcd(job.windows.channels, width) for width in (widest, widest // 2, 2, 1)}
        choices = [cls(2 * table.threadgroup, width) for width in sorted(widths, reverse=True)]
        yield from sorted(choices, key=lambda choice: choice.cost(job))

    def details(self) -> list[str]:
        return [stage_detail(self.stage)]

    def cost(self, job: ChainJob) -> float:
        """Roughly the time, over that of moving the arrays once."""
        return min((self._cost(job, box) for box in self._boxes(job)), default=math.inf)

    def _cost(self, job: ChainJob, box: _Box) -> float:
        work = math.prod(
            ceil_div(size, owned) * cells / size
            for size, cells, owned in zip(job.plane, box.cells, box.owned, strict=True)
        )
        vector = self.width * job.target.dtype.size
        together = box.vectors * vector if job.windows.channels_last else _LINE
        scatter = max(_SECTOR / together, 1) + _SECTOR / together / 8
        return scatter + work * max(CHUNK_BYTES / vector / 2, 1) / 2

    def _capacity(self, job: ChainJob) -> int:
        """Vectors in each of the two boxes."""
        return (self.stage - CHUNK_BYTES) // (
            self.width * (job.target.dtype.size + job.state_bytes)
        )

    def _boxes(self, job: ChainJob) -> Iterator[_Box]:
        height, width = job.plane
        across = job.windows.channels // self.width
        for vectors in range(1, _LINE // (self.width * job.target.dtype.size) + 1):
            room = self._capacity(job) // vectors
            for wanted in (
                {width, math.isqrt(room), room // height} if across % vectors == 0 else ()
            ):
                columns = min(width, wanted - 1 | 1 if wanted < width else width, room - 1 | 1)
                cells = min(height, room // (max(columns, 1) | 1)), columns
                rows, columns = map(_owned, cells, job.plane, job.margins)
                if min(rows, columns) > 0:
                    yield _Box(vectors, cells, (rows, columns))

    def launches(self, job: ChainJob) -> list[Launch] | None:
        windows = job.windows
        box = min(self._boxes(job), key=lambda box: self._cost(job, box), default=None)
        if box is None or windows.channels % self.width:
            return None
        builder = Builder(math.prod(job.target.shape) > limits.MAX_AXIS)
        builder.params, builder.buffers = "PoolChainParams", "PoolChainBuffers<PoolKernel>"
        builder.types(Source=job.source, Target=job.target.dtype)
        builder.constants(lanes=self.width, parts=job.parts, channels_last=windows.channels_last)
        builder.read("source", job.source)
        builder.write("target", job.target)
        builder.part("load", job.load or Part("PoolIdentity<Source>", ("transforms/identity",)))
        builder.part("links", job.links)

        slabs = windows.channels // (self.width * box.vectors)
        groups = slabs
        for axis, name in enumerate("hw"):
            boxes = ceil_div(job.plane[axis], box.owned[axis])
            groups *= boxes
            builder.field(f"pool.{name}.source", job.plane[axis])
            builder.field(f"{name}.owned", box.owned[axis])
            builder.field(f"{name}.margin", job.margins[axis][0])
            builder.divisor(f"{name}.by_boxes", boxes)
            builder.divisor(f"{name}.by_cells", box.cells[axis])
            builder.divisor(f"{name}.by_runs", ceil_div(box.cells[axis], RUN))
        pitch = box.cells[1] | 1
        slots = box.cells[0] * pitch * box.vectors
        planes = min(self._capacity(job) // slots, windows.samples)
        builder.field("pool.d.source", 1, fixed=True)
        builder.field("pool.samples", windows.samples)
        builder.field("pool.channels", windows.channels, fixed=not windows.channels_last)
        builder.divisor("by_vectors", box.vectors, fixed=not windows.channels_last)
        builder.divisor("by_slabs", slabs, fixed=not windows.channels_last)
        if not windows.channels_last:
            builder.divisor("by_block", windows.leading[-1])
        builder.field("planes", planes)
        builder.field("pitch", pitch)
        first_bytes = planes * slots * self.width * job.target.dtype.size
        builder.field("second_slot", ceil_div(first_bytes, CHUNK_BYTES))
        groups *= ceil_div(windows.samples, planes)
        return [
            builder.launch("pool_chain", ["schedules/chain"], groups, self.threadgroup, self.stage)
        ]
