"""`mlx.nn.Upsample` in mlxpool's terms, with MLX's own positions and types."""

from functools import lru_cache
from typing import Any

import mlx.core as mx
import mlx.nn

from mlxpool.api import resizing
from mlxpool.core.errors import BadValue
from mlxpool.core.problem import Problem
from mlxpool.core.windows.geometry import Shape
from mlxpool.core.windows.resizing import Placement, Sampling, unchanged
from mlxpool.runtime import backends
from mlxpool.runtime.reliance import relies_on

_LONGEST = 2**24  # MLX counts outputs in float32
_mlx_upsample = mlx.nn.Upsample.__call__


@relies_on("where mlx.nn.Upsample places its samples", "patch leaves it as it is")
def upsampling_is_as_known() -> bool:
    """The attributes too, since a new one may be a setting that the patch would ignore."""
    known = {"scale_factor", "mode", "align_corners", "antialias", *vars(mlx.nn.Module())}
    ramp = mx.array([[[0], [1], [2], [3], [4]]], mx.float16)
    trials: list[tuple[Any, list[float], mx.Dtype]] = [
        ((1.6, "nearest"), [0, 0, 1, 2, 2, 3, 4, 4], mx.float16),
        ((0.6, "nearest"), [0, 1, 3], mx.float16),
        ((0.5, "linear"), [1, 3], mx.float32),
        ((0.25, "linear", False, True), [2], mx.float32),
    ]
    for arguments, values, dtype in trials:
        layer = mlx.nn.Upsample(*arguments)
        with mx.stream(mx.cpu):
            result = _mlx_upsample(layer, ramp)
            is_right = result.dtype == dtype and mx.allclose(result.flatten(), mx.array(values))
        if not is_right or {*layer, *vars(layer)} != known:
            return False
    return True


def upsampled(layer: Any, x: mx.array) -> mx.array | None:
    """None where MLX's own code should run."""
    scale, mode, rank = layer.scale_factor, layer.mode, x.ndim - 2
    scales = scale if isinstance(scale, tuple) else (scale,) * rank
    corners, antialias = bool(layer.align_corners), bool(layer.antialias)
    is_known = mode in ("nearest", "linear", "cubic") and not (corners and antialias)
    if not (is_known and 1 <= rank == len(scales) <= 3 and x.size) or x.dtype == mx.complex64:
        return None
    if mode == "nearest" and not backends.choose().has_kernels:
        return None  # it is a single copy or gather
    if mode != "nearest" and not mx.issubdtype(x.dtype, mx.floating):
        x = x.astype(mx.float32)
    return resizing.solve([_problem(scales, mode, corners, antialias, x.shape, x.dtype)], x, None)


@lru_cache(maxsize=1024)
def _problem(
    scales: tuple[float, ...],
    mode: str,
    corners: bool,
    antialias: bool,
    shape: Shape,
    dtype: mx.Dtype,
) -> Problem:
    axes = []
    for size, scale in zip(shape[1:-1], scales, strict=True):
        if not (1 <= scale * size <= _LONGEST and size <= _LONGEST):
            raise BadValue(f"scale_factor {scales} is out of range for x {shape}")
        out = int(scale * size)
        if size == out and (scale == 1 or corners or mode == "nearest"):
            axes.append(unchanged(size))
        elif mode == "nearest":
            axes.append(_nearest(size, out, all(each % 1 == 0 for each in scales)))
        else:
            axes.append(_blending(Sampling(size, out, mode), scale, corners, antialias))
    resized = dtype if mode == "nearest" or dtype == mx.float64 else mx.float32
    return resizing.resizing(shape, dtype, 1, axes, "scale_factor", resized)


def _nearest(size: int, out: int, repeats: bool) -> Sampling:
    if repeats:
        return Sampling(size, out, "nearest", Placement(divisor=out // size))
    if out < size:
        return Sampling(size, out, "nearest", Placement(scale=size / out))
    centred = Placement(shift=0.5, scale=size / out, nudge=-0.5)
    return Sampling(size, out, "nearest", centred, threshold=0.5, ties_to_even=True)


def _blending(axis: Sampling, scale: float, corners: bool, antialias: bool) -> Sampling:
    size, out, step = axis.size, axis.out, 1 / scale
    placement = Placement(scale=step, nudge=-((out - 1) * step - size + 1) / 2)
    if corners:
        placement = Placement(scale=(size - 1) / max(out - 1, 1))
    axis = axis._replace(placement=placement, sparing=axis.filter == "linear")
    if antialias:
        return axis._replace(coefficient=-0.5, stretch=max(step, 1), renormalises=True)
    return axis
