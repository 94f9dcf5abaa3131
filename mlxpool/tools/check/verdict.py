"""Runs one case, strictly, and compares it with the reference."""

from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from mlxpool import reference
from mlxpool.runtime import backends, parity
from mlxpool.runtime.backends import Backend
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.tools.check.cases import OPS, Case

Differences = Iterator[tuple[str, str | None]]


def failure_of(case: Case, backend: Backend) -> str | None:
    """Why the case fails, or None."""
    if isinstance(backend, GpuBackend):
        backend = backend.strict(case.choices)
    compare = _unpooling if OPS[case.op].stem == "unpool" else _pooling
    try:
        with backends.using(backend):
            return next((f"{what}: {how}" for what, how in compare(case) if how), None)
    except Exception as error:  # whatever went wrong belongs in the report
        return f"{type(error).__name__}: {error}"


def _draw(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Sixteenths: exact in every floating type, and coarse enough to tie."""
    return np.round(rng.standard_normal(shape) * 16) / 16


def _input(case: Case, rng: np.random.Generator) -> np.ndarray:
    op = OPS[case.op]
    if mx.issubdtype(case.dtype, mx.integer):
        limits = np.iinfo(case.dtype_name)
        return rng.integers(limits.min, limits.max, case.shape, case.dtype_name, endpoint=True)
    x = _draw(rng, case.shape)
    if op.stem == "max" and not op.gradient:
        x.flat[rng.integers(x.size, size=2)] = np.nan
    return np.abs(x) if op.stem == "lp" else x


def _pooling(case: Case) -> Differences:
    op, rng = OPS[case.op], np.random.default_rng(0)
    x, oracle = _input(case, rng), getattr(reference, case.function_name)
    array = mx.array(x).astype(case.dtype)
    actual, expected = case.pool(array), oracle(x, **case.options)
    if "return_indices" in op.options:
        yield "indices", parity.mismatch(actual[1], expected[1])
        actual, expected = actual[0], expected[0]
    if op.stem == "max":
        yield "values", parity.mismatch(actual, expected, exact=True)
    else:
        yield "values", parity.scaled_mismatch(actual, expected)
    if op.gradient:
        cotangent = _draw(rng, expected.shape)
        if op.stem == "lp":  # its terms carry the result's rounding, so they must not cancel
            cotangent = np.abs(cotangent)
        _, (gradient,) = mx.vjp(case.pool, [array], [mx.array(cotangent).astype(case.dtype)])
        wanted = reference.vjp(oracle, x, cotangent, **case.options)
        yield "gradient", parity.scaled_mismatch(gradient, wanted)


def _unpooling(case: Case) -> Differences:
    max_pool = getattr(reference, case.function_name.replace("unpool", "pool"))
    x = _draw(np.random.default_rng(0), case.shape)
    values, indices = max_pool(x, **case.options, return_indices=True)
    size = {"output_size": case.window.spatial}
    expected = getattr(reference, case.function_name)(values, indices, **case.options, **size)
    actual = case.pool(mx.array(values).astype(case.dtype), mx.array(indices), **size)
    yield "values", parity.mismatch(actual, expected, exact=True)
