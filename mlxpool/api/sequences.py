"""Pools over whole sequences, padded or packed, and over whole planes."""

import math
from functools import lru_cache
from typing import Any

import mlx.core as mx

from mlxpool.api import operands, resolution
from mlxpool.api.operands import Integers
from mlxpool.core import arguments, limits
from mlxpool.core.errors import BadType, BadValue
from mlxpool.core.problem import Problem
from mlxpool.core.runs import Bounds, Runs
from mlxpool.core.streams import Placed, StreamOrDevice, resolved
from mlxpool.core.windows import Shape
from mlxpool.ops.generalized_mean import GeneralizedMean
from mlxpool.ops.sequences import TokenExtreme, TokenSum
from mlxpool.ops.statistics import Moments
from mlxpool.runtime.dispatch import apply

MASKED_MODES = ("mean", "sum", "max", "mean_sqrt_len", "weighted_mean", "first", "last")
SEGMENT_MODES = ("mean", "sum", "max", "min")
PADDING_SIDES = ("right", "left")
SMALLEST_EPS = 1e-37  # GPUs flush smaller floats to zero


def masked_pool(
    x: mx.array,
    mask: mx.array | None = None,
    *,
    lengths: Integers | None = None,
    mode: str = "mean",
    axis: int = 1,
    padding_side: str = "right",
    stream: StreamOrDevice = None,
) -> mx.array:
    """One vector for each sequence of a padded batch: (B, T, C) gives (B, C).

    `mask` is (B, T), and zero on padding. Or `lengths` counts each sequence's tokens, with the
    padding on `padding_side`. `mode` is "mean", "sum", "max", "mean_sqrt_len", "weighted_mean",
    "first" or "last", as in sentence-transformers. Padding never reaches the result or the
    gradient, and a sequence with no tokens gives zeros.
    """
    stream = resolved(stream)
    operands.one_of("mode", mode, MASKED_MODES)
    if mask is not None and lengths is not None:
        raise BadValue("give mask or lengths, but not both")
    runs, arrays = _padded(x, lengths, axis, padding_side, stream)
    if mask is not None:
        arrays.append(_per_token("mask", mask, x, axis, stream))
        runs = runs._replace(weights="mask", weight_dtype=arrays[-1].dtype)
    if mode in ("first", "last") and x.size:
        arrays = [x, _end_token(runs, arrays[-1], mode == "last", Placed(stream))]
        runs = runs._replace(bounds="single", weights="unweighted", weight_dtype=mx.float32)
    op = (
        TokenExtreme(True)
        if mode == "max"
        else TokenSum("sum" if mode in ("first", "last") else mode)
    )
    return apply(Problem(op, runs, x.dtype), arrays, stream)[0]


def segment_pool(
    x: mx.array,
    offsets: Integers,
    mode: str = "mean",
    *,
    axis: int = 0,
    return_indices: bool = False,
    stream: StreamOrDevice = None,
) -> Any:
    """One row for each run `x[offsets[i]:offsets[i + 1]]`, as `torch.segment_reduce`.

    `mode` is "mean", "sum", "max" or "min". An empty segment gives zeros. With `return_indices`, a
    maximum or minimum comes with its position along `axis`, which is -1 for an empty segment.
    """
    stream = resolved(stream)
    operands.one_of("mode", mode, SEGMENT_MODES)
    indices, extreme = arguments.flag("return_indices", return_indices), mode in ("max", "min")
    if indices and not extreme:
        raise BadValue(f"return_indices needs mode 'max' or 'min', but mode is {mode!r}")
    shape = operands.floating("x", x).shape
    dim = _axis(axis, shape, batched=False)
    bounds = operands.positions("offsets", offsets, shape[dim], stream, rising=True)
    if not bounds.size:
        raise BadValue("offsets needs one more entry than there are segments, but is empty")
    op = TokenExtreme(mode == "max", True, indices) if extreme else TokenSum(mode)
    results = apply(Problem(op, _packed(shape, dim, bounds.size - 1), x.dtype), [x, bounds], stream)
    if indices and not x.size:
        return results[0], mx.full(results[0].shape, -1, mx.int32, stream=stream)
    return results if indices else results[0]


def stats_pool(
    x: mx.array,
    lengths: Integers | None = None,
    weights: mx.array | None = None,
    *,
    correction: float = 1,
    axis: int = 1,
    padding_side: str = "right",
    stream: StreamOrDevice = None,
) -> mx.array:
    """Each sequence's means, followed by its standard deviations: (B, T, C) gives (B, 2 * C).

    `weights` are not negative, and are (B, T) or have the shape of `x`; a mask will do. The
    variance is divided by n - `correction`, as in `torch.std`. With weights, n is their sum and
    `correction` is scaled by sum(w ** 2) / sum(w). Where that leaves nothing, the deviation is 0.
    """
    stream = resolved(stream)
    op = Moments(operands.number("correction", correction, 0))
    runs, arrays = _padded(x, lengths, axis, padding_side, stream)
    runs = runs._replace(pooled_shape=(x.shape[0], 2 * runs.sizes[1] * runs.channels))
    by_cell = weights is not None and operands.array("weights", weights).shape == x.shape
    if weights is not None and weights.dtype == mx.bool_ and not by_cell:
        arrays.append(_per_token("weights", weights, x, axis, stream))
        runs = runs._replace(weights="mask", weight_dtype=mx.bool_)
    elif weights is not None:
        given = weights if by_cell else _per_token("weights", weights, x, axis, stream)
        kept = by_cell and given.dtype in (x.dtype, mx.float32)
        dtype = given.dtype if kept else mx.float64 if x.dtype == mx.float64 else mx.float32
        arrays.append(given.astype(dtype, stream=stream))
        runs = runs._replace(
            weights="cell_weights" if by_cell else "token_weights", weight_dtype=dtype
        )
    return apply(Problem(op, runs, x.dtype), arrays, stream)[0]


def gem_pool(
    x: mx.array,
    p: float | mx.array = 3.0,
    eps: float = 1e-6,
    *,
    keepdims: bool = True,
    layout: str = "channels_last",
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


def _axis(axis: int, shape: Shape, batched: bool) -> int:
    if len(shape) <= batched:
        raise BadValue(
            f"x needs {'a batch axis and ' * batched}a token axis, but has shape {shape}"
        )
    dim = arguments.integer("axis", axis, -len(shape), len(shape) - 1) % len(shape)
    if batched and dim == 0:
        raise BadValue(
            f"axis is {axis}, but the first axis of x is the batch; move the batch there"
        )
    return dim


def _checked(runs: Runs) -> Runs:
    operands.within_limits("x has", runs.full_shape, runs.rows, *runs.sizes)
    operands.within_limits("the result has", runs.pooled_shape)
    return runs


@lru_cache(maxsize=1024)
def _sequences(shape: Shape, dim: int, bounds: Bounds) -> Runs:
    sizes = (shape[0], math.prod(shape[1:dim]), shape[dim], math.prod(shape[dim + 1 :]))
    return _checked(Runs(sizes, shape, (*shape[:dim], *shape[dim + 1 :]), bounds))


@lru_cache(maxsize=1024)
def _packed(shape: Shape, dim: int, segments: int) -> Runs:
    sizes = (1, math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]))
    pooled = (*shape[:dim], segments, *shape[dim + 1 :])
    return _checked(Runs(sizes, shape, pooled, "packed", segments))


@lru_cache(maxsize=1024)
def _planes(shape: Shape, last: bool, keepdims: bool) -> Runs:
    if not 3 <= len(shape) <= 5:
        raise BadValue(f"x needs batch, channels and 1 to 3 spatial axes, but has shape {shape}")
    spatial = resolution.checked_spatial(shape, len(shape) - 2, last)
    ones, cells = (1,) * len(spatial) * keepdims, math.prod(spatial)
    if last:
        return _checked(Runs((shape[0], 1, cells, shape[-1]), shape, (shape[0], *ones, shape[-1])))
    return _checked(Runs((shape[0], shape[1], cells, 1), shape, (*shape[:2], *ones)))


def _padded(
    x: mx.array, lengths: Integers | None, axis: int, padding_side: str, stream: StreamOrDevice
) -> tuple[Runs, list[mx.array]]:
    shape = operands.floating("x", x).shape
    dim = _axis(axis, shape, batched=True)
    left = operands.one_of("padding_side", padding_side, PADDING_SIDES) == "left"
    if lengths is None:
        return _sequences(shape, dim, "all"), [x]
    bounds = operands.positions("lengths", lengths, shape[dim], stream)
    if bounds.size != shape[0]:
        raise BadValue(
            f"lengths needs one entry for each of {shape[0]} sequences, but has {bounds.size}"
        )
    return _sequences(shape, dim, "trailing" if left else "leading"), [x, bounds]


def _per_token(name: str, given: mx.array, x: mx.array, axis: int, stream: Any) -> mx.array:
    """As (batch, length). It may also come with axes of 1, to broadcast over x."""
    shape, dim = (x.shape[0], x.shape[axis]), axis % x.ndim
    if operands.array(name, given).dtype == mx.complex64:
        raise BadType(f"{name} must be real, but is {given.dtype}")
    if given.shape == shape:
        return given
    if given.shape != tuple(size if i in (0, dim) else 1 for i, size in enumerate(x.shape)):
        raise BadValue(
            f"{name} must be {shape} for x {x.shape} with axis={axis}, but has shape {given.shape}"
        )
    return mx.reshape(given, shape, stream=stream)


def _end_token(runs: Runs, given: mx.array, last: bool, on: Placed) -> mx.array:
    """Each sequence's first or last position, from a mask or lengths; out of range if empty."""
    length = runs.length
    if runs.weights == "mask":
        places = on.where(on.not_equal(given, 0), on.arange(length), -1 if last else length)
        return on.stop_gradient((on.max if last else on.min)(places, 1))
    count = on.full(runs.sizes[0], length) if runs.bounds == "all" else on.clip(given, 0, length)
    first = on.subtract(length, count) if runs.bounds == "trailing" else on.zeros_like(count)
    return on.where(count, on.add(first, on.subtract(count, 1)) if last else first, -1)
