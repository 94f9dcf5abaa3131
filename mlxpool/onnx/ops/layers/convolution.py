"""Convolutions. Activations and weights arrive channels-last, which is MLX's own layout."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any

import mlx.core as mx

from mlxpool.core.windows.axes import sliding_axis

from ...graph.axes import equal_parts
from ...graph.converter import attributes_of, builtin
from ..tensors.indexing import crop
from ..windows import AUTO_PADS, MAX_SPATIAL_AXES, SAME_PADDING, check_window, pad_pairs, per_axis


def check_convolution(attributes: Mapping[str, Any]) -> Iterator[str]:
    yield from check_window(attributes)
    if attributes.get("group", 1) < 1:
        yield f"group={attributes['group']} must be at least 1"


convolution = partial(
    builtin, layout="channels_last", choices={"auto_pad": AUTO_PADS}, check=check_convolution
)


def _window(
    x: mx.array,
    weight: mx.array,
    *,
    dilations: Sequence[int] | None = None,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> tuple[tuple[int, ...], tuple[int, ...], list[tuple[int, int]]]:
    """The stride, the dilation and the pair of pads of each spatial axis."""
    if x.ndim != weight.ndim or not 1 <= (rank := x.ndim - 2) <= MAX_SPATIAL_AXES:
        raise ValueError("the input and the weight must both have 3, 4 or 5 axes")
    if kernel_shape is not None and tuple(kernel_shape) != weight.shape[1:-1]:
        raise ValueError(f"kernel_shape={list(kernel_shape)} is not the shape of the weight")
    return per_axis(strides, rank), per_axis(dilations, rank), pad_pairs(pads, rank)


@convolution("Conv")
@attributes_of(_window)
def conv(
    x: mx.array,
    weight: mx.array,
    bias: mx.array | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    **window: Any,
) -> mx.array:
    strides, dilations, padding = _window(x, weight, **window)
    _check_channels(x, weight, bias, group, weight.shape[-1] * group, len(weight))
    for axis, span in enumerate(_spans(weight, dilations)):
        size, stride = x.shape[axis + 1], strides[axis]
        if auto_pad in SAME_PADDING:
            same = sliding_axis(size, span, stride, 1, SAME_PADDING[auto_pad], ceil_mode=False)
            padding[axis] = (same.before, same.after)
        if size + sum(padding[axis]) < span:
            raise ValueError(f"a kernel that spans {span} does not fit an axis of size {size}")

    if group == 1 and max(strides) == 1 and _is_narrow_head(x, weight):
        y = _sum_of_shifted_products(x, weight, padding, dilations)
        return y if bias is None else y + bias

    # Padding that differs between the ends is added first, to stay on MLX's common path.
    even = [min(pair) for pair in padding]
    uneven = [(max(before - after, 0), max(after - before, 0)) for before, after in padding]
    convolve = partial(mx.conv_general, stride=strides, padding=even, kernel_dilation=dilations)
    y = _in_groups(convolve, _pad_spatial(x, uneven), weight, group)
    return y if bias is None else y + bias


def _is_narrow_head(x: mx.array, weight: mx.array) -> bool:
    """Many channels to one over a large image, which convolution libraries pad out to many."""
    taps = weight.size // weight.shape[-1]
    large = math.prod(x.shape[:-1]) >= 2**14 and x.shape[-1] >= 16
    return large and weight.shape[0] == 1 and 1 < taps <= 9 and x.dtype == mx.float32


def _sum_of_shifted_products(
    x: mx.array, weight: mx.array, padding: Sequence[tuple[int, int]], dilations: Sequence[int]
) -> mx.array:
    """One matrix product gives every tap's share at every cell; the shares are then lined up."""
    shares = _pad_spatial(x @ weight.reshape(-1, weight.shape[-1]).T, padding)
    spans = _spans(weight, dilations)
    sizes = [size - span + 1 for size, span in zip(shares.shape[1:-1], spans, strict=True)]
    starts = product(*map(partial(range, 0), spans, dilations))
    windows = (map(slice, start, map(operator.add, start, sizes)) for start in starts)
    terms = (
        shares[(slice(None), *cells, slice(tap, tap + 1))] for tap, cells in enumerate(windows)
    )
    return reduce(operator.add, terms)


@convolution("ConvTranspose")
@attributes_of(_window)
def conv_transpose(
    x: mx.array,
    weight: mx.array,
    bias: mx.array | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    **window: Any,
) -> mx.array:
    rank, (strides, dilations, padding) = x.ndim - 2, _window(x, weight, **window)
    _check_channels(x, weight, bias, group, len(weight), weight.shape[-1] * group)
    spans, extras = _spans(weight, dilations), per_axis(output_padding, rank, default=0)
    # From (inputs, ..., outputs per group) to (outputs, ..., inputs per group).
    weight = mx.flatten(mx.swapaxes(mx.unflatten(weight, 0, (group, -1)), 1, -1), 0, 1)

    cuts = []
    for axis, (before, after) in enumerate(padding):
        size, stride = x.shape[axis + 1], strides[axis]
        full = stride * (size - 1) + extras[axis] + spans[axis]
        wanted = full - before - after
        if output_shape is not None or auto_pad.startswith("SAME"):
            wanted = size * stride if output_shape is None else output_shape[axis - rank]
            before = (max(full - wanted, 0) + (auto_pad != "SAME_UPPER")) // 2
        if wanted < 0:
            raise ValueError(f"pads={window.get('pads')} cut more than the {full} cells of an axis")
        cuts.append((before, full - extras[axis] - before - wanted))

    # What both ends cut is never computed. The rest is cut, or added as zeros, afterwards.
    even = [max(min(*pair, span - 1), 0) for pair, span in zip(cuts, spans, strict=True)]
    convolve = partial(
        mx.conv_general,
        padding=[span - 1 - cut for span, cut in zip(spans, even, strict=True)],
        kernel_dilation=dilations,
        input_dilation=strides,
        flip=True,
    )
    rest = [(cut - before, cut - after) for cut, (before, after) in zip(even, cuts, strict=True)]
    y = _pad_spatial(_in_groups(convolve, x, weight, group), rest)
    return y if bias is None else y + bias


def _check_channels(
    x: mx.array, weight: mx.array, bias: mx.array | None, group: int, inputs: int, outputs: int
) -> None:
    """MLX's own errors would show the shapes channels-last."""
    if x.shape[-1] != inputs:
        raise ValueError(f"the input has {x.shape[-1]} channels, and the weight takes {inputs}")
    if len(weight) % group:
        raise ValueError(f"the weight's {len(weight)} filters do not divide by group={group}")
    if bias is not None and bias.size not in (1, outputs):
        raise ValueError(f"the bias has {bias.size} values for {outputs} channels")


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
    pairs = zip(equal_parts(x, groups, axis=-1), equal_parts(weight, groups), strict=True)
    return mx.concatenate([convolve(part, filters) for part, filters in pairs], axis=-1)
