"""Specimens of the pools over boxes and sequences, and of blur and fractional pools."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import mlxpool
from mlxpool import reference
from mlxpool.tools.check.specimen import Specimen, sixteenths

Draw = Callable[[np.random.Generator], np.ndarray]

_FIRST = "channels_first"


def _specimen(
    op: str, label: str, shape: Sequence[int], others: dict[str, Draw], **options: Any
) -> Specimen:
    """`others` draws the arrays besides x, which go by keyword."""
    function, judge = getattr(mlxpool, op), getattr(reference, op)

    def call(pool: Callable[..., Any], x: Any, *arrays: Any) -> Any:
        return pool(x, **dict(zip(others, arrays, strict=True)), **options)

    def gradients(cotangent: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        return [call(partial(reference.vjp, judge, cotangent=cotangent), *arrays)]

    return Specimen(
        op,
        label,
        partial(call, function),
        lambda rng: [sixteenths(rng, shape), *(draw(rng) for draw in others.values())],
        partial(call, judge),
        gradients,
        layout=options.get("layout", _FIRST if options.get("axis") == 2 else "channels_last"),
    )


def _boxes(rng: np.random.Generator) -> np.ndarray:
    """On a grid of quarter cells, where rounding decides nothing. Some hang over the edge."""
    corners, sides = rng.integers(-8, 24, (12, 2)) / 4, rng.integers(0, 32, (12, 2)) / 4
    return np.hstack([rng.integers(0, 2, (12, 1)), corners, corners + sides]).astype(np.float32)


def _pyramid(module: Any, fine: Any, coarse: Any, boxes: Any) -> Any:
    return module.multi_scale_roi_align([fine, coarse], boxes, 2, [1, 0.5], 2, canonical_scale=32)


_BOXES: dict[str, Draw] = {"boxes": _boxes}
_MASK: dict[str, Draw] = {"mask": lambda rng: rng.random((3, 21)) < 0.6}
_LENGTHS: dict[str, Draw] = {"lengths": lambda _: np.array([21, 0, 9], np.int32)}
_OFFSETS: dict[str, Draw] = {"offsets": lambda _: np.array([1, 1, 4, 150, 151, 158], np.int32)}
_WEIGHTS: dict[str, Draw] = {"weights": lambda rng: rng.random((3, 21), np.float32)}
_POWER: dict[str, Draw] = {"p": lambda _: np.array([2.5], np.float32)}


def _samples(rank: int) -> dict[str, Draw]:
    return {"_random_samples": lambda rng: rng.random((2, 3, rank), np.float32)}


SPECIMENS = [
    _specimen("masked_pool", "mean under a mask", (3, 21, 16), _MASK),
    _specimen("masked_pool", "max of lengths", (3, 8, 21), _LENGTHS, mode="max", axis=2),
    _specimen("segment_pool", "skewed max", (160, 8), _OFFSETS, mode="max"),
    _specimen("stats_pool", "of lengths", (3, 21, 8), _LENGTHS),
    _specimen("stats_pool", "weighted", (3, 8, 21), _WEIGHTS, axis=2),
    _specimen("gem_pool", "learned p", (2, 8, 5, 8), _POWER, layout=_FIRST),
    _specimen("blur_pool1d", "even filter", (2, 23, 8), {}, filt_size=4),
    _specimen("blur_pool2d", "wide rows", (2, 3, 11, 16), {}, layout=_FIRST),
    _specimen(
        "fractional_max_pool2d",
        "with indices",
        (2, 19, 11, 3),
        _samples(2),
        kernel_size=2,
        output_ratio=0.7,
        return_indices=True,
    ),
    _specimen(
        "fractional_max_pool3d",
        "volumes",
        (2, 3, 5, 6, 7),
        _samples(3),
        kernel_size=3,
        output_size=3,
        layout=_FIRST,
    ),
    _specimen(
        "roi_align", "adaptive", (2, 8, 9, 10), _BOXES, output_size=2, aligned=True, layout=_FIRST
    ),
    _specimen(
        "roi_align", "max", (2, 9, 10, 3), _BOXES, output_size=2, sampling_ratio=2, mode="max"
    ),
    _specimen("roi_pool", "overlapping bins", (2, 9, 10, 8), _BOXES, output_size=3),
    Specimen(
        "multi_scale_roi_align",
        "two levels",
        partial(_pyramid, mlxpool),
        lambda rng: [sixteenths(rng, (2, 10, 10, 8)), sixteenths(rng, (2, 5, 5, 8)), _boxes(rng)],
        partial(_pyramid, reference),
        differentiated=(0, 1),
    ),
]
