"""Where a resize samples each axis. Every library's rule is a few numbers in one `Sampling`.

One side of an axis has the *points* and the other the *knots*: each point has one, two or four taps
on adjacent knots. The outputs are the points, unless the filter is stretched to antialias. Then it
is each input that touches few outputs. A pass *pulls* if it makes points, and otherwise *pushes*.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.job import Job
from mlxpool.core.windows.geometry import Frame, channel_trait, magnitude
from mlxpool.core.windows.planes import Planes

TAPS = {"same": 1, "nearest": 1, "linear": 2, "cubic": 4}
LONGEST_ROW = 2**30  # elements that a kernel counts with 32 bits, whatever its offsets are


def single(value: float) -> float:
    """Rounded to float32."""
    return struct.unpack("f", struct.pack("f", value))[0]


class Placement(NamedTuple):
    """Output i lies at `fma(i + shift, scale, offset) / divisor + nudge` in the input.

    It never falls as i rises. Each step rounds to float32, or to float64 if it is `precise`.
    """

    shift: float = 0
    scale: float = 1
    offset: float = 0
    divisor: float = 1
    nudge: float = 0
    precise: bool = False

    @property
    def slope(self) -> float:
        return self.scale / self.divisor

    def at(self, output: int) -> float:
        """Up to rounding."""
        return ((output + self.shift) * self.scale + self.offset) / self.divisor + self.nudge

    @property
    def inverse(self) -> float:
        """Of the slope, or 0 if all outputs lie at one place."""
        return 1 / self.slope if self.slope > 1e-30 else 0


class Sampling(NamedTuple):
    """How `size` cells become `out`."""

    size: int
    out: int
    filter: str = "same"
    placement: Placement = Placement()
    threshold: float = 1  # nearest: a position further than this past a cell reads the next
    ties_to_even: bool = False  # and so does one halfway past an odd cell
    coefficient: float = -0.75  # of the cubic
    stretch: float = 1  # how much wider than usual the filter is
    renormalises: bool = False  # taps outside are dropped, and do not read the cell at the edge
    sparing: bool = False  # a tap whose weight is zero is not read; a stretched filter's never is

    @property
    def stretched(self) -> bool:
        return self.stretch > 1

    @property
    def points(self) -> int:
        return self.size if self.stretched else self.out

    @property
    def knots(self) -> int:
        return self.out if self.stretched else self.size

    @property
    def taps(self) -> int:
        """Of a point. A filter that is stretched more than its outputs are apart has more."""
        usual = TAPS[self.filter]
        if not self.stretched:
            return usual
        inverse = self.placement.inverse
        reach = math.ceil(usual / 2 * self.stretch * inverse - 1e-5) if inverse else self.out
        return 2 * min(max(reach, usual // 2), 2**29)

    @property
    def density(self) -> float:
        """Points to a knot."""
        slope = self.placement.slope
        return slope if self.stretched else 1 / slope if slope else math.inf

    def pulls(self, backward: bool) -> bool:
        return self.stretched == backward


def unchanged(size: int) -> Sampling:
    return Sampling(size, size)


class Resizing(Planes[Sampling]):
    @property
    def copies(self) -> bool:
        """Whether each output is one input."""
        return all(TAPS[axis.filter] == 1 for axis in self.axes)

    @property
    def traits(self) -> str:
        axes = "x".join(
            f"{axis.filter}{'~' * axis.stretched}2^{round(math.log2(axis.out / axis.size))}"
            for axis in self.axes
        )
        return f"{axes} {channel_trait(self.channels)} plane={magnitude(self.plane)}"

    def smaller(self) -> Iterator["Resizing"]:
        """Whole eights of channels and outputs go, so that the same vectors divide the rest."""
        leading = tuple(min(count, 2 if i else 3) for i, count in enumerate(self.leading))
        axes = tuple(_shorter(axis, 3 if len(self.axes) == 3 else 9) for axis in self.axes)
        for eights in (1, 4):
            channels = min(self.channels, 8 * eights + self.channels % 8)
            yield Resizing(axes, leading, channels, self.channels_last)


def _shorter(axis: Sampling, outputs: int) -> Sampling:
    """Its start, at a ratio that is no more extreme than 4, unless the input is too short."""
    if axis.filter == "same":
        return unchanged(min(axis.out, outputs + (axis.out - outputs) % 8))
    placement, slope = axis.placement, axis.placement.slope
    out = min(axis.out, outputs + (axis.out - outputs) % 8)
    factor = min(max(slope, min(1 / 4, axis.size / out)), 4) / slope if slope else 1
    placement = placement._replace(scale=placement.scale * factor, nudge=placement.nudge % -1)
    size = min(axis.size, max(math.ceil(placement.at(out - 1)) + 1, 1))
    stretch = max(axis.stretch * factor, 1.001) if axis.stretched else 1
    return axis._replace(size=size, out=out, placement=placement, stretch=stretch)


@dataclass(frozen=True)
class ResizeJob(Job[Resizing]):
    """With `neighbours`, the target is the result joined along the channels to those last reads."""

    neighbours: tuple[int, ...] = ()  # their channels
    place: int = 0  # how many of them come before the result

    @property
    def task(self) -> str:
        return self.name.split()[-1]

    @property
    def frames(self) -> tuple[Frame, Frame]:
        return self.windows.frames(self.backward)

    @property
    def value(self) -> mx.Dtype:
        """The type between the load and the store."""
        only_copies = self.windows.copies and not (self.backward or self.load)
        return self.source if only_copies else mx.float32

    @property
    def saturates(self) -> bool:
        return self.target == mx.uint8 and not self.windows.copies

    @property
    def widths(self) -> tuple[int, ...]:
        """The channels of each part of a joined target."""
        own = self.windows.pooled_shape[self.windows.channel_axis]
        return (*self.neighbours[: self.place], own, *self.neighbours[self.place :])
