"""cuDNN 9's pooling through ctypes, as a peer. PyTorch loads the library but pools without it."""

import ctypes
import math
from collections.abc import Callable, Sequence
from ctypes import byref, c_float, c_int, c_void_p
from functools import cache

from mlxpool.core.windows.axes import UNIT_AXIS, Adaptive
from mlxpool.tools.bench.mlx_nn import Unsupported, kind_of
from mlxpool.tools.bench.rows import Row
from mlxpool.tools.cases.values import LAST, parts

_DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 9}
_MODES = {"max": 0, "avg": 1}  # the average that counts padding
_PROPAGATE_NAN = 1


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libcudnn.so.9")  # a bare name finds the copy that is already loaded
    library.cudnnGetErrorString.restype = ctypes.c_char_p
    return library


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise RuntimeError(f"{function}: {_library().cudnnGetErrorString(status).decode()}")


def _create(what: str) -> c_void_p:
    created = c_void_p()
    _call(f"cudnnCreate{what}", byref(created))
    return created


@cache
def _handle() -> c_void_p:
    """Works on CUDA's default stream, as PyTorch does."""
    return _create("")


def _integers(values: Sequence[int]) -> ctypes.Array[c_int]:
    return (c_int * len(values))(*values)


def _tensor(row: Row, spatial: Sequence[int]) -> c_void_p:
    batch, channels, _ = parts(row.layout, row.shape)
    plane = math.prod(spatial)
    cell, channel = (channels, 1) if row.layout == LAST else (1, plane)
    steps = [cell * math.prod(spatial[axis + 1 :]) for axis in range(len(spatial))]
    sizes, strides = [batch, channels, *spatial], [channels * plane, channel, *steps]
    tensor = _create("TensorDescriptor")
    layout = (len(sizes), _integers(sizes), _integers(strides))
    _call("cudnnSetTensorNdDescriptor", tensor, _DATA_TYPES[row.dtype_name], *layout)
    return tensor


def cudnn_pool(row: Row) -> Callable[[int, int], None]:
    """A function that pools from one device address to another."""
    windows = row.problem.windows
    if any(isinstance(axis, Adaptive) and axis.size % axis.out for axis in windows.axes):
        raise Unsupported("it has no adaptive pooling")
    axes = windows.axes if len(windows.axes) > 1 else (UNIT_AXIS, *windows.axes)
    pooling = _create("PoolingDescriptor")
    _call(
        "cudnnSetPoolingNdDescriptor",
        pooling,
        _MODES[kind_of(row)],
        _PROPAGATE_NAN,
        len(axes),
        _integers([axis.taps for axis in axes]),
        _integers([getattr(axis, "before", 0) for axis in axes]),
        _integers([axis.taps if isinstance(axis, Adaptive) else axis.stride for axis in axes]),
    )
    full = _tensor(row, [axis.size for axis in axes])
    pooled = _tensor(row, [axis.out for axis in axes])
    handle, one, zero = _handle(), c_float(1), c_float(0)

    def pool(source: int, target: int) -> None:
        reading = (byref(one), full, c_void_p(source))
        writing = (byref(zero), pooled, c_void_p(target))
        _call("cudnnPoolingForward", handle, pooling, *reading, *writing)

    return pool
