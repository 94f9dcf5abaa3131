"""Reductions and running sums."""

import math
from collections.abc import Callable
from functools import partial

import mlx.core as mx
import numpy as np

from mlxpool.api import functional
from mlxpool.core.arguments import layout_name

from ...graph.axes import stored_axes, stored_axis
from ...graph.converter import builtin
from ...graph.dtypes import is_floating
from ...graph.values import Integers, Tensor, integers, library_of, widened
from ..windows import MAX_SPATIAL_AXES

Axes = tuple[int, ...]


def _reduction(
    reduce: Callable[[Tensor, Axes], Tensor],
    pool: Callable[..., mx.array] | None,
    x: Tensor,
    axes: Integers | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
    channels_last: bool,
) -> Tensor:
    """`reduce` keeps the axes. Over an image's spatial axes, the global `pool` takes its place."""
    named = [] if axes is None else integers(axes)
    axes = stored_axes(named if named or noop_with_empty_axes else range(x.ndim), x.ndim)
    stored = stored_axes(axes, x.ndim, channels_last)
    layout = _pooling_layout(x, stored, channels_last)
    y = pool(x, layout=layout) if pool and layout else reduce(x, stored).astype(x.dtype)
    return y if keepdims or not axes else _drop_axes(y, axes, channels_last)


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


def _sum(x: Tensor, axes: Axes) -> Tensor:
    return widened(x).sum(axis=axes, keepdims=True)


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    library = library_of(x)
    peak = _extreme(x, axes, "max")
    peak = library.where(library.isfinite(peak), peak, 0)
    return peak + library.log(_sum(library.exp(widened(x) - peak), axes))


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


REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "ReduceSum": _sum,
    "ReduceMean": lambda x, axes: _sum(x, axes) / math.prod(x.shape[axis] for axis in axes),
    "ReduceProd": lambda x, axes: widened(x).prod(axis=axes, keepdims=True),
    "ReduceSumSquare": lambda x, axes: _sum(library_of(x).square(widened(x)), axes),
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": lambda x, axes: library_of(x).sqrt(REDUCTIONS["ReduceSumSquare"](x, axes)),
    "ReduceLogSum": lambda x, axes: library_of(x).log(_sum(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": partial(_extreme, which="max"),
    "ReduceMin": partial(_extreme, which="min"),
}
GLOBAL_POOLS = {"ReduceMean": functional.global_avg_pool, "ReduceMax": functional.global_max_pool}
for _name, _reduce in REDUCTIONS.items():
    _op = partial(_reduction, _reduce, GLOBAL_POOLS.get(_name))
    builtin(_name, layout="first_input", folds=True, host_inputs=["axes"])(_op)


def _arg_extreme(
    find: Callable[..., mx.array],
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


builtin("ArgMax", layout="first_input")(partial(_arg_extreme, mx.argmax))
builtin("ArgMin", layout="first_input")(partial(_arg_extreme, mx.argmin))


@builtin("CumSum", layout="first_input", host_inputs=["axis"])
def cumulative_sum(
    x: mx.array, axis: np.ndarray, *, exclusive: int = 0, reverse: int = 0, channels_last: bool
) -> mx.array:
    stored = stored_axis(axis.item(), x.ndim, channels_last)
    sums = mx.cumsum(widened(x), stored, reverse=bool(reverse), inclusive=not exclusive)
    return sums.astype(x.dtype)


def _drop_axes(y: Tensor, onnx_axes: Axes, channels_last: bool) -> Tensor:
    return (mx.moveaxis(y, -1, 1) if channels_last else y).squeeze(onnx_axes)
