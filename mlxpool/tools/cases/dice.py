"""The seeded choices from which a record draws a random call."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlxpool.tools.cases.values import LAYOUTS, Sizes, laid_out

_LONGEST = {1: 70, 2: 24, 3: 9}
REAL_SIZES = {
    1: (9, 100, 333, 1500, 3001, 16000, 2**20),
    2: (7, 13, 14, 19, 28, 37, 56, 75, 112, 150, 227, 512, 1024),
    3: (4, 8, 15, 16, 28, 33, 64),
}
REAL_CHANNELS = (1, 3, 4, 10, 21, 32, 48, 64, 80, 96, 255, 256, 512, 768)
_MOST_ELEMENTS, _MOST_SAMPLES = 2**27, 2**16


class Dice:
    """A call is small enough for the reference, or else of a `real` size, and is only planned."""

    def __init__(self, seed: int | Sequence[int], real: bool = False) -> None:
        self.rng, self.real = np.random.default_rng(seed), real
        self.layout: str = self.pick(*LAYOUTS)

    def pick(self, *choices: Any, real: Sequence[Any] = ()) -> Any:
        """At a real size, one of `real` if there are any."""
        among = real if self.real and real else choices
        return among[int(self.rng.integers(len(among)))]

    def each(self, rank: int, low: Any, high: Any) -> Sizes:
        """A number for each axis. Both bounds count, and may differ by axis."""
        return tuple(self.rng.integers(low, high, rank, endpoint=True).tolist())

    def shape(self, rank: int, least: Any = 1) -> Sizes:
        """In `layout`, with a batch, and with spatial sizes of at least `least`."""
        small = self.each(rank, 1, _LONGEST[rank])
        sizes = np.maximum([self.pick(size, real=REAL_SIZES[rank]) for size in small], least)
        if not self.real and self.rng.random() < 0.4:  # rows that wide loads divide
            sizes[-1] += -sizes[-1] % 16
        room = max(_MOST_ELEMENTS // math.prod(sizes.tolist()), 1)
        channels = min(self.pick(1, 2, 3, 6, 8, 20, real=REAL_CHANNELS), room)
        most = min(room // channels, _MOST_SAMPLES)
        batch = self.pick(1, 2, 3, real=(1, min(most, 8), most))
        return laid_out(self.layout, batch, channels, *sizes.tolist())
