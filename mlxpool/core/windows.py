"""Where the windows lie along one axis. All window arithmetic on the host is here."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import mlx.core as mx
import numpy as np

from mlxpool.core.arguments import AxisPadding

Indices = TypeVar("Indices", np.ndarray, mx.array)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


class Axis(NamedTuple):
    """`out` windows over `size` cells. A kernel of 0 marks adaptive windows."""

    size: int
    out: int
    kernel: int = 0
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def adaptive(self) -> bool:
        return self.kernel == 0

    @property
    def span(self) -> int:
        """Cells from a window's first tap to its last; for adaptive windows, a tight bound."""
        if self.adaptive:
            exact = self.size % self.out == 0
            return min(self.size, ceil_div(self.size, self.out) + (0 if exact else 1))
        return (self.kernel - 1) * self.dilation + 1

    @property
    def taps(self) -> int:
        return self.kernel or self.span

    @property
    def whole(self) -> bool:
        """Whether one window holds exactly the whole axis."""
        unpadded = self.before == 0 and self.dilation == 1
        return self.out == 1 and (self.adaptive or (self.kernel == self.size and unpadded))

    def empty_windows(self) -> np.ndarray:
        """Which windows lie wholly in padding."""
        return self.tap_counts(np.arange(self.out), count_padding=False) == 0

    def bounds(self, windows: Indices) -> tuple[Indices, Indices]:
        """Each window's first position and the position past its last, before clipping."""
        if self.adaptive:
            begin = windows * self.size
            return begin // self.out, (begin + self.size + self.out - 1) // self.out
        begin = windows * self.stride - self.before
        return begin, begin + self.span

    def counted_range(self, count_padding: bool) -> tuple[int, int]:
        """The positions an average's divisor counts. A ceil_mode overhang is never among them."""
        return (-self.before, self.size + self.after) if count_padding else (0, self.size)

    def tap_counts(self, windows: Indices, count_padding: bool) -> Indices:
        begin, end = self.bounds(windows)
        low, high = self.counted_range(count_padding)

        def taps_within(distance: Indices) -> Indices:
            return ((distance > 0) * distance + self.dilation - 1) // self.dilation

        counts = taps_within(end - begin) - taps_within(low - begin) - taps_within(end - high)
        return (counts > 0) * counts

    def reach(self, windows: int) -> int:
        """The most cells that so many neighbouring windows read."""
        if self.adaptive:
            return min(self.size, ceil_div(windows * self.size, self.out) + 1)
        return min(self.size, (windows - 1) * self.stride + self.span)


UNIT_AXIS = Axis(size=1, out=1, kernel=1)


def three_axes(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """Depth, height and width, with unit axes in front of a pool that has fewer."""
    return (UNIT_AXIS, UNIT_AXIS, *axes)[-3:]


def sliding_axis(
    size: int, kernel: int, stride: int, dilation: int, padding: AxisPadding, ceil_mode: bool
) -> Axis:
    """The windows of a fixed-size pool. `out` is below 1 when none fits."""
    span = (kernel - 1) * dilation + 1
    if isinstance(padding, str):
        out = ceil_div(size, stride)
        total = max((out - 1) * stride + span - size, 0)
        before = total // 2 if padding == "same" else total - total // 2
        return Axis(size, out, kernel, stride, dilation, before, total - before)
    before, after = padding
    slack = size + before + after - span
    out = (ceil_div(slack, stride) if ceil_mode else slack // stride) + 1
    if ceil_mode and (out - 1) * stride >= size + before:
        out -= 1
    return Axis(size, out, kernel, stride, dilation, before, after)
