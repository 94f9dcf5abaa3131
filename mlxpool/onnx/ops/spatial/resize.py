"""Resize and Upsample: from a node's scales or sizes to a `Sampling` for each axis."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import mlx.core as mx
import numpy as np

from ...graph.axes import stored_axes
from ...graph.converter import builtin
from ...graph.values import integers
from .resampling import COORDINATE_MODES, ROUNDING_MODES, Sampling, resample

_MODES = ("nearest", "linear")


@builtin(
    "Resize",
    layout="first_input",
    host_inputs=["roi", "scales", "sizes"],
    choices={
        "mode": [*_MODES, "cubic"],
        "coordinate_transformation_mode": list(COORDINATE_MODES),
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
    """`roi` and `extrapolation_value` apply only to a mode that is refused."""
    if opset < 11:
        # The second input held the scales then.
        return upsample(x, roi, mode=mode, channels_last=channels_last)
    axes = stored_axes(range(x.ndim) if axes is None else axes, x.ndim, channels_last)
    lengths = [x.shape[axis] for axis in axes]
    targets = _targets(lengths, scales, sizes, keep_aspect_ratio_policy)
    options = (coordinate_transformation_mode, nearest_mode, bool(antialias), bool(exclude_outside))
    samplings = {
        axis: Sampling(length, out, scale, mode, *options, cubic_coeff_a)
        for axis, length, (out, scale) in zip(axes, lengths, targets, strict=True)
    }
    return resample(x, samplings)


@builtin("Upsample", layout="first_input", host_inputs=["scales"], choices={"mode": _MODES})
def upsample(x: mx.array, scales: Any, *, mode: str = "nearest", channels_last: bool) -> mx.array:
    """The scales are an attribute in opset 7, and then an input."""
    scales = np.asarray([] if scales is None else scales, np.float32)
    axes = stored_axes(range(x.ndim), x.ndim, channels_last)
    lengths = [x.shape[axis] for axis in axes]
    targets = _targets(lengths, scales, None, "stretch")
    # These opsets name no rounding. onnxruntime rounds down to enlarge and up to shrink.
    samplings = {
        axis: Sampling(length, out, scale, mode, "asymmetric", "floor" if scale >= 1 else "ceil")
        for axis, length, (out, scale) in zip(axes, lengths, targets, strict=True)
    }
    return resample(x, samplings)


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
