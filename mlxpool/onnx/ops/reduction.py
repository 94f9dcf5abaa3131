"""Reductions."""

import math
from collections.abc import Callable

import mlx.core as mx

from ..converter import builtin
from ..dtypes import is_floating
from ..values import Integers, Tensor, integers, library_of, stored_axes, stored_axis


def _reduction(op_type: str) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Register `reduce(x, axes)`, which keeps the axes, with ONNX's ways of naming them."""

    def add(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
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
            if not named and noop_with_empty_axes:
                return x
            axes = stored_axes(named or range(x.ndim), x.ndim)
            y = reduce(x, stored_axes(axes, x.ndim, channels_last)).astype(x.dtype)
            return y if keepdims else _drop_axes(y, axes, channels_last)

        return reduce

    return add


@_reduction("ReduceSum")
def reduce_sum(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if is_floating(x.dtype) and x.itemsize < 4:
        x = x.astype(library_of(x).float32)
    return x.sum(axis=axes, keepdims=True)


@_reduction("ReduceMean")
def reduce_mean(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return reduce_sum(x, axes) / math.prod(x.shape[axis] for axis in axes)


@_reduction("ReduceMax")
def reduce_max(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if all(x.shape[axis] for axis in axes):
        return x.max(axis=axes, keepdims=True)
    # The maximum of nothing is the lowest value of the type.
    library = library_of(x)
    if is_floating(x.dtype):
        lowest = -math.inf
    else:
        lowest = False if x.dtype == library.bool_ else library.iinfo(x.dtype).min
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return library.full(shape, lowest, x.dtype)


@builtin("ArgMax", layout="first_input")
def arg_max(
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
    indices = mx.argmax(mx.stop_gradient(x), axis=stored, keepdims=True).astype(mx.int64)
    if select_last_index:
        indices = x.shape[stored] - 1 - indices
    return indices if keepdims else _drop_axes(indices, (axis,), channels_last)


def _drop_axes(y: Tensor, onnx_axes: tuple[int, ...], channels_last: bool) -> Tensor:
    return (mx.moveaxis(y, -1, 1) if channels_last else y).squeeze(onnx_axes)
