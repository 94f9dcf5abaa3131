"""Ops that change a tensor's shape and not its contents."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ...graph.axes import in_stored_order, stored_axes, stored_axis
from ...graph.converter import builtin
from ...graph.values import (
    ChannelsLast,
    Integers,
    Tensor,
    Value,
    in_onnx_order,
    integers,
    library_of,
)


@builtin("Reshape", layout="own", folds=True, host_inputs=["shape"])
def reshape(x: Value, shape: Integers, *, allowzero: int = 0) -> Value:
    return _reshaped(x, reshaped_sizes(x.shape, shape, allowzero))


def _reshaped(x: Value, sizes: tuple[int, ...]) -> Value:
    if isinstance(x, ChannelsLast) and len(sizes) > 2 and sizes[:2] == x.shape[:2]:
        return ChannelsLast(x.stored.reshape(in_stored_order(sizes, channels_last=True)))
    x = in_onnx_order(x)
    if (
        isinstance(x, mx.array)
        and x.ndim == 5
        and (x.shape[0], *x.shape[3:]) == (*sizes[:1], *sizes[2:])
        and sizes[1] == x.shape[1] * x.shape[2]
    ):
        # The end of a channel shuffle, which has to copy, and may as well copy to channels-last.
        return ChannelsLast(mx.flatten(x.transpose(0, 3, 4, 1, 2), 3))
    return x.reshape(sizes)


def reshaped_sizes(old: Sequence[int], shape: Integers, allowzero: int = 0) -> tuple[int, ...]:
    """A Reshape's target with its 0 and -1 resolved, as far as they can be."""
    sizes = [size if size or allowzero else old[axis] for axis, size in enumerate(integers(shape))]
    if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0 and math.prod(old) % known == 0:
        sizes[sizes.index(-1)] = math.prod(old) // known
    return tuple(sizes)


@builtin("Flatten", folds=True)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if abs(axis) > x.ndim:
        raise ValueError(f"axis {axis} is out of range for a tensor of {x.ndim} axes")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@builtin("Squeeze", layout="own", folds=True, host_inputs=["axes"])
def squeeze(x: Value, axes: Integers | None = None) -> Value:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = stored_axes(ones if axes is None else integers(axes), x.ndim)
    if not set(dropped) <= set(ones):
        raise ValueError(f"the axes {list(dropped)} do not all have size 1")
    return _reshaped(x, tuple(size for axis, size in enumerate(x.shape) if axis not in dropped))


@builtin("Unsqueeze", layout="own", folds=True, host_inputs=["axes"])
def unsqueeze(x: Value, axes: Integers) -> Value:
    ndim, sizes = x.ndim + len(integers(axes)), iter(x.shape)
    added = set(stored_axes(integers(axes), ndim))
    if len(added) < ndim - x.ndim:
        raise ValueError(f"axes={integers(axes)} names an axis twice")
    return _reshaped(x, tuple(1 if axis in added else next(sizes) for axis in range(ndim)))


@builtin("Transpose", layout="own", folds=True)
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    """To and from channels-last order, only the label changes."""
    order = stored_axes(
        reversed(range(x.ndim)) if perm is None else perm, x.ndim, isinstance(x, ChannelsLast)
    )
    stored = x.stored if isinstance(x, ChannelsLast) else x
    unmoved = list(range(x.ndim))
    if isinstance(stored, mx.array) and x.ndim > 2 and in_stored_order(order, True) == unmoved:
        return ChannelsLast(stored)
    return stored if list(order) == unmoved else stored.transpose(order)


@builtin("Expand", folds=True, host_inputs=["shape"])
def expand(x: Tensor, shape: np.ndarray) -> Tensor:
    return library_of(x).broadcast_to(x, np.broadcast_shapes(x.shape, integers(shape)))


@builtin("DepthToSpace", layout="channels_last", choices={"mode": ["DCR", "CRD"]})
def depth_to_space(x: mx.array, *, blocksize: int, mode: str = "DCR") -> mx.array:
    if x.ndim != 4 or blocksize < 1 or x.shape[-1] % blocksize**2:
        raise ValueError(f"blocksize={blocksize} needs images whose channels divide by its square")
    batch, height, width, _ = x.shape
    if mode == "DCR":
        blocks = mx.unflatten(x, -1, (blocksize, blocksize, -1))
    else:
        blocks = mx.moveaxis(mx.unflatten(x, -1, (-1, blocksize, blocksize)), 3, -1)
    return blocks.swapaxes(2, 3).reshape(batch, height * blocksize, width * blocksize, -1)


@builtin("SpaceToDepth", layout="channels_last", choices={"mode": ["DCR", "CRD"]})
def space_to_depth(x: mx.array, *, blocksize: int, mode: str = "DCR") -> mx.array:
    if x.ndim != 4 or blocksize < 1 or any(size % blocksize for size in x.shape[1:3]):
        raise ValueError(f"blocksize={blocksize} needs images whose height and width divide by it")
    blocks = mx.unflatten(mx.unflatten(x, 2, (-1, blocksize)), 1, (-1, blocksize)).swapaxes(2, 3)
    return mx.flatten(blocks if mode == "DCR" else mx.moveaxis(blocks, -1, 3), 3)


@builtin("Rebatch", internal=True, folds=True)
def rebatch(x: Tensor, *, axis: int, outer: int, old: int, new: int) -> Tensor:
    """An axis of (outer, old, ...) cells as one of (outer, new, ...), from its first sample."""
    before, after, inner = x.shape[:axis], x.shape[axis + 1 :], x.shape[axis] // (outer * old)
    samples = x.reshape(math.prod(before) * outer, old, inner * math.prod(after))
    repeated = library_of(x).broadcast_to(samples[:, :1], (len(samples), new, samples.shape[2]))
    return repeated.reshape(*before, outer * new * inner, *after)


@builtin("Align", internal=True, layout="own")
def align(x: Value, other: Value, *, axis: int) -> Value:
    """`x` with axes of size 1 added, so that its first axis meets `axis` of `other`."""
    spare = other.ndim - stored_axis(axis, other.ndim) - x.ndim
    return in_onnx_order(x).reshape((*x.shape, *(1,) * spare))
