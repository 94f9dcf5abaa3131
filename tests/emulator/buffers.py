"""Lay arrays out as Metal would bind them."""

import ctypes
import math
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from .node import Memory

# The widest load. Metal's allocations are aligned to at least this.
ALIGNMENT = 16


class Operand(NamedTuple):
    """What is known of an input or an output before it is evaluated."""

    name: str
    shape: tuple[int, ...]
    dtype: mx.Dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row_strides(self) -> list[int]:
        return [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]


class Buffer(NamedTuple):
    contents: bytes
    # How far past an aligned address the contents start.
    padding: int = 0
    # Where in the contents the kernel's pointer points: not 0 if a stride is negative.
    origin: int = 0
    is_output: bool = False
    # Bytes after the contents that read as zero and take no memory.
    zeros: int = 0


def bind_input(operand: Operand, memory: Memory, ensure_row_contiguous: bool) -> dict[str, Buffer]:
    """Return the buffers that a kernel may ask for with this input, by parameter name."""
    name, shape, dtype = operand
    strides = memory.strides[: len(shape)]
    data = _span(operand, memory, strides) if operand.size else Buffer(b"")
    axes = zip(shape, strides, operand.row_strides, strict=True)
    is_row_contiguous = all(size == 1 or stride == row for size, stride, row in axes)
    if ensure_row_contiguous and operand.size and not is_row_contiguous:
        byte_strides = [stride * dtype.size for stride in strides]
        view = np.ndarray(shape, f"u{dtype.size}", data.contents, data.origin, byte_strides)
        data, strides = Buffer(view.tobytes()), operand.row_strides
    return {name: data, **layout_buffers(operand, strides)}


def layout_buffers(operand: Operand, strides: list[int]) -> dict[str, Buffer]:
    name, shape, _ = operand
    return {
        f"{name}_shape": Buffer(np.array(shape, np.int32).tobytes()),
        f"{name}_strides": Buffer(np.array(strides, np.int64).tobytes()),
        f"{name}_ndim": Buffer(np.int32(len(shape)).tobytes()),
    }


def _span(operand: Operand, memory: Memory, strides: list[int]) -> Buffer:
    """Copy the memory from a view's lowest element to its highest, keeping its alignment."""
    axes = zip(operand.shape, strides, strict=True)
    reaches = [(size - 1) * stride * operand.dtype.size for size, stride in axes]
    below = -sum(reach for reach in reaches if reach < 0)
    above = sum(reach for reach in reaches if reach > 0) + operand.dtype.size
    # A view may hang over the end of its allocation, where a read is out of bounds.
    above = min(above, memory.allocated - memory.offset)
    contents = ctypes.string_at(memory.address - below, below + above)
    return Buffer(contents, padding=(memory.offset - below) % ALIGNMENT, origin=below)


def bind_output(operand: Operand, init_value: float | None, poison: int) -> Buffer:
    element = (
        bytes([poison]) * operand.dtype.size
        if init_value is None
        else _element(init_value, operand.dtype)
    )
    return Buffer(element * operand.size, is_output=True)


def _element(value: float, dtype: mx.Dtype) -> bytes:
    """`value` as MLX stores it, having passed it as a float. Making an array evaluates nothing."""
    return bytes(memoryview(mx.array([float(np.float32(value))], dtype)))
