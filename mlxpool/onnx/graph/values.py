"""The three forms that a tensor takes while a graph runs.

- A NumPy array is known on the host: a constant, a shape, or arithmetic on those.
- An MLX array has its axes in ONNX's order.
- `ChannelsLast` wraps an MLX array whose channel axis has been moved to the end.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import mlx.core as mx
import numpy as np

from mlxpool.core.dtypes import to_numpy
from mlxpool.core.formula.terms import Term

from .dtypes import is_floating, to_mlx

T = TypeVar("T")


@dataclass(frozen=True)
class ChannelsLast:
    """A tensor that ONNX sees as (N, C, ...) and that is stored as (N, ..., C)."""

    stored: mx.array

    @property
    def ndim(self) -> int:
        return self.stored.ndim

    @property
    def dtype(self) -> mx.Dtype:
        return self.stored.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return onnx_shape(self.stored, channels_last=True)


@dataclass(frozen=True)
class TensorSequence:
    """ONNX's sequence type, which exporters use inside a graph for Python's lists."""

    items: tuple["Value", ...]


Value: TypeAlias = np.ndarray | mx.array | ChannelsLast

# An operand of an op written once for NumPy, MLX and kernels; see `library_of`.
Tensor: TypeAlias = Any

# Integers that older opsets give as an attribute and newer ones as an input.
Integers: TypeAlias = Sequence[int] | np.ndarray


def library_of(x: Tensor) -> Any:
    """`numpy` for a host tensor, `Term` while a kernel is being written, and else `mlx.core`."""
    return np if isinstance(x, np.ndarray | np.generic) else Term if type(x) is Term else mx


def integers(values: Integers) -> list[int]:
    """The values as a flat list of Python integers."""
    return [int(value) for value in np.ravel(values)]


def on_device(value: Tensor) -> Tensor:
    """A host tensor as an MLX array, and any other value as it is."""
    if not isinstance(value, np.ndarray):
        return value
    if 0 not in value.strides or not value.size:
        return to_mlx(value)
    # Copy only the distinct cells of a filled or expanded tensor.
    distinct = value[tuple(slice(None) if stride else slice(1) for stride in value.strides)]
    return mx.broadcast_to(to_mlx(distinct), value.shape)


def on_host(value: Tensor) -> Tensor:
    """A device tensor as a NumPy array, which waits for it, and any other value as it is."""
    if not isinstance(value, mx.array | ChannelsLast):
        return value
    try:
        return to_numpy(in_onnx_order(value))
    except ValueError as error:
        raise ValueError(
            "a size or a branch depends on tensor data, which mx.compile and mx.vmap cannot trace: "
            "call the model without them, or cut it before this node with load(outputs=...)"
        ) from error


def stored_arrays(values: Iterable[Value]) -> list[mx.array]:
    """The MLX arrays that hold those values that are on the device."""
    stored = (x.stored if isinstance(x, ChannelsLast) else x for x in values)
    return [x for x in stored if isinstance(x, mx.array)]


def in_onnx_order(value: Value) -> Tensor:
    """The tensor with its axes as ONNX has them. This is a view, not a copy."""
    return mx.moveaxis(value.stored, -1, 1) if isinstance(value, ChannelsLast) else value


def in_channels_last(value: Value, ndim: int) -> mx.array:
    """The tensor as it broadcasts against a channels-last tensor of `ndim` axes."""
    if isinstance(value, ChannelsLast) and value.ndim == ndim:
        return value.stored
    x = in_onnx_order(value)
    if x.ndim == 0:
        return x
    return mx.moveaxis(x.reshape((1,) * (ndim - x.ndim) + x.shape), 1, -1)


def onnx_shape(x: Tensor, channels_last: bool) -> tuple[int, ...]:
    """The shape that ONNX sees for a stored tensor."""
    return (x.shape[0], x.shape[-1], *x.shape[1:-1]) if channels_last else tuple(x.shape)


def in_stored_order(per_axis: Sequence[T], channels_last: bool) -> list[T]:
    """Reorder one item per ONNX axis to match a stored tensor."""
    return [per_axis[0], *per_axis[2:], per_axis[1]] if channels_last else list(per_axis)


def stored_axis(axis: int, ndim: int, channels_last: bool = False) -> int:
    """Where an ONNX axis, which may be negative, lies in a stored tensor."""
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of range for a tensor of {ndim} axes")
    return in_stored_order(range(ndim), channels_last).index(axis % ndim)


def stored_axes(axes: Iterable[int], ndim: int, channels_last: bool = False) -> tuple[int, ...]:
    """`stored_axis` for each of several axes."""
    return tuple(stored_axis(int(axis), ndim, channels_last) for axis in axes)


def along(vector: Tensor, axis: int, ndim: int) -> Tensor:
    """Shape a vector so that it broadcasts along one axis of a tensor of `ndim` axes."""
    return vector.reshape([vector.size if index == axis else 1 for index in range(ndim)])


def pieces(x: Tensor, length: int, axis: int = 0) -> list[Tensor]:
    """Runs of `length` cells along an axis, of which the last may be shorter.

    Not `mx.split`: mx.compile raises IndexError when it merges two that split equal tensors.
    """
    leading, starts = (slice(None),) * (axis % x.ndim), range(0, x.shape[axis] or 1, length)
    return [x[(*leading, slice(start, start + length))] for start in starts]


def equal_parts(x: Tensor, count: int, axis: int = 0) -> list[Tensor]:
    if not x.shape[axis] or x.shape[axis] % count:
        raise ValueError(f"an axis of size {x.shape[axis]} does not divide into {count} parts")
    return pieces(x, x.shape[axis] // count, axis)


def cast_floats(value: Value, dtype: mx.Dtype) -> Value:
    """A floating-point value on the device in another such type, and any other value as it is."""
    if isinstance(value, np.ndarray) or value.dtype == dtype:
        return value
    if not (is_floating(value.dtype) and is_floating(dtype)):
        return value
    return (
        ChannelsLast(value.stored.astype(dtype))
        if isinstance(value, ChannelsLast)
        else value.astype(dtype)
    )


def widened(x: Tensor) -> Tensor:
    """16-bit floats as float32, for a sum or a square."""
    return x.astype(library_of(x).float32) if is_floating(x.dtype) and x.itemsize < 4 else x
