"""What an op asks of a kernel: arrays, and a load, a reducer and a store to run over windows."""

import math
import struct
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core import limits
from mlxpool.core.dtypes import dtype_name
from mlxpool.core.windows.axes import Adaptive, Axis, Sliding
from mlxpool.core.windows.planes import Shape, Windows, three_axes

CHUNK_BYTES = 16
LARGEST_TILE = 64
_SMALL_WINDOW = 16


class Spec(NamedTuple):
    shape: Shape
    dtype: mx.Dtype


def type_name(dtype: mx.Dtype) -> str:
    """The type's name in a kernel."""
    return {mx.float32: "float", mx.bool_: "bool"}.get(dtype, f"{dtype_name(dtype)}_t")


def float_bits(value: float) -> int:
    """Kernels take integers only."""
    return struct.unpack("i", struct.pack("f", value))[0]


class Part(NamedTuple):
    """A struct in a kernel, such as a load or a store. The launcher assigns its data members."""

    struct: str
    files: tuple[str, ...] = ()
    source: str = ""  # generated text that defines the struct
    fields: tuple[tuple[str, int], ...] = ()  # integer members
    operands: tuple[tuple[str, mx.Dtype], ...] = ()  # pointer members that it reads
    results: tuple[tuple[str, Spec], ...] = ()  # pointer members that it writes
    effort: float = 4  # as a transform, its instructions for each value


class Effort(NamedTuple):
    """A reducer's instructions: for each value that it reads, each combination, and each result."""

    read: float = 1
    combine: float = 1
    result: float = 2


class Reducer(NamedTuple):
    """A reducer's struct, and all that a schedule may know of it."""

    part: Part
    state_bytes: int = 4  # going backward, what one cell of a tile holds in registers
    idempotent: bool = False  # seeing a cell twice changes nothing
    uniform: bool = False  # going backward: every cell of a window gets the same share
    detour: str = ""  # a function that may do the whole job in place of the schedule
    effort: Effort = Effort()
    most_taps: int = 2**62  # tap numbers must stay below it
    pointed: bool = False  # going backward: a window's key names the one cell that gets its share
    ordered: bool = False  # going backward: a cell must hear from its windows in row-major order


class Job(ABC):
    """One pass of kernels. Subclasses are frozen dataclasses, and each has its own schedules."""

    @property
    @abstractmethod
    def inputs(self) -> tuple[str, ...]:
        """The names of the op's operands among the plan's buffers, in order."""

    @property
    @abstractmethod
    def outputs(self) -> tuple[str, ...]:
        """Likewise for its results."""

    @property
    def task(self) -> str:
        """One word that tells the job from the others of a call and its gradient."""
        return type(self).__name__.removesuffix("Job").lower()

    @property
    def tuning_class(self) -> str | None:
        """Names the jobs that share a best choice. It is part of the tuning file's format."""
        return None


def needs_wide_index(windows: Windows) -> bool:
    """Whether offsets, positions or taps outgrow 32 bits, which costs time on any GPU."""
    cells, overhang, taps = 1, 0, 1
    for axis in reversed(windows.axes):
        # Tiles compute offsets for cells beyond the array's edge, though they never read them.
        if isinstance(axis, Adaptive):
            beyond = LARGEST_TILE
            if axis.out > 1 and (axis.size + 1) * (axis.out + 1) >= 2**31:
                return True
        else:
            beyond = axis.span + axis.before + axis.after
            beyond += LARGEST_TILE * min(axis.stride, LARGEST_TILE)
        overhang += beyond * cells + beyond * taps
        cells *= max(axis.size, axis.out)
        taps *= axis.span
    return max((windows.samples * cells + overhang) * windows.channels, taps) > limits.MAX_AXIS


@dataclass(frozen=True)
class WindowJob(Job):
    """Forward, each pooled cell reduces its window. Backward, each full cell reduces its windows.

    The arrays are described in metal/common/kernel.metal. The operands are the source, key and
    twin, then those of the reducer, load and store. The results are the target and tags, then the
    store's.
    """

    name: str
    windows: Windows
    reducer: Reducer
    source: mx.Dtype
    target: mx.Dtype
    backward: bool = False
    key: mx.Dtype | None = None
    twin: mx.Dtype | None = None
    tags: mx.Dtype | None = None
    load: Part | None = None
    store: Part | None = None

    @property
    def task(self) -> str:
        return self.name.split()[-1]

    @property
    def parts(self) -> dict[str, Part]:
        parts = {"reducer": self.reducer.part, "load": self.load, "store": self.store}
        return {name: part for name, part in parts.items() if part}

    @property
    def streams(self) -> dict[str, mx.Dtype]:
        """The arrays that the schedule itself moves."""
        names = ("source", "key", "twin", "target", "tags")
        return {name: dtype for name in names if (dtype := getattr(self, name)) is not None}

    @property
    def inputs(self) -> tuple[str, ...]:
        own = (f"{role}.{name}" for role, part in self.parts.items() for name, _ in part.operands)
        return (*(name for name in ("source", "key", "twin") if name in self.streams), *own)

    @property
    def outputs(self) -> tuple[str, ...]:
        own = (f"{role}.{name}" for role, part in self.parts.items() for name, _ in part.results)
        return (*(name for name in ("target", "tags") if name in self.streams), *own)

    @cached_property
    def wide_index(self) -> bool:
        return needs_wide_index(self.windows)

    @cached_property
    def is_global(self) -> bool:
        windows = self.windows
        return windows.whole and (windows.adaptive or windows.taps > _SMALL_WINDOW)

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """The axes that the kernel sees: a global pool is one long row of any length."""
        windows = self.windows
        if not self.is_global:
            return windows.axes
        if windows.plane <= limits.MAX_AXIS:
            return (Adaptive(windows.plane, 1),)
        return tuple(Adaptive(axis.size, 1) for axis in windows.axes)

    @property
    def dhw(self) -> tuple[Axis, ...]:
        return three_axes(self.axes)

    @property
    def sliding(self) -> bool:
        return not (self.windows.adaptive or self.is_global)

    @property
    def sliding_dhw(self) -> tuple[Sliding, ...]:
        return tuple(axis for axis in self.dhw if isinstance(axis, Sliding))

    @property
    def keyed(self) -> bool:
        """Whether a key or a tag travels with each value."""
        return self.key is not None or self.tags is not None

    def source_size(self, axis: Axis) -> int:
        return axis.out if self.backward else axis.size

    def target_size(self, axis: Axis) -> int:
        return axis.size if self.backward else axis.out

    @property
    def target_shape(self) -> Shape:
        return self.windows.full_shape if self.backward else self.windows.pooled_shape

    @property
    def full_dtype(self) -> mx.Dtype:
        return self.target if self.backward else self.source

    @property
    def chunk(self) -> int:
        """Elements of the full array in the widest load."""
        return min(CHUNK_BYTES // self.full_dtype.size, 8)

    @property
    def row_bytes(self) -> int:
        """Of the full array."""
        return self.axes[-1].size * self.windows.channels * self.full_dtype.size

    @property
    def channel_width(self) -> int:
        """The most elements in a load that runs across channels."""
        return math.gcd(self.chunk, self.windows.channels)

    @property
    def tuning_class(self) -> str:
        windows, row = self.windows, self.axes[-1]
        sizes = "x".join(
            f"a{axis.out}"
            if isinstance(axis, Adaptive)
            else f"k{axis.kernel}s{axis.stride}d{axis.dilation}"
            for axis in self.axes
        )
        few = windows.channels < 32
        traits = [
            self.name + "".join(f"+{role}" for role in self.parts if role != "reducer"),
            type_name(self.full_dtype).removesuffix("_t"),
            sizes,
            f"channels={windows.channels if few else f'{math.gcd(windows.channels, 8)}n'}",
            f"rows={math.gcd(row.size, 8)}n>{math.gcd(row.out, 8)}n",
            f"plane=4^{windows.plane.bit_length() // 2}",
            f"size=16^{math.prod(windows.full_shape).bit_length() // 4}",
        ]
        return " ".join(traits)


@dataclass(frozen=True)
class CellJob(Job):
    """Each pooled cell is worked out alone, by a rule. See metal/schedules/windows/cells.metal.

    The operands are the rule's, then the key. With `greatest`, a second result is the greatest
    value of the first, as an array of one element.
    """

    windows: Windows
    rule: Part
    target: mx.Dtype
    key: mx.Dtype | None = None
    greatest: bool = False

    @property
    def inputs(self) -> tuple[str, ...]:
        own = (f"rule.{name}" for name, _ in self.rule.operands)
        return (*own, *(["key"] if self.key is not None else []))

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("target", "greatest") if self.greatest else ("target",)
