"""Ops that change a tensor's shape and not its contents."""

import math
from collections.abc import Sequence

import numpy as np

from ..converter import builtin
from ..values import Integers, Tensor, integers, library_of, stored_axes


@builtin("Reshape", folds=True, host_inputs=["shape"])
def reshape(x: Tensor, shape: np.ndarray, *, allowzero: int = 0) -> Tensor:
    sizes = integers(shape)
    if not allowzero:
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return x.reshape(sizes)


@builtin("Flatten", folds=True)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if abs(axis) > x.ndim:
        raise ValueError(f"axis {axis} is out of range for a tensor of {x.ndim} axes")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@builtin("Squeeze", folds=True, host_inputs=["axes"])
def squeeze(x: Tensor, axes: Integers | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(stored_axes(integers(axes), x.ndim))


@builtin("Unsqueeze", folds=True, host_inputs=["axes"])
def unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    axes = integers(axes)
    return library_of(x).expand_dims(x, stored_axes(axes, x.ndim + len(axes)))


@builtin("Transpose", folds=True)
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.T if perm is None else x.transpose(perm)


@builtin("Expand", folds=True, host_inputs=["shape"])
def expand(x: Tensor, shape: np.ndarray) -> Tensor:
    return library_of(x).broadcast_to(x, np.broadcast_shapes(x.shape, integers(shape)))
