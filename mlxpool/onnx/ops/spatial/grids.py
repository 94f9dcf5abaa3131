"""Sampling at positions that are themselves a tensor, as text rectifiers and DETR variants do."""

import mlx.core as mx

from mlxpool.api import points

from ...graph.converter import builtin
from ...graph.values import Integers, integers

_TAPS = {"linear": 2, "cubic": 4, **points.TAPS}


@builtin(
    "GridSample",
    layout="first_input",
    choices={"mode": list(_TAPS), "padding_mode": points.PADDING_MODES},
)
def grid_sample(
    x: mx.array,
    grid: mx.array,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
    channels_last: bool,
) -> mx.array:
    maps = x if mx.issubdtype(x.dtype, mx.floating) else x.astype(mx.float32)
    options = _TAPS[mode], padding_mode, bool(align_corners), channels_last
    return points.sample_grid(maps, grid, *options).astype(x.dtype)


@builtin("AffineGrid", host_inputs=["size"])
def affine_grid(theta: mx.array, size: Integers, *, align_corners: int = 0) -> mx.array:
    return points.affine_grid(theta, integers(size)[2:], bool(align_corners))
