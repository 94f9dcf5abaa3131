"""Where the windows lie along one axis. All window arithmetic on the host is here."""

from typing import NamedTuple

import numpy as np

from mlxpool.core.arguments import AxisPadding


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def evenly(total: int, most: int) -> int:
    """The length of the fewest equal parts that are no longer than `most`."""
    return ceil_div(total, ceil_div(total, most))


class Sliding(NamedTuple):
    """`out` windows of one size over `size` cells, a fixed step apart."""

    size: int
    out: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    # Set by `clipped`, which drops taps that an average may still have to count.
    unclipped_counts: tuple[int, int] | None = None

    @property
    def taps(self) -> int:
        return self.kernel

    @property
    def span(self) -> int:
        """Cells from a window's first tap to its last."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def whole(self) -> bool:
        """Whether one window holds exactly the whole axis."""
        return (self.out, self.kernel, self.dilation, self.before) == (1, self.size, 1, 0)

    @property
    def overlap(self) -> int:
        """The most windows that hold one cell."""
        return ceil_div(self.kernel, self.stride)

    def starts(self, windows: np.ndarray) -> np.ndarray:
        return windows * self.stride - self.before

    def cells(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first cell of the array in each window, and how many it holds."""
        start = self.starts(windows)
        first = np.maximum(-(start // self.dilation), 0)
        end = np.minimum(-((start - self.size) // self.dilation), self.kernel)
        return start + first * self.dilation, np.maximum(end - first, 0)

    def empty_windows(self) -> np.ndarray:
        """Which windows lie wholly in padding."""
        return self.cells(np.arange(self.out))[1] == 0

    def padded_counts(self) -> tuple[int, int]:
        """Taps on cells or padding: in any window but the last, and in that, which may overhang."""
        room = self.before + self.size + self.after - (self.out - 1) * self.stride
        last = min(ceil_div(room, self.dilation), self.kernel)
        return self.unclipped_counts or (self.kernel, last)

    def reach(self, windows: int) -> int:
        """The most cells that so many neighbouring windows read."""
        return min(self.size, (windows - 1) * self.stride + self.span)

    def holding(self, cells: int) -> int:
        """The most windows whose span holds any of so many neighbouring cells."""
        return min(self.out, (cells + self.span - 2) // self.stride + 1)

    def clipped(self) -> "Sliding":
        """Without the taps that miss the array in every window, if those are most of the window.

        Milder cases stay as they are, since every size of window is a compilation.
        """
        if self.span <= 2 * self.size:
            return self
        last_start = (self.out - 1) * self.stride - self.before
        end = min(ceil_div(self.size + self.before, self.dilation), self.kernel)
        first = min(max(-(last_start // self.dilation), 0), self.before // self.dilation, end - 1)
        return self._replace(
            kernel=end - first,
            stride=self.stride if self.out > 1 else 1,
            dilation=self.dilation if end - first > 1 else 1,
            before=self.before - first * self.dilation,
            unclipped_counts=self.padded_counts(),
        )


class Adaptive(NamedTuple):
    """`out` windows that share `size` cells as evenly as they can, rounded outwards."""

    size: int
    out: int

    @property
    def dilation(self) -> int:
        return 1

    @property
    def span(self) -> int:
        """The most cells in a window."""
        # A window can overhang at both ends, unless what is left over divides their number.
        rest = self.size % self.out or self.out
        return ceil_div(self.size, self.out) + ceil_div(self.out % rest, self.out)

    @property
    def taps(self) -> int:
        return self.span

    @property
    def whole(self) -> bool:
        return self.out == 1

    @property
    def overlap(self) -> int:
        return Adaptive(self.out, self.size).span if self.size % self.out else 1

    def starts(self, windows: np.ndarray) -> np.ndarray:
        return windows * self.size // self.out

    def cells(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        start = self.starts(windows)
        return start, -(-(windows + 1) * self.size // self.out) - start

    def reach(self, windows: int) -> int:
        return min(self.size, ceil_div(windows * self.size, self.out) + 1)

    def holding(self, cells: int) -> int:
        return Adaptive(self.out, self.size).reach(cells)


Axis = Sliding | Adaptive
UNIT_AXIS = Sliding(size=1, out=1)


def sliding_axis(
    size: int, kernel: int, stride: int, dilation: int, padding: AxisPadding, ceil_mode: bool
) -> Sliding:
    """The windows of a fixed-size pool. `out` is below 1 when none fits."""
    span = (kernel - 1) * dilation + 1
    if isinstance(padding, str):
        out = ceil_div(size, stride)
        total = max((out - 1) * stride + span - size, 0)
        before = total // 2 if padding == "same" else total - total // 2
        return Sliding(size, out, kernel, stride, dilation, before, total - before)
    before, after = padding
    slack = size + before + after - span
    out = (ceil_div(slack, stride) if ceil_mode else slack // stride) + 1
    if ceil_mode and (out - 1) * stride >= size + before:
        out -= 1
    return Sliding(size, out, kernel, stride, dilation, before, after)
