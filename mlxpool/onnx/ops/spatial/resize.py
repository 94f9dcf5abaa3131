"""Resize and Upsample: from a node's scales or sizes to a `Sampling` for each axis."""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import mlx.core as mx
import numpy as np

from mlxpool.api import resizing
from mlxpool.core.windows.resizing import Placement, Sampling, single, unchanged
from mlxpool.runtime import dispatch

from ...graph.axes import along, stored_axes
from ...graph.converter import builtin
from ...graph.dtypes import is_floating
from ...graph.values import integers

RESIZING_OPS = ("Resize", "Upsample")
_MODES = ("nearest", "linear")
_CROPPING = "tf_crop_and_resize"
_TIE = 1e-6  # a position this close to halfway between two cells is a tie that rounding has nudged

# How far past a cell a position has to be to read the next.
ROUNDING_MODES = {
    "round_prefer_floor": 0.5 + _TIE,
    "round_prefer_ceil": 0.5 - _TIE,
    "floor": 1.0,
    "ceil": 0.0,
}


def _half_pixel(size: int, out: int, scale: float) -> Placement:
    return Placement(shift=0.5, divisor=scale, nudge=-0.5)


def _symmetric(size: int, out: int, scale: float) -> Placement:
    """Centres the output on the input when `size * scale` was rounded down to give `out`."""
    if single(size * scale) == out:
        return _half_pixel(size, out, scale)
    return Placement(shift=0.5, offset=((size - 1) * scale - out) / 2, divisor=scale)


# As onnxruntime computes them: a nearest cell on a boundary depends on how the division rounds.
COORDINATE_MODES: dict[str, Callable[[int, int, float], Placement]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda *axis: _half_pixel(*axis) if axis[1] > 1 else Placement(scale=0),
    "align_corners": lambda size, out, _: Placement(scale=size - 1, divisor=max(out - 1, 1)),
    "asymmetric": lambda size, out, scale: Placement(divisor=scale),
    "tf_half_pixel_for_nn": lambda size, out, scale: Placement(shift=0.5, divisor=scale),
}


@builtin(
    "Resize",
    layout="first_input",
    host_inputs=["roi", "scales", "sizes"],
    choices={
        "mode": [*_MODES, "cubic"],
        "coordinate_transformation_mode": [*COORDINATE_MODES, _CROPPING],
        "nearest_mode": list(ROUNDING_MODES),
        "keep_aspect_ratio_policy": ["stretch", "not_larger", "not_smaller"],
    },
)
def resize(
    x: mx.array,
    roi: np.ndarray | None = None,
    scales: np.ndarray | None = None,
    sizes: np.ndarray | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
    channels_last: bool,
) -> mx.array:
    if opset < 11:
        # The second input held the scales then.
        return upsample(x, roi, mode=mode, channels_last=channels_last)
    axes = stored_axes(range(x.ndim) if axes is None else axes, x.ndim, channels_last)
    lengths = [x.shape[axis] for axis in axes]
    targets = _targets(lengths, scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == _CROPPING
    regions = _regions(roi if crops else None, len(axes))
    samplings = {}
    for axis, size, (out, scale), region in zip(axes, lengths, targets, regions, strict=True):
        if (out, scale, region) == (size, 1, (0, 1)):
            continue
        placement = (
            _cropped(size, out, *region)
            if crops
            else COORDINATE_MODES[coordinate_transformation_mode](size, out, scale or 1)
        )
        sampling = Sampling(size, out, mode, placement, ROUNDING_MODES[nearest_mode])
        stretch = 1 / scale if antialias and 0 < scale < 1 else 1
        if mode == "cubic" or (mode == "linear" and stretch > 1):
            sampling = sampling._replace(
                coefficient=cubic_coeff_a, stretch=stretch, renormalises=bool(exclude_outside)
            )
        samplings[axis] = sampling
    if crops:
        return _cropped_and_resized(
            x, samplings, dict(zip(axes, regions, strict=True)), extrapolation_value
        )
    return _resized(x, samplings)


@builtin("Upsample", layout="first_input", host_inputs=["scales"], choices={"mode": _MODES})
def upsample(x: mx.array, scales: Any, *, mode: str = "nearest", channels_last: bool) -> mx.array:
    """The scales are an attribute in opset 7, and then an input."""
    scales = np.asarray([] if scales is None else scales, np.float32)
    axes = stored_axes(range(x.ndim), x.ndim, channels_last)
    lengths = [x.shape[axis] for axis in axes]
    targets = _targets(lengths, scales, None, "stretch")
    # These opsets name no rounding. onnxruntime rounds down to enlarge and up to shrink.
    samplings = {
        axis: Sampling(size, out, mode, Placement(divisor=scale), threshold=float(scale >= 1))
        for axis, size, (out, scale) in zip(axes, lengths, targets, strict=True)
        if scale != 1
    }
    return _resized(x, samplings)


def _resized(x: mx.array, samplings: Mapping[int, Sampling]) -> mx.array:
    shape = [samplings[dim].out if dim in samplings else n for dim, n in enumerate(x.shape)]
    if 0 in shape:
        return mx.zeros(shape, x.dtype)
    if is_floating(x.dtype) or all(axis.filter == "nearest" for axis in samplings.values()):
        return _in_threes(x, samplings)
    y = mx.round(_in_threes(x.astype(mx.float32), samplings))
    if mx.issubdtype(x.dtype, mx.integer) and x.itemsize < 4:  # a cubic overshoots
        y = mx.clip(y, mx.iinfo(x.dtype).min, mx.iinfo(x.dtype).max)
    return y.astype(x.dtype)


def _in_threes(x: mx.array, samplings: Mapping[int, Sampling]) -> mx.array:
    """A kernel takes three adjacent axes. Those behind them are its channels."""
    waiting = sorted(samplings)
    while waiting:
        first, end = waiting[0], 1 + max(dim for dim in waiting if dim < waiting[0] + 3)
        axes = [samplings.get(dim) or unchanged(x.shape[dim]) for dim in range(first, end)]
        behind = x.shape[end:]
        x = mx.flatten(x, end) if len(behind) > 1 else x
        problem = resizing.resizing(x.shape, x.dtype, first, axes, "it")
        x = resizing.solve([problem], x, None, dispatch.run)
        x = mx.unflatten(x, end, behind) if len(behind) > 1 else x
        waiting = [dim for dim in waiting if dim >= end]
    return x


def _regions(roi: np.ndarray | None, count: int) -> list[tuple[float, float]]:
    """Where the output starts and ends along each axis, from 0 to 1."""
    if roi is None or not roi.size:
        return [(0, 1)] * count
    if roi.shape != (2 * count,) or not (np.abs(roi) < 2**31).all():
        raise ValueError(f"roi needs a start and an end for {count} axes, got {roi.tolist()}")
    return list(zip(*roi.astype(np.float32).reshape(2, count).tolist(), strict=True))


def _cropped(size: int, out: int, start: float, end: float) -> Placement:
    if out <= 1:
        return Placement(scale=0, nudge=single(start + end) / 2 * (size - 1))
    extent = single(end - start) * (size - 1)
    return Placement(scale=extent, divisor=out - 1, nudge=start * (size - 1))


def _cropped_and_resized(
    x: mx.array,
    samplings: dict[int, Sampling],
    regions: Mapping[int, tuple[float, float]],
    outside: float,
) -> mx.array:
    """A region that ends before it starts is sampled from its end, and then reversed."""
    rising, steps = dict(samplings), [1] * x.ndim
    for dim, axis in samplings.items():
        if (placement := axis.placement).scale < 0:
            mirrored = placement._replace(shift=1 - axis.out, scale=-placement.scale)
            rising[dim], steps[dim] = axis._replace(placement=mirrored), -1
    y = _resized(x, rising)[tuple(slice(None, None, step) for step in steps)]
    for dim, axis in samplings.items():
        if (beyond := _beyond(axis, *regions[dim])).any():
            y = mx.where(along(mx.array(beyond), dim, y.ndim), mx.array(outside).astype(y.dtype), y)
    return y


def _beyond(axis: Sampling, start: float, end: float) -> np.ndarray:
    """Which outputs lie outside. At an edge that depends on onnxruntime's order of rounding."""
    last = axis.size - 1
    at: np.ndarray = np.full(axis.out, axis.placement.nudge, np.float32)
    if axis.out > 1:
        steps = np.arange(axis.out, dtype=np.float32) * single(end - start) * last
        at = steps / (axis.out - 1) + single(start * last)
    return (at < 0) | (at > last)


def _targets(
    lengths: list[int], scales: np.ndarray | None, sizes: np.ndarray | None, policy: str
) -> list[tuple[int, float]]:
    """The output length and the scale of each axis."""
    given = [values for values in (scales, sizes) if values is not None and values.size]
    if len(given) != 1 or given[0].shape != (len(lengths),):
        raise ValueError(f"it needs either scales or sizes, with {len(lengths)} values")
    if given[0] is scales:
        if not all(0 < scale < math.inf for scale in scales):
            raise ValueError(f"scales must be positive, got {scales.tolist()}")
        # In float32, so that 10 cells at a scale of 0.7 give 7 and not 6.
        scaled = np.array(lengths, np.float32) * scales.astype(np.float32)
        return list(zip(integers(scaled), scales.tolist(), strict=True))

    pairs = list(zip(integers(given[0]), lengths, strict=True))
    if any(out < 0 or (out > 0 and length == 0) for out, length in pairs):
        raise ValueError(f"axes of sizes {lengths} cannot be resized to {given[0].tolist()}")
    outs = [out for out, _ in pairs]
    ratios = [Fraction(out, length) if length else Fraction(1) for out, length in pairs]
    if policy != "stretch":
        ratio = min(ratios) if policy == "not_larger" else max(ratios)
        ratios = [ratio] * len(lengths)
        outs = [math.floor(ratio * length + Fraction(1, 2)) for length in lengths]
    return [(out, float(np.float32(float(ratio)))) for out, ratio in zip(outs, ratios, strict=True)]
