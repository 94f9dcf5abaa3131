"""Blur pools and fractional max pools."""

from typing import Any

import numpy as np

from mlxpool.tools.cases.dice import Dice
from mlxpool.tools.cases.record import Case, Record, Workload, call
from mlxpool.tools.cases.values import FIRST, LAST, Form, Values, laid_out, normal, parts, uniform


def _draw_blur(dice: Dice) -> Case:
    rank, taps = dice.pick(1, 2, 2), dice.pick(*range(1, 8), real=(2, 3, 3, 5))
    mode = dice.pick("reflect", "reflect", "replicate", "constant")
    options = {"padding": dice.pick(None, None, taps // 2, 4), "layout": dice.layout}
    x = Values(dice.shape(rank, 5), normal)
    return call(f"blur_pool{rank}d", x, taps, dice.pick(1, 2, 2, 3), mode, **options)


def _fractional(
    x: Values, kernel: Any, size: Any, layout: str = LAST, form: Form = uniform, **options: Any
) -> Case:
    batch, channels, spatial = parts(layout, x.shape)
    options["_random_samples"] = Values((batch, channels, len(spatial)), form, fixed=True)
    return call(f"fractional_max_pool{len(spatial)}d", x, kernel, size, layout=layout, **options)


def _draw_fractional(dice: Dice) -> Case:
    shape = dice.shape(rank := dice.pick(2, 2, 3), 4)
    kernel = dice.pick(dice.each(rank, 1, 3), real=(2, 3))
    size = dice.each(rank, 1, np.subtract(parts(dice.layout, shape)[2], kernel))
    indices = dice.pick(False, True)
    return _fractional(Values(shape), kernel, size, dice.layout, return_indices=indices)


def _stage(batch: int, layout: str) -> Values:
    return Values(laid_out(layout, batch, 256, 56, 56), normal)


def _halving(batch: int, layout: str) -> Case:
    """A peer may round the samples to 16 bits, which leaves eighths as they are."""
    return _fractional(_stage(batch, layout), 2, 28, layout, lambda z: uniform(z) * 8 // 1 / 8)


RECORDS = [
    Record(
        "blur_pool",
        [
            call("blur_pool1d", Values((2, 23, 8)), filt_size=4),
            call("blur_pool2d", Values((2, 3, 11, 16)), layout=FIRST),
        ],
        _draw_blur,
        {"blur-pool": Workload(lambda n, at: call("blur_pool2d", _stage(n, at), layout=at), 167)},
        planewise=True,
    ),
    Record(
        "fractional_max_pool",
        [
            _fractional(Values((2, 19, 11, 3)), 2, None, output_ratio=0.7, return_indices=True),
            _fractional(Values((2, 3, 5, 6, 7)), 3, 3, FIRST),
        ],
        _draw_fractional,
        {"fractional-pool": Workload(_halving, 167)},
        exact=True,
        gradient_reads="winners",
    ),
]
