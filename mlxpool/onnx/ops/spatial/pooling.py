"""Pooling ops: ONNX's attributes and edge rules on top of mlxpool's functions."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import mlx.core as mx
import numpy as np

from mlxpool.api import functional, pooling
from mlxpool.core.arguments import Layout, layout_name
from mlxpool.core.windows.axes import Sliding, sliding_axis

from ...graph.axes import along, in_stored_order, stored_axis
from ...graph.converter import attributes_of, builtin
from ...graph.dtypes import is_floating
from ...graph.values import integers, onnx_shape
from ..windows import AUTO_PADS, MAX_SPATIAL_AXES, SAME_PADDING, check_window, pad_pairs, per_axis

_SLIDING = ("MaxPool", "AveragePool", "LpPool")
POOLING_OPS = (*_SLIDING, *(f"Global{name}" for name in _SLIDING), "MaxUnpool")

_FLAG = (0, 1)
_WINDOW_CHOICES = {"auto_pad": AUTO_PADS, "ceil_mode": _FLAG}
MAX_POOL_CHOICES = {**_WINDOW_CHOICES, "storage_order": _FLAG}

pool = partial(builtin, layout="first_input")


def _check_norm(attributes: Mapping[str, Any]) -> Iterator[str]:
    yield from check_window(attributes)
    if attributes.get("p", 2) <= 0:
        yield f"p={attributes['p']} must be positive"


def fitted_window(
    x: mx.array,
    channels_last: bool,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> tuple[dict[str, Any], list[Sliding]]:
    """ONNX's attributes as arguments of mlxpool's functions, and the windows along each axis."""
    rank, axes = _spatial_rank(x, kernel_shape), []
    strides, dilations = per_axis(strides, rank), per_axis(dilations, rank)
    padding: Any = SAME_PADDING.get(auto_pad) or tuple(pad_pairs(pads, rank))
    # Every auto_pad fixes the output size, whichever way it would be rounded.
    rounds_up = bool(ceil_mode) and auto_pad == "NOTSET"
    for index, size in enumerate(_map_sizes(x, channels_last)):
        own = kernel_shape[index], strides[index], dilations[index]
        axis = sliding_axis(size, *own, SAME_PADDING.get(auto_pad) or padding[index], rounds_up)
        if axis.out < 1:
            span, padded = axis.span, axis.before + axis.after
            raise ValueError(
                f"kernel_shape={list(kernel_shape)} does not fit: it spans {span} cells on axis "
                f"{index + 2}, which has {size + padded}{' with its pads' * bool(padded)}"
            )
        axes.append(axis)
    window: dict = {"kernel_size": tuple(kernel_shape), "stride": strides, "dilation": dilations}
    window.update(padding=padding, ceil_mode=rounds_up, layout=layout_name(channels_last))
    return window, axes


@pool("MaxPool", max_outputs=2, choices=MAX_POOL_CHOICES, check=check_window)
@attributes_of(fitted_window)
def max_pool(
    x: mx.array, *, storage_order: int = 0, output_count: int, channels_last: bool, **given: Any
) -> list[mx.array]:
    window, axes = fitted_window(x, channels_last, **given)
    result = pooling.max_pool(x.ndim - 2, x, **window, return_indices=output_count == 2)
    y, indices = result if isinstance(result, tuple) else (result, None)
    empty = _empty_windows(x, axes, channels_last)
    if empty is not None and is_floating(y.dtype):
        # Not a scalar: mx.compile prints those to seven digits, which is not the lowest float32.
        y = mx.where(empty, mx.full(empty.shape, mx.finfo(y.dtype).min, y.dtype), y)
    if indices is None:
        return [y]
    indices = _whole_tensor_indices(indices, x, bool(storage_order), channels_last)
    return [y, indices if empty is None else mx.where(empty, -1, indices)]


@pool("AveragePool", choices={**_WINDOW_CHOICES, "count_include_pad": _FLAG}, check=check_window)
@attributes_of(fitted_window)
def average_pool(
    x: mx.array, *, count_include_pad: int = 0, channels_last: bool, **given: Any
) -> mx.array:
    window, _ = fitted_window(x, channels_last, **given)
    return pooling.avg_pool(x.ndim - 2, x, **window, count_include_pad=bool(count_include_pad))


@pool("LpPool", choices=_WINDOW_CHOICES, check=_check_norm)
@attributes_of(fitted_window)
def lp_pool(x: mx.array, *, p: float = 2, channels_last: bool, **given: Any) -> mx.array:
    return pooling.norm_pool(x.ndim - 2, x, p, **fitted_window(x, channels_last, **given)[0])


def _globally(function: Callable[..., mx.array], x: mx.array, *, channels_last: bool) -> mx.array:
    """Pool all spatial axes, merging them into one if there are more than mlxpool takes."""
    if len(_map_sizes(x, channels_last)) <= MAX_SPATIAL_AXES:
        return function(x, layout=layout_name(channels_last))
    merged = mx.flatten(x, 1, -2) if channels_last else mx.flatten(x, 2, -1)
    shape = [*onnx_shape(x, channels_last)[:2], *(1,) * (x.ndim - 2)]
    pooled = function(merged, layout=layout_name(channels_last))
    return pooled.reshape(in_stored_order(shape, channels_last))


pool("GlobalMaxPool")(partial(_globally, functional.global_max_pool))
global_average_pool = pool("GlobalAveragePool")(partial(_globally, functional.global_avg_pool))


@pool("GlobalLpPool", check=_check_norm)
def global_lp_pool(x: mx.array, *, p: float = 2, channels_last: bool) -> mx.array:
    def norm(x: mx.array, layout: Layout) -> mx.array:
        return pooling.norm_pool(x.ndim - 2, x, p, onnx_shape(x, channels_last)[2:], layout=layout)

    return _globally(norm, x, channels_last=channels_last)


@builtin("MaxUnpool", host_inputs=["output_shape"], check=partial(check_window, max_rank=None))
def max_unpool(
    x: mx.array,
    indices: mx.array,
    output_shape: np.ndarray | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> mx.array:
    rank = _spatial_rank(x, kernel_shape)
    if indices.shape != x.shape:
        raise ValueError(f"indices must have the shape of x, {x.shape}, not {indices.shape}")
    if output_shape is not None:
        shape = integers(output_shape)
    else:
        axes = zip(
            x.shape[2:], kernel_shape, per_axis(strides, rank), pad_pairs(pads, rank), strict=True
        )
        sizes = ((size - 1) * stride + kernel - sum(pad) for size, kernel, stride, pad in axes)
        shape = [*x.shape[:2], *sizes]
    if len(shape) != x.ndim or tuple(shape[:2]) != x.shape[:2] or min(shape[2:]) < 1:
        raise ValueError(f"the output shape {shape} does not suit an input of shape {x.shape}")
    if x.size == 0:
        return mx.zeros(shape, x.dtype)
    if rank > 3:
        row, positions = x.reshape(1, 1, -1), indices.reshape(1, 1, -1)
        full = functional.max_unpool1d(row, positions, 1, None, 0, math.prod(shape), layout="NCL")
        return full.reshape(shape)
    window = kernel_shape, per_axis(strides, rank), pad_pairs(pads, rank)
    return pooling.whole_tensor_unpool(rank, x, indices, *window, shape, layout="channels_first")


def _spatial_rank(x: mx.array, kernel_shape: Sequence[int]) -> int:
    if x.ndim != len(kernel_shape) + 2:
        raise ValueError(
            f"kernel_shape={list(kernel_shape)} needs an input of {len(kernel_shape) + 2} axes, "
            f"got {x.ndim}"
        )
    return len(kernel_shape)


def _map_sizes(x: mx.array, channels_last: bool) -> tuple[int, ...]:
    sizes = onnx_shape(x, channels_last)[2:]
    if not sizes or 0 in sizes:
        raise ValueError("a pool needs a batch, channels and spatial axes that are not empty")
    return sizes


def _empty_windows(x: mx.array, axes: Sequence[Sliding], channels_last: bool) -> mx.array | None:
    """A mask of the outputs whose windows lie wholly in padding, or None if there are none."""
    masks = []
    for index, axis in enumerate(axes):
        if (axis.before or axis.after) and (empty := axis.empty_windows()).any():
            masks.append(along(empty, stored_axis(index + 2, x.ndim, channels_last), x.ndim))
    return mx.array(reduce(np.logical_or, masks)) if masks else None


def _whole_tensor_indices(
    indices: mx.array, x: mx.array, column_major: bool, channels_last: bool
) -> mx.array:
    """From positions within one plane to positions within all of `x`, in ONNX's axis order."""
    batch, channels, *spatial = onnx_shape(x, channels_last)
    if column_major:
        remaining, indices = indices, mx.zeros_like(indices)
        for size in reversed(spatial):
            remaining, indices = remaining // size, indices * size + remaining % size
    planes = mx.arange(batch * channels, dtype=mx.int64)
    planes = planes.reshape(
        in_stored_order([batch, channels, *(1 for _ in spatial)], channels_last)
    )
    return planes * math.prod(spatial) + indices
