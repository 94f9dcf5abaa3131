"""Blur pools and fractional max pools."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import windows
from .gradients import Linearized, public_in_ranks, winners
from .planes import Planes
from .windows import Padding, Size

Ratio = float | Sequence[float]

_NUMPY_PAD_MODES = {"reflect": "reflect", "replicate": "edge"}


@public_in_ranks(1, 2)
def blur_pool(
    rank: int,
    x: np.ndarray,
    filt_size: Size = 3,
    stride: Size = 2,
    pad_mode: str = "reflect",
    *,
    padding: Padding | None = None,
    layout: str = "channels_last",
) -> Linearized:
    """Return every `stride`-th value of the input under a binomial filter."""
    planes = Planes(x.shape, rank, layout)
    filters = windows.positive_sizes("filt_size", filt_size, rank)
    steps = windows.positive_sizes("stride", stride, rank)
    halves = [((taps - 1) // 2, taps // 2) for taps in filters]
    pairs = halves if padding is None else windows.padding_pairs(padding, rank)

    # Pad the cells' numbers. The zeros of constant padding are one more cell, after the last.
    table = np.pad(planes.flatten(np.asarray(x, np.float64)), ((0, 1), (0, 0)))
    numbers = np.arange(len(table) - 1).reshape(planes.sizes)
    options: dict[str, Any] = {"constant_values": -1}
    if pad_mode != "constant":
        options = {"mode": _NUMPY_PAD_MODES[pad_mode]}
    views = np.lib.stride_tricks.sliding_window_view(np.pad(numbers, pairs, **options), filters)
    cells = views[tuple(slice(None, None, step) for step in steps)]
    taps = [
        (cells[(..., *tap)].ravel(), math.prod(map(_binomial_weight, filters, tap)))
        for tap in np.ndindex(*filters)
    ]

    def pullback(cotangent: np.ndarray) -> np.ndarray:
        gradient = np.zeros(table.shape)
        for read, weight in taps:
            np.add.at(gradient, read, weight * planes.flatten(cotangent))
        return planes.restore(gradient[:-1], planes.sizes)

    blurred = np.sum([weight * table[read] for read, weight in taps], axis=0)
    return Linearized(planes.restore(blurred, cells.shape[:rank]), pullback)


def _binomial_weight(taps: int, tap: int) -> float:
    return math.comb(taps - 1, tap) / 2 ** (taps - 1)


@public_in_ranks(2, 3)
def fractional_max_pool(
    rank: int,
    x: np.ndarray,
    kernel_size: Size,
    output_size: Size | None = None,
    output_ratio: Ratio | None = None,
    return_indices: bool = False,
    _random_samples: np.ndarray | None = None,
    *,
    layout: str = "channels_last",
) -> Linearized:
    """Return the maximum of each window that the samples place, and its index if asked."""
    if _random_samples is None:
        raise ValueError("_random_samples must be given, since the reference draws nothing")
    planes = Planes(x.shape, rank, layout)
    kernels = windows.positive_sizes("kernel_size", kernel_size, rank)
    if output_size is None:
        output_size = (np.array(planes.sizes) * np.array(output_ratio)).astype(int).tolist()
    outputs = windows.positive_sizes("output_size", output_size, rank)
    table = planes.flatten(np.asarray(x, np.float64))

    # PyTorch lists the samples as (width, height) in 2-D, but as (depth, height, width) in 3-D.
    shifts = np.asarray(_random_samples, np.float32).reshape(-1, rank).T[:: -1 if rank == 2 else 1]
    starts = list(map(_window_starts, planes.sizes, kernels, outputs, shifts))
    places = np.indices(outputs).reshape(rank, -1)
    corners = np.array([start[place] for start, place in zip(starts, places, strict=True)])
    cells = np.array(
        [
            np.ravel_multi_index(tuple(corners + np.reshape(tap, (rank, 1, 1))), planes.sizes)
            for tap in np.ndindex(*kernels)
        ]
    )
    columns = np.arange(table.shape[1])
    indices = np.take_along_axis(cells, winners(table[cells, columns])[None], axis=0)[0]

    def pullback(cotangent: np.ndarray) -> np.ndarray:
        gradient = np.zeros(table.shape)
        np.add.at(gradient, (indices, columns), planes.flatten(cotangent))
        return planes.restore(gradient, planes.sizes)

    values = planes.restore(table[indices, columns], outputs)
    with_indices = values, planes.restore(indices.astype(np.int32), outputs)
    return Linearized(with_indices if return_indices else values, pullback)


def _window_starts(size: int, kernel: int, outputs: int, shifts: np.ndarray) -> np.ndarray:
    """Return (output, plane) starts. The arithmetic is PyTorch's, so it is in float32."""
    shifts = np.clip(np.nan_to_num(shifts), 0, 1)
    pitch = np.float32(size - kernel) / np.float32(max(outputs - 1, 1))
    numbers = np.arange(outputs, dtype=np.float32)[:, None]
    starts = ((numbers + shifts) * pitch).astype(int) - (shifts * pitch).astype(int)
    starts[-1] = size - kernel
    return np.minimum(starts, size - kernel)
