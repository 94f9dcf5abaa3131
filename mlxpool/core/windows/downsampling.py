"""The windows and jobs of blur pools and fractional pools."""

from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxpool.core.job import Job
from mlxpool.core.windows.axes import Adaptive
from mlxpool.core.windows.geometry import Frame, Shape, channel_trait, magnitude
from mlxpool.core.windows.planes import Windows


class BlurJob(Job[Windows]):
    @property
    def frames(self) -> tuple[Frame, Frame]:
        return self.windows.frames(self.backward)


class Fractions(NamedTuple):
    """Windows of one size, spread over each axis in steps that differ from plane to plane."""

    grid: Windows  # its axes give the sizes before and after
    kernel: Shape

    @property
    def full_shape(self) -> Shape:
        return self.grid.full_shape

    @property
    def pooled_shape(self) -> Shape:
        return self.grid.pooled_shape

    @property
    def pitches(self) -> list[float]:
        """The mean steps, rounded as PyTorch rounds them."""
        return [
            float(np.float32(axis.size - taps) / np.float32(max(axis.out - 1, 1)))
            for axis, taps in zip(self.grid.axes, self.kernel, strict=True)
        ]

    @property
    def shifts_shape(self) -> Shape:
        return (*self.grid.shape([]), len(self.kernel))

    @property
    def tap_dtype(self) -> mx.Dtype:
        return mx.uint8 if np.prod(self.kernel) <= 256 else mx.int32

    @property
    def traits(self) -> str:
        kernel, plane = "x".join(map(str, self.kernel)), magnitude(self.grid.plane)
        return f"k{kernel} {channel_trait(self.grid.channels)} plane={plane}"

    def mapped(self, count: int) -> "Fractions":
        return self._replace(grid=self.grid.mapped(count))

    @property
    def separable(self) -> int:
        return self.grid.separable

    def narrowed(self, count: int) -> "Fractions":
        return self._replace(grid=self.grid.narrowed(count))

    def smaller(self) -> Iterator["Fractions"]:
        axes = tuple(Adaptive(taps + 3, 3) for taps in self.kernel)
        channels = min(self.grid.channels, 3)
        yield self._replace(grid=self.grid._replace(axes=axes, leading=(2,), channels=channels))


class FractionalJob(Job[Fractions]):
    @property
    def frames(self) -> tuple[Frame, Frame]:
        return self.windows.grid.frames(self.backward)
