"""Rounding, subnormals and shuffles, as Macs may differ in them."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from mlxpool.metal import launcher
from tests.conftest import GPU
from tests.emulator import Device, emulating
from tests.mac import as_a_mac
from tests.spy import launches
from tests.variant_cases import variant_case


@pytest.mark.parametrize("name", ["reduce-parts", "reduce-staged", "reduce-strips"])
def test_every_cell_of_a_long_sum_counts(kernels, name):
    """With NaN about, or in 16 bits, a large window's average would hide a lost cell."""
    case, forced = variant_case(name, "avg", mx.float32)
    with launches(kernels, forced) as ran:
        replace(case, values="normal").check_values()
    assert ran["pool"] == forced["pool"]


@pytest.mark.emulated
@pytest.mark.parametrize("flushes", [True, False])
def test_subnormals_tie_with_zero_on_a_gpu_that_flushes_them(flushes):
    rows = np.array([[0, 1e-40], [1e-40, 2e-40], [-1, 1e-40], [1e-40, 2e-38]], np.float32)
    x = mx.array(rows.reshape(1, 8, 1))
    with emulating(Device(flushes_subnormals=flushes)), as_a_mac() as metal, launches(metal) as ran:
        values, indices = mlxpool.max_pool1d(x, 2, return_indices=True)
        mx.eval(values, indices)
    winners = [0, 2, 5, 7] if flushes else [1, 3, 5, 7]
    assert indices.flatten().tolist() == winners
    assert np.abs(np.array(values).ravel() - rows.max(1)).max() < np.finfo(np.float32).tiny
    assert "indices" in ran


@pytest.mark.emulated
def test_the_barrier_tree_gives_the_same_bits_on_a_gpu_without_shuffles():
    case, forced = variant_case("reduce-chunked", "avg", mx.float16)
    x, results = replace(case, values="normal").input(), []
    for has_simd in (True, False):
        with emulating(Device(has_simd=has_simd)), as_a_mac() as metal, launches(metal, forced):
            results.append(case(x).tolist())
            assert launcher.has_shuffles() == has_simd
    assert results[0] == results[1]


def sigmoid_in_steps(x, step):
    """As MLX's GPU kernels compute it, with each step rounded to a type."""

    def rounded(exact):
        return np.array(mx.array(exact.astype(np.float32)).astype(step).astype(mx.float32), float)

    low = rounded(1 / rounded(1 + rounded(np.exp(np.abs(x)))))
    return rounded(np.where(x < 0, low, 1 - low))


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_a_sigmoid_that_decides_ties_rounds_as_the_gpus_own(kernels, dtype):
    """Metal's takes float16 through float32, and rounds once."""
    x = mx.linspace(-9, 9, 2048).astype(dtype).reshape(1, -1, 8)
    if GPU:
        wanted = mx.sigmoid(x)
    else:
        step = mx.float32 if dtype == mx.float16 else dtype
        exact = np.array(x.astype(mx.float32), float)
        wanted = mx.array(sigmoid_in_steps(exact, step), mx.float32).astype(dtype)

    def agrees(x, wanted):
        return mlxpool.max_pool1d(mx.sigmoid(x), 2) == wanted

    with mlxpool.use_backend("mlx"):
        wanted = mlxpool.max_pool1d(wanted, 2)
    with launches(kernels) as ran:
        assert mlxpool.fuse(agrees)(x, wanted).all()
    assert ran
