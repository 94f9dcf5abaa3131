"""Pools over boxes.

Each output is the sum of a few weighted cells. A box's corners are scaled in float32, as in
torchvision, since they decide how many samples a bin gets.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, product

import numpy as np

from . import windows
from .gradients import Linearized, public, winners
from .planes import Planes
from .windows import Size

Boxes = np.ndarray | Sequence[np.ndarray]
# A row, a column and a weight, each one number or one for each channel.
Tap = tuple[np.ndarray | int, np.ndarray | int, np.ndarray | float]
# From an (H, W, C) image, a box's scaled corners and a bin, the taps of that bin.
Taps = Callable[[np.ndarray, np.ndarray, tuple[int, ...]], list[Tap]]

_FARTHEST_CORNER = 2**24


@public
def roi_align(
    x: np.ndarray,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    mode: str = "avg",
    layout: str = "channels_last",
) -> Linearized:
    """Return the average, or the maximum, of interpolated samples in each bin of each box."""
    bins = windows.positive_sizes("output_size", output_size, 2)
    taps = _aligned_taps(bins, sampling_ratio, aligned, mode)
    return _pool_one_map(x, boxes, bins, spatial_scale, taps, layout)


@public
def roi_pool(
    x: np.ndarray,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float = 1.0,
    *,
    layout: str = "channels_last",
) -> Linearized:
    """Return the largest cell in each bin of each box."""
    bins = windows.positive_sizes("output_size", output_size, 2)

    def taps(image: np.ndarray, corners: np.ndarray, place: tuple[int, ...]) -> list[Tap]:
        left, top, right, bottom = (int(math.copysign(abs(c) + 0.5, c)) for c in corners.tolist())
        rows = _bin_cells(top, bottom, place[0], bins[0], image.shape[0])
        columns = _bin_cells(left, right, place[1], bins[1], image.shape[1])
        return _largest(image, [[(*cell, 1.0)] for cell in product(rows, columns)])

    return _pool_one_map(x, boxes, bins, spatial_scale, taps, layout)


@public
def multi_scale_roi_align(
    features: Sequence[np.ndarray],
    boxes: Boxes,
    output_size: Size,
    spatial_scales: Sequence[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    canonical_scale: float = 224,
    canonical_level: int = 4,
    layout: str = "channels_last",
) -> Linearized:
    """Return `roi_align` of each box on the level of the pyramid that suits its area."""
    bins = windows.positive_sizes("output_size", output_size, 2)
    finest, coarsest = (int(-math.log2(spatial_scales[end])) for end in (0, -1))
    table = _box_table(boxes)
    areas = np.prod(table[:, 3:] - table[:, 1:3], axis=1, dtype=np.float64)
    wanted = np.floor(canonical_level + np.log2(np.sqrt(areas) / canonical_scale) + 1e-6)
    levels = np.clip(np.nan_to_num(wanted - finest), 0, min(coarsest - finest, len(features) - 1))
    table[(areas < 0) & (len(features) > 1), 0] = -1  # no level suits these
    taps = _aligned_taps(bins, sampling_ratio, aligned, "avg")
    return _pool(features, table, levels.astype(int), bins, spatial_scales, taps, layout)


def _box_table(boxes: Boxes) -> np.ndarray:
    """Return rows of (image, left, top, right, bottom)."""
    if not isinstance(boxes, np.ndarray):
        boxes = np.array([[image, *box] for image, own in enumerate(boxes) for box in own])
    return boxes.astype(np.float32).reshape(-1, 5)


def _pool_one_map(
    x: np.ndarray, boxes: Boxes, bins: Sequence[int], scale: float, taps: Taps, layout: str
) -> Linearized:
    table = _box_table(boxes)
    result, pullback = _pool([x], table, np.zeros(len(table), int), bins, [scale], taps, layout)
    return Linearized(result, lambda cotangent: pullback(cotangent)[0])


def _pool(
    features: Sequence[np.ndarray],
    table: np.ndarray,
    levels: np.ndarray,
    bins: Sequence[int],
    scales: Sequence[float],
    taps: Taps,
    layout: str,
) -> Linearized:
    spatial = Planes(features[0].shape, 2, layout).axes
    maps = [np.moveaxis(np.asarray(x, np.float64), spatial, (1, 2)) for x in features]
    channels = np.arange(maps[0].shape[-1])

    def terms() -> Iterator[tuple[tuple, int, tuple, np.ndarray | float]]:
        """Yield an output, a level, a cell of it, and the weight of that cell."""
        for box, (row, level) in enumerate(zip(table, levels, strict=True)):
            corners = row[1:] * np.float32(scales[level])
            if 0 <= row[0] < len(maps[level]) and (abs(corners) <= _FARTHEST_CORNER).all():
                for place in np.ndindex(*bins):
                    for y, x, weight in taps(maps[level][int(row[0])], corners, place):
                        yield (box, *place), level, (int(row[0]), y, x, channels), weight

    pooled = np.zeros((len(table), *bins, len(channels)))
    for output, level, cell, weight in terms():
        pooled[output] += np.where(cell[1] < 0, 0, weight * maps[level][cell])

    def pullback(cotangent: np.ndarray) -> list[np.ndarray]:
        cotangent = np.moveaxis(cotangent, spatial, (1, 2))
        gradients = [np.zeros(x.shape) for x in maps]
        for output, level, cell, weight in terms():
            gradients[level][cell] += weight * cotangent[output]
        return [np.moveaxis(gradient, (1, 2), spatial) for gradient in gradients]

    return Linearized(np.moveaxis(pooled, (1, 2), spatial), pullback)


def _aligned_taps(bins: Sequence[int], ratio: int, aligned: bool, mode: str) -> Taps:
    def taps(image: np.ndarray, corners: np.ndarray, place: tuple[int, ...]) -> list[Tap]:
        left, top, right, bottom = corners - np.float32(0.5 * aligned)
        axes = zip(
            (top, left), (bottom - top, right - left), place, bins, image.shape, strict=False
        )
        rows, columns = (
            _samples(
                start, side if aligned else max(side, np.float32(1)), index, count, size, ratio
            )
            for start, side, index, count, size in axes
        )
        samples: list[list[Tap]] = [
            [(y, x, down * across) for (y, down), (x, across) in product(row, column)]
            for row, column in product(rows, columns)
        ]
        if mode == "avg":
            return [(y, x, weight / len(samples)) for sample in samples for y, x, weight in sample]
        # Samples off the image are zeros, which win over negative values but lose a tie.
        outside: list[list[Tap]] = [[]] if [] in samples else []
        if mode == "max_corner":
            cells = product(chain(*rows), chain(*columns))
            corner_taps: list[list[Tap]] = [[(y, x, a * b)] for (y, a), (x, b) in cells]
            return _largest(image, corner_taps + outside)
        return _largest(image, [sample for sample in samples if sample] + outside)

    return taps


def _samples(
    start: np.float32, side: np.float32, index: int, bins: int, size: int, ratio: int
) -> list[list[tuple[int, float]]]:
    """Return, for each sample along one axis of a bin, the cells around it with their weights."""
    count = ratio if ratio > 0 else math.ceil(side / np.float32(bins))
    samples = []
    for number in range(count):
        position = float(start) + float(side) / bins * (index + (number + 0.5) / count)
        inside = min(max(position, 0), size - 1)
        low, part = int(inside), inside % 1
        around = [(low, 1 - part), (min(low + 1, size - 1), part)]
        samples.append(around if -1 <= position <= size else [])
    return samples


def _bin_cells(first: int, last: int, index: int, bins: int, size: int) -> range:
    side = max(last - first + 1, 1)
    begin, end = first + index * side // bins, first - (-(index + 1) * side // bins)
    return range(max(begin, 0), min(end, size))


def _largest(image: np.ndarray, candidates: list[list[Tap]]) -> list[Tap]:
    """Return, channel by channel, the taps of the candidate whose weighted sum is largest."""
    if not candidates:
        return []
    values = [
        sum((weight * image[y, x] for y, x, weight in taps), np.zeros(image.shape[-1]))
        for taps in candidates
    ]
    chosen = [candidates[winner] for winner in winners(np.array(values))]
    # A channel that a zero from off the image has won reads no cell, which row -1 stands for.
    width = max(map(len, chosen), default=0)
    padded = np.array([taps or [(-1, 0, 0.0)] * width for taps in chosen])
    return [(y.astype(int), x.astype(int), weight) for y, x, weight in np.moveaxis(padded, 0, -1)]
