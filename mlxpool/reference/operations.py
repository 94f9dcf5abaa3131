"""What each kind of pooling computes, forward and backward."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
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


Spread = Callable[[Chunk, np.ndarray], np.ndarray]


class Pooling:
    """An input, with its windows."""

    def __init__(self, x: np.ndarray, planes: Planes, axes: list[windows.Axis]) -> None:
        self.table, self.planes, self.axes = planes.flatten(x), planes, axes

    def collect(self, pool: Callable[[Chunk], np.ndarray]) -> np.ndarray:
        """`pool` returns each window's result, as `(windows, 1, planes)`."""
        results = np.concatenate([pool(chunk) for chunk in self._chunks()])
        return self.planes.restore(results, [len(axis.cells) for axis in self.axes])

    def pullback(self, spread: Spread, cotangent: np.ndarray) -> np.ndarray:
        """`spread` returns each tap's part of its window's cotangent."""
        cotangent = self.planes.flatten(cotangent)[:, None, :]
        gradient = np.zeros(self.table.shape)
        for chunk in self._chunks():
            parts = np.broadcast_to(spread(chunk, cotangent[chunk.outputs]), chunk.values.shape)
            present = chunk.present[..., 0]
            np.add.at(gradient, chunk.cells[..., 0][present], parts[present])
        return self.planes.restore(gradient, self.planes.sizes)

    def _chunks(self) -> Iterator[Chunk]:
        for outputs, cells in windows.chunks(self.axes, self.table.shape[1]):
            present = cells != windows.ABSENT
            yield Chunk(outputs, cells[..., None], present[..., None], self.table[cells])


def extreme(
    pooling: Pooling, return_indices: bool = False, ties: str = "first", least: bool = False
) -> Linearized:
    """The largest cell of each window, or the `least`. NaN beats everything.

    An index is that of the window's winner, flat within its plane.
    """
    if ties not in ("first", "split"):
        raise ValueError(f"ties must be 'first' or 'split', got {ties!r}")
    dtype, plane = pooling.table.dtype, len(pooling.table)
    ends = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)

    def best(chunk: Chunk) -> np.ndarray:
        values = np.where(chunk.present, chunk.values, dtype.type(ends[least]))
        return (np.min if least else np.max)(values, axis=1, keepdims=True)

    def winner(chunk: Chunk) -> np.ndarray:
        """Return the last NaN, else the first maximum, else ABSENT."""
        nan = chunk.present & np.isnan(chunk.values)
        last_nan = np.where(nan, chunk.cells, windows.ABSENT).max(axis=1, keepdims=True)
        tied = chunk.present & (chunk.values == best(chunk))
        first_tied = np.where(tied, chunk.cells, plane).min(axis=1, keepdims=True)
        return np.where(tied.any(axis=1, keepdims=True), first_tied, last_nan)

    def spread(chunk: Chunk, cotangent: np.ndarray) -> np.ndarray:
        if ties == "first":
            return np.where(chunk.cells == winner(chunk), cotangent, 0)
        # Nothing equals NaN, so every cell of a window that holds one gets NaN, as in mlx.nn.
        tied = chunk.values == best(chunk)
        sharers = chunk.total(tied)
        return np.where(sharers == 0, np.nan, np.where(tied, cotangent / sharers, 0))

    values, index_type = pooling.collect(best), np.int32 if plane < 2**31 else np.int64
    results = (values, pooling.collect(winner).astype(index_type)) if return_indices else values
    return Linearized(results, partial(pooling.pullback, spread))


def average(
    pooling: Pooling, count_include_pad: bool = False, divisor_override: int | None = None
) -> Linearized:
    """The sum of each window over a divisor."""
    if divisor_override == 0:
        raise ValueError("divisor_override must not be 0")
    counts = [
        axis.padded_taps if count_include_pad else (axis.cells != windows.ABSENT).sum(axis=1)
        for axis in pooling.axes
    ]
    # A window with no cell sums to 0, and 0 / 1 is the answer wanted for it.
    divisors = np.maximum(reduce(np.multiply.outer, counts), 1).reshape(-1, 1, 1)
    if divisor_override is not None:
        divisors = np.full(divisors.shape, float(divisor_override))
    return Linearized(
        pooling.collect(lambda chunk: chunk.total(chunk.values) / divisors[chunk.outputs]),
        partial(pooling.pullback, lambda chunk, cotangent: cotangent / divisors[chunk.outputs]),
    )


def power_sum(pooling: Pooling, power: float, taps: int) -> Linearized:
    """The p-th root of each window's sum of p-th powers, rescaled to a full window."""

    def scale(chunk: Chunk) -> np.ndarray:
        return float(taps) / chunk.present.sum(axis=1, keepdims=True)

    def powers(chunk: Chunk) -> np.ndarray:
        return scale(chunk) * chunk.total(chunk.values**power)

    def spread(chunk: Chunk, cotangent: np.ndarray) -> np.ndarray:
        total, slope = powers(chunk), scale(chunk) * chunk.values ** (power - 1)
        return np.where(total == 0, 0, cotangent * total ** (1 / power - 1) * slope)

    roots = pooling.collect(lambda chunk: powers(chunk) ** (1 / power))
    return Linearized(roots, partial(pooling.pullback, spread))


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


def widened(x: np.ndarray, accept_integers: bool = False) -> np.ndarray:
    if x.dtype.kind == "f":
        return x.astype(np.float64, copy=False)
    if x.dtype.kind in "iu" and accept_integers:
        return x
    raise TypeError(f"x has type {x.dtype}, which this pooling does not take")
