"""PyTorch's pools that ONNX has no op for. `recognition` finds them among an export's nodes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlxpool.api import functional
from mlxpool.core.arguments import layout_name

from ...graph.converter import builtin
from ...graph.values import (
    ChannelsLast,
    Value,
    in_channels_last,
    in_onnx_order,
    integers,
    on_device,
    onnx_shape,
)
from ..tensors.shapes import reshaped_sizes
from .pooling import fitted_window, max_unpool

PYTORCH_POOLS = ("torch.lp_pool", "torch.max_pool", "torch.max_unpool", "torch.adaptive_avg_pool")

pool = partial(builtin, layout="first_input", internal=True)


def _function(name: str, rank: int) -> Any:
    return getattr(functional, f"{name}{rank}d")


@pool("torch.lp_pool")
def lp_pool(x: mx.array, *, p: float, channels_last: bool, **given: Any) -> mx.array:
    window, _ = fitted_window(x, channels_last, **given)
    del window["padding"], window["dilation"]
    return _function("lp_pool", x.ndim - 2)(x, p, **window)


@pool("torch.max_pool", max_outputs=2)
def max_pool(x: mx.array, *, pads: Any, channels_last: bool, **given: Any) -> list[mx.array]:
    """`pads` has a pair for each axis. The indices count within each plane."""
    window, _ = fitted_window(x, channels_last, pads=integers(np.transpose(pads)), **given)
    y, indices = _function("max_pool", x.ndim - 2)(x, **window, return_indices=True)
    return [y, indices.astype(mx.int64)]


def plane_offsets(shape: Sequence[int]) -> np.ndarray:
    planes = np.arange(math.prod(shape[:2])).reshape(*shape[:2], *(1 for _ in shape[2:]))
    return planes * math.prod(shape[2:])


@pool("torch.max_unpool", layout="own", host_inputs=["offsets", "shape"])
def unpool(x: Value, indices: Value, offsets: np.ndarray, shape: np.ndarray) -> Value:
    """`indices + offsets` count through the whole output, which has the shape `shape`."""
    x, indices, sizes = on_device(x), on_device(indices), reshaped_sizes((), shape, allowzero=1)
    rank = x.ndim - 2
    by_plane = len(sizes) == x.ndim and sizes[1] == x.shape[1] and 1 <= rank <= 3
    if not (by_plane and np.array_equal(offsets, plane_offsets(sizes))):
        row = in_onnx_order(x).reshape(1, 1, -1)
        positions = (in_onnx_order(indices) + on_device(offsets)).reshape(1, 1, -1)
        whole = np.array([1, 1, math.prod(sizes)])
        return max_unpool(row, positions, whole, kernel_shape=[1]).reshape(sizes)
    last = isinstance(x, ChannelsLast)
    operands = (in_channels_last(y, x.ndim) if last else in_onnx_order(y) for y in (x, indices))
    # The window only serves to check the output size, so any that leads to it will do.
    kernel = [max(out - size + 1, 1) for out, size in zip(sizes[2:], x.shape[2:], strict=True)]
    y = _function("max_unpool", rank)(
        *operands, kernel, 1, output_size=sizes[2:], layout=layout_name(last)
    )
    return ChannelsLast(y) if last else y


@pool("torch.adaptive_avg_pool", host_inputs=["cells", "divisor", "row_mask", "column_mask"])
def adaptive_avg_pool(
    x: mx.array,
    cells: np.ndarray,
    divisor: np.ndarray | None = None,
    row_mask: np.ndarray | None = None,
    column_mask: np.ndarray | None = None,
    *,
    channels_last: bool,
) -> mx.array:
    """`cells[i, k, j, l]` is cell (k, l) of window (i, j). The masks mark cells past its end."""
    sizes, (height, rows, width, columns, _) = onnx_shape(x, channels_last)[2:], cells.shape
    row, row_inside = (y[:, :, None, None] for y in _windows(sizes[0], height, rows))
    column, column_inside = _windows(sizes[1], width, columns)
    inside = row_inside & column_inside
    masked = np.zeros(inside.shape, bool)
    for mask in (row_mask, column_mask):
        masked = masked if mask is None else masked | mask
    areas = inside.sum((1, 3)) if divisor is not None else rows * columns
    if not (
        np.array_equal(~masked, inside)
        and ((cells[..., 0] == row) & (cells[..., 1] == column))[inside].all()
        and (divisor is None or (divisor == areas).all())
    ):
        raise ValueError(f"the file's windows are not those of an image of {integers(sizes)}")
    return functional.adaptive_avg_pool2d(x, (height, width), layout=layout_name(channels_last))


def _windows(size: int, out: int, longest: int) -> tuple[np.ndarray, np.ndarray]:
    """The first `longest` cells from each window's start, and which of them it holds."""
    index = np.arange(out)[:, None]
    cells, ends = index * size // out + np.arange(longest), -(-(index + 1) * size // out)
    if (cells[:, -1:] + 1 < ends).any():
        raise ValueError(f"the file's windows are too short for an axis of size {size}")
    return cells, cells < ends
