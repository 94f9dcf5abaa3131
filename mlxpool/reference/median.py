"""Median pools."""

from __future__ import annotations

from typing import Any

import numpy as np

from . import windows
from .gradients import Linearized, public_in_ranks
from .planes import Planes
from .windows import Padding, Size


@public_in_ranks(1, 2)
def median_pool(
    rank: int,
    x: np.ndarray,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    pad_mode: str = "reflect",
    *,
    layout: str = "channels_last",
) -> Linearized:
    """Return the lower middle value of each window, or NaN if it holds one."""
    planes = Planes(x.shape, rank, layout)
    kernels = windows.positive_sizes("kernel_size", kernel_size, rank)
    steps = kernels if windows.is_unset(stride) else windows.positive_sizes("stride", stride, rank)
    if windows.is_same(padding):
        needs = zip(planes.sizes, kernels, steps, strict=True)
        missing = [
            max((size - 1) // step * step + kernel - size, 0) for size, kernel, step in needs
        ]
        order = 1 if str(padding).lower() == "same" else -1
        padding = [(each // 2, each - each // 2)[::order] for each in missing]

    # Pad the cells' numbers. The zeros of constant padding are one more cell, after the last.
    values = x if np.issubdtype(x.dtype, np.integer) else np.asarray(x, np.float64)
    table = np.pad(planes.flatten(values), ((0, 1), (0, 0)))
    options: dict[str, Any] = {"constant_values": -1}
    if pad_mode != "constant":
        options = {"mode": {"reflect": "reflect", "replicate": "edge"}[pad_mode]}
    numbers = np.arange(len(table) - 1).reshape(planes.sizes)
    numbers = np.pad(numbers, windows.padding_pairs(padding, rank), **options)
    views = np.lib.stride_tricks.sliding_window_view(numbers, kernels)
    views = views[tuple(slice(None, None, step) for step in steps)]
    cells = views.reshape(-1, np.prod(kernels))

    chosen = np.empty((len(cells), table.shape[1]), int)
    for plane, column in enumerate(table.T):
        middle = np.argsort(column[cells], kind="stable")[:, (cells.shape[1] - 1) // 2]
        nan = np.isnan(column[cells])
        tap = np.where(nan.any(axis=1), nan.argmax(axis=1), middle)
        chosen[:, plane] = cells[np.arange(len(cells)), tap]
    places = chosen, np.arange(table.shape[1])

    def pullback(cotangent: np.ndarray) -> np.ndarray:
        gradient = np.zeros(table.shape)
        np.add.at(gradient, places, planes.flatten(cotangent))
        return planes.restore(gradient[:-1], planes.sizes)

    return Linearized(planes.restore(table[places], views.shape[:rank]), pullback)
