"""Proves a choice's kernels on a small input before they serve user data."""

import contextlib
import hashlib
import platform
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxpool.core.dtypes import to_numpy
from mlxpool.core.launch import Launcher, Plan
from mlxpool.core.problem import Problem
from mlxpool.core.streams import Placed
from mlxpool.core.windows.axes import Sliding
from mlxpool.core.windows.planes import Windows
from mlxpool.metal import launcher as metal_launcher
from mlxpool.runtime import parity, tuning
from mlxpool.runtime.miniature import miniature
from mlxpool.runtime.reliance import MLX_VERSION
from mlxpool.schedules.choice import Choice

_NUDGES = (1, -1, 2, 3, 4)
# How far a result may stray, in units of what a nudge to the inputs does to the plain form's.
_SENSITIVITY_MARGIN = 4
_FLOAT16_SPACING = 2.0**-23  # twice that of its subnormals


def check(
    problem: Problem, choice: Choice, plan: Plan, launcher: Callable[[Plan], Launcher]
) -> None:
    """`prove`, unless these kernels have already passed on this machine."""
    receipt = _receipt(problem, choice, plan)
    with contextlib.suppress(OSError):
        if receipt.exists():
            return
    prove(problem, choice, plan, launcher)
    # With no folder to write to, the next process proves them again.
    with contextlib.suppress(OSError):
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def all_at_once(inputs: int) -> list[range]:
    """No input misaligned, and then all, since a kernel may have a copy for each case."""
    return [range(0), range(inputs)]


def each_in_turn(inputs: int) -> list[range]:
    """No input misaligned, and then each one alone."""
    return [range(0), *(range(place, place + 1) for place in range(inputs))]


def prove(
    problem: Problem,
    choice: Choice,
    plan: Plan,
    launcher: Callable[[Plan], Launcher],
    misaligned: Callable[[int], Iterable[Container[int]]] = all_at_once,
) -> None:
    """Raises if the kernels do not compile, do not launch, or differ from the op's plain form.

    `misaligned` gives, for each run, the inputs that start between vector boundaries as slices may.
    """
    small, small_plan = miniature(problem, choice, plan)
    cpu = Placed(mx.cpu)
    inputs = small.op.example(small, cpu, np.random.default_rng(0))

    def plain(arrays: Sequence[mx.array]) -> list[np.ndarray]:
        return [to_numpy(result) for result in small.op.plain(small, cpu, *arrays)]

    run, wanted = launcher(small_plan), plain(inputs)
    for places in misaligned(len(inputs)):
        given = [_misaligned(x, cpu) if i in places else x for i, x in enumerate(inputs)]
        results = run(given, _device())
        # In some releases of MLX, a compiler's error aborts the process if NumPy meets it first.
        mx.eval(results)
        for index, (result, expected) in enumerate(zip(results, wanted, strict=True)):
            actual = to_numpy(result)
            with np.errstate(all="ignore"):
                wrong = _differs(actual, expected, result.dtype, small.op.inexact_types())
                for nudged in _nudged(inputs, cpu) if wrong.any() else ():
                    wrong &= ~_excused(actual, expected, plain(nudged)[index])
            if wrong.any():
                raise ValueError(parity.describe(wrong, actual, expected))


def edges(problem: Problem) -> tuple[bool, ...]:
    """Whether each axis is padded. One kernel serves both cases, by code that they do not share."""
    axes = problem.windows.axes if isinstance(problem.windows, Windows) else ()
    return tuple(isinstance(axis, Sliding) and axis.before > 0 for axis in axes)


def _device() -> mx.Device:
    """Emulated kernels run on the CPU."""
    return mx.Device(mx.gpu if mx.is_available(mx.Device(mx.gpu)) else mx.cpu)


def _misaligned(array: mx.array, cpu: Placed) -> mx.array:
    longer = cpu.concatenate([cpu.zeros(1, array.dtype), cpu.flatten(array)])
    return cpu.reshape(cpu.split(longer, [1])[1], array.shape)


def _receipt(problem: Problem, choice: Choice, plan: Plan) -> Path:
    device = mx.device_info(_device())
    machine = (device["device_name"], device["architecture"], platform.version(), MLX_VERSION)
    texts = [metal_launcher.definition(launch.kernel) for launch in plan.launches]
    digest = hashlib.sha256(repr((machine, choice, edges(problem), texts)).encode())
    return tuning.cache_folder() / "checked" / digest.hexdigest()[:32]


def _differs(
    actual: np.ndarray, expected: np.ndarray, dtype: mx.Dtype, earlier: Iterable[mx.Dtype] = ()
) -> np.ndarray:
    """A result is no more exact than the `earlier` types in which its steps were rounded."""
    if dtype not in parity.TOLERANCE:
        return actual != expected
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    # Measured against the results' own size: a large window's gradient is nearly zero.
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    relative = max(parity.TOLERANCE.get(each, 0) for each in (dtype, *earlier))
    absolute = relative * (np.median(sizes) if sizes.size else 1)
    absolute += _FLOAT16_SPACING * (dtype == mx.float16)
    close = np.isclose(actual, expected, relative, absolute, equal_nan=True)
    # Whether an infinity turns into NaN can depend on the order of the arithmetic.
    spoilt = (np.isnan(actual) & np.isinf(expected)) | (np.isinf(actual) & np.isnan(expected))
    return ~(close | spoilt)


def _nudged(inputs: Sequence[mx.array], cpu: Placed) -> Iterator[list[mx.array]]:
    """The inputs, each float moved by about one rounding. Equal values stay equal."""

    def nudge(array: mx.array, seed: int) -> mx.array:
        if not mx.issubdtype(array.dtype, mx.floating):
            return array
        values = np.atleast_1d(to_numpy(array)).astype(np.float32)
        # All up and all down, which undoes any cancelling; then each value its own way.
        direction = np.sign(values * seed if abs(seed) == 1 else np.sin(values * 977 * seed + seed))
        direction[~np.isfinite(values)] = 0
        step = max(float(mx.finfo(array.dtype).eps), 2.0**-20)
        moved = (values * (1 + step * direction)).reshape(array.shape)
        return cpu.astype(mx.array(moved), array.dtype)

    for seed in _NUDGES:
        yield [nudge(array, seed) for array in inputs]


def _excused(actual: np.ndarray, expected: np.ndarray, nudged: np.ndarray) -> np.ndarray:
    """Where rounding decides the result, as in the root of a sum that cancels."""
    actual, expected, nudged = (each.astype(np.float64) for each in (actual, expected, nudged))
    near = np.abs(actual - expected) <= _SENSITIVITY_MARGIN * np.abs(nudged - expected)
    return near | (np.isfinite(nudged) != np.isfinite(expected))
