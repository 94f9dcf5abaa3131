"""Runs one case, strictly, and compares it with the reference."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlxpool.core.dtypes import to_numpy
from mlxpool.fusion.interface import unfuse
from mlxpool.runtime import backends, parity
from mlxpool.runtime.backends import Backend
from mlxpool.tools.check.cases import Case
from mlxpool.tools.check.specimen import sixteenths
from mlxpool.tools.jobs import Application, dictating


def failure_of(case: Case, backend: Backend) -> str | None:
    """Why the case fails, or None."""
    try:
        with dictating(backend, dict(case.kernels)):
            differences = [f"{what}: {how}" for what, how in _differences(case) if how]
        return next(iter(differences), None)
    except Exception as error:  # whatever went wrong belongs in the report
        return f"{type(error).__name__}: {error}"


def _differences(case: Case) -> Iterator[tuple[str, str | None]]:
    specimen, rng = case.specimen, np.random.default_rng(0)
    application = specimen.applied(case.dtype, rng)
    results, operands = application.results(), _exactly(application.operands)
    if specimen.reference:
        expected = specimen.reference(*operands)
    else:
        expected = _plainly(application, Application.results)
    expected = expected if isinstance(expected, (tuple, list)) else [expected]
    for result, wanted in zip(results, expected, strict=True):
        floating = mx.issubdtype(result.dtype, mx.floating)
        what = "values" if floating or result is results[0] else "indices"
        yield what, _mismatch(result, wanted, specimen.exact or not floating)
    if not specimen.differentiated:
        return
    cotangent = sixteenths(rng, results[0].shape)
    (trained,), gradients = application.trained(mx.array(cotangent).astype(results[0].dtype))
    yield "values in training", _mismatch(trained, expected[0], specimen.exact)
    if specimen.reference_vjp:
        slopes = specimen.reference_vjp(cotangent, *operands)
    else:
        slopes = _plainly(application, lambda judge: judge.trained(mx.array(cotangent))[1])
    for gradient, wanted in zip(gradients, slopes, strict=True):
        yield "gradient", _mismatch(gradient, wanted, exact=False)


def _exactly(arrays: Sequence[mx.array]) -> list[np.ndarray]:
    mx.eval(arrays)
    values = map(to_numpy, arrays)
    return [each.astype(np.float64) if each.dtype.kind == "f" else each for each in values]


def _plainly(application: Application, run: Callable[[Application], Any]) -> list[np.ndarray]:
    """In float32, with MLX's own operations on the CPU."""
    with mx.stream(mx.cpu), backends.use_backend("mlx"):
        operands = [mx.array(each) for each in _exactly(application.operands)]
        function = unfuse(application.function)
        return _exactly(run(application._replace(function=function, operands=operands)))


def _mismatch(actual: mx.array, expected: np.ndarray, exact: bool) -> str | None:
    # In some releases of MLX, a compiler's error aborts the process if NumPy is first to meet it.
    mx.eval(actual)
    if exact:
        return parity.mismatch(actual, expected, exact=True)
    # Where large terms cancel, what is left carries their rounding.
    typical = (
        np.median(np.abs(expected[np.isfinite(expected)])) if np.isfinite(expected).any() else 1
    )
    scale = 2.0 ** -int(np.log2(max(typical, 1)))
    return parity.scaled_mismatch(actual * scale, expected * scale)
