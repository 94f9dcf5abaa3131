"""Gathers and scatters by tensors of indices.

An index that the host knows is checked. One on the device is clamped into range, since a check
would wait for the GPU, and MLX reads out of bounds without one.
"""

import math
from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...graph.axes import along, stored_axis
from ...graph.converter import builtin
from ...graph.values import Tensor, library_of, on_device

# ONNX's reductions, by the names of NumPy's functions and of MLX's `at` methods.
_REDUCTIONS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_SCATTER_CHOICES = {"reduction": ["none", *_REDUCTIONS]}


@builtin("Gather", folds=True, host_if_known=["indices"])
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if isinstance(x, nn.QuantizedEmbedding):
        return x(on_device(_in_range(indices, x.num_embeddings)))
    axis = stored_axis(axis, x.ndim)
    cells = _in_range(indices, x.shape[axis])
    if isinstance(cells, np.ndarray) and cells.ndim == 0:
        return x[(*(slice(None),) * axis, int(cells))]
    return _take(x, cells, axis)


@builtin("GatherElements", folds=True, host_if_known=["indices"])
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return _take(x.reshape(-1), _element_positions(x.shape, indices, axis))


@builtin("GatherND", folds=True, host_if_known=["indices"])
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    depth = batch_dims + indices.shape[-1]
    return _take(_as_rows(x, depth), _row_positions(x.shape, indices, batch_dims))


@builtin("Scatter", folds=True, host_if_known=["indices"])
@builtin("ScatterElements", folds=True, host_if_known=["indices"], choices=_SCATTER_CHOICES)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    positions = _element_positions(x.shape, indices, axis)
    return _scatter_rows(x.reshape(-1), positions, updates, reduction).reshape(x.shape)


@builtin("ScatterND", folds=True, host_if_known=["indices"], choices=_SCATTER_CHOICES)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    rows, positions = _as_rows(x, indices.shape[-1]), _row_positions(x.shape, indices)
    return _scatter_rows(rows, positions, updates, reduction).reshape(x.shape)


@builtin("OneHot", host_inputs=["depth"])
def one_hot(indices: mx.array, depth: np.ndarray, values: mx.array, *, axis: int = -1) -> mx.array:
    axis, count = stored_axis(axis, indices.ndim + 1), int(depth.item())
    classes = along(mx.arange(count), axis, indices.ndim + 1)
    wanted = mx.expand_dims(indices.astype(mx.int64), axis)
    return mx.where((wanted == classes) | (wanted == classes - count), values[1], values[0])


def _in_range(indices: Tensor, size: int) -> Tensor:
    """The indices as cells from 0 to `size`, on the side where they are."""
    if isinstance(indices, mx.array):
        if indices.size and not size:
            raise ValueError("an axis of size 0 has nothing to index")
        indices = mx.clip(mx.stop_gradient(indices), -size, size - 1)
    elif (outside := indices[(indices < -size) | (indices >= size)]).size:
        raise ValueError(f"index {outside[0]} is out of range for an axis of size {size}")
    return library_of(indices).where(indices < 0, indices + size, indices)


def _element_positions(shape: Sequence[int], indices: Tensor, axis: int) -> Tensor:
    """Flat positions of the cells with the given coordinate on `axis`, and their own."""
    axis, library = stored_axis(axis, len(shape)), library_of(indices)
    positions = 0
    for index, (size, count) in enumerate(zip(shape, indices.shape, strict=True)):
        if index != axis and count > size:
            raise ValueError(f"indices are longer than the data on axis {index}")
        own = along(library.arange(count, dtype=library.int64), index, len(shape))
        positions = positions * size + (_in_range(indices, size) if index == axis else own)
    return positions


def _row_positions(shape: Sequence[int], indices: Tensor, batch_dims: int = 0) -> Tensor:
    """Positions in the flattened leading axes, of which each index vector names a cell."""
    library, batches = library_of(indices), tuple(shape[:batch_dims])
    if tuple(indices.shape[:batch_dims]) != batches:
        raise ValueError(f"indices and data must agree on their first {batch_dims} axes")
    positions = library.arange(math.prod(batches), dtype=library.int64)
    positions = positions.reshape(batches + (1,) * (indices.ndim - 1 - batch_dims))
    for index in range(indices.shape[-1]):
        size = shape[batch_dims + index]
        positions = positions * size + _in_range(indices[..., index], size)
    return positions


def _as_rows(x: Tensor, depth: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:])


def _take(x: Tensor, cells: Tensor, axis: int = 0) -> Tensor:
    if library_of(x) is np:
        return np.take(x, cells, axis=axis)
    if not cells.size:
        return mx.zeros((*x.shape[:axis], *cells.shape, *x.shape[axis + 1 :]), x.dtype)
    return mx.take(x, on_device(np.asarray(cells) if np.isscalar(cells) else cells), axis=axis)


def _scatter_rows(rows: Tensor, positions: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """A copy of `rows` with updates written or combined in. Of two writes, the later one holds."""
    positions = positions.reshape(-1)
    updates = updates.reshape(positions.size, *rows.shape[1:])
    if not updates.size:
        return rows
    if library_of(rows) is np:
        rows = rows.copy()
        if reduction == "none":
            rows[positions] = updates
        else:
            getattr(np, _REDUCTIONS[reduction]).at(rows, positions, updates)
        return rows
    positions = on_device(positions)
    if reduction != "none":
        return getattr(rows.at[positions], _REDUCTIONS[reduction])(updates)
    # A plain scatter would race where positions repeat, and takes no 64-bit type on a GPU.
    writers = mx.full(len(rows), -1).at[positions].maximum(mx.arange(positions.size))
    return mx.where(along(writers, 0, rows.ndim) < 0, rows, updates[mx.maximum(writers, 0)])
