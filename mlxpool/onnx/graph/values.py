"""The three forms that a tensor takes while a graph runs.

- A NumPy array is known on the host: a constant, a shape, or arithmetic on those.
- An MLX array has its axes in ONNX's order.
- `ChannelsLast` wraps an MLX array whose channel axis has been moved to the end.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np

from mlxpool.core.dtypes import to_numpy
from mlxpool.core.formula.terms import Term

from .dtypes import is_floating, to_mlx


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
