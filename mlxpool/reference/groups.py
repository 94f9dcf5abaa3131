"""Pools by id, and softmaxes over groups of tokens."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .gradients import Linearized, public
from .sequences import Integers, segment_pool, token_axis


@public
def scatter_pool(
    x: np.ndarray,
    ids: Integers,
    size: int,
    mode: str = "mean",
    *,
    axis: int | None = None,
    return_indices: bool = False,
    layout: str | None = None,
) -> Linearized:
    """Return one row for each id below `size`, and its index if asked."""
    axis = token_axis(x, axis, layout, 0)
    rows = _tokens_after(x, ids, axis)
    lead = np.ndim(ids) - 1
    whole = mode in ("max", "min") and rows.dtype.kind in "iu"
    pooled = np.zeros(
        (*rows.shape[:lead], size, *rows.shape[lead + 1 :]), rows.dtype if whole else float
    )
    indices, steps = np.full(pooled.shape, -1, np.int32), []
    for sample, group, members in _groups(ids, size):
        tokens = rows[sample][members]
        result, pull = segment_pool(tokens, [0, len(tokens)], mode, return_indices=return_indices)
        if return_indices:
            result, winners = result
            indices[sample][group] = members[winners[0]]
        pooled[sample][group] = result[0]
        steps.append((sample, group, members, pull))

    def pullback(cotangent: np.ndarray) -> np.ndarray:
        gradient, received = np.zeros(rows.shape), np.moveaxis(cotangent, axis, lead)
        for sample, group, members, pull in steps:
            gradient[sample][members] = pull(received[sample][group : group + 1])
        return np.moveaxis(gradient, lead, axis)

    result = np.moveaxis(pooled, lead, axis), np.moveaxis(indices, lead, axis)
    return Linearized(result if return_indices else result[0], pullback)


@public
def scatter_softmax(
    x: np.ndarray, ids: Integers, size: int, *, axis: int | None = None, layout: str | None = None
) -> Linearized:
    """Return each token's softmax among those with its id."""
    axis = token_axis(x, axis, layout, 0)
    rows, lead = _tokens_after(x, ids, axis), np.ndim(ids) - 1
    softmax = np.zeros(rows.shape)
    for sample, _, members in _groups(ids, size):
        softmax[sample][members] = _softmax(rows[sample][members], 0)

    def pullback(cotangent: np.ndarray) -> np.ndarray:
        gradient, received = np.zeros(rows.shape), np.moveaxis(cotangent, axis, lead)
        for sample, _, members in _groups(ids, size):
            y, g = softmax[sample][members], received[sample][members]
            gradient[sample][members] = y * (g - (y * g).sum(axis=0))
        return np.moveaxis(gradient, lead, axis)

    return Linearized(np.moveaxis(softmax, lead, axis), pullback)


@public
def softmax_pool(
    x: np.ndarray,
    logits: np.ndarray,
    kernel_size: int | None = None,
    stride: int | None = None,
    *,
    lengths: Integers | None = None,
    axis: int | None = None,
    layout: str | None = None,
) -> Linearized:
    """Return the softmax-weighted mean of each sequence, or of each of its windows."""
    axis = token_axis(x, axis, layout, 1)
    rows, scores = np.moveaxis(np.asarray(x, np.float64), axis, 1), np.array(logits, np.float64)
    batch, length, *rest = rows.shape
    if scores.shape == np.shape(x):
        scores = np.moveaxis(scores, axis, 1)
    else:
        scores = scores.reshape(batch, length, *(1 for _ in rest)) + np.zeros(rows.shape)
    if lengths is not None:
        scores[np.arange(length) >= np.asarray(lengths)[:, None]] = -np.inf
    windows = [slice(None)] if kernel_size is None else _windows(length, kernel_size, stride)
    rows = np.where(scores == -np.inf, 0, rows)
    pooled = np.zeros((batch, len(windows), *rest))
    for number, window in enumerate(windows):
        pooled[:, number] = (_softmax(scores[:, window], 1) * rows[:, window]).sum(axis=1)

    def pullback(cotangent: np.ndarray) -> np.ndarray:
        received = cotangent[:, None] if kernel_size is None else np.moveaxis(cotangent, axis, 1)
        gradient = np.zeros(rows.shape)
        for number, window in enumerate(windows):
            gradient[:, window] += _softmax(scores[:, window], 1) * received[:, number, None]
        return np.moveaxis(np.where(scores == -np.inf, 0, gradient), 1, axis)

    return Linearized(
        pooled[:, 0] if kernel_size is None else np.moveaxis(pooled, 1, axis), pullback
    )


def _windows(length: int, size: int, stride: int | None) -> list[slice]:
    windows = []
    for start in range(0, length, stride or size):
        windows.append(slice(start, start + size))
        if start + size >= length:
            break
    return windows


def _softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis, keepdims=True, initial=-np.inf))
    return np.where(logits == -np.inf, 0, weights / weights.sum(axis, keepdims=True))


def _tokens_after(x: np.ndarray, ids: Integers, axis: int) -> np.ndarray:
    """Return `x` with its tokens right after the axes that the ids have besides."""
    x = np.asarray(x)
    return np.moveaxis(x if x.dtype.kind in "iu" else x.astype(np.float64), axis, np.ndim(ids) - 1)


def _groups(ids: Integers, size: int) -> Iterator[tuple[Any, int, np.ndarray]]:
    """Yield each occupied group's sample, number and tokens."""
    for sample in np.ndindex(np.shape(ids)[:-1]):
        own = np.asarray(ids)[sample]
        for group in np.unique(own[(own >= 0) & (own < size)]):
            yield sample, int(group), np.flatnonzero(own == group)
