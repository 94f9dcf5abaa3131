"""What onnxruntime's quantiser writes. Each op dequantises, computes in floats and quantises."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from ...graph.converter import BUILTINS, NEWEST_OPSET, builtin
from ...graph.values import ChannelsLast, Value, along, in_channels_last, in_onnx_order, on_device
from ..spatial import pooling
from ..tensors.indexing import concat
from ..windows import AUTO_PADS, check_window, pad_pairs, per_axis
from . import activation, quantization
from .convolution import convolution
from .onnxruntime_fused import DOMAIN

Array = mx.array

# The inputs that are scales, of every quantised op.
SCALES: dict[str, Sequence[int]] = {
    **dict.fromkeys(("QuantizeLinear", f"{DOMAIN}QuantizeLinear"), (1,)),
    **dict.fromkeys(("DequantizeLinear", f"{DOMAIN}DequantizeLinear"), (1,)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", f"{DOMAIN}QLinearConv"), (1, 4, 6)),
    **{f"{DOMAIN}QLinear{name}": (1, 4, 6) for name in ("Add", "Mul")},
    **{f"{DOMAIN}QLinear{name}": (1, 3) for name in ("Sigmoid", "LeakyRelu", "Softmax")},
    **{f"{DOMAIN}QLinear{name}": (1, 3) for name in ("AveragePool", "GlobalAveragePool")},
    f"{DOMAIN}QLinearWhere": (2, 5, 7),
    f"{DOMAIN}QLinearConcat": range(0, 2**31, 3),
    f"{DOMAIN}QGemm": (1, 4, 7),
    f"{DOMAIN}MatMulIntegerToFloat": (2, 3),
    f"{DOMAIN}DynamicQuantizeMatMul": (2,),
}

_ON_IMAGES = {"channels_last": (0, 1), "auto_pad": AUTO_PADS, "ceil_mode": (0, 1)}

elementwise = partial(builtin, layout="broadcast")
# `channels_last` is an attribute of these: the file itself has the channels last.
on_images = partial(builtin, layout="own", choices=_ON_IMAGES, check=check_window)


def _real(x: Array, scale: Array, zero_point: Array | None) -> Array:
    return quantization.dequantize_linear(x, scale, zero_point, channels_last=False)


def _steps(y: Array, scale: Array, zero_point: Array | None, like: Array) -> Array:
    zero_point = mx.zeros((), like.dtype) if zero_point is None else zero_point
    return quantization.quantize_linear(y, scale, zero_point, channels_last=False)


def _with_channels_last(
    function: Callable[..., Array], x: Value, *others: Value | None, channels_last: int
) -> Value:
    x = on_device(x)
    images = in_onnx_order(x) if channels_last else in_channels_last(x, x.ndim)
    y = function(images, *map(on_device, others))
    return y if channels_last else ChannelsLast(y)


def _unary(op_type: str, function: Callable[..., Array]) -> None:
    @elementwise(DOMAIN + op_type)
    def op(
        x: Array,
        x_scale: Array,
        x_zero_point: Array | None = None,
        y_scale: Any = None,
        y_zero_point: Array | None = None,
        **attributes: float,
    ) -> Array:
        y = function(_real(x, x_scale, x_zero_point), **attributes)
        return _steps(y, y_scale, y_zero_point, x)


def _binary(op_type: str, function: Callable[[Array, Array], Array]) -> None:
    @elementwise(DOMAIN + op_type)
    def op(
        a: Array,
        a_scale: Array,
        a_zero_point: Array | None = None,
        b: Any = None,
        b_scale: Any = None,
        b_zero_point: Array | None = None,
        y_scale: Any = None,
        y_zero_point: Array | None = None,
    ) -> Array:
        y = function(_real(a, a_scale, a_zero_point), _real(b, b_scale, b_zero_point))
        return _steps(y, y_scale, y_zero_point, a)


_unary("QLinearSigmoid", activation.sigmoid)
_unary("QLinearLeakyRelu", activation.leaky_relu)
_binary("QLinearAdd", mx.add)
_binary("QLinearMul", mx.multiply)


@elementwise(f"{DOMAIN}QLinearWhere")
def where(
    condition: Array,
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
) -> Array:
    y = mx.where(condition, _real(a, a_scale, a_zero_point), _real(b, b_scale, b_zero_point))
    return _steps(y, y_scale, y_zero_point, a)


@elementwise(f"{DOMAIN}QLinearConcat")
def join(
    y_scale: Array, y_zero_point: Array, *triples: Array, axis: int, channels_last: bool
) -> Array:
    parts = map(_real, triples[::3], triples[1::3], triples[2::3])
    y = concat(*parts, axis=axis, channels_last=channels_last)
    return _steps(y, y_scale, y_zero_point, y_zero_point)


@builtin(
    f"{DOMAIN}QLinearSoftmax", layout="first_input", choices={"opset": range(1, NEWEST_OPSET + 1)}
)
def softmax(
    x: Array,
    x_scale: Array,
    x_zero_point: Array | None = None,
    y_scale: Any = None,
    y_zero_point: Array | None = None,
    *,
    axis: int | None = None,
    opset: int,
    channels_last: bool,
) -> Array:
    real = _real(x, x_scale, x_zero_point)
    y = activation.softmax(real, axis=axis, opset=opset, channels_last=channels_last)
    return _steps(y, y_scale, y_zero_point, x)


def _pool(op_type: str, function: Callable[..., Array]) -> None:
    @on_images(DOMAIN + op_type)
    def op(
        x: Value,
        x_scale: Value,
        x_zero_point: Value | None = None,
        y_scale: Any = None,
        y_zero_point: Value | None = None,
        *,
        channels_last: int,
        **window: Any,
    ) -> Value:
        def pooled(x: Array, x_scale: Array, x_zero: Array, y_scale: Array, y_zero: Array) -> Array:
            y = function(_real(x, x_scale, x_zero), **window, channels_last=True)
            return _steps(y, y_scale, y_zero, x)

        operands = x, x_scale, x_zero_point, y_scale, y_zero_point
        return _with_channels_last(pooled, *operands, channels_last=channels_last)


def _average(x: Array, *, channels_last: bool, count_include_pad: int = 0, **window: Any) -> Array:
    """Unlike AveragePool, this counts the overhang of `ceil_mode` as padding."""
    y = pooling.average_pool(x, **window, count_include_pad=count_include_pad, channels_last=True)
    if (
        not (count_include_pad and window.get("ceil_mode"))
        or window.get("auto_pad", "NOTSET") != "NOTSET"
    ):
        return y
    rank = x.ndim - 2
    pads, strides = pad_pairs(window.get("pads"), rank), per_axis(window.get("strides"), rank)
    for axis, kernel in enumerate(window["kernel_shape"]):
        left = x.shape[axis + 1] + sum(pads[axis]) - strides[axis] * mx.arange(y.shape[axis + 1])
        y = y * along(mx.minimum(left, kernel) / kernel, axis + 1, x.ndim)
    return y


_pool("QLinearAveragePool", _average)
_pool("QLinearGlobalAveragePool", pooling.global_average_pool)


@builtin(f"{DOMAIN}NhwcMaxPool", choices=BUILTINS["MaxPool"].choices, check=check_window)
def max_pool(x: Array, **window: Any) -> list[Array]:
    return pooling.max_pool(x, **window, output_count=1, channels_last=True)


@convolution(f"{DOMAIN}QLinearConv", layout="own", choices=_ON_IMAGES)
def conv(
    x: Value, x_scale: Value, x_zero_point: Value, w: Value, *others: Value, **window: Any
) -> Value:
    last, filters = window.pop("channels_last", 0), in_channels_last(on_device(w), w.ndim)
    function = partial(quantization.quantized_conv, **window)
    operands = x, x_scale, x_zero_point, filters, *others
    return _with_channels_last(function, *operands, channels_last=last)


@builtin(f"{DOMAIN}QGemm")
def gemm(
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    c: Array | None = None,
    y_scale: Array | None = None,
    y_zero_point: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    a, b = a.T if transA else a, b.T if transB else b
    sums = quantization.matmul_integer(a, b, a_zero_point, b_zero_point)
    sums, scale = sums if c is None else sums + c, alpha * a_scale * b_scale
    if y_scale is None:
        return sums * scale
    return _steps(sums * (scale / y_scale), mx.array(1.0), y_zero_point, a)


@builtin(f"{DOMAIN}MatMulIntegerToFloat")
def matmul_to_float(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero_point: Array | None = None,
    b_zero_point: Array | None = None,
    bias: Array | None = None,
) -> Array:
    y = quantization.matmul_integer(a, b, a_zero_point, b_zero_point) * (a_scale * b_scale)
    return y if bias is None else y + bias


@builtin(f"{DOMAIN}DynamicQuantizeMatMul")
def dynamic_matmul(
    a: Array, b: Array, b_scale: Array, b_zero_point: Array | None = None, bias: Array | None = None
) -> Array:
    steps, scale, zero_point = quantization.dynamic_quantize_linear(a)
    return matmul_to_float(steps, b, scale, b_scale, zero_point, b_zero_point, bias)


# The quantiser names these so for 16-bit integers before opset 21.
for _name in ("QuantizeLinear", "DequantizeLinear"):
    builtin(DOMAIN + _name, layout="first_input", folds=True)(BUILTINS[_name].function)
