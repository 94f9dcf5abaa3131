"""Pools over whole sequences, padded or packed, and over whole planes."""

import math
from functools import lru_cache
from typing import Any, Literal, get_args

import mlx.core as mx
from typing_extensions import overload

from mlxpool.api import operands, resolution
from mlxpool.api.operands import Integers, Weights
from mlxpool.core import arguments, limits
from mlxpool.core.arguments import Indexed, Layout
from mlxpool.core.errors import BadValue
from mlxpool.core.problem import Arrays, Problem
from mlxpool.core.streams import Placed, StreamOrDevice, resolved
from mlxpool.core.windows.geometry import Shape
from mlxpool.core.windows.runs import Bounds, Runs, window_count
from mlxpool.ops.runs.base import nan_unless_valid
from mlxpool.ops.runs.generalized_mean import GeneralizedMean
from mlxpool.ops.runs.sequences import TokenExtreme, TokenSum, integer_extremes
from mlxpool.ops.runs.softmax import SoftmaxMean
from mlxpool.ops.runs.statistics import Moments
from mlxpool.runtime.dispatch import apply

MaskedMode = Literal[
    "mean", "sum", "max", "mean_sqrt_len", "weighted_mean", "weightedmean", "first", "last",
    "cls", "lasttoken", "mean_sqrt_len_tokens",
]  # fmt: skip
# The names in sentence-transformers, where they are not ours.
_SAME_MODES: dict[MaskedMode, MaskedMode] = {
    "cls": "first",
    "lasttoken": "last",
    "mean_sqrt_len_tokens": "mean_sqrt_len",
}
SegmentMode = Literal["mean", "sum", "max", "min"]
PaddingSide = Literal["right", "left"]
MASKED_MODES, SEGMENT_MODES, PADDING_SIDES = map(get_args, (MaskedMode, SegmentMode, PaddingSide))
SMALLEST_EPS = 1e-37  # GPUs flush smaller floats to zero


def masked_pool(
    x: mx.array,
    mask: Weights | None = None,
    *,
    lengths: Integers | None = None,
    mode: MaskedMode = "mean",
    axis: int | None = None,
    padding_side: PaddingSide = "right",
    layout: Layout | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """One vector for each sequence of a padded batch: (B, T, C) gives (B, C).

    `mask` is (B, T): each token's weight, and zero on padding. Or `lengths` counts each sequence's
    tokens, with the padding on `padding_side`. `mode` is "mean", "sum", "max", "mean_sqrt_len",
    "weighted_mean", "first", "last" or a name from sentence-transformers. Padding never reaches the
    result or the gradient, and a sequence with no tokens gives zeros. A negative weight is an
    error, except in an `mx.array`, where its sequence gives NaN.
    """
    stream = resolved(stream)
    arguments.one_of("mode", mode, MASKED_MODES)
    mode = _SAME_MODES.get(mode, mode)
    if mask is not None and lengths is not None:
        raise BadValue("give mask or lengths, but not both")
    dim = token_axis(axis, layout, operands.floating("x", x).shape, batched=True)
    runs, arrays = _padded(x, lengths, dim, padding_side, stream)
    if mask is not None:
        given = operands.weights("mask", mask, _sum_dtype(x))
        arrays.append(_per_token("mask", given, x, dim, stream))
        runs = runs._replace(weights="mask", weight_dtype=given.dtype)
    if mode in ("first", "last") and x.size:
        return _end_tokens(runs, arrays, mode == "last", Placed(stream))
    if mode == "weightedmean" and x.size:
        arrays = [x, _ramp(runs, arrays, Placed(stream))]
        runs = runs._replace(bounds="all", weights="mask", weight_dtype=arrays[1].dtype)
    op = TokenExtreme(True) if mode == "max" else TokenSum(mode.replace("weightedmean", "mean"))
    return apply(Problem(op, runs, x.dtype), arrays, stream)[0]


# fmt: off
@overload
def segment_pool(
    x: mx.array, offsets: Integers, mode: SegmentMode = "mean", *, axis: int | None = None,
    return_indices: Literal[False] = False, layout: Layout | None = None,
    stream: StreamOrDevice = None,
) -> mx.array: ...
@overload
def segment_pool(
    x: mx.array, offsets: Integers, mode: SegmentMode = "mean", *, axis: int | None = None,
    return_indices: Literal[True], layout: Layout | None = None,
    stream: StreamOrDevice = None,
) -> Indexed: ...
@overload
def segment_pool(
    x: mx.array, offsets: Integers, mode: SegmentMode = "mean", *, axis: int | None = None,
    return_indices: bool = False, layout: Layout | None = None, stream: StreamOrDevice = None,
) -> mx.array | Indexed: ...
# fmt: on
def segment_pool(
    x: mx.array,
    offsets: Integers,
    mode: SegmentMode = "mean",
    *,
    axis: int | None = None,
    return_indices: bool = False,
    layout: Layout | None = None,
    stream: StreamOrDevice = None,
) -> mx.array | Indexed:
    """One row for each run `x[offsets[i]:offsets[i + 1]]`, as `torch.segment_reduce`.

    `mode` is "mean", "sum", "max" or "min"; the last two also take integers. An empty segment gives
    zeros. With `return_indices`, a maximum or minimum comes with its position along `axis`, which
    is -1 for an empty segment.
    """
    stream = resolved(stream)
    indices = checked_mode(x, mode, return_indices)
    dim = token_axis(axis, layout, x.shape, batched=False)
    bounds = operands.positions("offsets", offsets, x.shape[dim], stream, rising=True)
    if not bounds.size:
        raise BadValue("offsets needs one more entry than there are segments, but is empty")
    return pool_segments(_packed(x.shape, dim, bounds.size - 1), x, bounds, mode, indices, stream)


def checked_mode(x: mx.array, mode: str, return_indices: bool) -> bool:
    """Whether indices are wanted. Only a maximum and a minimum have them, or take integers."""
    extreme = arguments.one_of("mode", mode, SEGMENT_MODES) in ("max", "min")
    if (indices := arguments.flag("return_indices", return_indices)) and not extreme:
        raise BadValue(f"return_indices needs mode 'max' or 'min', but mode is {mode!r}")
    if not (extreme and mx.issubdtype(operands.array("x", x).dtype, mx.integer)):
        operands.floating("x", x)
    return indices


def pool_segments(
    runs: Runs, x: mx.array, bounds: mx.array, mode: str, indices: bool, stream: Any
) -> Any:
    def run(problem: Problem, *arrays: mx.array) -> Arrays:
        return apply(problem, arrays, stream)

    if mx.issubdtype(x.dtype, mx.integer) and x.size and runs.segments:
        results = integer_extremes(runs, Placed(stream), run, x, bounds, mode == "max")
    else:
        op = (
            TokenExtreme(mode == "max", True, indices) if mode in ("max", "min") else TokenSum(mode)
        )
        results = run(Problem(op, runs, x.dtype), x, bounds)
    if indices and not x.size:
        return results[0], mx.full(results[0].shape, -1, mx.int32, stream=stream)
    return results if indices else results[0]


def softmax_pool(
    x: mx.array,
    logits: mx.array,
    kernel_size: int | None = None,
    stride: int | None = None,
    *,
    lengths: Integers | None = None,
    axis: int | None = None,
    layout: Layout | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """The mean of the tokens, weighted by the softmax of `logits`: (B, T, C) gives (B, C).

    With `kernel_size`, each window has a softmax of its own and the result is (B, windows, C). A
    partial last window counts. `logits` are (B, T) or have the shape of `x`. Tokens beyond
    `lengths` are padding, as are those whose logit is -inf. A window of nothing else gives zeros.
    """
    stream = resolved(stream)
    dim = token_axis(axis, layout, operands.floating("x", x).shape, batched=True)
    runs, arrays = _padded(x, lengths, dim, "right", stream)
    runs = runs._replace(logits=True, weights="cell_weights", weight_dtype=_sum_dtype(x))
    if operands.floating("logits", logits).shape != x.shape:
        logits = _per_token("logits", logits, x, dim, stream, or_cells=True)
        runs = runs._replace(weights="token_weights")
    if logits.dtype == x.dtype:
        runs = runs._replace(weight_dtype=x.dtype)
    if kernel_size is not None:
        runs = _in_windows(runs, dim, *_window(kernel_size, stride))
    elif stride is not None:
        raise BadValue(f"stride is {stride!r}, but there are no windows; give kernel_size too")
    arrays.append(logits.astype(runs.weight_dtype, stream=stream))
    return apply(Problem(SoftmaxMean(), runs, x.dtype), arrays, stream)[0]


def _window(kernel_size: int, stride: int | None) -> tuple[int, int]:
    size = arguments.sizes("kernel_size", kernel_size, 1)
    return size[0], arguments.strides(stride, size)[0]


def _in_windows(runs: Runs, dim: int, size: int, stride: int) -> Runs:
    shape, count = runs.full_shape, window_count(runs.length, size, stride)
    window = (min(size, runs.length), min(stride, runs.length))
    pooled = (*shape[:dim], count, *shape[dim + 1 :])
    return runs._replace(pooled_shape=pooled, segments=count, window=window)


def stats_pool(
    x: mx.array,
    lengths: Integers | None = None,
    weights: Weights | None = None,
    *,
    correction: float = 1,
    eps: float = 0.0,
    min_variance: float = 0.0,
    axis: int | None = None,
    padding_side: PaddingSide = "right",
    layout: Layout | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """Each sequence's means, followed by its standard deviations: (B, T, C) gives (B, 2 * C).

    `weights` are (B, T) or have the shape of `x`, and follow the rules of `masked_pool`'s mask. The
    variance is divided by n - `correction`, as in `torch.std`. With weights, n is their sum and
    `correction` is scaled by sum(w ** 2) / sum(w). Where that leaves nothing, the variance is 0.
    The deviation is `sqrt(maximum(variance + eps, min_variance))`.
    """
    stream = resolved(stream)
    op = Moments(
        operands.number("correction", correction, 0),
        operands.number("eps", eps, 0),
        operands.number("min_variance", min_variance, 0),
    )
    dim = token_axis(axis, layout, operands.floating("x", x).shape, batched=True)
    runs, arrays = _padded(x, lengths, dim, padding_side, stream)
    runs = runs._replace(pooled_shape=(x.shape[0], 2 * runs.sizes[1] * runs.channels))
    if weights is not None:
        given = operands.weights("weights", weights, _sum_dtype(x))
        if given.shape == x.shape:
            dtype = given.dtype if given.dtype in (x.dtype, mx.float32) else _sum_dtype(x)
            runs = runs._replace(weights="cell_weights", weight_dtype=dtype)
        else:
            given = _per_token("weights", given, x, dim, stream, or_cells=True)
            runs = runs._replace(weights="token_weights", weight_dtype=_sum_dtype(x))
            if given.dtype == mx.bool_:
                runs = runs._replace(weights="mask", weight_dtype=mx.bool_)
        arrays.append(given.astype(runs.weight_dtype, stream=stream))
    if not runs.length and (op.eps or op.min_variance):
        # An empty array gives zeros, whatever the op. This is a sequence of no tokens.
        padding = mx.zeros((*x.shape[:dim], 1, *x.shape[dim + 1 :]), x.dtype, stream=stream)
        return stats_pool(padding, eps=eps, min_variance=min_variance, axis=dim, stream=stream)
    return apply(Problem(op, runs, x.dtype), arrays, stream)[0]


def gem_pool(
    x: mx.array,
    p: float | mx.array = 3.0,
    eps: float = 1e-6,
    *,
    keepdims: bool = True,
    layout: Layout = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """The generalized mean of each plane: `mean(maximum(x, eps) ** p) ** (1 / p)`.

    `p` is a number, or an array that has a gradient: of one value, or of one for each channel.
    """
    stream = resolved(stream)
    least = operands.number("eps", eps, SMALLEST_EPS)
    shape, last = operands.floating("x", x).shape, arguments.channels_last(layout)
    runs = _planes(shape, last, arguments.flag("keepdims", keepdims))
    if not isinstance(p, mx.array):
        return apply(Problem(GeneralizedMean(power(p), least), runs, x.dtype), [x], stream)[0]
    channels = shape[-1 if last else 1]
    if operands.floating("p", p).size not in (1, channels):
        raise BadValue(
            f"p needs 1 value, or one for each of {channels} channels, but has {p.shape}"
        )
    powers = mx.flatten(p, stream=stream).astype(mx.float32, stream=stream)
    problem = Problem(GeneralizedMean(None, least), runs._replace(parameters=p.size), x.dtype)
    return apply(problem, [x, powers], stream)[0]


def power(p: Any) -> float:
    return operands.number("p", p, 1 / limits.MAX_NORM, limits.MAX_NORM)


def _sum_dtype(x: mx.array) -> mx.Dtype:
    return mx.float64 if x.dtype == mx.float64 else mx.float32


def token_axis(axis: int | None, layout: Layout | None, shape: Shape, batched: bool) -> int:
    """That of the tokens. A layout says where the channels are, as it does for a 1-D pool."""
    rank = len(shape)
    if rank <= batched:
        raise BadValue(
            f"x needs {'a batch axis and ' * batched}a token axis, but has shape {shape}"
        )
    last, channels = layout is None or arguments.channels_last(layout), None
    if layout is not None and rank > 1 + batched:
        channels = rank - 1 if last else min(rank - 2, 1)
    if axis is None:
        if channels is None:
            return int(batched)
        if rank > 3:
            raise BadValue(f"x {shape} has several axes to pool with layout {layout!r}; give axis")
        return rank - 2 if last else rank - 1
    dim = arguments.integer("axis", axis, -rank, rank - 1) % rank
    if batched and dim == 0:
        raise BadValue(
            f"axis is {axis}, but the first axis of x is the batch; move the batch there"
        )
    if dim == channels:
        raise BadValue(f"axis is {axis}, but layout {layout!r} has the channels of x {shape} there")
    return dim


def checked_runs(runs: Runs) -> Runs:
    operands.within_limits("x has", runs.full_shape, runs.rows, *runs.sizes)
    operands.within_limits("the result has", runs.pooled_shape)
    return runs


@lru_cache(maxsize=1024)
def _sequences(shape: Shape, dim: int, bounds: Bounds) -> Runs:
    sizes = (shape[0], math.prod(shape[1:dim]), shape[dim], math.prod(shape[dim + 1 :]))
    return checked_runs(Runs(sizes, shape, (*shape[:dim], *shape[dim + 1 :]), bounds))


@lru_cache(maxsize=1024)
def _packed(shape: Shape, dim: int, segments: int) -> Runs:
    sizes = (1, math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]))
    pooled = (*shape[:dim], segments, *shape[dim + 1 :])
    return checked_runs(Runs(sizes, shape, pooled, "packed", segments))


@lru_cache(maxsize=1024)
def _planes(shape: Shape, last: bool, keepdims: bool) -> Runs:
    if not 3 <= len(shape) <= 5:
        raise BadValue(f"x needs batch, channels and 1 to 3 spatial axes, but has shape {shape}")
    spatial = resolution.checked_spatial(shape, len(shape) - 2, last)
    ones, cells = (1,) * len(spatial) * keepdims, math.prod(spatial)
    if last:
        return checked_runs(
            Runs((shape[0], 1, cells, shape[-1]), shape, (shape[0], *ones, shape[-1]))
        )
    return checked_runs(Runs((shape[0], shape[1], cells, 1), shape, (*shape[:2], *ones)))


def _padded(
    x: mx.array,
    lengths: Integers | None,
    dim: int,
    padding_side: PaddingSide,
    stream: StreamOrDevice,
) -> tuple[Runs, list[mx.array]]:
    shape = x.shape
    left = arguments.one_of("padding_side", padding_side, PADDING_SIDES) == "left"
    if lengths is None:
        return _sequences(shape, dim, "all"), [x]
    bounds = operands.positions("lengths", lengths, shape[dim], stream)
    if bounds.size != shape[0]:
        raise BadValue(
            f"lengths needs one entry for each of {shape[0]} sequences, but has {bounds.size}"
        )
    return _sequences(shape, dim, "trailing" if left else "leading"), [x, bounds]


def _per_token(
    name: str, given: mx.array, x: mx.array, dim: int, stream: Any, or_cells: bool = False
) -> mx.array:
    """As (batch, length). It may also come with axes of 1, to broadcast over x or its batch."""
    shape, spread = (x.shape[0], x.shape[dim]), [1] * (x.ndim - 1)
    if given.shape == shape:
        return given
    spread[dim - 1] = shape[1]
    if given.shape[1:] not in (shape[1:], tuple(spread)) or len(given) not in (1, shape[0]):
        raise BadValue(
            f"{name} must be {shape} for x {x.shape} with axis={dim}, "
            f"{'or have the shape of x, ' * or_cells}but has shape {given.shape}"
        )
    rows = mx.reshape(given, (len(given), shape[1]), stream=stream)
    return mx.broadcast_to(rows, shape, stream=stream)


def _end_tokens(runs: Runs, arrays: list[mx.array], last: bool, on: Placed) -> mx.array:
    x, given = arrays[0], arrays[-1]
    single = runs._replace(bounds="single", weights="unweighted", weight_dtype=mx.float32)
    places = _end_place(runs, given, last, on)
    (y,) = apply(Problem(TokenSum("sum"), single, x.dtype), [x, places], on.stream)
    if runs.weight_dtype == mx.bool_ or runs.weights != "mask":
        return y
    spoilt = nan_unless_valid(on, on.min(given, 1))
    return on.add(y, on.reshape(on.astype(spoilt, y.dtype), (-1, *[1] * (y.ndim - 1))))


def _ramp(runs: Runs, arrays: list[mx.array], on: Placed) -> mx.array:
    """Each token's weight, times 1, 2, 3, ... from the first token of its sequence."""
    given, places = arrays[-1], on.arange(runs.length)
    first, last = (on.expand_dims(_end_place(runs, given, end, on), 1) for end in (False, True))
    ramp = on.subtract(places, on.subtract(first, 1))
    if runs.weights != "mask":
        given = on.logical_and(on.greater_equal(places, first), on.less_equal(places, last))
    return on.multiply(on.astype(ramp, _sum_dtype(arrays[0])), given)


def _end_place(runs: Runs, given: mx.array, last: bool, on: Placed) -> mx.array:
    """Each sequence's first or last position, from a mask or lengths; out of range if empty."""
    length = runs.length
    if runs.weights == "mask":
        places = on.where(on.not_equal(given, 0), on.arange(length), -1 if last else length)
        return on.stop_gradient((on.max if last else on.min)(places, 1))
    count = on.full(runs.sizes[0], length) if runs.bounds == "all" else on.clip(given, 0, length)
    first = on.subtract(length, count) if runs.bounds == "trailing" else on.zeros_like(count)
    return on.where(count, on.add(first, on.subtract(count, 1)) if last else first, -1)
