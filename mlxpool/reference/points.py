"""Pools at points: grids, and deformable attention."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise, product

import numpy as np

from .gradients import Linearized, public
from .planes import Planes

_RADII = {"bilinear": 1, "bicubic": 2}


@public
def grid_sample(
    x: np.ndarray,
    grid: np.ndarray,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
    *,
    layout: str = "channels_last",
) -> Linearized:
    """Return the images or volumes, read at the points of the grid."""
    x, grid = np.asarray(x, np.float64), np.asarray(grid, np.float64)
    channel_axis = -1 if Planes(x.shape, x.ndim - 2, layout).axes[0] == 1 else 1
    maps = np.moveaxis(x, channel_axis, -1)
    axes = [
        _taps(grid[..., -1 - axis], size, mode, padding_mode, bool(align_corners))
        for axis, size in enumerate(maps.shape[1:-1])
    ]
    images, corners = np.indices(grid.shape[:-1])[0], []
    for taps in product(*axes):
        cells, weights = np.array([cell for cell, _ in taps]), [weight for _, weight in taps]
        inside = (cells >= 0).all(axis=0)
        corners.append(
            (inside, (images[inside], *cells[:, inside]), np.prod(weights, 0)[inside, None])
        )
    sampled = np.zeros((*grid.shape[:-1], maps.shape[-1]))
    for inside, index, weight in corners:
        sampled[inside] += weight * maps[index]

    def pullback(cotangent: np.ndarray) -> np.ndarray:
        gradient, received = np.zeros(maps.shape), np.moveaxis(cotangent, channel_axis, -1)
        for inside, index, weight in corners:
            np.add.at(gradient, index, weight * received[inside])
        return np.moveaxis(gradient, -1, channel_axis)

    return Linearized(np.moveaxis(sampled, -1, channel_axis), pullback)


@public
def affine_grid(
    theta: np.ndarray,
    size: Sequence[int],
    align_corners: bool | None = None,
    *,
    layout: str = "channels_first",
) -> Linearized:
    """Return the grid of each affine map."""
    theta = np.asarray(theta, np.float64)
    if len(size) > (rank := theta.shape[1]):
        size = [size[axis] for axis in Planes(tuple(size), rank, layout).axes]
    ends = [float(n > 1) if align_corners else 1 - 1 / max(n, 1) for n in size]
    lines = [np.linspace(-end, end, n) for end, n in zip(ends, size, strict=True)]
    base = np.stack([*reversed(np.meshgrid(*lines, indexing="ij")), np.ones(size)], -1)
    cells = "dhw"[-rank:]
    return Linearized(
        np.einsum(f"nij,{cells}j->n{cells}i", theta, base),
        lambda cotangent: np.einsum(f"n{cells}i,{cells}j->nij", cotangent, base),
    )


@public
def deformable_attention(
    value: np.ndarray,
    spatial_shapes: Sequence[Sequence[int]],
    sampling_locations: np.ndarray,
    attention_weights: np.ndarray,
) -> Linearized:
    """Return each query's weighted sum of the points that each head samples in each level."""
    (batch, _, heads, width), queries = value.shape, sampling_locations.shape[1]
    cuts = list(pairwise(np.cumsum([0, *(h * w for h, w in spatial_shapes)])))
    pooled, steps = np.zeros((batch, queries, heads, width)), []
    for head, (level, (start, end)) in product(range(heads), enumerate(cuts)):
        maps = value[:, start:end, head].reshape(batch, *spatial_shapes[level], width)
        grid = 2 * np.asarray(sampling_locations[:, :, head, level], np.float64) - 1
        sampled, weights = grid_sample(maps, grid), attention_weights[:, :, head, level, :, None]
        pooled[:, :, head] += (sampled.result * weights).sum(axis=2)
        steps.append((head, start, end, sampled.pullback, weights))

    def pullback(cotangent: np.ndarray) -> np.ndarray:
        gradient, received = np.zeros(value.shape), cotangent.reshape(pooled.shape)
        for head, start, end, pull, weights in steps:
            part = pull(received[:, :, head, None] * weights)
            gradient[:, start:end, head] = part.reshape(batch, end - start, width)
        return gradient

    return Linearized(pooled.reshape(batch, queries, heads * width), pullback)


def _taps(
    coordinates: np.ndarray, size: int, mode: str, padding: str, aligned: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the cells that points read along one axis, with -1 for zeros, and their weights."""
    low, high = (0, size - 1) if aligned else (-0.5, size - 0.5)
    at = low + (coordinates + 1) / 2 * (high - low)
    if padding == "reflection":
        at = np.where(np.abs(at) < 2**25, at, 0)
    else:
        at = np.where(np.isnan(at), -8, np.clip(at, -8, size + 8))

    def padded(at: np.ndarray) -> np.ndarray:
        if padding == "reflection" and high > low:
            at = high - np.abs((at - low) % (2 * (high - low)) - (high - low))
        return at if padding == "zeros" else np.clip(at, 0, size - 1)

    at = at if mode == "bicubic" else padded(at)
    if mode == "nearest":
        taps = [(np.rint(at), np.ones(at.shape))]
    else:
        cells = [np.floor(at) + step for step in range(1 - _RADII[mode], 1 + _RADII[mode])]
        taps = [(cell, _filter(np.abs(cell - at), mode)) for cell in cells]
    if mode == "bicubic":
        taps = [(padded(cell), weight) for cell, weight in taps]
    return [(np.where((c >= 0) & (c < size), c, -1).astype(int), weight) for c, weight in taps]


def _filter(d: np.ndarray, mode: str) -> np.ndarray:
    """Return the weight at a distance: a triangle, or Keys's cubic with a = -3/4."""
    if mode == "bilinear":
        return 1 - d
    return np.where(d <= 1, (d - 1) * (1.25 * d**2 - d - 1), -0.75 * (d - 1) * (d - 2) ** 2)
