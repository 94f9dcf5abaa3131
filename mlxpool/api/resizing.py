"""`interpolate`, and the way in for any other library's resize."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import mlx.core as mx

from mlxpool.api import operands, pooling
from mlxpool.core import arguments, limits
from mlxpool.core.arguments import Layout, Size
from mlxpool.core.errors import BadType, BadValue
from mlxpool.core.problem import Problem, Run
from mlxpool.core.streams import StreamOrDevice, resolved
from mlxpool.core.windows.geometry import Shape
from mlxpool.core.windows.resizing import Placement, Resizing, Sampling, unchanged
from mlxpool.ops.resize import Resize
from mlxpool.runtime.dispatch import apply

Scale = float | Sequence[float]
ResizeMode = Literal[
    "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "cubic", "bicubic", "area"
]

# Each mode's filter, and the number of axes that its name implies.
MODES: dict[str, tuple[str, int | None]] = {
    "nearest": ("nearest", None),
    "nearest-exact": ("nearest", None),
    "linear": ("linear", None),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "cubic": ("cubic", None),
    "bicubic": ("cubic", 2),
    "area": ("area", None),
}
_SMALL_PLANE = 128  # height plus width, up to which PyTorch's nearest modes have other arithmetic


class Request(NamedTuple):
    """The checked arguments of `interpolate`, before any array is seen."""

    size: tuple[int, ...] | None
    scale_factor: tuple[float, ...] | None
    mode: str
    align_corners: bool
    recompute: bool
    antialias: bool


def interpolate(
    x: mx.array,
    size: Size | None = None,
    scale_factor: Scale | None = None,
    mode: ResizeMode = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    layout: Layout = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """Resizes the 1 to 3 spatial axes of (N, ..., C) or, channels first, (N, C, ...).

    The results are those of `torch.nn.functional.interpolate`, in the type of `x`.

    Args:
        size: The spatial sizes of the result, or one for all axes.
        scale_factor: In place of `size`. An axis of n cells gets floor(n * scale_factor).
        mode: "nearest", "nearest-exact", "area", "linear" or "cubic". PyTorch's "bilinear",
            "trilinear" and "bicubic" also check the number of axes.
        align_corners: Whether the first and last outputs lie on the first and last cells.
        recompute_scale_factor: Place the samples by the ratio of the sizes, as `size` does, and
            not by `scale_factor` itself.
        antialias: Widen a linear or cubic filter where an axis shrinks, as Pillow does.
    """
    asked = request(size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    shape, last = operands.array("x", x).shape, arguments.channels_last(layout)
    if mode == "area":
        lengths = _lengths(asked, shape, last)
        name = "size" if asked.size else "the size that scale_factor gives"
        arguments.integer(name, max(lengths), 1, limits.MAX_WINDOW)
        return pooling.adaptive_avg_pool(len(lengths), x, lengths, layout=layout, stream=stream)
    return solve(_problems(asked, shape, x.dtype, last), x, stream)


def sizes(value: Any) -> tuple[int, ...] | None:
    if value is None:
        return None
    entries = arguments.entries("size", value)
    return tuple([arguments.integer("size", each, 1, limits.MAX_AXIS) for each in entries])


def scales(value: Any) -> tuple[float, ...] | None:
    if value is None:
        return None
    entries, most = arguments.entries("scale_factor", value), limits.MAX_AXIS
    return tuple([operands.number("scale_factor", each, 1 / most, most) for each in entries])


def request(
    size: Any, scale_factor: Any, mode: Any, align_corners: Any, recompute: Any, antialias: Any
) -> Request:
    asked = Request(
        sizes(size),
        scales(scale_factor),
        arguments.one_of("mode", mode, tuple(MODES)),
        arguments.optional_flag("align_corners", align_corners),
        arguments.optional_flag("recompute_scale_factor", recompute),
        arguments.flag("antialias", antialias),
    )
    if (size is None) == (scale_factor is None):
        raise BadValue(
            f"give one of size and scale_factor, but got size={size!r} and "
            f"scale_factor={scale_factor!r}"
        )
    if asked.recompute and size is not None:
        raise BadValue("recompute_scale_factor means nothing with a size; leave it out")
    for name, given in (("align_corners", align_corners is not None), ("antialias", antialias)):
        if given and MODES[mode][0] in ("nearest", "area"):
            raise BadValue(f"{name} is for the linear and cubic modes, but mode is {mode!r}")
    return asked


def _spatial(shape: Shape, last: bool) -> Shape:
    return shape[1:-1] if last else shape[2:]


def _per_axis(name: str, values: tuple[Any, ...], shape: Shape) -> tuple[Any, ...]:
    rank = len(shape) - 2
    if len(values) not in (1, rank):
        raise BadValue(
            f"{name} needs one value, or one for each of the {rank} spatial axes of x {shape}, "
            f"but got {values}"
        )
    return values * (rank // len(values))


def _lengths(asked: Request, shape: Shape, last: bool) -> Shape:
    spatial, rank = _spatial(shape, last), MODES[asked.mode][1]
    if not 1 <= len(spatial) <= 3:
        raise BadValue(
            f"x must have a batch, channels and 1 to 3 spatial axes, but has shape {shape}"
        )
    if rank not in (None, len(spatial)):
        raise BadValue(
            f"mode {asked.mode!r} is for {rank} spatial axes, but x {shape} has {len(spatial)}; "
            f"mode {MODES[asked.mode][0]!r} takes any number"
        )
    layout = arguments.layout_name(last)
    if 0 in spatial:
        raise BadValue(f"x has an empty spatial axis: shape {shape}, layout '{layout}'")
    if asked.scale_factor is None:
        return _per_axis("size", asked.size or (), shape)
    factors = _per_axis("scale_factor", asked.scale_factor, shape)
    lengths = tuple([math.floor(n * factor) for n, factor in zip(spatial, factors, strict=True)])
    if 0 in lengths:
        raise BadValue(
            f"scale_factor {factors} leaves no cells of the spatial sizes {spatial} of x {shape} "
            f"with layout '{layout}'"
        )
    return lengths


@lru_cache(maxsize=1024)
def _problems(asked: Request, shape: Shape, dtype: mx.Dtype, last: bool) -> tuple[Problem, ...]:
    lengths, spatial = _lengths(asked, shape, last), _spatial(shape, last)
    blends = MODES[asked.mode][0] != "nearest"
    if blends and dtype != mx.uint8 and not mx.issubdtype(dtype, mx.floating):
        raise BadType(
            f"x must have a floating-point type or uint8 for mode {asked.mode!r}, but is {dtype}; "
            "use x.astype(mx.float32)"
        )
    steps = [n / out for n, out in zip(spatial, lengths, strict=True)]
    if asked.scale_factor and not asked.recompute:
        steps = [1 / each for each in _per_axis("scale_factor", asked.scale_factor, shape)]
    is_small = len(lengths) == 2 and sum(lengths) <= _SMALL_PLANE
    axes = [
        _blending(asked, *each, dtype) if blends else _nearest(asked, *each, dtype, is_small)
        for each in zip(spatial, lengths, steps, strict=True)
    ]
    first, sized_by = 1 if last else 2, "size" if asked.size else "scale_factor"
    if not (blends and dtype == mx.uint8):
        return (resizing(shape, dtype, first, axes, sized_by),)
    # PyTorch rounds and saturates after each axis, innermost first, which clips an overshoot.
    problems = []
    for moving in reversed(range(len(axes))):
        own = [unchanged(n) for n in _spatial(shape, last)]
        own[moving] = axes[moving]
        problems.append(resizing(shape, dtype, first, own, sized_by))
        shape = problems[-1].windows.pooled_shape
    return tuple(problems)


def _nearest(
    asked: Request, size: int, out: int, step: float, dtype: mx.Dtype, is_small: bool
) -> Sampling:
    if is_small and asked.mode == "nearest" and out in (size, 2 * size):
        step = size / out
    if step == 1:
        return unchanged(size)
    placement = Placement(scale=step, precise=dtype == mx.float64 and not is_small)
    if asked.mode == "nearest-exact":
        half = 0 if is_small else 0.5
        placement = placement._replace(shift=0.5, offset=-half, nudge=half)
    return Sampling(size, out, "nearest", placement)


def _blending(asked: Request, size: int, out: int, step: float, dtype: mx.Dtype) -> Sampling:
    kind = MODES[asked.mode][0]
    if asked.align_corners:
        step = (size - 1) / (out - 1) if out > 1 else 0
    if size == out and (step == 1 or kind == "linear" or asked.antialias or dtype == mx.uint8):
        return unchanged(size)
    placement = Placement(scale=step, precise=dtype == mx.float64)
    if asked.antialias:
        placement = placement._replace(shift=0.5, nudge=-0.5)
        options: dict[str, Any] = {"coefficient": -0.5, "renormalises": True}
        return Sampling(size, out, kind, placement, stretch=max(step, 1), **options)
    if not asked.align_corners:
        placement = placement._replace(shift=0.5, offset=-0.5)
    return Sampling(size, out, kind, placement)


def resizing(
    shape: Shape,
    dtype: mx.Dtype,
    first: int,
    axes: Sequence[Sampling],
    sized_by: str,
    resized: mx.Dtype | None = None,
) -> Problem:
    """Of up to three adjacent axes from `first` on, which one axis of channels may follow."""
    last = len(shape) > first + len(axes)
    windows = Resizing(tuple(axes), shape[:first], shape[-1] if last else 1, last)
    operands.within_limits("x has", shape, windows.samples)
    operands.within_limits(f"{sized_by} gives a result of", windows.pooled_shape)
    return Problem(Resize(resized or dtype), windows, dtype)


def solve(
    problems: Sequence[Problem], x: mx.array, stream: StreamOrDevice, run: Run = apply
) -> mx.array:
    """One resize after another."""
    if x.dtype == mx.complex64:
        on = resolved(stream)
        reals = [Problem(Resize(mx.float32), each.windows, mx.float32) for each in problems]
        real, imaginary = (solve(reals, part(x, stream=on), on, run) for part in (mx.real, mx.imag))
        pairs = mx.stack([real, imaginary], -1, stream=on)
        return mx.squeeze(mx.view(pairs, mx.complex64, stream=on), -1, stream=on)
    for problem in problems:
        (x,) = run(problem, [x], stream)
    return x
