"""Activation functions. Those that take a `Tensor` also run on terms, which writes a kernel."""

import math
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlxpool.core.formula.terms import Term

from ...graph.axes import stored_axes, stored_axis
from ...graph.converter import builtin
from ...graph.values import Tensor, library_of, widened
from ..tensors.arithmetic import unary

activation = partial(builtin, layout="broadcast")

sigmoid = activation("Sigmoid")(unary("sigmoid"))
tanh = activation("Tanh")(unary("tanh"))


@activation("Relu")
def relu(x: Tensor) -> Tensor:
    return library_of(x).maximum(x, 0)


@activation("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    if isinstance(x, Term):  # A kernel does this with a multiply-add.
        return relu(x) + slope * clip(x, max=0)
    return mx.where(x < 0, slope * x, x)


@activation("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return prelu(x, alpha)


@activation("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clip(alpha * x + beta, 0, 1)


@activation("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    if isinstance(x, Term):  # A kernel computes in float32, which holds a sixth well enough.
        return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)
    return x * clip(x + 3, 0, 6) / 6


@activation("Gelu", choices={"approximate": ["none", "tanh"]})
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return x * ((1 + erf(x / math.sqrt(2))) / 2)
    gain, weight = math.sqrt(2 / math.pi), 0.044715
    if isinstance(x, Term):  # In this order, a kernel has a multiply-add.
        return x * ((tanh(x * gain * (x * x * weight + 1)) + 1) / 2)
    return x * (1 + tanh(gain * (x + weight * x * x * x))) / 2


@activation("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * sigmoid(x if alpha == 1 else alpha * x)


@activation("Elu")
def elu(x: mx.array, *, alpha: float = 1.0) -> mx.array:
    return mx.where(x < 0, alpha * mx.expm1(mx.minimum(x, 0)), x)


@activation("Selu")
def selu(x: mx.array, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> mx.array:
    return gamma * elu(x, alpha=alpha)


@activation("Softplus")
def softplus(x: mx.array) -> mx.array:
    return mx.logaddexp(x, 0)


@activation("Softsign")
def softsign(x: mx.array) -> mx.array:
    return x / (1 + mx.abs(x))


@activation("Mish")
def mish(x: mx.array) -> mx.array:
    return x * mx.tanh(softplus(x))


@activation("Erf")
def erf(x: Tensor) -> Tensor:
    return library_of(x).erf(x).astype(x.dtype)


@activation("Clip", folds=True)
def clip(x: Tensor, min: Tensor = None, max: Tensor = None) -> Tensor:
    library = library_of(x)
    y = x if min is None else library.maximum(x, min)
    return (y if max is None else library.minimum(y, max)).astype(x.dtype)


@builtin("Softmax", layout="first_input")
def softmax(x: mx.array, *, axis: int | None = None, opset: int, channels_last: bool) -> mx.array:
    return mx.softmax(x, axis=softmax_axes(x.ndim, axis, opset, channels_last), precise=True)


@builtin("LogSoftmax", layout="first_input")
def log_softmax(
    x: mx.array, *, axis: int | None = None, opset: int, channels_last: bool
) -> mx.array:
    axes = softmax_axes(x.ndim, axis, opset, channels_last)
    if not x.size:
        return x
    shifted = widened(x) - mx.stop_gradient(x.max(axes, keepdims=True))
    # The largest term is 1. Leaving it out keeps the digits of a probability near 1.
    terms = mx.where(shifted == 0, mx.expm1(shifted), mx.exp(shifted))
    ties = (shifted == 0).sum(axes, keepdims=True) - 1
    return (shifted - mx.log1p(terms.sum(axes, keepdims=True) + ties)).astype(x.dtype)


def softmax_axes(ndim: int, axis: int | None, opset: int, channels_last: bool) -> tuple[int, ...]:
    if opset >= 13:
        return stored_axes([-1 if axis is None else axis], ndim, channels_last)
    # Older opsets normalise over the axis and all that follow it, taken together.
    first = stored_axis(1 if axis is None else axis, ndim)
    return stored_axes(range(first, ndim), ndim, channels_last)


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
