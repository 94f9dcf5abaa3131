"""Reductions and running sums."""

import math
from collections.abc import Callable
from functools import partial

import mlx.core as mx
import numpy as np

from mlxpool.api import functional
from mlxpool.core.arguments import layout_name

from ...graph.converter import builtin
from ...graph.dtypes import is_floating
from ...graph.values import (
    Integers,
    Tensor,
    integers,
    library_of,
    stored_axes,
    stored_axis,
    widened,
)
from ..windows import MAX_SPATIAL_AXES

Axes = tuple[int, ...]
Reduce = Callable[[Tensor, Axes], Tensor]


def _reduction(
    op_type: str, pool: Callable[..., mx.array] | None = None
) -> Callable[[Reduce], Reduce]:
    """Register `reduce(x, axes)`, which keeps the axes, with ONNX's ways of naming them.

    Over an image's spatial axes it is the global pool `pool`.
    """

    def add(reduce: Reduce) -> Reduce:
        @builtin(op_type, layout="first_input", folds=True, host_inputs=["axes"])
        def op(
            x: Tensor,
            axes: Integers | None = None,
            *,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
            channels_last: bool,
        ) -> Tensor:
            named = [] if axes is None else integers(axes)
            axes = stored_axes(named if named or noop_with_empty_axes else range(x.ndim), x.ndim)
            stored = stored_axes(axes, x.ndim, channels_last)
            layout = _pooling_layout(x, stored, channels_last)
            y = pool(x, layout=layout) if pool and layout else reduce(x, stored).astype(x.dtype)
            return y if keepdims or not axes else _drop_axes(y, axes, channels_last)

        return reduce

    return add


def _pooling_layout(x: Tensor, axes: Axes, channels_last: bool) -> str | None:
    """The layout in which `axes` are the spatial axes of `x`, if it is a batch of feature maps."""
    # With three axes and no convolution before it, this is a sequence of feature vectors.
    least_rank = 1 if channels_last else 2
    can_pool = isinstance(x, mx.array) and x.size and is_floating(x.dtype)
    if can_pool and least_rank <= x.ndim - 2 <= MAX_SPATIAL_AXES:
        for last in (True, False):
            if sorted(axes) == list(range(2 - last, x.ndim - last)):
                return layout_name(last)
    return None


@_reduction("ReduceSum")
def reduce_sum(x: Tensor, axes: Axes) -> Tensor:
    return widened(x).sum(axis=axes, keepdims=True)


@_reduction("ReduceMean", functional.global_avg_pool)
def reduce_mean(x: Tensor, axes: Axes) -> Tensor:
    return reduce_sum(x, axes) / math.prod(x.shape[axis] for axis in axes)


@_reduction("ReduceProd")
def reduce_product(x: Tensor, axes: Axes) -> Tensor:
    return widened(x).prod(axis=axes, keepdims=True)


@_reduction("ReduceSumSquare")
def reduce_sum_square(x: Tensor, axes: Axes) -> Tensor:
    return reduce_sum(library_of(x).square(widened(x)), axes)


@_reduction("ReduceL1")
def reduce_l1(x: Tensor, axes: Axes) -> Tensor:
    return reduce_sum(abs(x), axes)


@_reduction("ReduceL2")
def reduce_l2(x: Tensor, axes: Axes) -> Tensor:
    return library_of(x).sqrt(reduce_sum_square(x, axes))


@_reduction("ReduceLogSum")
def reduce_log_sum(x: Tensor, axes: Axes) -> Tensor:
    return library_of(x).log(reduce_sum(x, axes))


@_reduction("ReduceLogSumExp")
def reduce_log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    library = library_of(x)
    peak = _extreme(x, axes, "max")
    peak = library.where(library.isfinite(peak), peak, 0)
    return peak + reduce_log_sum(library.exp(widened(x) - peak), axes)


def _extreme(x: Tensor, axes: Axes, which: str) -> Tensor:
    if all(x.shape[axis] for axis in axes):
        return getattr(x, which)(axis=axes, keepdims=True)
    # The maximum of nothing is the lowest value of the type, and the minimum the highest.
    library = library_of(x)
    if is_floating(x.dtype):
        lowest, highest = -math.inf, math.inf
    elif x.dtype == library.bool_:
        lowest, highest = False, True
    else:
        lowest, highest = library.iinfo(x.dtype).min, library.iinfo(x.dtype).max
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return library.full(shape, lowest if which == "max" else highest, x.dtype)


_reduction("ReduceMax", functional.global_max_pool)(partial(_extreme, which="max"))
_reduction("ReduceMin")(partial(_extreme, which="min"))


def _arg_extreme(op_type: str, find: Callable[..., mx.array]) -> None:
    @builtin(op_type, layout="first_input")
    def op(
        x: mx.array,
        *,
        axis: int = 0,
        keepdims: int = 1,
        select_last_index: int = 0,
        channels_last: bool,
    ) -> mx.array:
        stored = stored_axis(axis, x.ndim, channels_last)
        if select_last_index:
            x = x[(*(slice(None),) * stored, slice(None, None, -1))]
        indices = find(mx.stop_gradient(x), axis=stored, keepdims=True).astype(mx.int64)
        if select_last_index:
            indices = x.shape[stored] - 1 - indices
        return indices if keepdims else _drop_axes(indices, (axis,), channels_last)


_arg_extreme("ArgMax", mx.argmax)
_arg_extreme("ArgMin", mx.argmin)


@builtin("CumSum", layout="first_input", host_inputs=["axis"])
def cumulative_sum(
    x: mx.array, axis: np.ndarray, *, exclusive: int = 0, reverse: int = 0, channels_last: bool
) -> mx.array:
    stored = stored_axis(axis.item(), x.ndim, channels_last)
    sums = mx.cumsum(widened(x), stored, reverse=bool(reverse), inclusive=not exclusive)
    return sums.astype(x.dtype)


def _drop_axes(y: Tensor, onnx_axes: Axes, channels_last: bool) -> Tensor:
    return (mx.moveaxis(y, -1, 1) if channels_last else y).squeeze(onnx_axes)
