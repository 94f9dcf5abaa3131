"""List, cell by cell, what every window covers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Size = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]

ABSENT = -1
_ELEMENTS_PER_CHUNK = 1 << 20


@dataclass(frozen=True)
class Axis:
    """The windows along one spatial axis."""

    size: int
    cells: np.ndarray  # (outputs, taps): the input position of each tap, or ABSENT
    padded_taps: np.ndarray  # (outputs,): how many taps fall on the input or its padding


def per_axis(name: str, value: Any, rank: int) -> list[Any]:
    """Repeat a single value for every axis, or check the length of a sequence."""
    listed = isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0
    values = list(value) if listed else [value]
    if len(values) not in (1, rank):
        raise ValueError(f"{name} must have {rank} entries, got {value!r}")
    scalars = [each.item() if getattr(each, "ndim", None) == 0 else each for each in values]
    return scalars * (rank // len(values))


def positive_sizes(name: str, value: Any, rank: int) -> list[int]:
    """Return one positive integer per axis."""
    sizes = per_axis(name, value, rank)
    if not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
        raise ValueError(f"{name} must hold positive integers, got {value!r}")
    return [int(size) for size in sizes]


def is_unset(stride: Any) -> bool:
    """Tell whether `stride` asks for the kernel size: None, or no entries."""
    return stride is None or np.size(stride) == 0


def is_same(padding: Any) -> bool:
    """Tell whether `padding` is "same" or "same_lower"."""
    return isinstance(padding, str) and padding.lower() in ("same", "same_lower")


def padding_pairs(padding: Any, rank: int) -> list[tuple[int, int]]:
    """Return `(before, after)` per axis for "valid" or explicit padding."""
    if isinstance(padding, str):
        if padding.lower() != "valid":
            raise ValueError(f"padding {padding!r} is not understood here")
        padding = 0
    pairs = [per_axis("padding", entry, 2) for entry in per_axis("padding", padding, rank)]
    if not all(isinstance(pad, int | np.integer) and pad >= 0 for pair in pairs for pad in pair):
        raise ValueError(f"padding must hold non-negative integers, got {padding!r}")
    return [(int(before), int(after)) for before, after in pairs]


def sliding(
    sizes: Sequence[int],
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
) -> list[Axis]:
    """Return windows of one size, a fixed step apart."""
    rank = len(sizes)
    kernels = positive_sizes("kernel_size", kernel_size, rank)
    steps = kernels if is_unset(stride) else positive_sizes("stride", stride, rank)
    gaps = positive_sizes("dilation", dilation, rank)
    same = is_same(padding)
    pairs = padding_pairs(0 if same else padding, rank)

    axes = []
    for size, kernel, step, gap, (before, after) in zip(
        sizes, kernels, steps, gaps, pairs, strict=True
    ):
        span = (kernel - 1) * gap + 1
        if same:
            starts = range(0, size, step)
            missing = max(starts[-1] + span - size, 0)
            before = missing // 2 if padding.lower() == "same" else missing - missing // 2
            after = missing - before
            starts = range(-before, size - before, step)
        else:
            # ceil_mode admits a window that overhangs the padding by less than one step.
            overhang = step - 1 if ceil_mode else 0
            starts = range(-before, size + after + overhang - span + 1, step)
            if ceil_mode and starts and starts[-1] >= size:
                starts = starts[:-1]
        if not starts:
            raise ValueError(f"kernel_size {kernel_size!r} does not fit input sizes {sizes}")
        start = np.arange(starts.start, starts.stop, step)[:, None]
        offsets = np.arange(0, span, gap)
        # Skip the taps before the input and list at most `size`: a window can dwarf its input.
        tap = np.searchsorted(offsets, -start) + np.arange(min(kernel, size))
        cells = start + tap * gap
        cells = np.where((tap < kernel) & (cells < size), cells, ABSENT)
        axes.append(Axis(size, cells, np.searchsorted(offsets, size + after - start[:, 0])))
    return axes


def adaptive(sizes: Sequence[int], output_size: Any) -> list[Axis]:
    """Cut each axis into equal parts; a window is every cell that its part touches."""
    wanted = per_axis("output_size", output_size, len(sizes))
    wanted = [size if count is None else count for size, count in zip(sizes, wanted, strict=True)]
    axes = []
    for size, count in zip(sizes, positive_sizes("output_size", wanted, len(sizes)), strict=True):
        edges = np.arange(count + 1) * size
        starts, stops = edges[:-1] // count, -(-edges[1:] // count)
        taps = starts[:, None] + np.arange((stops - starts).max())
        axes.append(Axis(size, np.where(taps < stops[:, None], taps, ABSENT), stops - starts))
    return axes


def chunks(axes: Sequence[Axis], planes: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield runs of outputs with their cells as `(outputs, taps)`, all in row-major order.

    A cell is a flat index within a plane, or ABSENT. Runs are short enough to bound memory.
    """
    output_sizes = [len(axis.cells) for axis in axes]
    outputs = math.prod(output_sizes)
    taps = math.prod(axis.cells.shape[1] for axis in axes)
    length = max(_ELEMENTS_PER_CHUNK // max(taps * planes, 1), 1)
    for start in range(0, outputs, length):
        stop = min(start + length, outputs)
        positions = np.unravel_index(np.arange(start, stop), output_sizes)
        cells = np.zeros((stop - start, 1), np.int64)
        for axis, position in zip(axes, positions, strict=True):
            outer, inner = cells[:, :, None], axis.cells[position][:, None, :]
            absent = (outer == ABSENT) | (inner == ABSENT)
            cells = np.where(absent, ABSENT, outer * axis.size + inner).reshape(stop - start, -1)
        yield slice(start, stop), cells
