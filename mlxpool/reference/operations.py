"""What each kind of pooling computes, forward and backward."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import windows
from .gradients import Linearized
from .planes import Planes


@dataclass(frozen=True)
class Chunk:
    """Consecutive windows. Arrays broadcast against `(windows, taps, planes)`."""

    outputs: slice
    cells: np.ndarray
    present: np.ndarray  # False for a tap that is not on the input; its value means nothing
    values: np.ndarray

    def total(self, terms: np.ndarray) -> np.ndarray:
        """Sum over the taps that are on the input."""
        return np.where(self.present, terms, 0).sum(axis=1, keepdims=True)


class Pooling(ABC):
    """Reduce every window of an input to one value."""

    accepts_integers = False

    def __init__(self, x: np.ndarray, planes: Planes, axes: list[windows.Axis]) -> None:
        self.planes, self.axes = planes, axes
        self.table = planes.flatten(widened(x, self.accepts_integers))
        self.output_sizes = [len(axis.cells) for axis in axes]

    @abstractmethod
    def reduce(self, chunk: Chunk) -> np.ndarray:
        """Return each window's result, as `(windows, 1, planes)`."""

    @abstractmethod
    def spread(self, chunk: Chunk, cotangent: np.ndarray) -> np.ndarray:
        """Return each tap's part of its window's cotangent."""

    def linearized(self) -> Linearized:
        return Linearized(self._collect(self.reduce), self._pullback)

    def _pullback(self, cotangent: np.ndarray) -> np.ndarray:
        cotangent = self.planes.flatten(cotangent)[:, None, :]
        gradient = np.zeros(self.table.shape)
        for chunk in self._chunks():
            parts = self.spread(chunk, cotangent[chunk.outputs])
            parts = np.broadcast_to(parts, chunk.values.shape)
            present = chunk.present[..., 0]
            np.add.at(gradient, chunk.cells[..., 0][present], parts[present])
        return self.planes.restore(gradient, self.planes.sizes)

    def _collect(self, per_window: Callable[[Chunk], np.ndarray]) -> np.ndarray:
        results = [per_window(chunk) for chunk in self._chunks()]
        return self.planes.restore(np.concatenate(results), self.output_sizes)

    def _chunks(self) -> Iterator[Chunk]:
        for outputs, cells in windows.chunks(self.axes, self.table.shape[1]):
            present = cells != windows.ABSENT
            yield Chunk(outputs, cells[..., None], present[..., None], self.table[cells])


class Extreme(Pooling):
    """The largest cell of each window, or the `least`. NaN beats everything."""

    accepts_integers = True

    def __init__(
        self, x: np.ndarray, planes: Planes, axes: list[windows.Axis], ties: str, least: bool
    ) -> None:
        if ties not in ("first", "split"):
            raise ValueError(f"ties must be 'first' or 'split', got {ties!r}")
        super().__init__(x, planes, axes)
        self.ties, self.least = ties, least

    def reduce(self, chunk: Chunk) -> np.ndarray:
        dtype = self.table.dtype
        limits = None if dtype.kind == "f" else np.iinfo(dtype)
        ends = (limits.min, limits.max) if limits else (-np.inf, np.inf)
        values = np.where(chunk.present, chunk.values, dtype.type(ends[self.least]))
        return (np.min if self.least else np.max)(values, axis=1, keepdims=True)

    def spread(self, chunk: Chunk, cotangent: np.ndarray) -> np.ndarray:
        if self.ties == "first":
            return np.where(chunk.cells == self._winner(chunk), cotangent, 0)
        # Nothing equals NaN, so every cell of a window that holds one gets NaN, as in mlx.nn.
        tied = chunk.values == self.reduce(chunk)
        sharers = chunk.total(tied)
        return np.where(sharers == 0, np.nan, np.where(tied, cotangent / sharers, 0))

    def linearized(self, return_indices: bool = False) -> Linearized:
        """An index is that of the window's winner, flat within its plane."""
        values, pullback = super().linearized()
        dtype = np.int32 if len(self.table) <= np.iinfo(np.int32).max else np.int64
        results = (values, self._collect(self._winner).astype(dtype)) if return_indices else values
        return Linearized(results, pullback)

    def _winner(self, chunk: Chunk) -> np.ndarray:
        """Return the last NaN, else the first maximum, else ABSENT."""
        nan = chunk.present & np.isnan(chunk.values)
        last_nan = np.where(nan, chunk.cells, windows.ABSENT).max(axis=1, keepdims=True)
        tied = chunk.present & (chunk.values == self.reduce(chunk))
        first_tied = np.where(tied, chunk.cells, len(self.table)).min(axis=1, keepdims=True)
        return np.where(tied.any(axis=1, keepdims=True), first_tied, last_nan)


class Average(Pooling):
    """The sum of each window over a divisor."""

    def __init__(
        self,
        x: np.ndarray,
        planes: Planes,
        axes: list[windows.Axis],
        count_include_pad: bool = False,
        divisor_override: int | None = None,
    ) -> None:
        if divisor_override == 0:
            raise ValueError("divisor_override must not be 0")
        super().__init__(x, planes, axes)
        counts = [
            axis.padded_taps if count_include_pad else (axis.cells != windows.ABSENT).sum(axis=1)
            for axis in axes
        ]
        # A window with no cell sums to 0, and 0 / 1 is the answer wanted for it.
        divisors = np.maximum(functools.reduce(np.multiply.outer, counts), 1)
        if divisor_override is not None:
            divisors = np.full(divisors.shape, float(divisor_override))
        self.divisors = divisors.reshape(-1, 1, 1)

    def reduce(self, chunk: Chunk) -> np.ndarray:
        return chunk.total(chunk.values) / self.divisors[chunk.outputs]

    def spread(self, chunk: Chunk, cotangent: np.ndarray) -> np.ndarray:
        return cotangent / self.divisors[chunk.outputs]


class PowerSum(Pooling):
    """The p-th root of each window's sum of p-th powers, rescaled to a full window."""

    def __init__(
        self, x: np.ndarray, planes: Planes, axes: list[windows.Axis], power: float, taps: int
    ) -> None:
        super().__init__(x, planes, axes)
        self.power, self.taps = power, taps

    def reduce(self, chunk: Chunk) -> np.ndarray:
        return self._sum(chunk) ** (1 / self.power)

    def spread(self, chunk: Chunk, cotangent: np.ndarray) -> np.ndarray:
        total = self._sum(chunk)
        slope = self._scale(chunk) * chunk.values ** (self.power - 1)
        return np.where(total == 0, 0, cotangent * total ** (1 / self.power - 1) * slope)

    def _sum(self, chunk: Chunk) -> np.ndarray:
        return self._scale(chunk) * chunk.total(chunk.values**self.power)

    def _scale(self, chunk: Chunk) -> np.ndarray:
        return float(self.taps) / chunk.present.sum(axis=1, keepdims=True)


def unpooled(x: np.ndarray, indices: Any, planes: Planes, sizes: list[int]) -> Linearized:
    """Write each value at its index in a plane of zeros. Of repeated indices, the last wins."""
    indices = np.asarray(indices)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, got {indices.dtype}")
    if indices.shape != x.shape:
        raise ValueError(f"indices must have the shape of x, {x.shape}, got {indices.shape}")
    table, indices = planes.flatten(widened(x, accept_integers=True)), planes.flatten(indices)
    sources = np.nonzero((indices >= 0) & (indices < math.prod(sizes)))
    targets = (indices[sources].astype(np.int64), sources[1])
    last = np.full((math.prod(sizes), table.shape[1]), windows.ABSENT)
    np.maximum.at(last, targets, sources[0])
    result = np.take_along_axis(table, last, axis=0)
    result[last == windows.ABSENT] = 0

    def pullback(cotangent: np.ndarray) -> np.ndarray:
        """Give every value the cotangent at its index, even one that was overwritten."""
        gradient = np.zeros(table.shape)
        gradient[sources] = planes.flatten(cotangent)[targets]
        return planes.restore(gradient, planes.sizes)

    return Linearized(planes.restore(result, sizes), pullback)


def widened(x: np.ndarray, accept_integers: bool) -> np.ndarray:
    if x.dtype.kind == "f":
        return x.astype(np.float64, copy=False)
    if x.dtype.kind in "iu" and accept_integers:
        return x
    raise TypeError(f"x has type {x.dtype}, which this pooling does not take")
