"""What an op asks of a kernel: arrays, and a load, a reducer and a store to run over windows."""

import math
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Generic, NamedTuple

import mlx.core as mx

from mlxpool.core.dtypes import dtype_name
from mlxpool.core.windows.axes import Adaptive, Axis, Sliding
from mlxpool.core.windows.geometry import Frame, G, Shape
from mlxpool.core.windows.planes import Windows, three_axes

CHUNK_BYTES = 16
LARGEST_TILE = 64


class Spec(NamedTuple):
    shape: Shape
    dtype: mx.Dtype


Buffers = tuple[tuple[str, Spec], ...]  # each named as a kernel's pointer to it is


def type_name(dtype: mx.Dtype) -> str:
    """The type's name in a kernel."""
    return {mx.float32: "float", mx.bool_: "bool"}.get(dtype, f"{dtype_name(dtype)}_t")


def float_bits(value: float) -> int:
    """A float32's bits as an integer, since a kernel's arguments are integers."""
    return struct.unpack("i", struct.pack("f", value))[0]


class Part(NamedTuple):
    """A struct in a kernel, such as a load or a store. The launcher assigns its data members."""

    struct: str
    files: tuple[str, ...] = ()
    source: str = ""  # generated text that defines the struct
    fields: tuple[tuple[str, int], ...] = ()  # integer members
    effort: float = 4  # as a transform, its instructions for each value
    # An M1's instructions in its code for each value or, as a reducer, each result.
    length: float = 0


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
    holistic: bool = False  # it cannot combine states, and takes each window whole
    uniform: bool = False  # going backward: every cell of a window gets the same share
    detour: str = ""  # a function that may do the whole job in place of the schedule
    effort: Effort = Effort()
    most_taps: int = 2**62  # tap numbers must stay below it
    pointed: bool = False  # going backward: a window's key names the one cell that gets its share
    ranked: bool = False  # and it names the window's best cell, by one order of all the cells
    ordered: bool = False  # going backward: a cell must hear from its windows in row-major order
    results: int = 1  # pooled arrays that the target holds
    notes: int = 0  # pooled arrays of floats that it keeps for its gradient
    tags: int = 0  # and of integers
    rereads: bool = True  # whether its gradient depends on the source
    matches: bool = False  # its gradient goes to the cells that equal a note, bit for bit


NO_REDUCER = Reducer(Part(""))  # for a schedule that does its own arithmetic


@dataclass(frozen=True)
class Job(Generic[G]):
    """One pass of kernels. Each subclass has its own schedules.

    `reads` and `writes` are the op's operands and results. The first of each is the source, which
    passes through the load, and the target, which passes through the store.
    """

    role: ClassVar[str] = "reducer"  # what the kernel calls the reducer's struct
    headroom: ClassVar[int] = 2  # how many times an array's size the kernel's offsets may reach

    name: str
    windows: G
    reads: Buffers
    writes: Buffers
    reducer: Reducer
    backward: bool = False
    load: Part | None = None
    store: Part | None = None

    @property
    def task(self) -> str:
        """One word that tells the job from the others of a call and its gradient."""
        return type(self).__name__.removesuffix("Job").lower()

    @cached_property
    def source(self) -> mx.Dtype:
        return self.reads[0][1].dtype

    @cached_property
    def target(self) -> mx.Dtype:
        return self.writes[0][1].dtype

    @cached_property
    def buffers(self) -> dict[str, Spec]:
        return dict((*self.reads, *self.writes))

    @property
    def frames(self) -> tuple[Frame | None, Frame | None]:
        """The source's and the target's. Without one, the kernels take no load or no store."""
        return None, None

    @property
    def full_dtype(self) -> mx.Dtype:
        return self.target if self.backward else self.source

    @property
    def chunk(self) -> int:
        """Elements of the full array in the widest load."""
        return min(CHUNK_BYTES // self.full_dtype.size, 8)

    @property
    def furthest(self) -> int:
        """A bound on the offsets that the windows lead to."""
        return self.headroom * math.prod(self.windows.full_shape)

    @property
    def traits(self) -> str:
        return self.windows.traits

    @property
    def tuning_class(self) -> str:
        """Names the jobs that share a best choice. It is part of the tuning file's format."""
        name = self.name + "+load" * bool(self.load) + "+store" * bool(self.store)
        size = f"size=16^{math.prod(self.windows.full_shape).bit_length() // 4}"
        return f"{name} {type_name(self.full_dtype).removesuffix('_t')} {self.traits} {size}"


class _OverWindows(Job[Windows]):
    headroom = 1

    @cached_property
    def furthest(self) -> int:
        """A bound on the offsets, positions and taps that a kernel computes."""
        cells, overhang, taps, product = 1, 0, 1, 0
        for axis in reversed(self.windows.axes):
            # Tiles compute offsets for cells beyond the array's edge, though they never read them.
            if isinstance(axis, Adaptive):
                beyond = LARGEST_TILE
                product = max(product, (axis.size + 1) * (axis.out + 1) * (axis.out > 1))
            else:
                beyond = axis.span + axis.before + axis.after
                beyond += LARGEST_TILE * min(axis.stride, LARGEST_TILE)
            overhang += beyond * cells + beyond * taps
            cells *= max(axis.size, axis.out)
            taps *= axis.span
        offsets = (self.windows.samples * cells + overhang) * self.windows.channels
        return max(offsets, taps, product)


class WindowJob(_OverWindows):
    """Forward, each pooled cell reduces its window. Backward, each full cell reduces its windows.

    The arrays are described in metal/common/kernel.metal.
    """

    @property
    def task(self) -> str:
        return self.name.split()[-1]

    @property
    def frames(self) -> tuple[Frame, Frame]:
        return self.windows.frames(self.backward)

    @cached_property
    def streams(self) -> dict[str, mx.Dtype]:
        """The arrays that the schedule itself moves."""
        names = ("source", "key", "twin", "target", "tags")
        return {name: self.buffers[name].dtype for name in names if name in self.buffers}

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return self.windows.kernel_axes

    @cached_property
    def dhw(self) -> tuple[Axis, ...]:
        return three_axes(self.axes)

    @cached_property
    def sliding(self) -> bool:
        return not (self.windows.adaptive or self.windows.is_global)

    @cached_property
    def sliding_dhw(self) -> tuple[Sliding, ...]:
        return tuple(axis for axis in self.dhw if isinstance(axis, Sliding))

    @property
    def keyed(self) -> bool:
        """Whether a key or a tag travels with each value."""
        return "key" in self.streams or "tags" in self.streams

    def source_size(self, axis: Axis) -> int:
        return axis.out if self.backward else axis.size

    def target_size(self, axis: Axis) -> int:
        return axis.size if self.backward else axis.out

    @property
    def target_shape(self) -> Shape:
        return self.writes[0][1].shape

    @property
    def row_bytes(self) -> int:
        """The bytes in one row of the full array."""
        return self.axes[-1].size * self.windows.channels * self.full_dtype.size

    @property
    def channel_width(self) -> int:
        """The most elements in a load that runs across channels."""
        return math.gcd(self.chunk, self.windows.channels)


class CellJob(_OverWindows):
    """Each pooled cell is worked out alone, by a rule. See metal/schedules/windows/cells.metal.

    A second result, "greatest", is the greatest value of the first, as an array of one element.
    """

    role = "rule"
