"""Back-end choice, laziness, streams, threads and memory."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest

import mlxpool
from mlxpool import reference
from mlxpool.core.dtypes import to_numpy
from mlxpool.runtime import differentiable
from tests.cases import Case, assert_close
from tests.conftest import GPU

CASE = Case("max_pool2d", (2, 8, 9, 9), {"kernel_size": 3, "stride": 2})


def chosen(**more):
    return mlxpool.explain(CASE, CASE.input(), **more).backend


def test_default_follows_the_stream():
    assert chosen() == (GPU or "mlx")
    assert chosen(stream=mx.cpu) == "mlx"


@pytest.mark.emulated
def test_context_overrides_the_environment_which_overrides_the_default(emulated_metal, monkeypatch):
    assert chosen() == "metal"
    with mlxpool.exportable():
        assert chosen() == "mlx"
    monkeypatch.setenv("MLXPOOL_BACKEND", "mlx")
    assert chosen() == "mlx"
    with mlxpool.use_backend("metal"):
        assert chosen() == "metal"


def test_an_absent_or_unknown_back_end_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="no such GPU"):
        mlxpool.use_backend("cuda" if GPU == "metal" else "metal")
    monkeypatch.setenv("MLXPOOL_BACKEND", "opencl")
    with pytest.raises(ValueError, match=r"MLXPOOL_BACKEND.*opencl"):
        chosen()


def test_no_call_evaluates_its_input():
    def everything(x):
        values, indices = mlxpool.max_pool2d(x, 2, return_indices=True)
        mlxpool.explain(CASE, x)
        return mlxpool.max_unpool2d(values, indices, 2), mlxpool.adaptive_avg_pool2d(x, 4)

    # Inside mx.compile, x is a placeholder, and evaluating it raises.
    x = CASE.input()
    for compiled, eager in zip(mx.compile(everything)(x), everything(x), strict=True):
        assert mx.array_equal(compiled, eager).item()


def test_gradient_runs_on_the_stream_of_the_call():
    with mx.stream(mx.cpu):
        x = CASE.input().astype(mx.float64)  # a GPU would refuse it
        cotangent = mx.ones((2, 4, 4, 8), mx.float64)
    (gradient,) = mx.vjp(lambda x: CASE(x, stream=mx.cpu), [x], [cotangent])[1]
    assert to_numpy(gradient).sum() == cotangent.size


def test_threads_with_their_own_streams():
    def work(seed):
        stream = mx.new_stream(mx.default_device()) if seed % 2 else None
        for size in range(5, 25):
            case = Case("max_pool2d", (2, 8, size, size + seed), CASE.options)
            x = case.input(seed)
            assert_close(case(x, stream=stream), case(to_numpy(x), reference), exact=True)
        mx.clear_streams()
        return seed

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [0, 1, 2, 3]


def test_caches_are_bounded():
    for length in range(4, 1500):
        mlxpool.max_pool1d(mx.zeros((1, length, 8)), 2)
    assert differentiable._cached_operation.cache_info().currsize <= 1024


@pytest.mark.parametrize("ties", ["first", "split"])
def test_cpu_gradient_of_a_13x13_pool_peaks_under_40_times_its_input(ties):
    with mx.stream(mx.cpu):
        x = mx.random.normal((4, 64, 64, 32))
        mx.eval(x)
        mx.reset_peak_memory()
        before = mx.get_active_memory() - x.nbytes
        mx.eval(mx.grad(lambda x: mlxpool.max_pool2d(x, 13, 1, 6, ties=ties).sum())(x))
    assert mx.get_peak_memory() - before < 40 * x.nbytes


@pytest.mark.skipif(sys.platform != "linux", reason="a Mac needs no extra")
def test_mlx_without_a_back_end_names_the_extras():
    program = "import sys; sys.modules['mlx.core'] = None; import mlxpool"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'mlxpool[cpu]'" in result.stderr.splitlines()[-1]


def test_a_replayed_launch_gives_way_to_its_rules_under_every_transform():
    x, ruled = mx.ones(3), []
    function = differentiable.replayed(lambda x: ruled.append(1) or x * 2, lambda x: x * 2, (x,))
    assert function(x).tolist() == [2, 2, 2]
    assert not ruled
    for transform in (mx.grad, mx.vmap, mx.compile, lambda f: mx.grad(mx.checkpoint(f))):
        ruled.clear()
        transform(lambda x: function(x + 1).sum())(x)
        assert ruled
