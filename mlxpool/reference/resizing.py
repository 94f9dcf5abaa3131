"""Resizing, with a list of cells and weights for each output of each axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .gradients import Linearized, public
from .planes import Planes

Reads = list[tuple[np.ndarray, np.ndarray]]  # for each output, its cells and their weights


@public
def interpolate(
    x: np.ndarray,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    layout: str = "channels_last",
) -> Linearized:
    """Return the input resized as PyTorch resizes it in float32, which decides its positions."""
    planes = Planes(x.shape, x.ndim - 2, layout)
    if size is None:
        factors = np.broadcast_to(np.asarray(scale_factor, float), planes.rank).tolist()
        lengths = [math.floor(n * factor) for n, factor in zip(planes.sizes, factors, strict=True)]
    else:
        lengths = np.broadcast_to(size, planes.rank).tolist()
    steps = [n / m for n, m in zip(planes.sizes, lengths, strict=True)]
    if size is None and not recompute_scale_factor:
        steps = [1 / factor for factor in factors]

    passes = {}
    for axis, n, m, step in zip(planes.axes, planes.sizes, lengths, steps, strict=True):
        if mode == "area":
            passes[axis] = _areas(n, m)
        elif mode.startswith("nearest"):
            is_small = planes.rank == 2 and sum(lengths) <= 128
            cells = _nearest(n, m, np.float32(step), mode == "nearest-exact", is_small)
            passes[axis] = [(np.array([cell]), np.ones(1, x.dtype)) for cell in cells]
        else:
            step = (n - 1) / (m - 1 or math.inf) if align_corners else step
            is_cubic = mode.endswith("cubic")
            if n == m and (step == 1 or not is_cubic or antialias or x.dtype == np.uint8):
                continue
            read = _filtered if antialias else _sampled
            passes[axis] = read(n, m, np.float32(step), is_cubic, bool(align_corners))

    def pullback(cotangent: np.ndarray) -> np.ndarray:
        for axis, reads in passes.items():
            rows = np.moveaxis(cotangent, axis, 0)
            gradient = np.zeros((x.shape[axis], *rows.shape[1:]))
            for row, (cells, weights) in zip(rows, reads, strict=True):
                np.add.at(gradient, cells, np.multiply.outer(weights, row))
            cotangent = np.moveaxis(gradient, 0, axis)
        return cotangent

    y = x.astype(np.float64) if x.dtype.kind == "f" else x
    for axis, reads in reversed(passes.items()):
        rows = np.moveaxis(y, axis, -1)
        if mode.startswith("nearest"):
            y = np.stack([rows[..., cells[0]] for cells, _ in reads], axis)
            continue
        y = np.stack([(rows[..., cells] * weights).sum(-1) for cells, weights in reads], axis)
        if x.dtype == np.uint8:
            y = np.clip(np.floor(y + 0.5), 0, 255).astype(np.uint8)
    return Linearized(y, pullback)


def _areas(n: int, m: int) -> Reads:
    spans = (np.arange(i * n // m, -(-(i + 1) * n // m)) for i in range(m))
    return [(cells, np.full(len(cells), 1 / len(cells))) for cells in spans]


def _centres(m: int, step: np.float32, less: float = 0.0) -> Any:
    """`(i + 0.5) * step - less`, rounded once."""
    return ((np.arange(m) + 0.5) * float(step) - less).astype(np.float32)


def _nearest(n: int, m: int, step: np.float32, exact: bool, is_small: bool) -> list[int]:
    if exact:
        places = _centres(m, step) if is_small else _centres(m, step, 0.5) + np.float32(0.5)
    elif is_small and m in (n, 2 * n):
        places = np.arange(m) // (m // n)
    else:
        places = np.arange(m, dtype=np.float32) * step
    return [min(int(place), n - 1) for place in places]


def _weight(distance: np.ndarray, cubic: float | None) -> np.ndarray:
    d = np.abs(distance)
    if cubic is None:
        return np.maximum(1 - d, 0)
    near, far = (cubic + 2) * d**3 - (cubic + 3) * d**2 + 1, cubic * (d**3 - 5 * d**2 + 8 * d - 4)
    return np.select([d <= 1, d < 2], [near, far])


def _sampled(n: int, m: int, step: np.float32, is_cubic: bool, corners: bool) -> Reads:
    places = np.arange(m, dtype=np.float32) * step if corners else _centres(m, step, 0.5)
    reads = []
    for place in (places if is_cubic else np.maximum(places, 0)).tolist():
        cells = math.floor(place) + np.arange(-is_cubic, 2 + is_cubic)
        weights = _weight(cells - place, -0.75 if is_cubic else None)
        reads.append((np.clip(cells, 0, n - 1), weights))
    return reads


def _filtered(n: int, m: int, step: np.float32, is_cubic: bool, corners: bool) -> Reads:
    stretch, reads = max(float(step), 1), []
    for centre in _centres(m, step).tolist():
        reach = (1 + is_cubic) * stretch
        cells = np.arange(max(int(centre - reach + 0.5), 0), min(int(centre + reach + 0.5), n))
        weights = _weight((cells + 0.5 - centre) / stretch, -0.5 if is_cubic else None)
        reads.append((cells, weights / weights.sum()))
    return reads
