"""A resize as gathers and weighted sums, one axis after another."""

import math
from functools import reduce
from itertools import pairwise

import mlx.core as mx
import numpy as np

from mlxpool.core.streams import Placed
from mlxpool.core.windows.geometry import Shape
from mlxpool.core.windows.taps import UNUSED, Taps

Tables = dict[int, Taps]  # by the array's axis

_SLABS, _SMALLEST_SLAB = 32, 2**19  # elements
_MOST_SEPARATE_TAPS = 8  # more are gathered at once


def resampled(on: Placed, x: mx.array, tables: Tables, dtype: mx.Dtype) -> mx.array:
    x = _in_slabs(on, x, tables, dtype)
    for dim in sorted(tables, reverse=True):
        if listed := tables[dim].listed:
            cells, count = listed
            zeros = on.zeros((*x.shape[:dim], count, *x.shape[dim + 1 :]), dtype)
            x = on.scattered(zeros, (*[slice(None)] * dim, mx.array(cells)), "add", x)
    return x


def _in_slabs(on: Placed, x: mx.array, tables: Tables, dtype: mx.Dtype) -> mx.array:
    """As in `core/slabs.py`. A single plane may be large, so any axis can be cut."""
    shape = [tables[dim].cells.shape[1] if dim in tables else n for dim, n in enumerate(x.shape)]
    read = min((table.cells.size / x.shape[dim] for dim, table in tables.items()), default=1)
    count = min(_SLABS, int(max(x.size * min(read, 1), math.prod(shape))) // _SMALLEST_SLAB)
    if on.transformable or count < 2 or all(table.is_copy for table in tables.values()):
        return _whole(on, x, tables, dtype)
    # The slabs of a resized axis overlap, so it has to be longer.
    room = [min(n, x.shape[dim]) / (4 if dim in tables else 1) for dim, n in enumerate(shape)]
    dim = max(range(x.ndim), key=lambda dim: min(room[dim], count))
    count, slabs = min(count, shape[dim]), list[mx.array]()
    for start, end in pairwise(shape[dim] * i // count for i in range(count + 1)):
        own = dict(tables)
        if dim in tables:
            own[dim], start, end = tables[dim].part(start, end)
        part = on.cut(on.after([x], slabs[-1:])[0], dim, start, end - start)
        slabs.append(_whole(on, part, own, dtype))
    return on.concatenate(slabs, dim)


def _order(shape: Shape, tables: Tables) -> list[int]:
    """What shrinks goes first. An inner axis has to be moved, so it gets the smaller array."""
    shrinking = [dim for dim in sorted(tables) if tables[dim].cells.shape[1] < shape[dim]]
    return [*shrinking, *sorted(tables.keys() - shrinking, reverse=True)]


def _whole(on: Placed, x: mx.array, tables: Tables, dtype: mx.Dtype) -> mx.array:
    for dim in _order(x.shape, tables):
        x = on.moveaxis(_along_first(on, on.moveaxis(x, dim, 0), tables[dim]), 0, dim)
    if dtype == mx.uint8 and x.dtype != dtype:
        x = on.clip(on.add(x, 0.5), 0, 255)
    return on.astype(x, dtype)


def _along_first(on: Placed, x: mx.array, table: Taps) -> mx.array:
    """A CPU gathers ten times as fast if what it takes lies in one piece."""
    (cells, weights, _), real = table, mx.float64 if x.dtype == mx.float64 else mx.float32
    if cells.min() == UNUSED:
        x = on.concatenate([x, on.zeros((1, *x.shape[1:]), x.dtype)])
    elif 2 * cells.size > x.shape[0]:
        x = on.packed(x)
    if table.is_copy:
        return on.take(x, mx.array(cells[0]), 0)
    if cells.size >= x.shape[0]:
        x = on.astype(x, real)

    def terms(taps: int | slice) -> mx.array:
        gathered = on.astype(on.take(x, mx.array(cells[taps]), 0), real)
        if weights is None:
            return gathered
        spread = weights[taps][(..., *[np.newaxis] * (x.ndim - 1))]
        return on.multiply(gathered, mx.array(spread, real))

    if len(cells) > _MOST_SEPARATE_TAPS:
        return on.sum(terms(slice(None)), 0)
    return reduce(on.add, map(terms, range(len(cells))))
