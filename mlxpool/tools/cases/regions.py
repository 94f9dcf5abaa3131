"""Pools over boxes."""

from typing import Any

import numpy as np

from mlxpool.tools.cases.dice import Dice
from mlxpool.tools.cases.record import Case, Record, Workload, call
from mlxpool.tools.cases.values import FIRST, Values, laid_out, normal, parts


def odd_boxes(rng: np.random.Generator, count: int, images: int, side: float) -> np.ndarray:
    """Most are ordinary. Some hang over the image, are reversed or dwarf it."""
    corners = rng.uniform(-0.2, 0.9, (count, 2)) * side
    sides = rng.uniform(-0.1, 0.7, (count, 2)) * side * rng.choice([1, 1, 1, 4], (count, 1))
    table = np.hstack([rng.integers(0, images, (count, 1)), corners, corners + sides])
    return table.astype(np.float32)


def _draw(name: str, dice: Dice, **options: Any) -> Case:
    shape, scale = dice.shape(2), dice.pick(1.0, 0.25, 0.3)
    batch, channels, spatial = parts(dice.layout, shape)
    boxes = odd_boxes(dice.rng, dice.pick(1, 7, real=(3, 512)), batch, 12 / scale)
    bins, options["layout"] = dice.pick(1, 3, (2, 4), real=(2, 7, 14)), dice.layout
    if name == "roi_pool":
        return call(name, Values(shape), boxes, bins, scale, **options)
    options |= {"sampling_ratio": dice.pick(-1, -1, 1, 2), "aligned": dice.pick(False, True)}
    if name == "roi_align":
        return call(name, Values(shape, normal), boxes, bins, scale, **options)
    coarse = laid_out(dice.layout, batch, channels, *(-(-size // 2) for size in spatial))
    maps = [Values(shape, normal), Values(coarse, normal)]
    return call(name, maps, boxes, bins, (1, 0.5), canonical_scale=64, **options)


def _proposals(batch: int, each: int, side: int) -> np.ndarray:
    """Of 4 to 24 cells a side, on quarters of a cell."""
    rng = np.random.default_rng(0)
    sides = rng.integers(16, 96, (batch * each, 2)) / 4
    corners = np.floor(rng.uniform(0, side - sides) * 4) / 4
    images = np.arange(batch * each)[:, None] // each
    return np.hstack([images, corners, corners + sides]).astype(np.float32)


def _head(name: str, side: int, each: int, bins: int, **options: Any) -> Workload:
    def make(batch: int, layout: str) -> Case:
        x = Values(laid_out(layout, batch, 256, side, side), normal)
        return call(name, x, _proposals(batch, each, side), bins, layout=layout, **options)

    return Workload(make, 8)


def _pyramid(batch: int, layout: str) -> Case:
    maps = [Values(laid_out(layout, batch, 256, side, side), normal) for side in (100, 50, 25)]
    boxes = _proposals(batch, 256, 50) * np.array([1, 16, 16, 16, 16], np.float32)
    return call("multi_scale_roi_align", maps, boxes, 7, (1 / 8, 1 / 16, 1 / 32), 2, layout=layout)


# On quarters of a cell, where rounding decides nothing.
_BOXES = np.round(odd_boxes(np.random.default_rng(0), 12, 2, 8) * 4) / 4
_LEVELS = [Values((2, 10, 10, 8)), Values((2, 5, 5, 8))]
_SAMPLED: dict[str, Any] = {"sampling_ratio": 2, "aligned": True}

RECORDS = [
    Record(
        "roi_align",
        [
            call("roi_align", Values((2, 8, 9, 10)), _BOXES, 2, aligned=True, layout=FIRST),
            call("roi_align", Values((2, 9, 10, 3)), _BOXES, 2, sampling_ratio=2, mode="max"),
        ],
        lambda dice: _draw("roi_align", dice, mode=dice.pick("avg", "avg", "max")),
        {
            "roi-align": _head("roi_align", 50, 256, 7, sampling_ratio=2),
            "roi-align-fine": _head("roi_align", 200, 1000, 7, **_SAMPLED),
            "roi-align-coarse": _head("roi_align", 50, 1000, 7, **_SAMPLED),
            "roi-align-masks": _head("roi_align", 100, 200, 14, **_SAMPLED),
        },
    ),
    Record(
        "roi_pool",
        [call("roi_pool", Values((2, 9, 10, 8)), _BOXES, 3)],
        lambda dice: _draw("roi_pool", dice),
        {"roi-pool": _head("roi_pool", 50, 256, 7)},
        exact=True,
        gradient_reads="winners",
    ),
    Record(
        "multi_scale_roi_align",
        [call("multi_scale_roi_align", _LEVELS, _BOXES, 2, (1, 0.5), 2, canonical_scale=32)],
        lambda dice: _draw("multi_scale_roi_align", dice),
        {"multi-scale-roi-align": Workload(_pyramid, 4)},
    ),
]
