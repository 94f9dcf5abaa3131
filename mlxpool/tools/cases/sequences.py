"""Pools over whole sequences: padded, packed, and the statistics of either."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlxpool.api.sequences import MASKED_MODES, SEGMENT_MODES
from mlxpool.tools.cases.dice import Dice
from mlxpool.tools.cases.record import Case, Record, Workload, call
from mlxpool.tools.cases.values import FIRST, LAST, Values, laid_out, normal, parts, positive

_LENGTHS = np.array([21, 0, 9], np.int32)
_OFFSETS = np.array([1, 1, 4, 150, 151, 158], np.int32)
_POWER = np.array([2.7], np.float32)


def _mask(noise: mx.array, dtype: mx.Dtype = mx.bool_) -> mx.array:
    """Two fifths are padding."""
    return (mx.ceil(mx.maximum(noise + 0.25, 0) * 4) / 4).astype(dtype)


def _padded(dice: Dice) -> tuple[Values, tuple[int, int], dict[str, Any]]:
    """The tokens, the shape of their mask, and options."""
    shape = dice.shape(1, dice.pick(1, 1, 1, 600))
    batch, _, (length,) = parts(dice.layout, shape)
    options = dice.pick({"layout": dice.layout}, {"axis": 1 if dice.layout == LAST else 2})
    if dice.pick(False, True):
        lengths = dice.rng.integers(0, length + 1, batch)
        options |= {"lengths": lengths, "padding_side": dice.pick("left", "right")}
    return Values(shape, normal), (batch, length), options


def _draw_masked(dice: Dice) -> Case:
    x, tokens, options = _padded(dice)
    if "lengths" not in options and dice.rng.random() < 0.9:
        form = partial(_mask, dtype=dice.pick(mx.bool_, mx.int64, mx.float32))
        options["mask"] = Values(tokens, form, fixed=True)
    return call("masked_pool", x, mode=dice.pick(*MASKED_MODES), **options)


def _draw_statistics(dice: Dice) -> Case:
    x, tokens, options = _padded(dice)
    if shape := dice.pick(None, tokens, x.shape):
        options["weights"] = Values(shape, partial(_mask, dtype=mx.float32), fixed=True)
    options |= dice.pick({}, {"eps": 0.25}, {"min_variance": 0.9})
    return call("stats_pool", x, correction=dice.pick(0, 1), **options)


def _draw_segments(dice: Dice) -> Case:
    count, longest = dice.pick(1, 6, 90, real=(1, 8, 998)), dice.pick(9, 3000, real=(9, 2**16))
    lengths = np.minimum(dice.rng.zipf(1.4, count) - 1, longest)
    offsets, mode = np.cumsum([dice.pick(0, 1, 2), *lengths]), dice.pick(*SEGMENT_MODES)
    rows = int(offsets[-1]) + dice.pick(1, 2)
    shape = laid_out(dice.layout, 1, dice.pick(1, 3, 8, 40, real=(1, 10, 255, 768)), rows)[1:]
    indices = mode in ("max", "min") and dice.pick(False, True)
    options = {"axis": int(dice.layout == FIRST), "return_indices": indices}
    return call("segment_pool", Values(shape), offsets, mode, **options)


def _draw_gem(dice: Dice) -> Case:
    shape = dice.shape(rank := dice.pick(1, 2, 2, 3), dice.pick(1, 1, 1, 45) if rank == 2 else 1)
    counts = (1, parts(dice.layout, shape)[1])
    power = dice.pick(3, 2.5, *(dice.rng.uniform(1, 6, n).astype(np.float32) for n in counts))
    keepdims = dice.pick(False, True)
    return call("gem_pool", Values(shape, normal), power, keepdims=keepdims, layout=dice.layout)


def _sentences(mode: str, batch: int, layout: str) -> Case:
    x = Values(laid_out(layout, batch, 768, 512), normal)
    mask = np.arange(512) < np.random.default_rng(0).integers(64, 513, (batch, 1))
    return call("masked_pool", x, mask, mode=mode, layout=layout)


def _packed(channels: int, mode: str, lengths: Callable[..., np.ndarray]) -> Workload:
    """The batch is that of the rows."""

    def make(rows: int, layout: str) -> Case:
        ends = np.cumsum(lengths(np.random.default_rng(0), rows))
        offsets = np.array([0, *ends[ends < rows], rows], np.int32)
        return call("segment_pool", Values((rows, channels), normal), offsets, mode)

    return Workload(make, 2**27 // channels)


def _frames(batch: int, layout: str) -> Case:
    return call("stats_pool", Values(laid_out(layout, batch, 1536, 300), normal), layout=layout)


def _features(power: Any, batch: int, layout: str) -> Case:
    x = Values(laid_out(layout, batch, 2048, 16, 16), normal)
    return call("gem_pool", x, power, layout=layout)


def _masked_by_hand(x: mx.array, mask: mx.array, mode: str, layout: str) -> mx.array:
    x = x if layout == LAST else x.swapaxes(1, 2)
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)


def _statistics_by_hand(x: mx.array, layout: str) -> mx.array:
    axis = 1 if layout == LAST else 2
    return mx.concatenate([x.mean(axis), x.std(axis, ddof=1)], 1)


def _gem_by_hand(x: mx.array, p: Any, layout: str) -> mx.array:
    axes = (1, 2) if layout == LAST else (2, 3)
    return ((mx.maximum(x, 1e-6) ** p).mean(axes, keepdims=True) ** (1 / p)).astype(x.dtype)


RECORDS = [
    Record(
        "masked_pool",
        [
            call("masked_pool", Values((3, 21, 16)), Values((3, 21), _mask, fixed=True)),
            call("masked_pool", Values((3, 8, 21)), lengths=_LENGTHS, mode="max", layout=FIRST),
        ],
        _draw_masked,
        {
            "masked-pool": Workload(partial(_sentences, "mean"), 341, _masked_by_hand, read=9 / 16),
            "masked-max": Workload(partial(_sentences, "max"), 341, read=9 / 16),
        },
    ),
    Record(
        "segment_pool",
        [call("segment_pool", Values((160, 8)), _OFFSETS, mode) for mode in ("max", "mean")],
        _draw_segments,
        {
            "segment-pool": _packed(256, "mean", lambda rng, n: rng.zipf(1.5, n).clip(0, 2**17)),
            "segment-sentences": _packed(768, "mean", lambda rng, n: rng.integers(8, 256, n)),
            "segment-graphs": _packed(128, "max", lambda rng, n: rng.integers(8, 48, n)),
        },
    ),
    Record(
        "stats_pool",
        [
            call("stats_pool", Values((3, 21, 8)), _LENGTHS),
            call("stats_pool", Values((3, 8, 21)), None, Values((3, 21), positive, True), axis=2),
        ],
        _draw_statistics,
        {"stats-pool": Workload(_frames, 291, _statistics_by_hand)},
        gradient_reads="input",
    ),
    Record(
        "gem_pool",
        [call("gem_pool", Values((2, 8, 5, 8)), _POWER, layout=FIRST)],
        _draw_gem,
        {
            "gem-pool": Workload(partial(_features, _POWER), 256, _gem_by_hand),
            "gem-cubic": Workload(partial(_features, 3), 256, _gem_by_hand),
        },
        gradient_reads="input",
    ),
]
