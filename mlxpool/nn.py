"""An `mlx.nn.Module` for every pooling function. Constructors follow `torch.nn`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn
import numpy as np

from mlxpool.api import functional
from mlxpool.core import arguments
from mlxpool.core.arguments import OutputSize, Padding, Size

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "LPPool1d",
    "LPPool2d",
    "LPPool3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "MaxUnpool1d",
    "MaxUnpool2d",
    "MaxUnpool3d",
]


def _option_checks(rank: int) -> dict[str, Callable[[Any], object]]:
    flags = ("ceil_mode", "count_include_pad", "keepdims", "return_indices")
    return {
        "kernel_size": partial(arguments.sizes, "kernel_size", rank=rank),
        "stride": partial(arguments.strides, kernel=(1,) * rank),
        "dilation": partial(arguments.sizes, "dilation", rank=rank),
        "padding": partial(arguments.padding, rank=rank),
        "output_size": partial(arguments.output_size, rank=rank),
        "divisor_override": arguments.divisor_override,
        "norm_type": arguments.norm_type,
        "ties": arguments.splits_ties,
        "layout": arguments.channels_last,
        **{name: partial(arguments.flag, name) for name in flags},
    }


def _frozen(value: Any) -> Any:
    """Returns `value` with tuples for sequences and Python scalars for NumPy's."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple | range) else value


class _Layer(mlx.nn.Module):
    """Holds the options of a pooling function as attributes, and calls it with them."""

    _function: ClassVar[Callable[..., Any]]
    _rank: ClassVar[int] = 0  # 0 where the input decides
    _defaults: ClassVar[dict[str, Any]]  # every option, in the constructor's order

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if _Layer in cls.__bases__:
            _, *options = inspect.signature(cls.__init__).parameters.values()
            cls._defaults = {option.name: option.default for option in options}

    def __init__(self, **options: Any) -> None:
        super().__init__()
        for name, value in options.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._defaults:
            super().__setattr__(name, value)
            return
        _option_checks(self._rank)[name](value)
        # Module would file a tuple among the layer's children and state.
        vars(self)[name] = _frozen(value)

    def __call__(self, x: mx.array) -> Any:
        return type(self)._function(x, **self._options())

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._defaults}

    def _extra_repr(self) -> str:
        options = self._options().items()
        return ", ".join(
            f"{name}={value!r}" for name, value in options if value != self._defaults[name]
        )


class _MaxPool(_Layer):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Padding = 0,
        dilation: Size = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        ties: str = "first",
        layout: str = "channels_last",
    ) -> None:
        super().__init__(
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            return_indices=return_indices,
            ceil_mode=ceil_mode,
            ties=ties,
            layout=layout,
        )


class _AvgPool(_Layer):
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
        layout: str = "channels_last",
    ) -> None:
        super().__init__(
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            divisor_override=divisor_override,
            dilation=dilation,
            layout=layout,
        )


class _LPPool(_Layer):
    def __init__(
        self,
        norm_type: float,
        kernel_size: Size,
        stride: Size | None = None,
        ceil_mode: bool = False,
        *,
        layout: str = "channels_last",
    ) -> None:
        super().__init__(
            norm_type=norm_type,
            kernel_size=kernel_size,
            stride=stride,
            ceil_mode=ceil_mode,
            layout=layout,
        )


class _AdaptiveAvgPool(_Layer):
    def __init__(self, output_size: OutputSize, *, layout: str = "channels_last") -> None:
        super().__init__(output_size=output_size, layout=layout)


class _AdaptiveMaxPool(_Layer):
    def __init__(
        self,
        output_size: OutputSize,
        return_indices: bool = False,
        *,
        layout: str = "channels_last",
    ) -> None:
        super().__init__(output_size=output_size, return_indices=return_indices, layout=layout)


class _MaxUnpool(_Layer):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Padding = 0,
        *,
        layout: str = "channels_last",
    ) -> None:
        super().__init__(kernel_size=kernel_size, stride=stride, padding=padding, layout=layout)

    def __call__(  # type: ignore[override]
        self, x: mx.array, indices: mx.array, output_size: Size | None = None
    ) -> mx.array:
        """Puts each value of `x` at its index, in planes of zeros of `output_size`."""
        return type(self)._function(x, indices, output_size=output_size, **self._options())


class _GlobalPool(_Layer):
    def __init__(self, *, keepdims: bool = True, layout: str = "channels_last") -> None:
        super().__init__(keepdims=keepdims, layout=layout)


class MaxPool1d(_MaxPool):
    """Max pooling of (N, L, C). See `mlxpool.max_pool1d`."""

    _function, _rank = functional.max_pool1d, 1


class MaxPool2d(_MaxPool):
    """Max pooling of (N, H, W, C). See `mlxpool.max_pool2d`."""

    _function, _rank = functional.max_pool2d, 2


class MaxPool3d(_MaxPool):
    """Max pooling of (N, D, H, W, C). See `mlxpool.max_pool3d`."""

    _function, _rank = functional.max_pool3d, 3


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


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Average pooling to a given size, for (N, L, C). See `mlxpool.adaptive_avg_pool1d`."""

    _function, _rank = functional.adaptive_avg_pool1d, 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Average pooling to a given size, for (N, H, W, C). See `mlxpool.adaptive_avg_pool2d`."""

    _function, _rank = functional.adaptive_avg_pool2d, 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Average pooling to a given size, for (N, D, H, W, C). See `mlxpool.adaptive_avg_pool3d`."""

    _function, _rank = functional.adaptive_avg_pool3d, 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Max pooling to a given size, for (N, L, C). See `mlxpool.adaptive_max_pool1d`."""

    _function, _rank = functional.adaptive_max_pool1d, 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Max pooling to a given size, for (N, H, W, C). See `mlxpool.adaptive_max_pool2d`."""

    _function, _rank = functional.adaptive_max_pool2d, 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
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
