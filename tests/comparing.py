"""Compares arrays, and a pool and its gradient with the reference's."""

import mlx.core as mx
import numpy as np

import mlxpool
from mlxpool import reference
from mlxpool.core.dtypes import to_numpy
from mlxpool.runtime.parity import TOLERANCE

# Where the expected array is MLX's too, and so has been rounded at every step.
BOTH_ROUNDED = {mx.float32: 2e-4, mx.float16: 2e-2, mx.bfloat16: 1e-1}


def assert_close(actual, expected, tolerance=None, *, exact=False):
    """Relative to each value, and to the largest. NaN matches NaN, and integers match exactly."""
    if isinstance(expected, mx.array):
        assert actual.dtype == expected.dtype
        tolerance, expected = tolerance or BOTH_ROUNDED.get(actual.dtype), to_numpy(expected)
    if isinstance(actual, mx.array):
        tolerance, actual = tolerance or TOLERANCE.get(actual.dtype), to_numpy(actual)
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    if exact or actual.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance, expected = tolerance or TOLERANCE[mx.float32], expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1 / 8)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * largest / 2)


def in_mlx(value):
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return [mx.array(each) for each in value]
    return mx.array(value) if isinstance(value, np.ndarray) else value


def normal(rng, shape, dtype=mx.float32):
    """Values that are exact in the type."""
    return to_numpy(mx.array(rng.standard_normal(shape)).astype(dtype)).astype(np.float32)


def value_and_gradient(function, x, cotangent):
    (y,), (gradient,) = mx.vjp(function, [x], [cotangent])
    return y, gradient


def assert_matches_reference(name, x, *args, dtype=mx.float32, **options):
    """Values, any indices, and the gradient of x."""
    judge = getattr(reference, name)
    converted = {key: in_mlx(value) for key, value in options.items()}

    def pool(x):
        results = getattr(mlxpool, name)(x, *map(in_mlx, args), **converted)
        return results if isinstance(results, tuple) else (results,)

    expected, given = judge(x, *args, **options), mx.array(x).astype(dtype)
    values, *indices = expected if isinstance(expected, tuple) else (expected,)
    cotangent = normal(np.random.default_rng(1), values.shape, dtype)
    y, gradient = value_and_gradient(lambda x: pool(x)[0], given, mx.array(cotangent).astype(dtype))
    assert y.dtype == gradient.dtype == dtype
    assert_close(y, values)
    assert_close(gradient, reference.vjp(judge, x, cotangent, *args, **options))
    for actual, wanted in zip(pool(given)[1:], indices, strict=True):
        np.testing.assert_array_equal(actual, wanted)
