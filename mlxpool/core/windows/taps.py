"""The cells and weights of a resize's axis, by the arithmetic of metal/geometry/sampling.metal."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mlxpool.core.windows.resizing import TAPS, Placement, Sampling

UNUSED = -1


class Taps(NamedTuple):
    """What each target cell reads. Both arrays have the shape (taps, cells)."""

    cells: np.ndarray  # or UNUSED
    weights: np.ndarray | None  # None if all are 1

    @property
    def is_copy(self) -> bool:
        return self.weights is None and len(self.cells) == 1 and self.cells.min() != UNUSED

    def part(self, start: int, end: int) -> tuple["Taps", int, int]:
        """For a range of target cells, over the range of source cells that is also returned."""
        cells = self.cells[:, start:end]
        last = max(int(cells.max()), 0)
        first = int(cells.min(initial=last, where=cells != UNUSED))
        weights = None if self.weights is None else self.weights[:, start:end]
        return Taps(np.maximum(cells - first, UNUSED), weights), first, last + 1


def _real(placement: Placement) -> Any:
    return np.float64 if placement.precise else np.float32


def _positions(placement: Placement, outputs: np.ndarray) -> np.ndarray:
    real = _real(placement)
    shift, scale, offset, divisor, nudge = map(real, placement[:5])
    # A product of two float32 is exact in float64, so this rounds once.
    fused = (outputs.astype(real) + shift).astype(np.float64) * scale + offset
    return fused.astype(real) / divisor + nudge


def _filter(axis: Sampling, x: np.ndarray) -> np.ndarray:
    x, a = np.minimum(np.abs(x), TAPS[axis.filter] // 2), axis.coefficient
    if axis.filter == "linear":
        return 1 - x
    return (x - 1) * np.where(x < 1, ((a + 2) * x - 1) * x - 1, a * (x - 2) * (x - 2))


def _normalised(weights: np.ndarray, totals: np.ndarray) -> np.ndarray:
    return np.divide(weights, totals, out=np.zeros_like(weights), where=totals != 0)


def _taps(axis: Sampling) -> Taps:
    """Of each output."""
    at = _positions(axis.placement, np.arange(axis.out))
    at = at.astype(np.float32) if axis.filter == "nearest" else at
    at = np.clip(at, -1 if axis.filter == "cubic" else 0, axis.size)
    knot = np.minimum(np.floor(at).astype(np.int32), axis.size - 1)
    fraction = np.minimum(at - knot.astype(at.dtype), 1)
    if axis.filter == "nearest":
        knot += (fraction > axis.threshold) | ((fraction == 0.5) & (knot & axis.ties_to_even > 0))
        return Taps(np.minimum(knot, axis.size - 1)[None], None)
    places = np.arange(1 - axis.taps // 2, 1 + axis.taps // 2, dtype=np.int32)[:, None]
    cells = knot + places
    if axis.filter == "linear":
        weights = np.stack([1 - fraction, fraction])
    else:
        weights = _filter(axis, fraction - places.astype(at.dtype))
    if axis.sparing:
        cells = np.where(weights == 0, knot + (fraction == 1), cells)
    if axis.renormalises:
        weights *= (cells >= 0) & (cells < axis.size)
        weights = _normalised(weights, weights.sum(axis=0))
    return Taps(np.clip(cells, 0, axis.size - 1), weights)


def _stretched_taps(axis: Sampling) -> Taps:
    """Of each input."""
    placement, real = axis.placement, _real(axis.placement)
    points, reach = np.arange(axis.size).astype(real), axis.taps
    at = np.clip(
        (points - real(placement.at(0))) * real(placement.inverse), -reach, axis.out + reach
    )
    first = np.floor(at).astype(np.int32) + 1 - reach // 2
    count = min(reach, axis.out)
    lowest = np.clip(first, 0, axis.out - count)
    cells = lowest + np.arange(count, dtype=np.int32)[:, None]
    centres, narrowing = _positions(placement, np.arange(axis.out)), real(1 / axis.stretch)
    centres = centres if axis.renormalises else np.clip(centres, -1, axis.size)
    weights = _filter(axis, (points - centres[cells]) * narrowing)
    if not axis.renormalises:
        beyond = np.arange(1, TAPS[axis.filter] // 2 * axis.stretch + 2, dtype=real)[:, None]
        for edge, outside in ((0, -beyond), (-1, axis.size - 1 + beyond)):
            distances = outside - centres[cells[:, edge]]
            weights[:, edge] += _filter(axis, distances * narrowing).sum(axis=0)
    weights *= (cells >= first) & (cells < first + reach)
    totals = np.bincount(cells.ravel(), weights.ravel(), axis.out).astype(real)
    return Taps(cells, _normalised(weights, totals[cells]))


def _transposed(table: Taps, knots: int) -> Taps:
    """Each knot's points, in rising order."""
    taps, cells = len(table.cells), table.cells.T.ravel()
    used = np.flatnonzero(cells != UNUSED)
    order = used[np.argsort(cells[used], kind="stable")]
    counts = np.bincount(cells[order], minlength=knots)
    place = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts), cells[order]
    points = np.full((max(counts.max(), 1), knots), UNUSED, np.int32)
    points[place] = order // taps
    if table.weights is None:
        return Taps(points, None)
    weights = np.zeros(points.shape, table.weights.dtype)
    weights[place] = table.weights.T.ravel()[order]
    return Taps(points, weights)


def _table(axis: Sampling, backward: bool) -> Taps:
    table = _stretched_taps(axis) if axis.stretched else _taps(axis)
    if axis.stretched:
        table.cells[table.weights == 0] = UNUSED
    return table if axis.pulls(backward) else _transposed(table, axis.knots)


_short_tables, _long_tables = lru_cache(maxsize=64)(_table), lru_cache(maxsize=4)(_table)


def taps_of(axis: Sampling, backward: bool) -> Taps:
    length = max(axis.size, axis.out)
    make = _short_tables if length <= 2**14 else _long_tables if length <= 2**20 else _table
    return make(axis, backward)
