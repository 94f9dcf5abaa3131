"""Layers over sliding, adaptive and global windows. Constructors follow `torch.nn`."""

from typing import TYPE_CHECKING

import mlx.core as mx

from mlxpool.api import functional
from mlxpool.core.arguments import Layout, OutputSize, Padding, PadMode, Size, Ties
from mlxpool.nn.base import IndexingLayer, Indices, Layer, UnaryLayer, layers_of


class _ExtremePool(IndexingLayer[Indices]):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Padding = 0,
        dilation: Size = 1,
        return_indices: Indices = False,  # type: ignore[assignment]
        ceil_mode: bool = False,
        *,
        ties: Ties = "first",
        layout: Layout = "channels_last",
    ) -> None:
        super().__init__(**locals())


class _AvgPool(UnaryLayer):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        dilation: Size = 1,
        layout: Layout = "channels_last",
    ) -> None:
        super().__init__(**locals())


class _LPPool(UnaryLayer):
    def __init__(
        self,
        norm_type: float,
        kernel_size: Size,
        stride: Size | None = None,
        ceil_mode: bool = False,
        *,
        layout: Layout = "channels_last",
    ) -> None:
        super().__init__(**locals())


class _MedianPool(UnaryLayer):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Padding = 0,
        pad_mode: PadMode = "reflect",
        *,
        layout: Layout = "channels_last",
    ) -> None:
        super().__init__(**locals())


class _AdaptiveAvgPool(UnaryLayer):
    def __init__(self, output_size: OutputSize, *, layout: Layout = "channels_last") -> None:
        super().__init__(**locals())


class _AdaptiveMaxPool(IndexingLayer[Indices]):
    def __init__(
        self,
        output_size: OutputSize,
        return_indices: Indices = False,  # type: ignore[assignment]
        *,
        layout: Layout = "channels_last",
    ) -> None:
        super().__init__(**locals())


class _MaxUnpool(Layer):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Padding = 0,
        *,
        layout: Layout = "channels_last",
    ) -> None:
        super().__init__(**locals())

    def __call__(self, x: mx.array, indices: mx.array, output_size: Size | None = None) -> mx.array:
        """Puts each value of `x` at its index, in planes of zeros of `output_size`."""
        return self._pool(x, indices, output_size=output_size)


class _GlobalPool(UnaryLayer):
    def __init__(self, *, keepdims: bool = True, layout: Layout = "channels_last") -> None:
        super().__init__(**locals())


class MaxPool1d(_ExtremePool[Indices]):
    """Max pooling of (N, L, C). See `mlxpool.max_pool1d`."""

    _function, _rank = functional.max_pool1d, 1


class MaxPool2d(_ExtremePool[Indices]):
    """Max pooling of (N, H, W, C). See `mlxpool.max_pool2d`."""

    _function, _rank = functional.max_pool2d, 2


class MaxPool3d(_ExtremePool[Indices]):
    """Max pooling of (N, D, H, W, C). See `mlxpool.max_pool3d`."""

    _function, _rank = functional.max_pool3d, 3


class MinPool1d(_ExtremePool[Indices]):
    """Min pooling over 1-D windows. See `mlxpool.min_pool1d`."""

    _function, _rank = functional.min_pool1d, 1


class MinPool2d(_ExtremePool[Indices]):
    """Min pooling over 2-D windows. See `mlxpool.min_pool2d`."""

    _function, _rank = functional.min_pool2d, 2


class MinPool3d(_ExtremePool[Indices]):
    """Min pooling over 3-D windows. See `mlxpool.min_pool3d`."""

    _function, _rank = functional.min_pool3d, 3


class AvgPool1d(_AvgPool):
    """Average pooling of (N, L, C). See `mlxpool.avg_pool1d`."""

    _function, _rank = functional.avg_pool1d, 1


class AvgPool2d(_AvgPool):
    """Average pooling of (N, H, W, C). See `mlxpool.avg_pool2d`."""

    _function, _rank = functional.avg_pool2d, 2


class AvgPool3d(_AvgPool):
    """Average pooling of (N, D, H, W, C). See `mlxpool.avg_pool3d`."""

    _function, _rank = functional.avg_pool3d, 3


class LPPool1d(_LPPool):
    """Power-average pooling of (N, L, C). See `mlxpool.lp_pool1d`."""

    _function, _rank = functional.lp_pool1d, 1


class LPPool2d(_LPPool):
    """Power-average pooling of (N, H, W, C). See `mlxpool.lp_pool2d`."""

    _function, _rank = functional.lp_pool2d, 2


class LPPool3d(_LPPool):
    """Power-average pooling of (N, D, H, W, C). See `mlxpool.lp_pool3d`."""

    _function, _rank = functional.lp_pool3d, 3


class MedianPool1d(_MedianPool):
    """Median pooling of (N, L, C). See `mlxpool.median_pool1d`."""

    _function, _rank = functional.median_pool1d, 1


class MedianPool2d(_MedianPool):
    """Median pooling of (N, H, W, C). See `mlxpool.median_pool2d`."""

    _function, _rank = functional.median_pool2d, 2


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Average pooling to a given size, for (N, L, C). See `mlxpool.adaptive_avg_pool1d`."""

    _function, _rank = functional.adaptive_avg_pool1d, 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Average pooling to a given size, for (N, H, W, C). See `mlxpool.adaptive_avg_pool2d`."""

    _function, _rank = functional.adaptive_avg_pool2d, 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Average pooling to a given size, for (N, D, H, W, C). See `mlxpool.adaptive_avg_pool3d`."""

    _function, _rank = functional.adaptive_avg_pool3d, 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool[Indices]):
    """Max pooling to a given size, for (N, L, C). See `mlxpool.adaptive_max_pool1d`."""

    _function, _rank = functional.adaptive_max_pool1d, 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool[Indices]):
    """Max pooling to a given size, for (N, H, W, C). See `mlxpool.adaptive_max_pool2d`."""

    _function, _rank = functional.adaptive_max_pool2d, 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool[Indices]):
    """Max pooling to a given size, for (N, D, H, W, C). See `mlxpool.adaptive_max_pool3d`."""

    _function, _rank = functional.adaptive_max_pool3d, 3


class MaxUnpool1d(_MaxUnpool):
    """Max unpooling of (N, L, C). See `mlxpool.max_unpool1d`."""

    _function, _rank = functional.max_unpool1d, 1


class MaxUnpool2d(_MaxUnpool):
    """Max unpooling of (N, H, W, C). See `mlxpool.max_unpool2d`."""

    _function, _rank = functional.max_unpool2d, 2


class MaxUnpool3d(_MaxUnpool):
    """Max unpooling of (N, D, H, W, C). See `mlxpool.max_unpool3d`."""

    _function, _rank = functional.max_unpool3d, 3


class GlobalAvgPool(_GlobalPool):
    """The average over all spatial axes. See `mlxpool.global_avg_pool`."""

    _function = functional.global_avg_pool


class GlobalMaxPool(_GlobalPool):
    """The maximum over all spatial axes. See `mlxpool.global_max_pool`."""

    _function = functional.global_max_pool


if not TYPE_CHECKING:
    __all__ = layers_of(__name__)
