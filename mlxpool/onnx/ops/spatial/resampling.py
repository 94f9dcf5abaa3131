"""Nearest, linear and cubic resampling, as one gather and one weighted sum.

Which cells an output reads, and with what weights, depends only on shapes. The host works that
out once. On a GPU, the common bilinear case has a kernel of its own.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from itertools import product

import mlx.core as mx
import numpy as np

from ...graph.axes import along, equal_parts
from ...graph.dtypes import is_floating, to_mlx
from .bilinear import accelerated

# The gathered tensor is this many times the output at most; beyond that, axes go one at a time.
_MAX_JOINT_TAPS = 4

# A position this close to halfway between two cells is a tie that rounding has nudged.
_TIE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Sampling:
    """How one axis is resized from `size` cells to `out`."""

    size: int
    out: int
    scale: float
    mode: str
    coordinates: str
    rounding: str
    antialias: bool = False
    exclude_outside: bool = False
    cubic_coefficient: float = -0.75

    @property
    def tap_count(self) -> int:
        """How many input cells each output cell reads."""
        reach = 2 if self.mode == "cubic" else 1
        return 1 if self.mode == "nearest" else 2 * math.ceil(reach * self.stretch)

    @property
    def stretch(self) -> float:
        """How much antialiasing widens the filter when shrinking."""
        return max(1 / self.scale, 1) if self.antialias else 1

    def filter(self, distance: np.ndarray) -> np.ndarray:
        """The weight of a cell at a distance from the sampled position, before normalising."""
        t, a = np.abs(distance) / self.stretch, self.cubic_coefficient
        if self.mode == "linear":
            return np.maximum(1 - t, 0)
        near, far = ((a + 2) * t - (a + 3)) * t * t + 1, a * (((t - 5) * t + 8) * t - 4)
        return np.select([t <= 1, t < 2], [near, far])


def _half_pixel(cells: np.ndarray, axis: Sampling) -> np.ndarray:
    return (cells + 0.5) / axis.scale - 0.5


def _half_pixel_symmetric(cells: np.ndarray, axis: Sampling) -> np.ndarray:
    """Centre the output on the input when `size * scale` was rounded down to give `out`."""
    covered = np.float32(axis.out) / (np.float32(axis.scale) * np.float32(axis.size))
    position = _half_pixel(cells.astype(np.float64), axis) + axis.size / 2 * (1 - covered)
    return position.astype(np.float32)


# From output cells to input coordinates.
COORDINATE_MODES: dict[str, Callable[[np.ndarray, Sampling], np.ndarray]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _half_pixel_symmetric,
    "pytorch_half_pixel": lambda cells, axis: _half_pixel(cells, axis) if axis.out > 1 else cells,
    "align_corners": lambda cells, axis: cells * (axis.size - 1) / max(axis.out - 1, 1),
    "asymmetric": lambda cells, axis: cells / axis.scale,
    "tf_half_pixel_for_nn": lambda cells, axis: (cells + 0.5) / axis.scale,
}

ROUNDING_MODES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5 - _TIE_TOLERANCE),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5 + _TIE_TOLERANCE),
    "floor": np.floor,
    "ceil": np.ceil,
}


def resample(x: mx.array, samplings: Mapping[int, Sampling]) -> mx.array:
    """Resize the given axes of `x`."""
    changed = {
        axis: sampling
        for axis, sampling in sorted(samplings.items())
        if sampling.scale != 1 or sampling.out != sampling.size
    }
    shape = [changed[axis].out if axis in changed else size for axis, size in enumerate(x.shape)]
    if 0 in shape:
        return mx.zeros(shape, x.dtype)

    # Neighbouring axes share a gather.
    runs: list[tuple[int, tuple[Sampling, ...]]] = []
    for axis, sampling in changed.items():
        first, run = runs[-1] if runs else (axis, ())
        taps = math.prod(member.tap_count for member in (*run, sampling))
        if run and first + len(run) == axis and taps <= _MAX_JOINT_TAPS:
            runs[-1] = (first, (*run, sampling))
        else:
            runs.append((axis, (sampling,)))
    plain = partial(_resample_runs, runs=runs)
    if len(runs) == 1 and [sampling.tap_count for sampling in runs[0][1]] == [2, 2]:
        return accelerated(plain, x, runs[0][0], list(map(_taps, runs[0][1])))
    return plain(x)


def _resample_runs(x: mx.array, runs: list[tuple[int, tuple[Sampling, ...]]]) -> mx.array:
    y = x
    for first, run in runs:
        y = _resample_run(y, first, run)
    if y.dtype != x.dtype and not is_floating(x.dtype):
        y = mx.round(y)
    return y.astype(x.dtype)


def _resample_run(x: mx.array, first: int, run: tuple[Sampling, ...]) -> mx.array:
    """Resize the neighbouring axes that start at `first`. Blended results are float32 or wider."""
    last = first + len(run) - 1
    sources, weights = _tables(run, x.ndim - first)
    gathered = mx.take(mx.flatten(x, first, last), sources, axis=first)
    if run[0].mode == "nearest":
        return gathered
    terms = equal_parts(gathered, math.prod(axis.tap_count for axis in run), first)
    for axis_weights in reversed(weights):
        count = len(axis_weights)
        terms = [
            reduce(operator.add, map(operator.mul, terms[start : start + count], axis_weights))
            for start in range(0, len(terms), count)
        ]
    return terms[0]


@lru_cache(maxsize=64)
def _tables(run: tuple[Sampling, ...], ndim: int) -> tuple[mx.array, list[list[mx.array]]]:
    """Flat input positions, with the taps stacked along the first axis, and each axis's weights.

    The weights broadcast against the last `ndim` axes of the output.
    """
    cells, weights = zip(*map(_taps, run), strict=True)
    sizes = [sampling.size for sampling in run]
    sources = np.concatenate([np.ravel_multi_index(np.ix_(*tap), sizes) for tap in product(*cells)])
    return (
        to_mlx(sources.astype(np.int32 if math.prod(sizes) < 2**31 else np.int64)),
        [[mx.array(along(row, axis, ndim)) for row in rows] for axis, rows in enumerate(weights)],
    )


@lru_cache(maxsize=64)
def _taps(axis: Sampling) -> tuple[np.ndarray, np.ndarray]:
    """The input cells and their weights, both of shape (taps, out)."""
    # float32, as in onnxruntime: a nearest cell on a boundary depends on how the division rounds.
    position = COORDINATE_MODES[axis.coordinates](np.arange(axis.out, dtype=np.float32), axis)
    if axis.mode == "nearest":
        cells = ROUNDING_MODES[axis.rounding](position.astype(np.float64))[None]
        weights = np.ones_like(cells)
    else:
        cells = np.floor(position) + 1 + np.arange(axis.tap_count)[:, None] - axis.tap_count // 2
        weights = axis.filter(cells - position)
        if axis.exclude_outside and axis.tap_count > 2:
            weights *= (cells >= 0) & (cells < axis.size)
        weights /= weights.sum(axis=0)
    return np.clip(cells, 0, axis.size - 1).astype(np.int64), weights.astype(np.float32)
