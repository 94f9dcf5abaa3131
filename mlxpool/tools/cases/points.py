"""Pools at points: grids, and deformable attention."""

import math
from functools import partial

import mlx.core as mx

from mlxpool.api.points import PADDING_MODES, TAPS, affine_grid
from mlxpool.tools.cases.dice import Dice
from mlxpool.tools.cases.record import Case, Record, Workload, call
from mlxpool.tools.cases.values import FIRST, Values, laid_out, normal, parts, uniform

_RT_DETR = ((80, 80), (40, 40), (20, 20))


def _places(noise: mx.array) -> mx.array:
    """Exact in every type, so that all agree on the cells. Some lie outside."""
    return mx.clip(mx.round(noise * 24), -63, 63) / 32


def _crowded(noise: mx.array) -> mx.array:
    """Most points share a cell."""
    return mx.where(mx.abs(noise) < 1.5, 0.125, _places(noise))


def _fractions(noise: mx.array) -> mx.array:
    return _places(noise) / 2 + 0.5


def _small(noise: mx.array) -> mx.array:
    """Values whose slopes, times the size of a map, stay near 1."""
    return mx.round(noise * 16) / 256


def _flow(noise: mx.array) -> mx.array:
    """The identity, moved by about two cells."""
    sizes = noise.shape[1:-1]
    return affine_grid(mx.eye(2, 3)[None], sizes) + noise * 4 / max(sizes)


def _draw_grid(dice: Dice) -> Case:
    shape = dice.shape(rank := dice.pick(2, 2, 3))
    batch, _, sizes = parts(dice.layout, shape)
    queries = dice.pick(dice.each(rank, 1, 40 // rank), real=[sizes])
    grid = Values((batch, *queries, rank), dice.pick(_places, _places, _crowded))
    options = dice.pick(*list(TAPS)[: 5 - rank]), dice.pick(*PADDING_MODES), dice.pick(False, True)
    return call("grid_sample", Values(shape, _small), grid, *options, layout=dice.layout)


def _draw_affine(dice: Dice) -> Case:
    shape = dice.shape(rank := dice.pick(2, 3))
    theta = Values((shape[0], rank, rank + 1))
    return call("affine_grid", theta, shape, dice.pick(False, True), layout=dice.layout)


def _attention(batch: int, maps: tuple, queries: int, heads: int, width: int, points: int) -> Case:
    value = Values((batch, sum(map(math.prod, maps)), heads, width), _small)
    each = (batch, queries, heads, len(maps), points)
    return call(
        "deformable_attention", value, maps, Values((*each, 2), _fractions), Values(each, uniform)
    )


def _draw_attention(dice: Dice) -> Case:
    small = tuple(dice.each(2, 1, 9) for _ in range(dice.pick(1, 3, 4)))
    maps, queries = dice.pick(small, real=[_RT_DETR, _RT_DETR[1:2]]), dice.pick(1, 40, real=[300])
    heads, width = dice.pick((1, 3), (3, 8), real=[(8, 32), (16, 16)])
    return _attention(
        dice.pick(1, 2, real=(1, 16)), maps, queries, heads, width, dice.pick(1, 2, 4)
    )


def _warp(channels: int, side: int, batch: int, layout: str) -> Case:
    x, grid = laid_out(layout, batch, channels, side, side), (batch, side, side, 2)
    return call("grid_sample", Values(x, normal), Values(grid, _flow, fixed=True), layout=layout)


_GRIDS = [
    call("grid_sample", Values((2, 3, 6, 7)), Values((2, 4, 5, 2), _places), layout=FIRST),
    call("grid_sample", Values((2, 4, 5, 8), _small), Values((2, 9, 9, 2), _crowded)),
]
_OTHER_MODES = [
    call(
        "grid_sample",
        Values((2, 4, 5, 6), _small),
        Values((2, 3, 4, 2), _places),
        "bicubic",
        "reflection",
    ),
    call(
        "grid_sample",
        Values((1, 3, 4, 5, 2)),
        Values((1, 2, 3, 4, 3), _places),
        "nearest",
        "border",
        True,
    ),
]

RECORDS = [
    Record(
        "grid_sample",
        _GRIDS,
        _draw_grid,
        {
            "warp-images": Workload(partial(_warp, 3, 512), 85),
            "warp-features": Workload(partial(_warp, 64, 128), 64),
        },
        grid=lambda: [*_GRIDS, *_OTHER_MODES],
        gradient_reads="input",
    ),
    Record(
        "affine_grid",
        [call("affine_grid", Values((2, 2, 3)), (2, 1, 4, 5))],
        _draw_affine,
        {
            "affine-grid": Workload(
                lambda batch, _: call("affine_grid", Values((batch, 2, 3), normal), (512, 512)), 256
            )
        },
    ),
    Record(
        "deformable_attention",
        [_attention(2, ((4, 5), (2, 3)), 7, 2, 8, 2)],
        _draw_attention,
        {"rt-detr": Workload(lambda batch, _: _attention(batch, _RT_DETR, 300, 8, 32, 4), 16)},
        gradient_reads="input",
    ),
]
