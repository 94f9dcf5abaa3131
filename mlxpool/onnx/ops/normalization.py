"""Normalisation layers, as they behave outside training."""

import mlx.core as mx

from ..converter import builtin
from ..values import Tensor, along, library_of, stored_axis

DEFAULT_EPSILON = 1e-5


@builtin("BatchNormalization", layout="first_input", choices={"training_mode": [0]})
def batch_normalization(
    x: mx.array,
    scale: mx.array,
    bias: mx.array,
    mean: mx.array,
    variance: mx.array,
    *,
    epsilon: float = DEFAULT_EPSILON,
    momentum: float = 0.9,
    training_mode: int = 0,
    channels_last: bool,
) -> mx.array:
    """`momentum` applies only in training, which is refused."""
    axis = stored_axis(1, x.ndim, channels_last) if x.ndim > 1 else 0
    gain = scale * mx.rsqrt(_widened(variance) + epsilon)
    mean, gain, bias = (along(vector, axis, x.ndim) for vector in (mean, gain, bias))
    return ((x - mean) * gain + bias).astype(x.dtype)


@builtin("FoldedBatchNormalization", internal=True, folds=True, max_outputs=2)
def folded_batch_normalization(
    weight: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    bias: Tensor = None,
    *,
    epsilon: float,
) -> list[Tensor]:
    """The weight and bias of a convolution that has taken in the batch norm after it."""
    if any(vector.shape != weight.shape[:1] for vector in (scale, shift, mean, variance)):
        raise ValueError(f"it does not have the {len(weight)} channels of the Conv before it")
    library = library_of(weight)
    wide = mx.float32 if library is mx and weight.itemsize < 8 else library.float64
    gain = scale / library.sqrt(variance.astype(wide) + epsilon)
    offset = -mean if bias is None else bias - mean.astype(wide)
    folded = weight * along(gain, 0, weight.ndim), offset * gain + shift
    return [tensor.astype(weight.dtype) for tensor in folded]


@builtin("LRN", layout="first_input")
def local_response_normalization(
    x: mx.array,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
    channels_last: bool,
) -> mx.array:
    if size < 1:
        raise ValueError(f"size must be at least 1, got {size}")
    axis = stored_axis(1, x.ndim, channels_last)
    widths = [((size - 1) // 2, size // 2) if index == axis else (0, 0) for index in range(x.ndim)]
    squares = mx.pad(mx.square(_widened(x)), widths)
    leading = (slice(None),) * axis
    energy = sum(squares[(*leading, slice(start, start + x.shape[axis]))] for start in range(size))
    return (x / (bias + alpha / size * energy) ** beta).astype(x.dtype)


def _widened(x: mx.array) -> mx.array:
    return x.astype(mx.float32) if x.itemsize < 4 else x
