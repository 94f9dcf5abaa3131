"""Convert between a caller's layout and a table of cells by planes."""

import math
from collections.abc import Sequence

import numpy as np

_CHANNELS_LAST = ("channels_last", "nlc", "nwc", "nhwc", "ndhwc")
_CHANNELS_FIRST = ("channels_first", "ncl", "ncw", "nchw", "ncdhw")


class Planes:
    """Where the spatial axes of an input lie. A plane is one channel of one batch item."""

    def __init__(self, shape: tuple[int, ...], rank: int, layout: str) -> None:
        if layout.lower() not in _CHANNELS_LAST + _CHANNELS_FIRST:
            raise ValueError(f"layout must be 'channels_last' or 'channels_first', got {layout!r}")
        if len(shape) not in (rank + 1, rank + 2):
            raise ValueError(f"x must have {rank + 1} or {rank + 2} axes, got shape {shape}")
        first = len(shape) - rank - (layout.lower() in _CHANNELS_LAST)
        self.rank = rank
        self.axes = tuple(range(first, first + rank))
        self.sizes = tuple(shape[axis] for axis in self.axes)
        if 0 in self.sizes:
            raise ValueError(f"x must have no empty spatial axis, got shape {shape}")
        self._batch_and_channels = shape[:first] + shape[first + rank :]

    def flatten(self, array: np.ndarray) -> np.ndarray:
        """Return one row per cell, in row-major order, and one column per plane."""
        cells = math.prod(array.shape[axis] for axis in self.axes)
        array = np.moveaxis(array, self.axes, range(self.rank))
        return np.ascontiguousarray(array).reshape(cells, math.prod(self._batch_and_channels))

    def restore(self, table: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
        """Undo `flatten` for planes of the given spatial sizes."""
        array = table.reshape(*sizes, *self._batch_and_channels)
        return np.ascontiguousarray(np.moveaxis(array, range(self.rank), self.axes))
