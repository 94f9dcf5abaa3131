"""Ops that cut, join, repeat and pad."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Literal, get_args

import mlx.core as mx
import numpy as np

from ...graph.axes import in_stored_order, stored_axes, stored_axis
from ...graph.converter import builtin
from ...graph.values import Integers, Tensor, integers, library_of
from ..windows import pad_pairs

PadMode = Literal["constant", "reflect", "edge", "wrap"]


@builtin("Concat", layout="broadcast", folds=True)
def concat(first: Tensor, *others: Tensor, axis: int, channels_last: bool) -> Tensor:
    axis = stored_axis(axis, first.ndim, channels_last)
    return library_of(first).concatenate([first, *others], axis=axis)


@builtin("Split", layout="first_input", folds=True, host_inputs=["split"], max_outputs=None)
def split(
    x: Tensor,
    split: Integers | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
    channels_last: bool,
) -> list[Tensor]:
    axis = stored_axis(axis, x.ndim, channels_last)
    length = x.shape[axis]
    if split is None:
        parts = num_outputs or output_count
        size = -(-length // parts)
        sizes = [size] * (parts - 1) + [length - size * (parts - 1)]
    else:
        sizes = integers(split)
    if sum(sizes) != length or min(sizes, default=0) < 0:
        raise ValueError(f"an axis of size {length} cannot be split into {sizes}")
    leading = (slice(None),) * axis
    ends = accumulate(sizes)
    return [x[(*leading, slice(end - size, end))] for size, end in zip(sizes, ends, strict=True)]


@builtin("Slice", layout="first_input", folds=True, host_inputs=["starts", "ends", "axes", "steps"])
def slice_(
    x: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
    *,
    channels_last: bool,
) -> Tensor:
    starts, ends = integers(starts), integers(ends)
    axes = stored_axes(range(len(starts)) if axes is None else axes, x.ndim, channels_last)
    steps = [1] * len(starts) if steps is None else integers(steps)
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = _bounded_slice(start, end, step, x.shape[axis])
    return x[tuple(index)]


@builtin("Tile", layout="first_input", folds=True, host_inputs=["repeats"])
def tile(x: Tensor, repeats: np.ndarray, *, channels_last: bool) -> Tensor:
    if repeats.size != x.ndim:
        raise ValueError(f"repeats={integers(repeats)} must have one value for each axis")
    return library_of(x).tile(x, in_stored_order(integers(repeats), channels_last))


@builtin("Trilu", folds=True, host_inputs=["k"])
def trilu(x: Tensor, k: np.ndarray | None = None, *, upper: int = 1) -> Tensor:
    library = library_of(x)
    return (library.triu if upper else library.tril)(x, 0 if k is None else k.item())


@builtin(
    "Pad",
    layout="first_input",
    host_inputs=["pads", "axes"],
    choices={"mode": get_args(PadMode)},
)
def pad(
    x: mx.array,
    pads: Integers,
    value: mx.array | float | None = None,
    axes: Integers | None = None,
    *,
    mode: PadMode = "constant",
    channels_last: bool,
) -> mx.array:
    axes = stored_axes(range(x.ndim) if axes is None else axes, x.ndim, channels_last)
    amounts = dict(zip(axes, pad_pairs(integers(pads), len(axes)), strict=True))
    x, widths = crop(x, [amounts.get(axis, (0, 0)) for axis in range(x.ndim)])
    if not any(map(any, widths)):
        return x
    if mode == "constant":
        fill = mx.array(0 if value is None else value).reshape(()).astype(x.dtype)
        return mx.pad(x, widths, constant_values=fill)
    for axis, width in enumerate(widths):
        if any(width):
            cells = np.arange(x.shape[axis], dtype=np.int32)
            x = mx.take(x, mx.array(np.pad(cells, width, mode)), axis=axis)
    return x


def crop(x: mx.array, amounts: Sequence[tuple[int, int]]) -> tuple[mx.array, list[tuple[int, int]]]:
    """Cut where a padding amount is negative. Returns the result and the padding left to add."""
    if min(map(min, amounts), default=0) >= 0:
        return x, list(amounts)
    index, widths = [], []
    for size, (before, after) in zip(x.shape, amounts, strict=True):
        length = size + before + after
        if length < 0:
            raise ValueError(f"pads of {before} and {after} cut more than an axis of {size} has")
        index.append(slice(min(max(-before, 0), size), max(size + min(after, 0), 0)))
        # A cut that passes the far end of the input goes on into the padding there.
        widths.append((min(max(before, 0), length), min(max(after, 0), length)))
    return x[tuple(index)], widths


def _bounded_slice(start: int, end: int, step: int, size: int) -> slice:
    """The same cells as a slice whose numbers fit the 32 bits that MLX allows."""
    # Going backward, ONNX clamps a start before the axis to its first cell, where Python would not.
    cells = range(size)[max(start, -size) : end : step]
    if len(cells) <= 1:
        return slice(cells[0], cells[0] + 1) if cells else slice(0, 0)
    return slice(cells.start, cells.stop if cells.stop >= 0 else None, step)
