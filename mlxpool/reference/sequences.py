"""Pools over whole sequences: padded, packed, and the statistics of either."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from .gradients import Linearized, public, winners
from .planes import Planes

Integers = np.ndarray | Sequence[int]


@public
def masked_pool(
    x: np.ndarray,
    mask: np.ndarray | None = None,
    *,
    lengths: Integers | None = None,
    mode: str = "mean",
    axis: int | None = None,
    padding_side: str = "right",
    layout: str | None = None,
) -> Linearized:
    """Return one vector for each padded sequence."""
    axis = token_axis(x, axis, layout, 1)
    rows = np.moveaxis(np.asarray(x, np.float64), axis, 1)
    weights = _unpadded(rows, lengths, padding_side).astype(np.float64)
    if mask is not None:
        weights = np.broadcast_to(_checked(mask).reshape(len(mask), rows.shape[1]), weights.shape)
    rows = np.where(_against(np.isnan(weights), rows), np.nan, rows)
    shares = np.zeros(rows.shape)
    for row, share, weight in zip(rows, shares, weights, strict=True):
        if len(positions := np.flatnonzero(weight)):
            share[positions] = _token_shares(row[positions], positions, weight[positions], mode)
    pooled = _scaled(rows, shares).sum(axis=1)
    pooled[np.isnan(weights).any(axis=1)] = np.nan
    return Linearized(
        pooled,
        lambda cotangent: np.moveaxis(_scaled(cotangent[:, None], shares), 1, axis),
    )


@public
def segment_pool(
    x: np.ndarray,
    offsets: Integers,
    mode: str = "mean",
    *,
    axis: int | None = None,
    return_indices: bool = False,
    layout: str | None = None,
) -> Linearized:
    """Return one row for each run `offsets[i]:offsets[i + 1]`, and its index if asked."""
    axis, x = token_axis(x, axis, layout, 0), np.asarray(x)
    whole = mode in ("max", "min") and x.dtype.kind in "iu"
    rows = np.moveaxis(x if whole else x.astype(np.float64), axis, 0)
    segments = [slice(*pair) for pair in pairwise(np.clip(offsets, 0, len(rows)))]
    pooled = np.zeros((len(segments), *rows.shape[1:]), rows.dtype)
    indices = np.full(pooled.shape, -1, np.int32)
    shares = np.zeros(rows.shape)
    for number, segment in enumerate(segments):
        if not len(values := rows[segment]):
            continue
        pooled[number] = getattr(np, mode)(values, axis=0)
        if mode in ("max", "min"):
            keys = values if mode == "max" else np.invert(values) if whole else -values
            indices[number] = segment.start + winners(keys)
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


@public
def stats_pool(
    x: np.ndarray,
    lengths: Integers | None = None,
    weights: np.ndarray | None = None,
    *,
    correction: float = 1,
    eps: float = 0.0,
    min_variance: float = 0.0,
    axis: int | None = None,
    padding_side: str = "right",
    layout: str | None = None,
) -> Linearized:
    """Return each sequence's means, followed by its standard deviations."""
    axis = token_axis(x, axis, layout, 1)
    rows = np.moveaxis(np.asarray(x, np.float64), axis, 1)
    weight = np.ones(rows.shape)
    if weights is not None:
        given = _checked(weights)
        weight *= np.moveaxis(given, axis, 1) if given.ndim == rows.ndim else _against(given, rows)
    weight[~_unpadded(rows, lengths, padding_side)] = 0

    def total(terms: np.ndarray) -> np.ndarray:
        return _scaled(terms, weight).sum(axis=1, keepdims=True)

    mass = total(np.ones(rows.shape))
    mean = _ratio(total(rows), mass)
    freedom = np.maximum(mass - correction * _ratio(total(weight), mass), 0)
    variance = _ratio(total((rows - mean) ** 2), freedom) + eps
    deviation = np.sqrt(np.maximum(variance, min_variance))
    both = np.concatenate([np.where(np.isfinite(mean), v, np.nan) for v in (mean, deviation)], 1)

    def pullback(cotangent: np.ndarray) -> np.ndarray:
        of_mean, of_deviation = np.split(cotangent.reshape(both.shape), 2, axis=1)
        of_deviation = np.where(variance < min_variance, 0, of_deviation)
        slope = _ratio(of_mean, mass) + _ratio(of_deviation * (rows - mean), freedom * deviation)
        return np.moveaxis(_scaled(slope, weight), 1, axis)

    return Linearized(both.reshape(len(rows), np.prod(both.shape[1:])), pullback)


@public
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


def token_axis(x: np.ndarray, axis: int | None, layout: str | None, usual: int) -> int:
    if axis is not None:
        return axis
    if layout is None or np.ndim(x) == usual + 1:
        return usual
    return Planes(np.shape(x), 1, layout).axes[0]


def _checked(weights: np.ndarray) -> np.ndarray:
    """Return weights with NaN for the negative ones."""
    given = np.asarray(weights, np.float64)
    return np.where(given < 0, np.nan, given)


def _unpadded(rows: np.ndarray, lengths: Integers | None, padding_side: str) -> np.ndarray:
    """Return which positions of (batch, position, ...) hold a token."""
    if lengths is None:
        return np.ones(rows.shape[:2], bool)
    kept = np.arange(rows.shape[1]) < np.asarray(lengths)[:, None]
    return kept[:, ::-1] if padding_side == "left" else kept


def _token_shares(
    tokens: np.ndarray, positions: np.ndarray, weights: np.ndarray, mode: str
) -> np.ndarray:
    """Return the factor with which each token of one sequence enters the result."""
    if mode == "max":
        return _against(np.arange(len(tokens)), tokens) == winners(tokens)
    along_row, along_sequence = weights * (positions + 1), weights * (positions - positions[0] + 1)
    shares = {
        "sum": weights,
        "mean": weights / weights.sum(),
        **dict.fromkeys(["mean_sqrt_len", "mean_sqrt_len_tokens"], weights / weights.sum() ** 0.5),
        "weighted_mean": along_row / along_row.sum(),
        "weightedmean": along_sequence / along_sequence.sum(),
        **dict.fromkeys(["first", "cls"], positions == positions[0]),
        **dict.fromkeys(["last", "lasttoken"], positions == positions[-1]),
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
