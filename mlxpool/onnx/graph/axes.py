"""Where ONNX's axes lie in a stored tensor, and cutting along one."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from .values import Tensor

T = TypeVar("T")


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
