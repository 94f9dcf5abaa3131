"""Activation functions."""

import math
from typing import Any

import mlx.core as mx
import numpy as np

from ...graph.converter import builtin
from ...graph.values import Tensor, library_of, stored_axes, stored_axis, widened


@builtin("Relu", layout="broadcast")
def relu(x: mx.array) -> mx.array:
    return mx.maximum(x, 0)


@builtin("LeakyRelu", layout="broadcast")
def leaky_relu(x: mx.array, *, alpha: float = 0.01) -> mx.array:
    return mx.where(x < 0, alpha * x, x)


@builtin("PRelu", layout="broadcast")
def prelu(x: mx.array, slope: mx.array) -> mx.array:
    return mx.where(x < 0, slope * x, x)


@builtin("Sigmoid", layout="broadcast")
def sigmoid(x: mx.array) -> mx.array:
    return mx.sigmoid(x)


@builtin("HardSigmoid", layout="broadcast")
def hard_sigmoid(x: mx.array, *, alpha: float = 0.2, beta: float = 0.5) -> mx.array:
    return mx.clip(alpha * x + beta, 0, 1)


@builtin("HardSwish", layout="broadcast")
def hard_swish(x: mx.array) -> mx.array:
    return x * mx.clip(x + 3, 0, 6) / 6


@builtin("Gelu", layout="broadcast", choices={"approximate": ["none", "tanh"]})
def gelu(x: mx.array, *, approximate: str = "none") -> mx.array:
    if approximate == "tanh":
        return x * (1 + mx.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2
    return x * ((1 + mx.erf(x / math.sqrt(2))) / 2)


@builtin("Swish", layout="broadcast")
def swish(x: mx.array, *, alpha: float = 1.0) -> mx.array:
    return x * mx.sigmoid(x if alpha == 1 else alpha * x)


@builtin("Elu", layout="broadcast")
def elu(x: mx.array, *, alpha: float = 1.0) -> mx.array:
    return mx.where(x < 0, alpha * mx.expm1(mx.minimum(x, 0)), x)


@builtin("Selu", layout="broadcast")
def selu(x: mx.array, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> mx.array:
    return gamma * elu(x, alpha=alpha)


@builtin("Softplus", layout="broadcast")
def softplus(x: mx.array) -> mx.array:
    return mx.logaddexp(x, 0)


@builtin("Softsign", layout="broadcast")
def softsign(x: mx.array) -> mx.array:
    return x / (1 + mx.abs(x))


@builtin("Mish", layout="broadcast")
def mish(x: mx.array) -> mx.array:
    return x * mx.tanh(softplus(x))


@builtin("Tanh", layout="broadcast")
def tanh(x: mx.array) -> mx.array:
    return mx.tanh(x)


@builtin("Erf", layout="broadcast")
def erf(x: mx.array) -> mx.array:
    return mx.erf(x).astype(x.dtype)


@builtin("Clip", layout="broadcast", folds=True)
def clip(x: Tensor, min: Tensor = None, max: Tensor = None) -> Tensor:
    library = library_of(x)
    y = x if min is None else library.maximum(x, min)
    return (y if max is None else library.minimum(y, max)).astype(x.dtype)


@builtin("Softmax", layout="first_input")
def softmax(x: mx.array, *, axis: int | None = None, opset: int, channels_last: bool) -> mx.array:
    return mx.softmax(x, axis=_softmax_axes(x, axis, opset, channels_last), precise=True)


@builtin("LogSoftmax", layout="first_input")
def log_softmax(
    x: mx.array, *, axis: int | None = None, opset: int, channels_last: bool
) -> mx.array:
    axes = _softmax_axes(x, axis, opset, channels_last)
    if not x.size:
        return x
    shifted = widened(x) - mx.stop_gradient(x.max(axes, keepdims=True))
    # The largest term is 1. Leaving it out keeps the digits of a probability near 1.
    terms = mx.where(shifted == 0, mx.expm1(shifted), mx.exp(shifted))
    ties = (shifted == 0).sum(axes, keepdims=True) - 1
    return (shifted - mx.log1p(terms.sum(axes, keepdims=True) + ties)).astype(x.dtype)


def _softmax_axes(
    x: mx.array, axis: int | None, opset: int, channels_last: bool
) -> tuple[int, ...]:
    if opset >= 13:
        return stored_axes([-1 if axis is None else axis], x.ndim, channels_last)
    # Older opsets normalise over the axis and all that follow it, taken together.
    first = stored_axis(1 if axis is None else axis, x.ndim)
    return stored_axes(range(first, x.ndim), x.ndim, channels_last)


@builtin(
    "Dropout",
    layout="first_input",
    host_inputs=["training_mode"],
    max_outputs=2,
    choices={"training_mode": [False]},
)
def dropout(
    x: mx.array,
    ratio: Any = None,
    training_mode: np.ndarray | None = None,
    *,
    seed: int | None = None,
    opset: int,
    output_count: int,
) -> list[mx.array]:
    """Outside training nothing is dropped, whatever `ratio` and `seed` are."""
    mask_dtype = mx.bool_ if opset >= 10 else x.dtype
    return [x, mx.ones(x.shape, mask_dtype)] if output_count == 2 else [x]
