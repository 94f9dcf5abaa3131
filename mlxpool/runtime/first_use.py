"""Proves a choice's kernels on a tiny input before they serve user data."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from mlxpool.core.arguments import AxisPadding
from mlxpool.core.axes import Adaptive, Axis, sliding_axis
from mlxpool.core.dtypes import to_numpy
from mlxpool.core.job import WindowJob
from mlxpool.core.launch import Launcher, Plan
from mlxpool.core.problem import Problem
from mlxpool.core.streams import Placed
from mlxpool.core.windows import Windows
from mlxpool.runtime import parity
from mlxpool.schedules.choice import Choice


def check(problem: Problem, choice: Choice, launcher: Callable[[Plan], Launcher]) -> None:
    """Raises if the kernels do not compile, do not launch, or differ from the op's plain form."""
    small, cpu = miniature(problem, choice), Placed(mx.cpu)
    job = small.op.job(small)
    plan = choice.plan(job) if job else None
    if plan is None:
        raise ValueError("it has no small case to be tried on")
    inputs = small.op.example(small, cpu, np.random.default_rng(0))
    stream = mx.gpu if mx.is_available(mx.Device(mx.gpu)) else mx.cpu
    expected = small.op.plain(small, cpu, *inputs)
    for actual, wanted in zip(launcher(plan)(inputs, stream), expected, strict=True):
        if difference := parity.mismatch(actual, to_numpy(wanted)):
            raise ValueError(difference)


def miniature(problem: Problem, choice: Choice) -> Problem:
    """A small problem that the choice runs with the very same kernels.

    Windows of any other type than `Windows` make their own, with a method `miniature`.
    """
    windows, job = problem.windows, problem.op.job(problem)
    if not isinstance(windows, Windows):
        return problem.replace(windows=windows.miniature())
    *outer, row = windows.axes
    is_global = isinstance(job, WindowJob) and job.is_global
    axes = [_small_axis(choice, axis, is_global, is_row=False) for axis in outer]
    axes.append(_small_axis(choice, row, is_global, is_row=True))
    channels = windows.channels
    if channels > 16 and not hasattr(choice, "stage"):
        channels = 8 + channels % 8
    leading = tuple(min(size, 2) for size in windows.leading)
    small = Windows(tuple(axes), leading, channels, windows.channels_last)
    if small.tap_dtype != windows.tap_dtype and isinstance(job, WindowJob) and job.keyed:
        small = _with_taps_of(small, windows)
    return problem.replace(windows=small)


def _with_taps_of(small: Windows, windows: Windows) -> Windows:
    """One long row, so that taps need the type that they have in the real windows."""
    cells = 2 ** (4 * min(windows.tap_dtype.size, 4)) + 7
    *outer, row = small.axes
    if isinstance(row, Adaptive):
        outer = [Adaptive(min(axis.out, 2), min(axis.out, 2)) for axis in outer]
        row = Adaptive(cells * min(row.out, 2), min(row.out, 2))
    else:
        outer = [sliding_axis(1, 1, 1, axis.dilation, (0, 0), False) for axis in outer]
        row = sliding_axis(cells * row.dilation, cells, cells, row.dilation, (0, 0), False)
    leading = (1,) * len(small.leading)
    return small._replace(axes=(*outer, row), leading=leading)


def _small_axis(choice: Choice, axis: Axis, is_global: bool, is_row: bool) -> Axis:
    size = 43 if is_row else 5
    if isinstance(axis, Adaptive):
        return Adaptive(min(axis.size, size), min(axis.out, 3))
    if is_global:
        return sliding_axis(size, size, size, 1, (0, 0), False)
    if choice.variant == "reduce":  # its window is not compiled in
        padding: AxisPadding = (min(axis.before, 2), min(axis.after, 2))
        return sliding_axis(size, min(axis.kernel, 3), 2, min(axis.dilation, 2), padding, False)
    # Dropping eight windows at a time keeps rows divisible by the same vector widths.
    kept, period = getattr(choice, "tile_w" if is_row else "tile_h", 1) + 1, 8 if is_row else 1
    dropped = max(min(axis.out - kept, (axis.size - 1) // axis.stride), 0) // period * period
    return axis._replace(size=axis.size - dropped * axis.stride, out=axis.out - dropped)
