"""Proves a plan's kernels on a tiny input, against the reference, before they serve user data."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlxpool import reference
from mlxpool.core.dtypes import dtype_name
from mlxpool.core.problem import Problem
from mlxpool.core.windows import Axis, sliding_axis
from mlxpool.runtime import parity
from mlxpool.schedules.job import Job
from mlxpool.schedules.launch import Choice, Plan
from mlxpool.schedules.variants import build

Runner = Callable[[Plan], Callable[[Sequence[mx.array]], list[mx.array]]]

_VALUES = np.arange(1, 8)  # exact in every type, and few enough to tie


def check(job: Job, plan: Plan, runner: Runner) -> None:
    """Raises if the kernels do not compile, do not launch, or give a wrong result."""
    small = miniature(job, plan.choice)
    small_plan = build(small, plan.choice)
    if small_plan is None:
        raise ValueError("it has no small case to be tried on")
    inputs, expected = _example(small)
    dtypes = small.inputs.values()
    arrays = [mx.array(data).astype(dtype) for data, dtype in zip(inputs, dtypes, strict=True)]
    for actual, wanted in zip(runner(small_plan)(arrays), expected, strict=True):
        if actual.dtype == mx.uint16:
            wanted = wanted.astype(np.uint16)
        if difference := parity.mismatch(actual, wanted):
            raise ValueError(difference)


def miniature(job: Job, choice: Choice) -> Job:
    """A small job that the choice runs with the very same kernels."""
    problem = job.problem
    *outer, row = problem.axes
    axes = [_small_axis(job, choice, axis, is_row=False) for axis in outer]
    axes.append(_small_axis(job, choice, row, is_row=True))
    channels = problem.channels
    if channels > 16 and not choice.stage:
        channels = 8 + channels % 8
    leading = tuple(min(size, 2) for size in problem.leading)
    small = problem._replace(axes=tuple(axes), leading=leading, channels=channels)
    return job._replace(problem=small)


def _small_axis(job: Job, choice: Choice, axis: Axis, is_row: bool) -> Axis:
    size = 43 if is_row else 5
    if not job.has_windows:
        return axis._replace(size=min(axis.size, size), out=min(axis.out, 3))
    if axis.adaptive:
        return Axis(min(axis.size, size), min(axis.out, 3))
    if job.is_global:
        return Axis(size, 1, size, size)
    if choice.variant == "reduce":  # its window is not compiled in
        padding = (min(axis.before, 2), min(axis.after, 2))
        return sliding_axis(size, min(axis.kernel, 3), 2, min(axis.dilation, 2), padding, False)
    # Dropping eight windows at a time keeps rows divisible by the same vector widths.
    kept, period = (choice.tile_w + 1, 8) if is_row else (choice.tile_h + 1, 1)
    dropped = max(min(axis.out - kept, (axis.size - 1) // axis.stride), 0) // period * period
    return axis._replace(size=axis.size - dropped * axis.stride, out=axis.out - dropped)


def _reference_call(problem: Problem, kind: str) -> tuple[Callable[..., Any], dict[str, Any]]:
    axes = problem.axes
    name = f"{kind}_pool{len(axes)}d"
    options: dict[str, Any] = {"layout": "channels_last"}
    if problem.adaptive:
        options["output_size"] = [axis.out for axis in axes]
        return getattr(reference, f"adaptive_{name}"), options
    floors = [
        sliding_axis(a.size, a.kernel, a.stride, a.dilation, (a.before, a.after), False)
        for a in axes
    ]
    options.update(
        kernel_size=[axis.kernel for axis in axes],
        stride=[axis.stride for axis in axes],
        dilation=[axis.dilation for axis in axes],
        padding=[(axis.before, axis.after) for axis in axes],
        ceil_mode=tuple(floors) != axes,
    )
    if kind == "avg":
        options["count_include_pad"] = problem.reduction.count_padding
        options["divisor_override"] = problem.reduction.divisor
    return getattr(reference, name), options


def _example(job: Job) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The kernel's inputs and its right outputs."""
    problem = job.problem
    batched = problem._replace(leading=(problem.samples,), channels_last=True)
    rng = np.random.default_rng(0)
    x, g = rng.choice(_VALUES, batched.full_shape), rng.choice(_VALUES, batched.pooled_shape) / 8
    if mx.issubdtype(problem.dtype, mx.floating):
        x = x / 8 + 0.5
    if problem.reduction.kind == "unpool":
        inputs, outputs = _unpooling(batched, rng)
    elif problem.reduction.kind == "blend":
        inputs, outputs = _blending(batched, x, rng)
    elif problem.reduction.kind == "max":
        inputs, outputs = _maxima(job._replace(problem=batched), x, g)
    else:
        inputs, outputs = _sums(job._replace(problem=batched), x, g)
    shapes = {batched.full_shape: problem.full_shape, batched.pooled_shape: problem.pooled_shape}
    return [a.reshape(shapes.get(a.shape, a.shape)) for a in inputs], [
        a.reshape(job.target_shape) for a in outputs
    ]


def _sums(job: Job, x: np.ndarray, g: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    function, options = _reference_call(job.problem, "avg")
    if job.backward:
        # Large enough that the gradient is near 1, where the tolerance means something.
        g = g * 2.0 ** min(int(np.log2(abs(job.problem.reduction.divisor or job.problem.taps))), 14)
        return [g], [reference.vjp(function, x, g, **options)]
    power, gain = job.problem.reduction.power, job.problem.reduction.gain
    if not 0.5 <= power <= 32:
        x = np.ones_like(x)  # any other value would leave the range of float32
    with np.errstate(over="ignore"):
        exact = (function(x**power, **options) * gain) ** (1 / power)
    return [x], [np.where(exact > mx.finfo(job.problem.dtype).max, np.inf, exact)]


def _maxima(job: Job, x: np.ndarray, g: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    function, options = _reference_call(job.problem, "max")
    if x.dtype.kind == "i":
        x = x.astype(dtype_name(job.problem.dtype))
    maxima, indices = function(x, **options, return_indices=True)
    if job.task in ("pool", "indices", "winners"):
        return [x], [{"target": maxima, "tags": indices}[name] for name in job.outputs]
    if not job.problem.reduction.split_ties:
        return [g, indices], [reference.vjp(function, x, g, **options)]
    total = partial(_reference_call(job.problem, "avg")[0], **options, divisor_override=1)
    ties = np.sum([total(1.0 * (x == value)) * (maxima == value) for value in np.unique(x)], axis=0)
    if job.task == "ties":
        return [x], [maxima, ties]
    gradient = reference.vjp(function, x, g, **options, ties="split")
    return [g / np.maximum(ties, 1), maxima, x], [gradient]


def _unpooling(
    problem: Problem, rng: np.random.Generator
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    samples, *pooled, channels = problem.pooled_shape
    count = int(np.prod(pooled))
    distinct = rng.permutation(max(problem.plane, count) + 2)[:count] - 1
    indices = np.tile(distinct.reshape(1, *pooled, 1), (samples, *[1] * len(pooled), channels))
    values = rng.choice(_VALUES, indices.shape)
    unpool = getattr(reference, f"max_unpool{len(pooled)}d")
    full = unpool(values, indices, 1, output_size=[axis.size for axis in problem.axes])
    return [values, indices], [full]


def _blending(
    problem: Problem, x: np.ndarray, rng: np.random.Generator
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    entries, blended = [], x
    for dim, axis in enumerate(problem.axes, 1):
        cells = rng.integers(0, axis.size, (axis.out, 2), np.int32)
        weights = (rng.choice(_VALUES, (axis.out, 2)) / 8).astype(np.float32)
        entries.append(np.hstack([cells, weights.view(np.int32)]))
        pairs = np.moveaxis(blended, dim, -1)[..., cells]
        blended = np.moveaxis((pairs * weights).sum(-1), -1, dim)
    return [x, np.vstack(entries)], [blended]
