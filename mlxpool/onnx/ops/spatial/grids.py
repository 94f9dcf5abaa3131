"""Sampling at positions that are themselves a tensor, as text rectifiers and DETR variants do."""

import math
from itertools import product

import mlx.core as mx

from ...graph.converter import builtin
from ...graph.values import ChannelsLast, Value, in_channels_last, in_onnx_order, on_device, widened


@builtin(
    "GridSample",
    layout="own",
    choices={
        "mode": ["linear", "bilinear", "nearest"],
        "padding_mode": ["zeros", "border", "reflection"],
    },
)
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> ChannelsLast:
    """The grid's last axis holds a position from -1 to 1 for each spatial axis, last axis first."""
    images, points = in_channels_last(on_device(x), x.ndim), in_onnx_order(on_device(grid))
    batch, *sizes, channels = images.shape
    if points.shape[-1] != len(sizes) or len(points) != batch:
        raise ValueError(f"the grid must have the shape ({batch}, ..., {len(sizes)})")
    taps = [
        _taps(_position(widened(points[..., -1 - axis]), size, align_corners, padding_mode), mode)
        for axis, size in enumerate(sizes)
    ]
    rows, y = images.reshape(batch * math.prod(sizes), channels), mx.array(0.0)
    for corner in product(*taps):
        row, share = mx.arange(batch).reshape(-1, *(1 for _ in sizes)), mx.array(1.0)
        inside = mx.array(True)
        for (cell, weight), size in zip(corner, sizes, strict=True):
            row = row * size + mx.clip(cell.astype(mx.int32), 0, size - 1)
            share, inside = share * weight, inside & (cell >= 0) & (cell < size)
        y = y + mx.where(inside[..., None], rows[mx.stop_gradient(row)] * share[..., None], 0)
    return ChannelsLast(y.astype(images.dtype))


def _position(point: mx.array, size: int, align_corners: int, padding_mode: str) -> mx.array:
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    share = (point + 1) / 2
    if padding_mode == "reflection":
        share = 1 - mx.abs(share % 2 - 1)
    position = low + share * span
    return position if padding_mode == "zeros" else mx.clip(position, 0, size - 1)


def _taps(position: mx.array, mode: str) -> list[tuple[mx.array, mx.array | float]]:
    if mode == "nearest":
        return [(mx.round(position), 1.0)]
    cell = mx.floor(position)
    return [(cell, 1 + cell - position), (cell + 1, position - cell)]
