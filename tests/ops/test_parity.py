"""Seeded random calls against the reference and PyTorch, on every back end."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from sklearn.datasets import load_sample_image

import mlxpool
from mlxpool import reference
from mlxpool.core.dtypes import to_numpy
from tests.cases import INTEGERS, Case, assert_close, random_case
from tests.conftest import GPU

FAMILIES = ["max", "avg", "lp", "adaptive_max", "adaptive_avg"]
# Nearly every case compiles new kernels, which is slowest in the emulator.
SEEDS = range(12 if GPU else 6)


def check_against_reference(case):
    case.check_values()
    case.check_gradient()
    if case.is_max:
        case.check_indices()
    if case.function.startswith("max"):
        case.check_gradient(ties="split")


def check_against_torch(case):
    def to_torch(array):
        tensor = torch.from_numpy(to_numpy(array)).double()
        return (tensor.movedim(-1, 1) if case.layout == "channels_last" else tensor).contiguous()

    def from_torch(tensor):
        return (
            (tensor.movedim(1, -1) if case.layout == "channels_last" else tensor).detach().numpy()
        )

    x = case.input()
    source = to_torch(x).requires_grad_()
    function = getattr(torch.nn.functional, case.function)
    if case.is_max:
        expected, indices = function(source, **case.options, return_indices=True)
        assert_close(case(x, return_indices=True)[1], from_torch(indices))
    else:
        expected = function(source, **case.options)
    assert_close(case(x), from_torch(expected), exact=case.is_max)
    cotangent, gradient = case.gradient(x)
    expected.backward(to_torch(cotangent))
    # PyTorch's Lp gradient is NaN in a window of zeros, where ours is zero.
    assert_close(gradient, np.nan_to_num(from_torch(source.grad)))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_matches_reference(backend, family, seed):
    check_against_reference(random_case(seed, family))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_matches_torch(backend, family, seed):
    check_against_torch(random_case(1000 + seed, family, torch_compatible=True))


@pytest.mark.parametrize("family", FAMILIES)
def test_many_more_cases_on_the_cpu(family):
    with mx.stream(mx.cpu):
        for seed in range(100, 200):
            check_against_reference(random_case(seed, family))
            check_against_torch(random_case(1000 + seed, family, torch_compatible=True))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_max(backend, dtype):
    window = {"kernel_size": 3, "stride": 2, "padding": 1}
    Case("max_pool2d", (2, 8, 7, 9), window, "channels_last", dtype).check_values()
    Case("max_pool2d", (2, 3, 7, 9), window, "channels_first", dtype).check_indices()


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_unpool_and_its_gradient(backend, rank, layout):
    window = {"kernel_size": 3, "stride": 2, "padding": 1}
    pool = Case(f"max_pool{rank}d", (2, 3, *[7] * rank), window, layout)
    _, indices = pool(to_numpy(pool.input()), reference, return_indices=True)
    # Overlapping windows repeat indices; with fresh values, the last has to win.
    values, cotangent = mx.random.normal(indices.shape, key=mx.random.key(0)), pool.input(seed=2)
    unpool = Case(f"max_unpool{rank}d", (), window, layout)
    (full,), (gradient,) = mx.vjp(
        lambda values: unpool(values, indices=mx.array(indices)), [values], [cotangent]
    )
    assert_close(full, unpool(to_numpy(values), reference, indices=indices), exact=True)
    function = getattr(reference, unpool.function)
    arrays = (to_numpy(values), to_numpy(cotangent), indices)
    assert_close(gradient, reference.vjp(function, *arrays, **window, layout=layout), exact=True)


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize("function", ["global_avg_pool", "global_max_pool"])
def test_global_pools(backend, function, layout):
    for shape in [(2, 8, 50), (3, 8, 7, 7), (1, 8, 3, 4, 5)]:
        Case(function, shape, {"keepdims": len(shape) == 4}, layout).check_values()
    Case(function, (3, 8, 7, 7), {}, layout).check_gradient()


@pytest.mark.parametrize("function", ["max_pool2d", "avg_pool2d"])
def test_very_large_overlapping_window(backend, function):
    case = Case(function, (1, 4, 40, 42), {"kernel_size": 33, "stride": 1, "padding": 16})
    case.check_values()
    assert backend == "mlx" or "first of 2 passes" in mlxpool.explain(case, case.input()).notes


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_photograph(backend, layout):
    photo = load_sample_image("china.jpg")
    photo = photo if layout == "channels_last" else photo.transpose(2, 0, 1)
    window = {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}
    Case("max_pool2d", (), window, layout).check_values(mx.array(photo))
    Case("avg_pool2d", (), window, layout).check_values(mx.array(photo) / 255)


def test_float64_keeps_its_precision_on_the_cpu_stream():
    data = np.random.default_rng(0).random((2, 9, 9, 3))
    x = mx.array(data, mx.float64)
    for name, arguments in [("avg_pool2d", (3, 2, 1)), ("max_pool2d", (3,)), ("lp_pool2d", (3, 2))]:
        result = getattr(mlxpool, name)(x, *arguments, stream=mx.cpu)
        assert result.dtype == mx.float64
        assert_close(result, getattr(reference, name)(data, *arguments))
