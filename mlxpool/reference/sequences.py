"""Pools over whole sequences: padded, packed, and the statistics of either."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from .gradients import Linearized, differentiable, winners
from .planes import Planes

Integers = np.ndarray | Sequence[int]


@differentiable
def masked_pool(
    x: np.ndarray,
    mask: np.ndarray | None = None,
    *,
    lengths: Integers | None = None,
    mode: str = "mean",
    axis: int = 1,
    padding_side: str = "right",
) -> Linearized:
    """Return one vector for each padded sequence."""
    rows = np.moveaxis(np.asarray(x, np.float64), axis, 1)
    kept = _unpadded(rows, lengths, padding_side)
    if mask is not None:
        kept = np.reshape(mask, kept.shape) != 0
    shares = np.zeros(rows.shape)
    for row, share, keep in zip(rows, shares, kept, strict=True):
        if len(positions := np.flatnonzero(keep)):
            share[positions] = _token_shares(row[positions], positions, mode)
    return Linearized(
        _scaled(rows, shares).sum(axis=1),
        lambda cotangent: np.moveaxis(_scaled(cotangent[:, None], shares), 1, axis),
    )


@differentiable
def segment_pool(
    x: np.ndarray,
    offsets: Integers,
    mode: str = "mean",
    *,
    axis: int = 0,
    return_indices: bool = False,
) -> Linearized:
    """Return one row for each run `offsets[i]:offsets[i + 1]`, and its index if asked."""
    rows = np.moveaxis(np.asarray(x, np.float64), axis, 0)
    segments = [slice(*pair) for pair in pairwise(np.clip(offsets, 0, len(rows)))]
    pooled = np.zeros((len(segments), *rows.shape[1:]))
    indices = np.full(pooled.shape, -1, np.int32)
    shares = np.zeros(rows.shape)
    for number, segment in enumerate(segments):
        if not len(values := rows[segment]):
            continue
        pooled[number] = getattr(np, mode)(values, axis=0)
        if mode in ("max", "min"):
            indices[number] = segment.start + winners(values if mode == "max" else -values)
            tied = (values == pooled[number]) | np.isnan(values)
            won = _against(np.arange(segment.start, segment.stop), values) == indices[number]
            shares[segment] = won if return_indices else tied / tied.sum(axis=0)
        else:
            shares[segment] = 1 if mode == "sum" else 1 / len(values)

    def pullback(cotangent: np.ndarray) -> np.ndarray:
        gradient = np.zeros(rows.shape)
        for segment, received in zip(segments, np.moveaxis(cotangent, axis, 0), strict=True):
            gradient[segment] = _scaled(received, shares[segment])
        return np.moveaxis(gradient, 0, axis)

    result = np.moveaxis(pooled, 0, axis), np.moveaxis(indices, 0, axis)
    return Linearized(result if return_indices else result[0], pullback)


@differentiable
def stats_pool(
    x: np.ndarray,
    lengths: Integers | None = None,
    weights: np.ndarray | None = None,
    *,
    correction: float = 1,
    axis: int = 1,
    padding_side: str = "right",
) -> Linearized:
    """Return each sequence's means, followed by its standard deviations."""
    rows = np.moveaxis(np.asarray(x, np.float64), axis, 1)
    weight = np.ones(rows.shape)
    if weights is not None:
        whole = np.ndim(weights) == rows.ndim
        weight *= np.moveaxis(weights, axis, 1) if whole else _against(np.asarray(weights), rows)
    weight[~_unpadded(rows, lengths, padding_side)] = 0

    def total(terms: np.ndarray) -> np.ndarray:
        return _scaled(terms, weight).sum(axis=1, keepdims=True)

    mass = total(np.ones(rows.shape))
    mean = _ratio(total(rows), mass)
    freedom = np.maximum(mass - correction * _ratio(total(weight), mass), 0)
    deviation = np.sqrt(_ratio(total((rows - mean) ** 2), freedom))
    both = np.concatenate([np.where(np.isfinite(mean), v, np.nan) for v in (mean, deviation)], 1)

    def pullback(cotangent: np.ndarray) -> np.ndarray:
        of_mean, of_deviation = np.split(cotangent.reshape(both.shape), 2, axis=1)
        slope = _ratio(of_mean, mass) + _ratio(of_deviation * (rows - mean), freedom * deviation)
        return np.moveaxis(_scaled(slope, weight), 1, axis)

    return Linearized(both.reshape(len(rows), np.prod(both.shape[1:])), pullback)


@differentiable
def gem_pool(
    x: np.ndarray,
    p: float | np.ndarray = 3.0,
    eps: float = 1e-6,
    *,
    keepdims: bool = True,
    layout: str = "channels_last",
) -> Linearized:
    """Return the generalized mean of each plane."""
    planes = Planes(x.shape, x.ndim - 2, layout)
    table = planes.flatten(np.asarray(x, np.float64))
    powers = np.resize(np.asarray(p, np.float64), table.shape[1])
    clamped = np.maximum(table, eps)
    largest = clamped.max(axis=0)
    scale = np.where(np.isfinite(largest), largest, 1)
    means = scale * np.mean((clamped / scale) ** powers, axis=0) ** (1 / powers)
    slopes = np.where(table < eps, 0, (clamped / means) ** (powers - 1) / len(table))
    pooled = planes.restore(means, (1,) * planes.rank)
    return Linearized(
        pooled if keepdims else pooled.squeeze(planes.axes),
        lambda cotangent: planes.restore(slopes * cotangent.ravel(), planes.sizes),
    )


def _unpadded(rows: np.ndarray, lengths: Integers | None, padding_side: str) -> np.ndarray:
    """Return which positions of (batch, position, ...) hold a token."""
    if lengths is None:
        return np.ones(rows.shape[:2], bool)
    kept = np.arange(rows.shape[1]) < np.asarray(lengths)[:, None]
    return kept[:, ::-1] if padding_side == "left" else kept


def _token_shares(tokens: np.ndarray, positions: np.ndarray, mode: str) -> np.ndarray:
    """Return the factor with which each token of one sequence enters the result."""
    if mode == "max":
        return _against(np.arange(len(tokens)), tokens) == winners(tokens)
    ones = np.ones(len(tokens))
    shares = {
        "sum": ones,
        "mean": ones / len(tokens),
        "mean_sqrt_len": ones / np.sqrt(len(tokens)),
        "weighted_mean": (positions + 1) / (positions + 1).sum(),
        "first": positions == positions[0],
        "last": positions == positions[-1],
    }
    return _against(shares[mode], tokens)


def _against(leading: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Shape an array over the first axes of `whole` so that it broadcasts against it."""
    return leading.reshape(*leading.shape, *(1,) * (whole.ndim - leading.ndim))


def _scaled(values: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return the product, with zero where the factor is zero, even beside a NaN."""
    return np.where(factors == 0, 0, values * factors)


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.where(denominator == 0, 0, numerator / denominator)
