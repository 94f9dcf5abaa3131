"""What onnxruntime's quantiser writes. Each op dequantises, computes in floats and quantises."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from ...graph.axes import along
from ...graph.converter import BUILTINS, NEWEST_OPSET, attributes_of, builtin
from ...graph.values import ChannelsLast, Value, in_channels_last, in_onnx_order, on_device
from ..spatial import pooling
from ..tensors.indexing import concat
from ..windows import AUTO_PADS, check_window
from . import quantization
from .convolution import check_convolution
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


def _through_floats(function: Callable[..., Array], *inputs: Any) -> Array:
    """Each operand comes with its scale and zero point, and then come those of the result."""
    last, real = (len(inputs) - 1) // 3 * 3, quantization.dequantize_linear
    y = function(*(real(*inputs[n : n + 3], channels_last=False) for n in range(0, last, 3)))
    scale, zero_point, *_ = *inputs[last:], None
    return quantization.in_steps(y, scale, zero_point, like=inputs[0])


def _quantized(name: str, **options: Any) -> None:
    plain = BUILTINS[name]

    @builtin(f"{DOMAIN}QLinear{name}", layout=plain.layout, **options)
    @attributes_of(plain.function)
    def op(x: Array, x_scale: Array, *others: Array, **attributes: Any) -> Array:
        return _through_floats(partial(plain.function, **attributes), x, x_scale, *others)


for _name in ("Add", "LeakyRelu", "Mul", "Sigmoid"):
    _quantized(_name)
_quantized("Softmax", choices={"opset": range(1, NEWEST_OPSET + 1)})


@builtin(f"{DOMAIN}QLinearWhere", layout="broadcast")
def where(condition: Array, *inputs: Array) -> Array:
    return _through_floats(partial(mx.where, condition), *inputs)


@builtin(f"{DOMAIN}QLinearConcat", layout="broadcast")
@attributes_of(concat)
def join(y_scale: Array, y_zero_point: Array, *parts: Array, **attributes: Any) -> Array:
    return _through_floats(partial(concat, **attributes), *parts, y_scale, y_zero_point)


def _on_images(name: str, function: Callable[..., Array], check: Any = check_window) -> None:
    """`channels_last` is an attribute of these: the file itself has the channels last."""
    choices = {"channels_last": (0, 1), "auto_pad": AUTO_PADS, "ceil_mode": (0, 1)}

    @builtin(DOMAIN + name, layout="own", choices=choices, check=check)
    def op(x: Value, *others: Value, channels_last: int, **window: Any) -> Value:
        x = on_device(x)
        images = in_onnx_order(x) if channels_last else in_channels_last(x, x.ndim)
        y = function(images, *map(on_device, others), **window)
        return y if channels_last else ChannelsLast(y)


def _conv(x: Array, scale: Array, zero_point: Array, w: Value, *rest: Any, **window: Any) -> Array:
    filters = in_channels_last(w, w.ndim)
    return quantization.quantized_conv(x, scale, zero_point, filters, *rest, **window)


def _average(x: Array, **window: Any) -> Array:
    """Unlike AveragePool, this counts the overhang of `ceil_mode` as padding."""
    y = pooling.average_pool(x, **window, channels_last=True)
    if window.pop("count_include_pad", 0) and window.get("ceil_mode"):
        for index, axis in enumerate(pooling.fitted_window(x, True, **window)[1], 1):
            left = axis.before + axis.size + axis.after - axis.stride * mx.arange(axis.out)
            y = y * along(mx.minimum(left, axis.kernel) / axis.kernel, index, x.ndim)
    return y


def _pool(function: Callable[..., Array], *inputs: Array, **window: Any) -> Array:
    return _through_floats(partial(function, **window), *inputs)


_on_images("QLinearConv", _conv, check_convolution)
_on_images("QLinearAveragePool", partial(_pool, _average))
_global_average = partial(pooling.global_average_pool, channels_last=True)
_on_images("QLinearGlobalAveragePool", partial(_pool, _global_average))


@builtin(f"{DOMAIN}NhwcMaxPool", choices=pooling.MAX_POOL_CHOICES, check=check_window)
def max_pool(x: Array, **window: Any) -> list[Array]:
    return pooling.max_pool(x, **window, output_count=1, channels_last=True)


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
    return quantization.in_steps(sums * (scale / y_scale), 1.0, y_zero_point, a)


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
