"""What every kind of window provides."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from typing_extensions import Self, TypeVar

Shape = tuple[int, ...]


class Geometry(Protocol):
    """Which cells of the full array belong to each cell of the pooled one. It is a frozen value."""

    @property
    def full_shape(self) -> Shape: ...

    @property
    def pooled_shape(self) -> Shape: ...

    @property
    def traits(self) -> str:
        """What the best choice of schedule depends on. It is part of the tuning file's format."""

    def smaller(self) -> Iterator[Self]:
        """Versions that are cheap to check, and may well plan to the same kernels."""


class Mappable(Geometry, Protocol):
    """For an op that `batches`."""

    def mapped(self, count: int) -> Self:
        """With one more leading axis."""


class Divisible(Geometry, Protocol):
    """For an op that has `scratch`."""

    @property
    def separable(self) -> int:
        """How many planes can be pooled apart."""

    def narrowed(self, count: int) -> Self:
        """With only so many of those."""


G = TypeVar("G", bound=Geometry, default=Geometry, covariant=True)


class Frame(NamedTuple):
    """An array as a load or a store sees it: axes of samples, then of cells, then any channels."""

    shape: Shape
    leading: int  # how many axes count samples
    channels_last: bool

    @property
    def spatial(self) -> range:
        return range(self.leading, len(self.shape) - self.channels_last)


def channel_trait(channels: int) -> str:
    return f"channels={channels if channels < 32 else f'{math.gcd(channels, 8)}n'}"


def magnitude(count: int) -> str:
    return f"4^{count.bit_length() // 2}"
