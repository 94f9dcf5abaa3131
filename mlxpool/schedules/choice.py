"""What every schedule provides. Each is one frozen dataclass, whose fields are its choices."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import islice
from typing import Any, ClassVar

from mlxpool.core.job import CHUNK_BYTES, Job, WindowJob
from mlxpool.core.launch import Launch, Plan
from mlxpool.schedules.cost import Work
from mlxpool.schedules.symbols import Symbol
from mlxpool.schedules.tables import Table

# Apple's limits, which every GPU is held to.
MOST_SHARED_BYTES = 32 * 1024
MOST_THREADS = 1024
SIMD_WIDTH = 32
_READING = 6  # instructions that find, load and widen a value

_RANGES: dict[str, Sequence[int]] = {
    "width": (1, 2, 4, 8),
    "stage": range(CHUNK_BYTES, MOST_SHARED_BYTES + 1, CHUNK_BYTES),
}
_COUNTS = (
    ("team", "team {}"),
    ("parts", "{} parts"),
    ("bands", "{} bands"),
    ("stack", "{} samples a thread"),
)


@dataclass(frozen=True)
class Choice(ABC):
    """Everything that the planner, or a tuning file, decides about one job.

    Fields are integers. A `width` counts the elements in one load, and a `stage` the bytes of
    threadgroup memory that hold a copy of the data.
    """

    name: ClassVar[str]  # in a tuning file
    variant: ClassVar[str]  # in an explanation; related schedules share one
    job_type: ClassVar[type[Job]] = WindowJob
    holds_windows: ClassVar[bool] = False  # whether a thread can hand a reducer whole windows
    caution: ClassVar[float] = 1  # scales its estimates, if they run low where it seems to win
    # Fields that multiply the values which a thread takes in straight code, the first to cut first.
    unrolling: ClassVar[tuple[str, ...]] = ()
    scaffold: ClassVar[int] = 400  # instructions in the rest of its kernel, on an M1

    threadgroup: int

    @classmethod
    def takes(cls, job: Job) -> bool:
        return type(job) is cls.job_type and (cls.holds_windows or not job.reducer.holistic)

    @classmethod
    def offers(cls, job: Any, table: Table) -> Iterator["Choice"]:
        """The usual choices for such a job, by default the first alternative. Some may not apply.

        Sizes should only pick among a few for a given window, since most are a compilation.
        """
        return islice(cls.alternatives(job, table), 1)

    @classmethod
    def alternatives(cls, job: Any, table: Table) -> Iterator["Choice"]:
        """More choices, for the cost model to weigh when the job is large."""
        return iter(())

    @abstractmethod
    def launches(self, job: Any) -> Sequence[Launch] | None:
        """None if this choice cannot run the job."""

    def within(self, job: Any, table: Table) -> "Choice | None":
        """This choice or a lighter one, whose kernel the GPU's registers and code cache hold."""
        if table.longest_kernel == math.inf or not self.unrolling:
            return self
        if self._length(job, *self._unrolled(job)) <= table.longest_kernel:
            return self
        lighter = next((each for each in self._lighter(job) if each != self), None)
        return lighter.within(job, table) if lighter else self

    def _length(self, job: Any, reads: float, results: float) -> float:
        """An M1's instructions. The load, reducer and store are written out for each value."""
        read, combine, result = job.reducer.effort
        load, store = (part.length if part else 0 for part in (job.load, job.store))
        result = job.reducer.part.length or result
        return (
            self.scaffold + reads * (_READING + load + read + combine) + results * (result + store)
        )

    def _unrolled(self, job: Any) -> tuple[float, float]:
        """How many values a thread reads in straight code, and how many results it finishes."""
        values = math.prod(getattr(self, name) for name in self.unrolling)
        return values, self.vector_width if self.variant == "reduce" else values

    def _lighter(self, job: Any) -> Iterator["Choice"]:
        return (replace(self, **{x: max(getattr(self, x) // 2, 1)}) for x in self.unrolling)

    def work(self, job: Any) -> Work | None:
        """For the cost model. Choices that count none keep the order in which they are offered."""
        return None

    def details(self) -> list[str]:
        """Phrases for an explanation, from the fields that it has."""
        given, depth = vars(self), getattr(self, "tile_d", 1)
        tile = [depth] * (depth > 1) + [given.get("tile_h", 1), given.get("tile_w", 1)]
        phrases = (
            [f"tile {'x'.join(map(str, tile))}"] if given.keys() & {"tile_h", "tile_w"} else []
        )
        phrases += [f"stage {given['stage'] / 1024:g} KB"] if "stage" in given else []
        return phrases + [text.format(n) for name, text in _COUNTS if (n := given.get(name, 1)) > 1]

    @property
    def vector_width(self) -> int:
        return getattr(self, "width", 1)

    def in_range(self) -> bool:
        """Whether the choice makes sense for any job at all."""
        return all(
            type(value) in (int, Symbol)
            and (int(value) in _RANGES[name] if name in _RANGES else 1 <= value <= MOST_THREADS)
            for name, value in vars(self).items()
        )

    def plan(self, job: Job) -> Plan | None:
        if not (self.takes(job) and self.in_range()):
            return None
        launches = self.launches(job)
        if not launches or any(each.kernel.shared_bytes > MOST_SHARED_BYTES for each in launches):
            return None
        return Plan(tuple(dict(job.reads)), tuple(launches), tuple(dict(job.writes)))

    def neighbours(self) -> Iterator["Choice"]:
        """With one field, other than the threadgroup, halved or doubled."""
        for field in fields(self)[1:]:
            value = getattr(self, field.name)
            yield from (replace(self, **{field.name: other}) for other in (value // 2, value * 2))
