"""The cells and weights of a resize's axis, by the arithmetic of metal/geometry/sampling.metal."""

from bisect import bisect_left
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mlxpool.core.windows.resizing import TAPS, Placement, Sampling

UNUSED = -1
_SPARSE = 8  # if fewer than one target cell in so many reads anything, only those are listed
_BLOCK = 2**15  # cells of an axis whose taps are worked out together, which takes many arrays


class Taps(NamedTuple):
    """What each target cell reads. Both arrays have the shape (taps, cells)."""

    cells: np.ndarray  # or UNUSED
    weights: np.ndarray | None  # None if all are 1
    listed: tuple[np.ndarray, int] | None = None  # which target cells these are, and of how many

    @property
    def is_copy(self) -> bool:
        return self.weights is None and len(self.cells) == 1 and self.cells.min() != UNUSED

    def of(self, targets: slice | np.ndarray) -> "Taps":
        weights = None if self.weights is None else self.weights[:, targets]
        return Taps(self.cells[:, targets], weights)

    def part(self, start: int, end: int) -> tuple["Taps", int, int]:
        """For a range of target cells, over the range of source cells that is also returned."""
        cells, weights, _ = self.of(slice(start, end))
        last = max(int(cells.max()), 0)
        first = int(cells.min(initial=last, where=cells != UNUSED))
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


def _taps(axis: Sampling, low: int, high: int) -> Taps:
    """Of a range of outputs."""
    at = _positions(axis.placement, np.arange(low, high))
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
    if axis.sparing:  # two halves of one cell, since zero times an infinity is NaN
        alone = (weights == 0).any(axis=0)
        cells[:, alone], weights[:, alone] = (knot + (fraction == 1))[alone], 0.5
    if axis.renormalises:
        weights *= (cells >= 0) & (cells < axis.size)
        weights = _normalised(weights, weights.sum(axis=0))
    return Taps(np.clip(cells, 0, axis.size - 1), weights)


def _stretched_taps(axis: Sampling, low: int, high: int) -> Taps:
    """Of a range of inputs. An output's weights are right if all that it reads is in the range."""
    placement, real = axis.placement, _real(axis.placement)
    points, reach = np.arange(low, high).astype(real), axis.taps
    at = np.clip(
        (points - real(placement.at(0))) * real(placement.inverse), -reach, axis.out + reach
    )
    first = np.floor(at).astype(np.int32) + 1 - reach // 2
    count = min(reach, axis.out)
    lowest = np.clip(first, 0, axis.out - count)
    cells = lowest + np.arange(count, dtype=np.int32)[:, None]
    centres, narrowing = _positions(placement, cells), real(1 / axis.stretch)
    centres = centres if axis.renormalises else np.clip(centres, -1, axis.size)
    weights = _filter(axis, (points - centres) * narrowing)
    if not axis.renormalises:
        beyond = np.arange(1, TAPS[axis.filter] // 2 * axis.stretch + 2, dtype=real)[:, None]
        for edge, outside in ((0, -beyond), (axis.size - 1, axis.size - 1 + beyond)):
            if low <= edge < high:
                distances = outside - centres[:, edge - low]
                weights[:, edge - low] += _filter(axis, distances * narrowing).sum(axis=0)
    weights *= (cells >= first) & (cells < first + reach)
    own = cells - lowest[0]
    weights = _normalised(weights, np.bincount(own.ravel(), weights.ravel()).astype(real)[own])
    return Taps(np.where(weights == 0, UNUSED, cells), weights)


def _transposed(table: Taps, low: int, start: int, end: int) -> Taps:
    """The points of a range of knots, in rising order. The table's first point is `low`."""
    taps, cells, knots = len(table.cells), table.cells.T.ravel() - start, end - start
    used = np.flatnonzero((cells >= 0) & (cells < knots))
    order = used[np.argsort(cells[used], kind="stable")]
    counts = np.bincount(cells[order], minlength=knots)
    place = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts), cells[order]
    points = np.full((max(counts.max(), 1), knots), UNUSED, np.int32)
    points[place] = low + order // taps
    if table.weights is None:
        return Taps(points, None)
    weights = np.zeros(points.shape, table.weights.dtype)
    weights[place] = table.weights.T.ravel()[order]
    return Taps(points, weights)


def _points_for(axis: Sampling, backward: bool, start: int, end: int) -> tuple[int, int]:
    """A range of points that holds all that a range of target cells depends on."""

    def at(output: int) -> int:
        return int(np.clip(_positions(axis.placement, np.array(output)), 0, axis.size - 1))

    # A stretched weight needs its output's total, which reaches half a filter further.
    margin = int(TAPS[axis.filter] * axis.stretch) + 2 + axis.size // 2**20
    if axis.stretched:
        low, high = (start, end) if backward else (at(start), at(end - 1))
        return max(low - margin, 0), min(high + margin, axis.size)
    if not backward:
        return start, end
    first = partial(bisect_left, range(axis.out), key=at)
    return first(start - margin), first(end + margin)


def _block(axis: Sampling, backward: bool, start: int, end: int) -> Taps:
    is_whole = end - start == (axis.size if backward else axis.out)
    low, high = (0, axis.points) if is_whole else _points_for(axis, backward, start, end)
    table = (_stretched_taps if axis.stretched else _taps)(axis, low, high)
    if axis.pulls(backward):
        return table.of(slice(start - low, end - low))
    return _transposed(table, low, start, end)


def _table(axis: Sampling, backward: bool) -> Taps:
    targets = axis.size if backward else axis.out
    count = min(max(axis.size, axis.out) // _BLOCK + 1, targets)
    spans = list(pairwise(targets * i // count for i in range(count + 1)))
    blocks = [_block(axis, backward, *span) for span in spans]
    cells = np.full((max(len(block.cells) for block in blocks), targets), UNUSED, np.int32)
    weights = None if axis.filter == "nearest" else np.zeros(cells.shape, _real(axis.placement))
    for span, block in zip(spans, blocks, strict=True):
        own = slice(len(block.cells)), slice(*span)
        cells[own] = block.cells
        if weights is not None:
            weights[own] = block.weights
    table, is_used = Taps(cells, weights), (cells != UNUSED).any(axis=0)
    if 0 < _SPARSE * is_used.sum() < targets:
        return table.of(is_used)._replace(listed=(np.flatnonzero(is_used), targets))
    return table


_short_tables, _long_tables = lru_cache(maxsize=64)(_table), lru_cache(maxsize=4)(_table)


def taps_of(axis: Sampling, backward: bool) -> Taps:
    length = max(axis.size, axis.out)
    make = _short_tables if length <= 2**14 else _long_tables if length <= 2**20 else _table
    return make(axis, backward)
