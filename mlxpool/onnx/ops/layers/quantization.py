"""Quantisation as files spell it out. The arithmetic between these ops stays in floating point."""

from functools import partial, reduce
from typing import Any

import mlx.core as mx
from onnx import TensorProto

from ...graph.axes import along, pieces, stored_axis
from ...graph.converter import attributes_of, builtin
from ...graph.dtypes import check_types
from ...graph.values import Tensor, library_of
from ..tensors.arithmetic import cast
from .convolution import conv, convolution

# A float32 holds the sum of this many products of 9-bit integers exactly.
_EXACT_TERMS = 256

linear = partial(
    builtin, layout="first_input", folds=True, check=check_types("output_dtype", "precision")
)


def _spread(
    values: Tensor, x: Tensor, *, axis: int = 1, block_size: int = 0, channels_last: bool
) -> Tensor:
    """Scales or zero points, for all of `x`, its channels or its blocks, as they broadcast."""
    if values.size == 1:
        return values.reshape(())
    library, axis = library_of(x), stored_axis(axis, x.ndim, channels_last)
    if not block_size:
        return along(values, axis, x.ndim)
    blocks = library.moveaxis(values, 1, -1) if channels_last else values
    return library.take(blocks, library.arange(x.shape[axis]) // block_size, axis=axis)


@linear("QuantizeLinear")
@attributes_of(_spread)
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor = None,
    *,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    **spread: Any,
) -> Tensor:
    """`saturate` applies only to 8-bit floats, which are refused."""
    library = library_of(x)
    if zero_point is None:
        zero_point = cast(library.zeros(()), to=output_dtype or TensorProto.UINT8)
    if precision:
        x, scale = cast(x, to=precision), cast(scale, to=precision)
    scale, offset = _spread(scale, x, **spread), _spread(zero_point, x, **spread)
    limits = library.iinfo(zero_point.dtype)
    steps = library.round(x / scale).astype(library.float32) + offset
    return library.clip(steps, limits.min, limits.max).astype(zero_point.dtype)


@linear("DequantizeLinear")
@attributes_of(_spread)
def dequantize_linear(
    x: Tensor, scale: Tensor, zero_point: Tensor = None, *, output_dtype: int = 0, **spread: Any
) -> Tensor:
    steps = x.astype(library_of(x).float32)
    if zero_point is not None:
        steps = steps - _spread(zero_point, x, **spread)
    y = steps * _spread(scale, x, **spread)
    return cast(y, to=output_dtype) if output_dtype else y.astype(scale.dtype)


@builtin("DynamicQuantizeLinear", max_outputs=3)
def dynamic_quantize_linear(x: mx.array) -> list[mx.array]:
    low, high = mx.minimum(x.min(), 0), mx.maximum(x.max(), 0)
    scale = mx.where(high > low, (high - low) / 255, 1)
    zero_point = mx.clip(mx.round(-low / scale), 0, 255).astype(mx.uint8)
    return [quantize_linear(x, scale, zero_point, channels_last=False), scale, zero_point]


@builtin("MatMulInteger")
def matmul_integer(
    a: mx.array,
    b: mx.array,
    a_zero_point: mx.array | None = None,
    b_zero_point: mx.array | None = None,
) -> mx.array:
    """MLX multiplies only floats, so this adds up pieces that are short enough to be exact."""
    a, b = a.astype(mx.float32), b.astype(mx.float32)
    if a_zero_point is not None:
        a = a - _by_row(a_zero_point)
    if b_zero_point is not None:
        b = b - _by_column(b_zero_point)
    if a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError("the rows of the first matrix are not as long as the second's columns")
    parts = pieces(a, _EXACT_TERMS, -1), pieces(b, _EXACT_TERMS, max(b.ndim - 2, 0))
    return reduce(mx.add, (product.astype(mx.int32) for product in map(mx.matmul, *parts)))


def _by_column(values: mx.array) -> mx.array:
    """One number for a whole operand adds no axis to it, however it is shaped."""
    return values.reshape(()) if values.size == 1 else values


def _by_row(values: mx.array) -> mx.array:
    return values[:, None] if values.ndim == 1 < values.size else _by_column(values)


@builtin("QLinearMatMul")
def quantized_matmul(
    a: mx.array,
    a_scale: mx.array,
    a_zero_point: mx.array,
    b: mx.array,
    b_scale: mx.array,
    b_zero_point: mx.array,
    y_scale: mx.array,
    y_zero_point: mx.array,
) -> mx.array:
    scale = _by_row(a_scale).astype(mx.float32) * _by_column(b_scale) / _by_column(y_scale)
    return in_steps(matmul_integer(a, b, a_zero_point, b_zero_point) * scale, 1.0, y_zero_point, a)


@convolution("ConvInteger")
def conv_integer(
    x: mx.array,
    w: mx.array,
    x_zero_point: mx.array | None = None,
    w_zero_point: mx.array | None = None,
    **window: Any,
) -> mx.array:
    """MLX convolves only floats, so a sum beyond 2**24 is rounded."""
    x, w = x.astype(mx.float32), w.astype(mx.float32)
    x = x if x_zero_point is None else x - x_zero_point.reshape(())
    w = w if w_zero_point is None else w - along(w_zero_point, 0, w.ndim)
    return mx.round(conv(x, w, **window)).astype(mx.int32)


@convolution("QLinearConv")
def quantized_conv(
    x: mx.array,
    x_scale: mx.array,
    x_zero_point: mx.array,
    w: mx.array,
    w_scale: mx.array,
    w_zero_point: mx.array,
    y_scale: mx.array,
    y_zero_point: mx.array,
    bias: mx.array | None = None,
    **window: Any,
) -> mx.array:
    sums = conv_integer(x, w, x_zero_point, w_zero_point, **window)
    sums = sums if bias is None else sums + bias
    return in_steps(sums * (x_scale * w_scale / y_scale), 1.0, y_zero_point, x)


def in_steps(y: mx.array, scale: Any, zero_point: mx.array | None, like: mx.array) -> mx.array:
    """Quantised with one scale. Without a zero point, it has the type of `like`."""
    zero_point = mx.zeros((), like.dtype) if zero_point is None else zero_point
    return quantize_linear(y, mx.array(scale), zero_point, channels_last=False)
