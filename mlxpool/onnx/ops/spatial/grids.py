"""Sampling at positions that are themselves a tensor, as text rectifiers and DETR variants do."""

from collections.abc import Sequence

import mlx.core as mx

from mlxpool.api import points

from ...graph.converter import builtin
from ...graph.values import Integers, integers, widened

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
    if x.ndim < 3:
        raise ValueError("the input needs a batch, channels and at least one spatial axis")
    if (mode, padding_mode, align_corners) == ("nearest", "reflection", 0):
        grid = _on_centres(grid, x.shape[1:-1] if channels_last else x.shape[2:])

    def sampled(maps: mx.array) -> mx.array:
        floats = maps if mx.issubdtype(maps.dtype, mx.floating) else maps.astype(mx.float32)
        options = _TAPS[mode], padding_mode, bool(align_corners), channels_last
        return points.sample_grid(floats, grid, *options).astype(maps.dtype)

    if mode != "nearest" or not mx.issubdtype(x.dtype, mx.integer):
        return sampled(x)
    # float32 would round a wide integer, so it goes 16 bits at a time.
    lower = range(0, 8 * x.itemsize - 16, 16)
    y = sampled(x >> 16 * len(lower))
    for shift in reversed(lower):
        y = y << 16 | sampled(x >> shift & 0xFFFF)
    return y


def _on_centres(grid: mx.array, sizes: Sequence[int]) -> mx.array:
    """ONNX rounds a position before it reflects it, and PyTorch after, which differs at halves."""
    if grid.shape[-1:] != (len(sizes),):
        return grid
    cells = mx.array([*reversed(sizes)], mx.float32)
    return (2 * mx.round(((widened(grid) + 1) * cells - 1) / 2) + 1) / cells - 1


@builtin("AffineGrid", host_inputs=["size"])
def affine_grid(theta: mx.array, size: Integers, *, align_corners: int = 0) -> mx.array:
    return points.affine_grid(theta, integers(size)[2:], bool(align_corners))
