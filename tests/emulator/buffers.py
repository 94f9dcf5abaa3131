"""Convert between MLX arrays and the bytes that Metal would bind."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

# The widest load. Metal's allocations are aligned to at least this.
ALIGNMENT = 16


class Buffer(NamedTuple):
    contents: bytes
    # How far past an aligned address the contents start.
    padding: int = 0
    # Where in the contents the kernel's pointer points: not 0 if a stride is negative.
    origin: int = 0
    is_output: bool = False


class _PyBuffer(ctypes.Structure):
    """CPython's `Py_buffer`. NumPy would show an array's address too, but not for bfloat16."""

    _fields_ = (
        ("buf", ctypes.c_void_p),
        ("obj", ctypes.c_void_p),
        ("len", ctypes.c_ssize_t),
        ("itemsize", ctypes.c_ssize_t),
        ("readonly", ctypes.c_int),
        ("ndim", ctypes.c_int),
        ("format", ctypes.c_char_p),
        ("shape", ctypes.POINTER(ctypes.c_ssize_t)),
        ("strides", ctypes.POINTER(ctypes.c_ssize_t)),
        ("suboffsets", ctypes.c_void_p),
        ("internal", ctypes.c_void_p),
    )


@contextlib.contextmanager
def _memory_of(array: mx.array) -> Iterator[tuple[int, list[int]]]:
    """Evaluate `array` and yield its address and its strides in elements."""
    # An error raised inside the buffer protocol would abort the interpreter.
    mx.eval(array)
    view, with_strides = _PyBuffer(), 0x18
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(array), ctypes.byref(view), with_strides)
    try:
        yield view.buf or 0, [view.strides[axis] // array.itemsize for axis in range(array.ndim)]
    finally:
        ctypes.pythonapi.PyBuffer_Release(ctypes.byref(view))


@functools.cache
def _allocator_offset() -> int:
    """MLX's CPU allocator puts a header ahead of each buffer; Metal's does not."""
    with _memory_of(mx.array([0] * ALIGNMENT)) as (address, _):
        return address % ALIGNMENT


def bind_input(name: str, array: mx.array, ensure_row_contiguous: bool) -> dict[str, Buffer]:
    """Return the buffers that a kernel may ask for with this input, by parameter name."""
    row_strides = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
    with _memory_of(array) as (address, strides):
        data = _span(array, address, strides) if array.size else Buffer(b"")
    axes = zip(array.shape, strides, row_strides, strict=True)
    is_row_contiguous = all(size == 1 or stride == row for size, stride, row in axes)
    if ensure_row_contiguous and array.size and not is_row_contiguous:
        byte_strides = [stride * array.itemsize for stride in strides]
        view = np.ndarray(
            array.shape, f"u{array.itemsize}", data.contents, data.origin, byte_strides
        )
        data, strides = Buffer(view.tobytes()), row_strides
    return {
        name: data,
        f"{name}_shape": Buffer(np.array(array.shape, np.int32).tobytes()),
        f"{name}_strides": Buffer(np.array(strides, np.int64).tobytes()),
        f"{name}_ndim": Buffer(np.int32(array.ndim).tobytes()),
    }


def _span(array: mx.array, address: int, strides: list[int]) -> Buffer:
    """Copy the memory from a view's lowest element to its highest, keeping its alignment."""
    axes = zip(array.shape, strides, strict=True)
    reaches = [(size - 1) * stride * array.itemsize for size, stride in axes]
    below = -sum(reach for reach in reaches if reach < 0)
    above = sum(reach for reach in reaches if reach > 0) + array.itemsize
    start = address - below
    padding = (start - _allocator_offset()) % ALIGNMENT
    return Buffer(ctypes.string_at(start, below + above), padding, origin=below)


def bind_output(size: int, dtype: mx.Dtype, init_value: float | None, poison: int) -> Buffer:
    if init_value is None:
        element = bytes([poison]) * dtype.size
    else:
        # MLX passes the value as a float.
        value = mx.array(float(init_value)).astype(dtype)
        with _memory_of(value) as (address, _):
            element = ctypes.string_at(address, dtype.size)
    return Buffer(element * size, is_output=True)


def to_array(contents: bytes, shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    if not contents:
        return mx.zeros(shape, dtype)
    return mx.array(np.frombuffer(contents, f"u{dtype.size}")).view(dtype).reshape(shape)
