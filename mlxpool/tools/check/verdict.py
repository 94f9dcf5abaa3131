"""Runs one trial, strictly, and compares it with the reference."""

from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlxpool.core.dtypes import to_numpy
from mlxpool.fusion.interface import unfuse
from mlxpool.reference.gradients import LINEARIZATIONS, Linearized
from mlxpool.runtime import backends, parity
from mlxpool.runtime.backends import Backend
from mlxpool.tools.cases.record import Case
from mlxpool.tools.cases.values import Values
from mlxpool.tools.check.trials import Trial
from mlxpool.tools.jobs import Application, dictating, listed


def failure_of(trial: Trial, backend: Backend) -> str | None:
    """Why the trial fails, or None."""
    try:
        with dictating(backend, dict(trial.kernels)):
            return next(iter(differences(trial)), None)
    except Exception as error:  # whatever went wrong belongs in the report
        return f"{type(error).__name__}: {error}"


def differences(trial: Trial) -> list[str]:
    """On the back end in use."""
    compared = ((what, mismatch(ours, right, exact)) for what, ours, right, exact in _pairs(trial))
    return [f"{what}: {how}" for what, how in compared if how]


def judged(case: Case, operands: Sequence[mx.array]) -> tuple[list[np.ndarray], Any]:
    """The reference's results and its pullback. Either may be missing."""
    if reference := case.reference or LINEARIZATIONS.get(str(case.function)):
        given = case.bound(reference)(*exactly(operands))
        results, pullback = given if isinstance(given, Linearized) else (given, None)
        return listed(results), pullback
    return [], None


def _pairs(trial: Trial) -> Iterator[tuple[str, mx.array, np.ndarray, bool]]:
    """What is compared, ours, the judge's, and whether they must match to the bit."""
    application, exact = trial.applied(), trial.record.exact
    values, *others = application.results()
    expected, pullback = judged(trial.case, application.operands)
    wanted, *rest = expected or _plainly(trial.case, application)
    yield "values", values, wanted, exact
    for other, right in zip(others, rest, strict=True):
        yield "values" if other.dtype == values.dtype else "indices", other, right, exact
    if not trial.gradient:
        return
    cotangent = Values(values.shape).made(values.dtype, seed=99)
    (trained,), gradients = application.trained(cotangent)
    yield "values in training", trained, wanted, exact
    # The reference differentiates only the first argument.
    slopes = listed(pullback(*exactly([cotangent]))) if pullback else []
    if len(slopes) < len(gradients):
        slopes += _plainly(trial.case, application, cotangent)[len(slopes) :]
    for gradient, slope in zip(gradients, slopes, strict=True):
        yield "gradient", gradient, slope, False


def exactly(arrays: Sequence[mx.array]) -> list[np.ndarray]:
    mx.eval(arrays)
    values = map(to_numpy, arrays)
    return [each.astype(np.float64) if each.dtype.kind == "f" else each for each in values]


def _plainly(case: Case, application: Application, *cotangent: mx.array) -> list[np.ndarray]:
    """The results, or a cotangent's gradients: in float32, by MLX's own operations on the CPU."""
    function = case.bound(unfuse(case.function) if callable(case.function) else None)
    operands, given = exactly(application.operands), exactly(cotangent)
    with mx.stream(mx.cpu), backends.use_backend("mlx"):
        judge = application._replace(function=function, operands=list(map(mx.array, operands)))
        return exactly(judge.trained(mx.array(given[0]))[1] if given else judge.results())


def mismatch(actual: mx.array, expected: np.ndarray, exact: bool) -> str | None:
    # In some releases of MLX, a compiler's error aborts the process if NumPy is first to meet it.
    mx.eval(actual)
    if exact or not mx.issubdtype(actual.dtype, mx.floating):
        return parity.mismatch(actual, expected, exact=True)
    # Where large terms cancel, what is left carries their rounding.
    typical = (
        np.median(np.abs(expected[np.isfinite(expected)])) if np.isfinite(expected).any() else 1
    )
    scale = 2.0 ** -int(np.log2(max(typical, 1)))
    return parity.scaled_mismatch(actual * scale, expected * scale)
