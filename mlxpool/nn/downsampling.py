"""Blur and fractional layers. Constructors follow timm and `torch.nn`."""

from functools import partial
from typing import TYPE_CHECKING, Generic, Literal, overload

import mlx.core as mx

from mlxpool.api import downsampling, operands
from mlxpool.core import arguments, limits
from mlxpool.core.arguments import Indexed, Layout, Padding, PadMode, Ratio, Size
from mlxpool.nn.base import Checks, Indices, Layer, layers_of


class _BlurPool(Layer):
    def __init__(
        self,
        channels: int | None = None,
        filt_size: Size = 3,
        stride: Size = 2,
        pad_mode: PadMode = "reflect",
        *,
        padding: Padding | None = None,
        layout: Layout = "channels_last",
    ) -> None:
        super().__init__(**locals())

    def _checks(self) -> Checks:
        window = partial(downsampling.blur_window, self._rank)
        return {
            **super()._checks(),
            "channels": lambda n: n is None or arguments.integer("channels", n, 1, limits.MAX_AXIS),
            "filt_size": lambda value: window(value, 1, None),
            "stride": lambda value: window(1, value, None),
            "padding": lambda value: window(1, 1, value),
        }

    def __call__(self, x: mx.array) -> mx.array:
        options = self._options()
        del options["channels"]  # timm sizes a weight by it; here every channel shares one filter
        return type(self)._function(x, **options)


class _FractionalMaxPool(Layer, Generic[Indices]):
    def __init__(
        self,
        kernel_size: Size,
        output_size: Size | None = None,
        output_ratio: Ratio | None = None,
        return_indices: Indices = False,  # type: ignore[assignment]
        _random_samples: mx.array | None = None,
        *,
        layout: Layout = "channels_last",
    ) -> None:
        downsampling.fractional_sizes(self._rank, kernel_size, output_size, output_ratio)
        super().__init__(**locals())

    def _checks(self) -> Checks:
        sizes = partial(downsampling.fractional_sizes, self._rank, 1)
        return {
            **super()._checks(),
            "output_size": lambda value: value is None or sizes(value, None),
            "output_ratio": lambda value: value is None or sizes(None, value),
            "_random_samples": lambda x: x is None or operands.floating("_random_samples", x),
        }

    @overload
    def __call__(
        self: "_FractionalMaxPool[Literal[False]]", x: mx.array, *, key: mx.array | None = None
    ) -> mx.array: ...
    @overload
    def __call__(
        self: "_FractionalMaxPool[Literal[True]]", x: mx.array, *, key: mx.array | None = None
    ) -> Indexed: ...
    @overload
    def __call__(
        self: "_FractionalMaxPool[bool]", x: mx.array, *, key: mx.array | None = None
    ) -> mx.array | Indexed: ...
    def __call__(self, x: mx.array, *, key: mx.array | None = None) -> mx.array | Indexed:
        return self._pool(x, key=key)


class BlurPool1d(_BlurPool):
    """Applies `mlxpool.blur_pool1d`. `channels` comes first as in timm, and is not needed."""

    _function, _rank = downsampling.blur_pool1d, 1


class BlurPool2d(_BlurPool):
    """Applies `mlxpool.blur_pool2d`. `channels` comes first as in timm, and is not needed."""

    _function, _rank = downsampling.blur_pool2d, 2


class FractionalMaxPool2d(_FractionalMaxPool[Indices]):
    """Applies `mlxpool.fractional_max_pool2d`, with new windows on every call."""

    _function, _rank = downsampling.fractional_max_pool2d, 2


class FractionalMaxPool3d(_FractionalMaxPool[Indices]):
    """Applies `mlxpool.fractional_max_pool3d`, with new windows on every call."""

    _function, _rank = downsampling.fractional_max_pool3d, 3


if not TYPE_CHECKING:
    __all__ = layers_of(__name__)
