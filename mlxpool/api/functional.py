"""The public pooling functions. Names, order and defaults follow `torch.nn.functional`.

Every function takes `layout` ("channels_last" or "channels_first") and `stream`, is lazy, and
accepts an input with or without a batch axis.
"""

from typing import Any

import mlx.core as mx

from mlxpool.api import pooling
from mlxpool.core.arguments import OutputSize, Padding, Size
from mlxpool.core.streams import StreamOrDevice


def max_pool1d(
    x: mx.array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    ties: str = "first",
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> Any:
    """`max_pool2d` for (N, L, C) or, channels first, (N, C, L)."""
    return pooling.max_pool(
        1,
        x,
        kernel_size,
        stride,
        padding,
        dilation,
        ceil_mode,
        return_indices,
        ties,
        layout,
        stream,
    )


def max_pool2d(
    x: mx.array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    ties: str = "first",
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> Any:
    """The maximum of each window of (N, H, W, C) or, channels first, (N, C, H, W).

    `stride` defaults to `kernel_size`. `padding` is a size, a size or (before, after) pair per
    axis, "valid", "same" or "same_lower"; it is never compared. NaN propagates. With
    `return_indices` the result is (values, flat positions within each plane). The gradient goes to
    the first of equal maxima, or to all of them in equal shares with `ties="split"`.
    """
    return pooling.max_pool(
        2,
        x,
        kernel_size,
        stride,
        padding,
        dilation,
        ceil_mode,
        return_indices,
        ties,
        layout,
        stream,
    )


def max_pool3d(
    x: mx.array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    ties: str = "first",
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> Any:
    """`max_pool2d` for (N, D, H, W, C) or, channels first, (N, C, D, H, W)."""
    return pooling.max_pool(
        3,
        x,
        kernel_size,
        stride,
        padding,
        dilation,
        ceil_mode,
        return_indices,
        ties,
        layout,
        stream,
    )


def avg_pool1d(
    x: mx.array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Size = 1,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """`avg_pool2d` for (N, L, C) or, channels first, (N, C, L)."""
    return pooling.avg_pool(
        1,
        x,
        kernel_size,
        stride,
        padding,
        ceil_mode,
        count_include_pad,
        divisor_override,
        dilation,
        layout,
        stream,
    )


def avg_pool2d(
    x: mx.array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Size = 1,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """The mean of each window of (N, H, W, C) or, channels first, (N, C, H, W).

    Windows are as in `max_pool2d`, and are summed in float32. The divisor counts padding if
    `count_include_pad`, and never a `ceil_mode` overhang; `divisor_override` replaces it.
    """
    return pooling.avg_pool(
        2,
        x,
        kernel_size,
        stride,
        padding,
        ceil_mode,
        count_include_pad,
        divisor_override,
        dilation,
        layout,
        stream,
    )


def avg_pool3d(
    x: mx.array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Size = 1,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """`avg_pool2d` for (N, D, H, W, C) or, channels first, (N, C, D, H, W)."""
    return pooling.avg_pool(
        3,
        x,
        kernel_size,
        stride,
        padding,
        ceil_mode,
        count_include_pad,
        divisor_override,
        dilation,
        layout,
        stream,
    )


def lp_pool1d(
    x: mx.array,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
    *,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """`lp_pool2d` for (N, L, C) or, channels first, (N, C, L)."""
    return pooling.lp_pool(1, x, norm_type, kernel_size, stride, ceil_mode, layout, stream)


def lp_pool2d(
    x: mx.array,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
    *,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """`sum(x ** p) ** (1 / p)` over each window of (N, H, W, C) or, channels first, (N, C, H, W).

    As in PyTorch, no absolute value is taken, and the sum of a partial `ceil_mode` window is
    scaled up to a full one. An infinite `norm_type` gives the largest magnitude.
    """
    return pooling.lp_pool(2, x, norm_type, kernel_size, stride, ceil_mode, layout, stream)


def lp_pool3d(
    x: mx.array,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
    *,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """`lp_pool2d` for (N, D, H, W, C) or, channels first, (N, C, D, H, W)."""
    return pooling.lp_pool(3, x, norm_type, kernel_size, stride, ceil_mode, layout, stream)


def adaptive_avg_pool1d(
    x: mx.array,
    output_size: OutputSize,
    *,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """`adaptive_avg_pool2d` for (N, L, C) or, channels first, (N, C, L)."""
    return pooling.adaptive_pool("avg", 1, x, output_size, False, layout, stream)


def adaptive_avg_pool2d(
    x: mx.array,
    output_size: OutputSize,
    *,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """Means over `output_size` windows of (N, H, W, C) or, channels first, (N, C, H, W).

    Window i of m over n cells runs from floor(i * n / m) up to ceil((i + 1) * n / m). None in
    `output_size` keeps that axis.
    """
    return pooling.adaptive_pool("avg", 2, x, output_size, False, layout, stream)


def adaptive_avg_pool3d(
    x: mx.array,
    output_size: OutputSize,
    *,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """`adaptive_avg_pool2d` for (N, D, H, W, C) or, channels first, (N, C, D, H, W)."""
    return pooling.adaptive_pool("avg", 3, x, output_size, False, layout, stream)


def adaptive_max_pool1d(
    x: mx.array,
    output_size: OutputSize,
    return_indices: bool = False,
    *,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> Any:
    """`adaptive_max_pool2d` for (N, L, C) or, channels first, (N, C, L)."""
    return pooling.adaptive_pool("max", 1, x, output_size, return_indices, layout, stream)


def adaptive_max_pool2d(
    x: mx.array,
    output_size: OutputSize,
    return_indices: bool = False,
    *,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> Any:
    """Maxima over `output_size` windows of (N, H, W, C) or, channels first, (N, C, H, W).

    Windows are as in `adaptive_avg_pool2d`, and indices as in `max_pool2d`.
    """
    return pooling.adaptive_pool("max", 2, x, output_size, return_indices, layout, stream)


def adaptive_max_pool3d(
    x: mx.array,
    output_size: OutputSize,
    return_indices: bool = False,
    *,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> Any:
    """`adaptive_max_pool2d` for (N, D, H, W, C) or, channels first, (N, C, D, H, W)."""
    return pooling.adaptive_pool("max", 3, x, output_size, return_indices, layout, stream)


def max_unpool1d(
    x: mx.array,
    indices: mx.array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    output_size: Size | None = None,
    *,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """`max_unpool2d` for (N, L, C) or, channels first, (N, C, L)."""
    return pooling.max_unpool(
        1, x, indices, kernel_size, stride, padding, output_size, layout, stream
    )


def max_unpool2d(
    x: mx.array,
    indices: mx.array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    output_size: Size | None = None,
    *,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """Undoes a max pool of (N, H, W, C) or, channels first, (N, C, H, W).

    Each value goes to its index in a plane of zeros; an index out of range is dropped.
    `output_size` is the spatial sizes or the whole shape of the result. If `indices` is the array
    that a pool returned, a size in which they would mean other cells raises ValueError.
    """
    return pooling.max_unpool(
        2, x, indices, kernel_size, stride, padding, output_size, layout, stream
    )


def max_unpool3d(
    x: mx.array,
    indices: mx.array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    output_size: Size | None = None,
    *,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """`max_unpool2d` for (N, D, H, W, C) or, channels first, (N, C, D, H, W)."""
    return pooling.max_unpool(
        3, x, indices, kernel_size, stride, padding, output_size, layout, stream
    )


def global_avg_pool(
    x: mx.array,
    *,
    keepdims: bool = True,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """The mean over all spatial axes of a batch; shape (N, C) unless `keepdims`."""
    return pooling.global_pool("avg", x, keepdims, layout, stream)


def global_max_pool(
    x: mx.array,
    *,
    keepdims: bool = True,
    layout: str = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """The maximum over all spatial axes of a batch; shape (N, C) unless `keepdims`."""
    return pooling.global_pool("max", x, keepdims, layout, stream)
