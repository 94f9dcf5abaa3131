"""Every record's calls against the reference and PyTorch, on every back end."""

import itertools

import mlx.core as mx
import numpy as np
import pytest
import torch
from sklearn.datasets import load_sample_image

import mlxpool
from mlxpool import reference
from mlxpool.core.dtypes import to_numpy
from mlxpool.tools.cases.values import LAST, Values
from mlxpool.tools.check.trials import Trial
from mlxpool.tools.jobs import listed
from tests.cases import INTEGERS, Case
from tests.comparing import assert_close
from tests.conftest import GPU
from tests.records import EXAMPLES, PUBLIC, assert_right, drawn, each_record

# PyTorch's function of the same name takes the same arguments, or refuses them. It runs in
# float64, which would move a resize's samples: test_interpolate.py compares those in float32.
IN_PYTORCH = [
    name
    for name, record in PUBLIC.items()
    if record.planewise
    and name != "interpolate"
    and len(record.examples[0].operands) == 1
    and hasattr(torch.nn.functional, record.examples[0].function)
]


def matches_torch(trial):
    """False if PyTorch refuses the call."""
    case, application = trial.case, trial.applied()

    def to_torch(array):
        tensor = torch.from_numpy(to_numpy(array)).double()
        return (tensor.movedim(-1, 1) if case.layout == LAST else tensor).contiguous()

    def from_torch(tensor):
        return (tensor.movedim(1, -1) if case.layout == LAST else tensor).detach().numpy()

    def theirs(*arguments, layout=None, dilation=1, **options):
        options |= {"dilation": dilation} if dilation != 1 else {}
        return getattr(torch.nn.functional, case.function)(*arguments, **options)

    (x,) = map(to_torch, application.operands)
    try:
        expected = listed(case.bound(theirs)(x.requires_grad_()))
    except (TypeError, RuntimeError, ValueError):
        return False
    for ours, wanted in zip(application.results(), expected, strict=True):
        assert_close(ours, from_torch(wanted), exact=trial.record.exact)
    cotangent = Values(from_torch(expected[0]).shape).made(application.operands[0].dtype, 1)
    expected[0].backward(to_torch(cotangent))
    # PyTorch's Lp gradient is NaN in a window of zeros, where ours is zero.
    assert_close(application.trained(cotangent)[1][0], np.nan_to_num(from_torch(x.grad)))
    return True


def check_against_torch(record, count):
    taken = (seed for seed in range(1000, 1000 + 20 * count) if matches_torch(drawn(record, seed)))
    assert len(list(itertools.islice(taken, count))) == count


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_match_the_reference(backend, name):
    record, case = EXAMPLES[name]
    assert_right(Trial(record, case, "float32", record.differentiable))


def count_of_calls(record, backend):
    """Nearly every call compiles new kernels, which is slowest in the emulator."""
    return 12 if GPU or backend == "mlx" else 2 if [*record.grid()] else 1


@each_record()
def test_random_calls_match_the_reference(backend, record):
    for seed in range(count_of_calls(record, backend)):
        assert_right(drawn(record, seed + 1))  # the examples have had float32


@each_record(IN_PYTORCH)
def test_random_calls_match_torch(backend, record):
    check_against_torch(record, 12 if GPU else 1)


@each_record()
def test_many_more_calls_on_the_cpu(record):
    with mx.stream(mx.cpu):
        for seed in range(100, 200 if record.planewise else 124):
            assert_right(drawn(record, seed))
        if record.name in IN_PYTORCH:
            check_against_torch(record, 100)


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
    photo = photo if GPU or backend == "mlx" else photo[:107, :160]  # the emulator is slow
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
