"""Convolutions. Activations and weights arrive channels-last, which is MLX's own layout."""

from collections.abc import Callable, Sequence
from functools import partial

import mlx.core as mx

from ..converter import builtin
from .indexing import crop
from .windows import AUTO_PADS, MAX_SPATIAL_AXES, check_window, pad_pairs, per_axis, split_padding

convolution = partial(
    builtin, layout="channels_last", choices={"auto_pad": AUTO_PADS}, check=check_window
)


@convolution("Conv")
def conv(
    x: mx.array,
    weight: mx.array,
    bias: mx.array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> mx.array:
    rank = _spatial_rank(x, weight, kernel_shape)
    strides, dilations = per_axis(strides, rank), per_axis(dilations, rank)
    padding = pad_pairs(pads, rank)
    for axis, span in enumerate(_spans(weight, dilations)):
        size, stride = x.shape[axis + 1], strides[axis]
        if auto_pad.startswith("SAME"):
            total = max((size - 1) // stride * stride + span - size, 0)
            padding[axis] = split_padding(total, extra_at_end=auto_pad == "SAME_UPPER")
        if size + sum(padding[axis]) < span:
            raise ValueError(f"a kernel that spans {span} does not fit an axis of size {size}")

    # Padding that differs between the ends is added first, to stay on MLX's common path.
    even = [min(pair) for pair in padding]
    uneven = [(max(before - after, 0), max(after - before, 0)) for before, after in padding]
    convolve = partial(mx.conv_general, stride=strides, padding=even, kernel_dilation=dilations)
    y = _in_groups(convolve, _pad_spatial(x, uneven), weight, group)
    return y if bias is None else y + bias


@convolution("ConvTranspose")
def conv_transpose(
    x: mx.array,
    weight: mx.array,
    bias: mx.array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> mx.array:
    rank = _spatial_rank(x, weight, kernel_shape)
    strides, dilations = per_axis(strides, rank), per_axis(dilations, rank)
    spans, extras = _spans(weight, dilations), per_axis(output_padding, rank, default=0)
    # What to cut from each end of the full result. A negative amount adds zeros.
    trims = []
    for axis, (before, after) in enumerate(pad_pairs(pads, rank)):
        size, stride = x.shape[axis + 1], strides[axis]
        if output_shape is not None or auto_pad.startswith("SAME"):
            wanted = size * stride if output_shape is None else output_shape[axis - rank]
            total = stride * (size - 1) + extras[axis] + spans[axis] - wanted
            before, after = split_padding(max(total, 0), extra_at_end=auto_pad == "SAME_UPPER")
            after += min(total, 0)
        trims.append((before, after - extras[axis]))

    even = [max(min(*trim, span - 1), 0) for trim, span in zip(trims, spans, strict=True)]
    convolve = partial(
        mx.conv_general,
        padding=[span - 1 - cut for span, cut in zip(spans, even, strict=True)],
        kernel_dilation=dilations,
        input_dilation=strides,
        flip=True,
    )
    # From (inputs, ..., outputs per group) to (outputs, ..., inputs per group).
    by_group = mx.swapaxes(mx.unflatten(weight, 0, (group, -1)), 1, -1)
    y = _in_groups(convolve, x, mx.flatten(by_group, 0, 1), group)
    y = _pad_spatial(
        y, [(cut - before, cut - after) for cut, (before, after) in zip(even, trims, strict=True)]
    )
    return y if bias is None else y + bias


def _spatial_rank(x: mx.array, weight: mx.array, kernel_shape: Sequence[int] | None) -> int:
    if x.ndim != weight.ndim or not 1 <= x.ndim - 2 <= MAX_SPATIAL_AXES:
        raise ValueError("the input and the weight must both have 3, 4 or 5 axes")
    if kernel_shape is not None and tuple(kernel_shape) != weight.shape[1:-1]:
        raise ValueError(f"kernel_shape={list(kernel_shape)} is not the shape of the weight")
    return x.ndim - 2


def _spans(weight: mx.array, dilations: Sequence[int]) -> list[int]:
    kernel = weight.shape[1:-1]
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]


def _pad_spatial(x: mx.array, padding: Sequence[tuple[int, int]]) -> mx.array:
    """Add zeros to the ends of the spatial axes, or cut where an amount is negative."""
    x, widths = crop(x, [(0, 0), *padding, (0, 0)])
    return mx.pad(x, widths) if any(map(any, widths)) else x


def _in_groups(
    convolve: Callable[..., mx.array], x: mx.array, weight: mx.array, groups: int
) -> mx.array:
    """MLX has grouped convolutions in 1-D and 2-D only."""
    if groups == 1 or x.ndim < 5:
        return convolve(x, weight, groups=groups)
    pairs = zip(mx.split(x, groups, axis=-1), mx.split(weight, groups), strict=True)
    return mx.concatenate([convolve(part, filters) for part, filters in pairs], axis=-1)
