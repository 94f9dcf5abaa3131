"""Lp pooling is right wherever its answer is finite, and its gradient is a kernel."""

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from mlxpool import reference
from mlxpool.core.dtypes import to_numpy
from tests.spy import launches

WINDOW = {"kernel_size": 3, "stride": 2}


def values_and_gradient(x, power):
    def pool(x):
        return mlxpool.lp_pool2d(x, power, **WINDOW)

    (y,), (gradient,) = mx.vjp(pool, [x], [mx.ones((len(x), 3, 3, 8), x.dtype)])
    return to_numpy(y).astype(np.float64), to_numpy(gradient)


def expected(x, power):
    gradient = reference.vjp(reference.lp_pool2d, x, np.ones((len(x), 3, 3, 8)), power, **WINDOW)
    return reference.lp_pool2d(x, power, **WINDOW), gradient


@pytest.mark.parametrize("power", [1.5, 2, 16, 300])
def test_powers_neither_overflow_nor_underflow(backend, power):
    scales = (2.0 ** np.array([-120, -70, -45, 0, 44, 70, 122])).reshape(-1, 1, 1, 1)
    x = np.random.default_rng(0).uniform(0.5, 1.5, (len(scales), 7, 7, 8)).astype(np.float32)
    y, gradient = values_and_gradient(mx.array(x * scales), power)
    wanted, wanted_gradient = expected(x, power)
    np.testing.assert_allclose(y / scales, wanted, rtol=1e-5)
    np.testing.assert_allclose(gradient, wanted_gradient, rtol=1e-6 * (10 + power), atol=1e-6)


def test_a_small_window_beside_a_huge_one_keeps_its_value(backend):
    x = np.full((1, 7, 7, 8), 1e-30, np.float32)
    x[0, 0, 0] = 1e30
    y, gradient = values_and_gradient(mx.array(x), 2)
    np.testing.assert_allclose(y[0, [0, 2], 0, 0], [1e30, 3e-30], rtol=1e-6)
    np.testing.assert_allclose(gradient[0, [0, 6], 0, 0], [1, 1 / 3], rtol=1e-6)


def test_a_bfloat16_gradient_is_off_by_one_rounding_at_a_high_power(backend):
    x = mx.array(np.random.default_rng(0).uniform(0.5, 1.5, (2, 7, 7, 8))).astype(mx.bfloat16)
    gradient = values_and_gradient(x, 16)[1]
    np.testing.assert_allclose(gradient, expected(to_numpy(x), 16)[1], rtol=2**-8)


def test_the_gradient_is_one_kernel(kernels):
    with launches(kernels) as ran:
        values_and_gradient(mx.ones((1, 7, 7, 8)), 2)
    assert set(ran) == {"pool", "spread"}
