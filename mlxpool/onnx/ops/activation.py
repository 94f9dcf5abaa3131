"""Activation functions."""

from typing import Any

import mlx.core as mx
import numpy as np

from ..converter import builtin
from ..values import Tensor, library_of, stored_axes, stored_axis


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
    if opset >= 13:
        axes = [-1 if axis is None else axis]
    else:
        # Older opsets normalise over the axis and all that follow it, taken together.
        axes = list(range(stored_axis(1 if axis is None else axis, x.ndim), x.ndim))
    return mx.softmax(x, axis=stored_axes(axes, x.ndim, channels_last), precise=True)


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
