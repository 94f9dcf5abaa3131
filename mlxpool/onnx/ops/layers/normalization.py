"""Normalisation layers."""

import mlx.core as mx

from ...graph.axes import along, stored_axes, stored_axis
from ...graph.converter import builtin
from ...graph.values import Tensor, in_channels_last, library_of, widened


@builtin("BatchNormalization", layout="first_input", max_outputs=3)
def batch_normalization(
    x: mx.array,
    scale: mx.array,
    bias: mx.array,
    mean: mx.array,
    variance: mx.array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    output_count: int,
    channels_last: bool,
) -> list[mx.array]:
    """`spatial=0` shows in the shapes. Exports use training mode to standardise weights."""
    running = []
    if training_mode or output_count > 1:
        axes = stored_axes([0, *range(2, x.ndim)], x.ndim, channels_last)
        stored, (mean, variance) = (mean, variance), (widened(x).mean(axes), widened(x).var(axes))
        pairs = zip(stored, (mean, variance), strict=True)
        running = [(momentum * a + (1 - momentum) * b).astype(a.dtype) for a, b in pairs]
    gain = scale * mx.rsqrt(widened(variance) + epsilon)
    mean, gain, bias = (_per_channel(values, x, channels_last) for values in (mean, gain, bias))
    return [((x - mean) * gain + bias).astype(x.dtype), *running]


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


@builtin("GainAndOffset", internal=True, max_outputs=2)
def gain_and_offset(
    scale: mx.array, bias: mx.array, mean: mx.array, variance: mx.array, *, epsilon: float
) -> list[mx.array]:
    """A batch norm's vectors as those of an `Affine`."""
    gain = scale * mx.rsqrt(widened(variance) + epsilon)
    return [gain, bias - mean * gain]


@builtin("Affine", internal=True, layout="first_input")
def affine(x: Tensor, gain: Tensor, offset: Tensor, *, channels_last: bool) -> Tensor:
    gain, offset = (_per_channel(vector, x, channels_last) for vector in (gain, offset))
    return (x * gain + offset).astype(x.dtype)


@builtin("Bias", internal=True, layout="first_input")
def add_bias(x: Tensor, bias: Tensor, *, channels_last: bool) -> Tensor:
    return x + _per_channel(bias, x, channels_last)


@builtin("GroupNormalization", layout="first_input")
def group_normalization(
    x: mx.array,
    scale: mx.array,
    bias: mx.array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    channels_last: bool,
) -> mx.array:
    """The scale and bias have a value for each channel or, before opset 21, for each group."""
    channels = x.shape[stored_axis(1, x.ndim, channels_last)]
    if num_groups < 1 or channels % num_groups:
        raise ValueError(f"{channels} channels do not divide into {num_groups} groups")
    if channels_last and num_groups > 1:
        groups = widened(mx.flatten(x, 1, -2)).reshape(
            len(x), -1, num_groups, channels // num_groups
        )
        centred = groups - groups.mean((1, 3), keepdims=True)
        normal = centred * mx.rsqrt(mx.square(centred).mean((1, 3), keepdims=True) + epsilon)
    else:
        normal = mx.fast.layer_norm(x.reshape(len(x), num_groups, -1), None, None, epsilon)
    scale, bias = (
        _per_channel(mx.repeat(vector, channels // len(vector)), x, channels_last)
        for vector in (scale, bias)
    )
    return (normal.reshape(x.shape) * scale + bias).astype(x.dtype)


@builtin("InstanceNormalization", layout="first_input")
def instance_normalization(
    x: mx.array, scale: mx.array, bias: mx.array, *, epsilon: float = 1e-5, channels_last: bool
) -> mx.array:
    options: dict = {"num_groups": x.shape[-1 if channels_last else 1], "epsilon": epsilon}
    return group_normalization(x, scale, bias, **options, channels_last=channels_last)


@builtin("LayerNormalization", max_outputs=3, choices={"stash_type": [1]})
def layer_normalization(
    x: mx.array,
    scale: mx.array,
    bias: mx.array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    output_count: int,
) -> list[mx.array]:
    axis = stored_axis(axis, x.ndim)
    if axis == x.ndim - 1 and all(y is None or y.shape == x.shape[-1:] for y in (scale, bias)):
        y = mx.fast.layer_norm(x, scale, bias, epsilon)
    else:
        y = mx.fast.layer_norm(mx.flatten(x, axis), None, None, epsilon).reshape(x.shape) * scale
        y = y if bias is None else y + bias
    if output_count == 1:
        return [y]
    wide, axes = x.astype(mx.float32), tuple(range(axis, x.ndim))
    return [y, wide.mean(axes, keepdims=True), mx.rsqrt(wide.var(axes, keepdims=True) + epsilon)]


@builtin("RMSNormalization")
def rms_normalization(
    x: mx.array,
    scale: mx.array,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> mx.array:
    rows = mx.flatten(x, stored_axis(axis, x.ndim))
    if rows.shape == x.shape and scale.shape == x.shape[-1:]:
        return mx.fast.rms_norm(x, scale, epsilon).astype(scale.dtype)
    return (mx.fast.rms_norm(rows, None, epsilon).reshape(x.shape) * scale).astype(scale.dtype)


@builtin("LpNormalization", layout="first_input", choices={"p": [1, 2]})
def lp_normalization(x: mx.array, *, axis: int = -1, p: int = 2, channels_last: bool) -> mx.array:
    norm = mx.linalg.norm(widened(x), p, stored_axis(axis, x.ndim, channels_last), keepdims=True)
    return (x / mx.where(norm == 0, 1, norm)).astype(x.dtype)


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
    squares = mx.pad(mx.square(widened(x)), widths)
    leading = (slice(None),) * axis
    energy = sum(squares[(*leading, slice(start, start + x.shape[axis]))] for start in range(size))
    return (x / (bias + alpha / size * energy) ** beta).astype(x.dtype)


def _per_channel(values: mx.array, x: mx.array, channels_last: bool) -> mx.array:
    """Values whose first axis runs over the channels of `x`, as they broadcast against it."""
    if values.ndim == 1 and (channels_last or x.ndim <= 2):
        return values
    values = values.reshape(values.shape + (1,) * (x.ndim - 1 - values.ndim))
    return in_channels_last(values, x.ndim) if channels_last else values
