"""Which cells of an array belong to each output."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import mlx.core as mx
from typing_extensions import NamedTuple, Self

from mlxpool.core import limits
from mlxpool.core.windows.axes import UNIT_AXIS, Adaptive, Axis, Sliding
from mlxpool.core.windows.geometry import Frame, Shape, channel_trait, magnitude

ENOUGH_SAMPLES = 8  # to cut an array between them, which copies nothing
_SMALL_WINDOW = 16
_Axis = TypeVar("_Axis", bound=Any)  # with a `size` of cells, which become `out`


class Planes(NamedTuple, Generic[_Axis]):
    """An array of shape `(*leading, *spatial)` or, channels last, `(*leading, *spatial, C)`.

    Channels-first arrays have their channels among the leading axes, so `channels` is 1 and both
    layouts are the same thing to a kernel: samples of (depth, height, width, channels).
    """

    axes: tuple[_Axis, ...]
    leading: Shape
    channels: int
    channels_last: bool
    # What stands in the padding: "constant" zeros, or cells that "replicate" or "reflect" the edge.
    # With None, windows skip it.
    pad_mode: str | None = None

    def shape(self, spatial: Sequence[int]) -> Shape:
        return (*self.leading, *spatial, *([self.channels] if self.channels_last else []))

    @property
    def full_shape(self) -> Shape:
        return self.shape([axis.size for axis in self.axes])

    @property
    def pooled_shape(self) -> Shape:
        return self.shape([axis.out for axis in self.axes])

    @property
    def samples(self) -> int:
        return math.prod(self.leading)

    @property
    def plane(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def channel_axis(self) -> int:
        return len(self.leading) + (len(self.axes) if self.channels_last else -1)

    def frames(self, backward: bool = False) -> tuple[Frame, Frame]:
        """Of a job's source and target."""
        full, pooled = (
            Frame(shape, len(self.leading), self.channels_last)
            for shape in (self.full_shape, self.pooled_shape)
        )
        return (pooled, full) if backward else (full, pooled)

    def mapped(self, count: int) -> Self:
        return self._replace(leading=(count, *self.leading))

    def resized(self, change: Callable[[int], Any]) -> Self:
        """With a change to each size that may differ from call to call."""
        axes = [type(axis)(change(axis.size), change(axis.out), *axis[2:]) for axis in self.axes]
        return type(self)((*axes,), (*map(change, self.leading),), *self[2:])


class Windows(Planes[Axis]):
    """They slide or adapt."""

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def spanned(self) -> int:
        """The cells in a window's span. A tap is a cell's number within that span."""
        return math.prod(axis.span for axis in self.axes)

    @property
    def adaptive(self) -> bool:
        return any(isinstance(axis, Adaptive) for axis in self.axes)

    @property
    def whole(self) -> bool:
        return all(axis.whole for axis in self.axes)

    @property
    def is_global(self) -> bool:
        return self.whole and not self.pad_mode and (self.adaptive or self.taps > _SMALL_WINDOW)

    @property
    def kernel_axes(self) -> tuple[Axis, ...]:
        """The axes that a kernel sees: a global pool is one long row of any length."""
        if not self.is_global:
            return self.axes
        if self.plane <= limits.MAX_AXIS:
            return (Adaptive(self.plane, 1),)
        return tuple(Adaptive(axis.size, 1) for axis in self.axes)

    @property
    def traits(self) -> str:
        *_, row = axes = self.kernel_axes
        sizes = "x".join(
            f"a{axis.out}"
            if isinstance(axis, Adaptive)
            else f"k{axis.kernel}s{axis.stride}d{axis.dilation}"
            for axis in axes
        )
        rows = f"rows={math.gcd(row.size, 8)}n>{math.gcd(row.out, 8)}n"
        return f"{sizes} {channel_trait(self.channels)} {rows} plane={magnitude(self.plane)}"

    def can_pad(self, axis: Axis) -> bool:
        """Whether the axis is long enough to be reflected, if it has to be."""
        padding = max(axis.before, axis.after) if isinstance(axis, Sliding) else 0
        return self.pad_mode != "reflect" or padding < axis.size

    def smaller(self) -> Iterator["Windows"]:
        """Whole eights of channels are dropped, so that the same vectors divide what is left."""
        for eights in (1, 2, 4, 8, 16, 32):
            if (channels := 8 * eights + self.channels % 8) < self.channels:
                yield self._replace(channels=channels)

    @property
    def index_dtype(self) -> mx.Dtype:
        return mx.int32 if self.plane < 2**31 else mx.int64

    @property
    def tap_dtype(self) -> mx.Dtype:
        """The narrowest type that numbers every tap and has its two highest values to spare."""
        narrow = (mx.uint8, mx.uint16, mx.uint32)
        return next((each for each in narrow if self.spanned < mx.iinfo(each).max), mx.uint64)

    @property
    def separable(self) -> int:
        """The samples or else, if those are few, the channels."""
        return self.samples if self.samples >= min(self.channels, ENOUGH_SAMPLES) else self.channels

    def narrowed(self, count: int) -> "Windows":
        if self.separable == self.samples:
            return self._replace(leading=(count,))
        return self._replace(channels=count)

    def axis_by_axis(self) -> list["Windows"]:
        """Windows that each move along one axis, outermost first, and together make up these."""
        done = [Sliding(axis.out, axis.out) for axis in self.axes]
        waiting = [Sliding(axis.size, axis.size) for axis in self.axes]
        return [
            self._replace(axes=(*done[:moving], axis, *waiting[moving + 1 :]))
            for moving, axis in enumerate(self.axes)
        ]

    def inner_then_outer(self) -> tuple["Windows", "Windows"]:
        """Windows over all axes but the first, and then over that, with the rest as channels."""
        first, *rest = self.axes
        channels = math.prod(axis.out for axis in rest) * self.channels
        inner = self._replace(axes=tuple(rest), leading=(*self.leading, first.size))
        return inner, Windows((first,), self.leading, channels, True)

    def overlaps_in_several_axes(self, least: int) -> bool:
        """Whether at least so many sliding windows hold each cell, and not all along one axis."""
        if self.taps < least:
            return False
        overlaps = [min(axis.overlap, axis.out) for axis in self.axes]
        return not self.adaptive and max(least - 1, *overlaps) < math.prod(overlaps)


def three_axes(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """Depth, height and width, with unit axes in front of a pool that has fewer."""
    return (UNIT_AXIS, UNIT_AXIS, *axes)[-3:]
