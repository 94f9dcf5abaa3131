"""For each way a kernel can run, a choice that forces it and a case that reaches its corners."""

from dataclasses import replace

import mlx.core as mx

from mlxpool.schedules.windows.direct import Direct
from mlxpool.schedules.windows.gather import Bands, Gather
from mlxpool.schedules.windows.reduce import Reduce, StagedReduce
from mlxpool.schedules.windows.scatter import Scatter
from mlxpool.schedules.windows.separable import Separable
from mlxpool.schedules.windows.stacked import Stacked
from mlxpool.schedules.windows.strips import Strips, WideStrips
from mlxpool.schedules.windows.tiles import Chunked, Staged, Vector
from tests.cases import Case

FIRST, LAST = "channels_first", "channels_last"
K3S2 = {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}
K5S1 = {"kernel_size": 5, "stride": 1, "padding": 2}
EVEN = {"kernel_size": 3, "stride": 2, "padding": 1}
DILATED = {"kernel_size": 3, "stride": 2, "padding": 2, "dilation": 2}


def tiled(tile_h, tile_w, stage=0, width=1):
    return Staged(64, tile_h, tile_w, stage) if stage else Chunked(64, tile_h, tile_w, width)


def reduce(width=1, **more):
    return Reduce(64, width, **more)


# name: (shape, window, layout, forward choice, backward choice)
VARIANTS = {
    "direct": ((2, 3, 9, 8), DILATED, LAST, Direct(32), Direct(32)),
    "vector": ((2, 16, 9, 11), K3S2, LAST, *[Vector(32, 2, 2, 8)] * 2),
    "vector-dense": ((2, 6, 9, 11), K5S1, LAST, *[Vector(32, 7, 3, 2)] * 2),
    "vector-3d": ((1, 4, 5, 6, 7), K3S2, LAST, *[Vector(32, 2, 2, 4)] * 2),
    "chunked": ((2, 3, 9, 32), EVEN, FIRST, tiled(2, 4, width=8), tiled(2, 8, width=8)),
    "chunked-rgb": ((2, 3, 7, 16), EVEN, LAST, tiled(1, 4, width=8), tiled(2, 8, width=8)),
    "chunked-unpadded": (
        (2, 3, 7, 16),
        {"kernel_size": 3, "stride": 1},
        FIRST,
        *[tiled(2, 4, width=4)] * 2,
    ),
    "staged-planes": ((5, 7, 9, 11), K3S2, FIRST, tiled(3, 3, 4096), tiled(4, 4, 4096)),
    "staged-bands": ((1, 2, 61, 23), K5S1, FIRST, tiled(5, 5, 2560), tiled(4, 4, 2560)),
    "staged-patches": ((1, 5, 9, 83), K3S2, LAST, tiled(3, 3, 3072), tiled(4, 4, 3072)),
    "staged-3d": ((1, 2, 19, 7, 9), K3S2, FIRST, tiled(3, 3, 2048), tiled(4, 4, 2048)),
    "staged-1d": ((1, 3, 1201), K5S1, FIRST, tiled(1, 6, 2048), tiled(1, 6, 2048)),
    "reduce": (
        (2, 24, 9, 11),
        {"output_size": 2},
        LAST,
        reduce(8, team=5),
        Gather(32, 8),
    ),
    "reduce-narrow": ((2, 6, 9, 11), {"output_size": 2}, LAST, reduce(2, team=5), Gather(32, 2)),
    "reduce-chunked": (
        (2, 3, 5, 131),
        {"output_size": (2, 2)},
        FIRST,
        reduce(8, team=4),
        Gather(32, 8, turns=4),
    ),
    "reduce-parts": (
        (2, 4, 23, 29),
        {"output_size": 1},
        LAST,
        reduce(4, team=6, parts=5),
        Gather(32, 8, turns=4),
    ),
    "reduce-staged": ((9, 5, 7, 7), {"output_size": 1}, FIRST, StagedReduce(64, 1024, 4), None),
    "reduce-strips": (
        (2, 3, 21, 37),
        {"output_size": (6, 5)},
        FIRST,
        Strips(64, 2048, 3),
        Bands(32),
    ),
    "wide-strips": (
        (2, 3, 7, 9, 8),
        {"output_size": (3, 2, 5)},
        LAST,
        WideStrips(32, 2048, 8, 2),
        None,
    ),
    "wide-strips-sliding": ((1, 5, 13, 88), DILATED, LAST, WideStrips(32, 1024, 4, 2), None),
    "bands-3d": (
        (1, 8, 3, 11, 5),
        {"output_size": (2, 3, 7)},
        LAST,
        reduce(8),
        Bands(32, 8),
    ),
    "marching": (
        (1, 4, 9, 6, 7),
        {**EVEN, "kernel_size": (3, 2, 3), "stride": 1},
        LAST,
        *[Vector(32, 2, 2, 4, tile_d=4)] * 2,
    ),
    "marching-staged": (
        (2, 2, 11, 5, 7),
        {"kernel_size": (3, 2, 2), "stride": 1},
        FIRST,
        *[Staged(32, 2, 3, 4096, tile_d=4)] * 2,
    ),
    "marching-dilated": (
        (1, 4, 13, 7, 8),
        {"kernel_size": (3, 2, 3), "stride": 1, "padding": 1, "dilation": 2},
        LAST,
        *[Vector(32, 2, 2, 2, tile_d=7)] * 2,
    ),
    "gather-3d": ((1, 4, 9, 6, 7), {**EVEN, "stride": 1}, LAST, Direct(32), Gather(32, 4)),
    "separable": ((2, 40, 23, 12), K5S1, LAST, *[Separable(32, 3, 5, 2, 4096)] * 2),
    "separable-planes": (
        (3, 3, 9, 21),
        {**K5S1, "stride": 2},
        FIRST,
        *[Separable(32, 4, 6, 1, 2048)] * 2,
    ),
    "separable-unpadded": (
        (1, 3, 27, 70),
        {"kernel_size": (5, 6), "stride": 2},
        LAST,
        *[Separable(32, 4, 6, 1, 4096)] * 2,
    ),
    "dilated": ((2, 8, 13, 11), {**DILATED, "stride": 3}, LAST, *[Vector(32, 3, 3, 4)] * 2),
    "interleaved": (
        (2, 8, 13, 11),
        {"kernel_size": (3, 2), "stride": 1, "padding": 1, "dilation": (2, 3)},
        LAST,
        *[Vector(32, 3, 2, 4)] * 2,
    ),
    "interleaved-rows": (
        (2, 3, 13, 16),
        {**DILATED, "stride": 1},
        FIRST,
        *[tiled(2, 4, width=4)] * 2,
    ),
    "stacked": (
        (7, 3, 9, 11),
        {"output_size": (6, 14)},
        FIRST,
        Stacked(32, 4, batch=2),
        Stacked(32, 4),
    ),
    "stacked-3d": ((3, 4, 5, 6, 7), DILATED, LAST, Stacked(32, 2, 4, 3), Stacked(32, 2, 4)),
    "scatter": ((2, 3, 41, 23), K3S2, FIRST, Stacked(32, 3), Scatter(64, 2048)),
    "scatter-adaptive": (
        (2, 5, 7, 90),
        {"output_size": (3, 37)},
        LAST,
        Direct(32),
        Scatter(32, 2048),
    ),
    "reduce-sliding": ((2, 3, 19, 23), DILATED, LAST, reduce(team=3), Gather(32, 8)),
}


def variant_case(name, kind, dtype=mx.float16):
    """The case, and the choice for each task."""
    shape, window, layout, forward, backward = VARIANTS[name]
    function = f"{'adaptive_' * ('output_size' in window)}{kind}_pool{len(shape) - 2}d"
    if kind == "avg" and window is K3S2:
        window = {**window, "count_include_pad": False}
    forced = dict.fromkeys(["pool", "indices", "winners", "ties"], forward)
    if backward and not isinstance(backward, Scatter if kind == "avg" else Bands):
        one_lane = kind != "avg" and isinstance(backward, Separable)
        forced["spread"] = replace(backward, width=1) if one_lane else backward
    return Case(function, shape, window, layout, dtype, "special"), forced
