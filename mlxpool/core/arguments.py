"""Turns the caller's arguments into plain hashable values, or says what is wrong with them."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, Literal, get_args

import mlx.core as mx
import numpy as np

from mlxpool.core import limits
from mlxpool.core.errors import BadType, BadValue

Size = int | Sequence[int]
Ratio = float | Sequence[float]
NamedPadding = Literal["valid", "same", "same_lower"]
Padding = int | NamedPadding | Sequence[int | Sequence[int]]
OutputSize = int | Sequence[int | None] | None
AxisPadding = str | tuple[int, int]
PadMode = Literal["reflect", "replicate", "constant"]
Ties = Literal["first", "split"]
_Last = Literal["channels_last", "NLC", "NWC", "NHWC", "NDHWC"]
Layout = Literal[_Last, "channels_first", "NCL", "NCW", "NCHW", "NCDHW"]
Indexed = tuple[mx.array, mx.array]  # a result, and its indices

_PADDING_MODES, _PAD_MODES, _TIES = map(get_args, (NamedPadding, PadMode, Ties))
_CHANNELS_LAST = {name.lower(): name in get_args(_Last) for name in get_args(Layout)}


def _is_sequence(value: object) -> bool:
    return isinstance(value, (tuple, list, range)) or getattr(value, "ndim", 0) > 0


def _as_int(name: str, value: Any) -> int:
    """NumPy's integers, and scalar arrays of any library, count as in PyTorch."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, bool) or not hasattr(type(number), "__index__") or _is_sequence(number):
        raise BadType(f"{name} takes integers, but got {value!r}")
    return operator.index(number)


def integer(name: str, value: Any, lowest: int, highest: int) -> int:
    if type(value) is not int:
        value = _as_int(name, value)
    if not lowest <= value <= highest:
        raise BadValue(f"{name} must be from {lowest} to {highest:,}, but got {value}")
    return value


def _per_axis(name: str, value: Any, rank: int) -> Sequence[Any]:
    """One entry per spatial axis. As in PyTorch, a single entry serves every axis."""
    if not _is_sequence(value):
        return (value,) * rank
    if len(value) == 1:
        return (value[0],) * rank
    if len(value) != rank:
        raise BadValue(
            f"{name} needs one value, or one for each of {rank} spatial axes, but got {value!r}"
        )
    return value


def entries(name: str, value: Any) -> Sequence[Any]:
    """One entry, or one per spatial axis, before their number is known."""
    given = value if _is_sequence(value) else (value,)
    if not 1 <= len(given) <= 3:
        raise BadValue(f"{name} needs one value, or one for each spatial axis, but got {value!r}")
    return [each.item() if getattr(each, "ndim", None) == 0 else each for each in given]


def sizes(name: str, value: Size, rank: int, most: int = limits.MAX_WINDOW) -> tuple[int, ...]:
    """A kernel size, stride or dilation."""
    if type(value) is int and 0 < value <= most:
        return (value,) * rank
    return tuple([integer(name, v, 1, most) for v in _per_axis(name, value, rank)])


def strides(value: Size | None, kernel: tuple[int, ...]) -> tuple[int, ...]:
    """As in PyTorch, an empty stride is the kernel size too."""
    given: Any = value
    if value is None or (_is_sequence(value) and not len(given)):
        return kernel
    return sizes("stride", value, len(kernel))


def padding(value: Padding, rank: int) -> tuple[AxisPadding, ...]:
    """For each axis, (before, after), "same" or "same_lower"."""
    if type(value) is int and 0 <= value <= limits.MAX_PADDING:
        return ((value, value),) * rank
    if isinstance(value, str):
        mode = value.lower()
        if mode not in _PADDING_MODES:
            raise BadValue(f"padding must be sizes or one of {_PADDING_MODES}, but got {value!r}")
        return ((0, 0) if mode == "valid" else mode,) * rank
    return tuple([_padding_pair(entry) for entry in _per_axis("padding", value, rank)])


def _padding_pair(entry: Any) -> tuple[int, int]:
    pair = entry if _is_sequence(entry) else (entry, entry)
    if len(pair) != 2:
        raise BadValue(f"padding takes a size or (before, after) per axis, but got {entry!r}")
    return (
        integer("padding", pair[0], 0, limits.MAX_PADDING),
        integer("padding", pair[1], 0, limits.MAX_PADDING),
    )


def output_size(value: OutputSize, rank: int) -> tuple[int | None, ...]:
    if type(value) is int and 0 < value <= limits.MAX_WINDOW:
        return (value,) * rank
    entries = _per_axis("output_size", value, rank)
    return tuple(
        [None if v is None else integer("output_size", v, 1, limits.MAX_WINDOW) for v in entries]
    )


def unpooled_size(value: Any) -> tuple[int, ...]:
    """Spatial sizes or a whole shape; which of them it is depends on the input."""
    entries = value if _is_sequence(value) else (value,)
    if len(entries) > 5:
        raise BadValue(f"output_size has too many axes: {value!r}")
    return tuple(integer("output_size", v, 0, limits.MAX_AXIS) for v in entries)


def flag(name: str, value: object) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, (np.bool_, numbers.Integral)) and value in (0, 1):
        return bool(value)
    raise BadType(f"{name} must be True or False, but got {value!r}")


def optional_flag(name: str, value: object) -> bool:
    return value is not None and flag(name, value)


def channels_last(layout: str) -> bool:
    if not isinstance(layout, str):
        raise BadType(f"layout must be 'channels_last' or 'channels_first', but got {layout!r}")
    last = _CHANNELS_LAST.get(layout.lower())
    if last is None:
        raise BadValue(
            f"layout must be 'channels_last' (NHWC) or 'channels_first' (NCHW), but got {layout!r}"
        )
    return last


def layout_name(channels_last: bool) -> Layout:
    return "channels_last" if channels_last else "channels_first"


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise BadValue(f"{name} must be one of {choices}, but got {value!r}")
    return value


def pad_mode(mode: str) -> str:
    return one_of("pad_mode", mode, _PAD_MODES)


def splits_ties(ties: str) -> bool:
    return one_of("ties", ties, _TIES) == "split"


def divisor_override(value: int | None) -> int | None:
    if value is None:
        return None
    divisor = integer("divisor_override", value, -limits.MAX_DIVISOR, limits.MAX_DIVISOR)
    if divisor == 0:
        raise BadValue("divisor_override must not be 0; pass None to divide by the window size")
    return divisor


def norm_type(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise BadType(f"norm_type must be a number, but got {value!r}")
    number: Any = value
    if not (1 / limits.MAX_NORM <= number <= limits.MAX_NORM or number == math.inf):
        raise BadValue(
            f"norm_type must be from 1/{limits.MAX_NORM:g} to {limits.MAX_NORM:g}, or infinity, "
            f"but got {value!r}"
        )
    return float(number)
