"""Back-end choice, laziness, streams, threads and memory."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import mlx.core as mx
import pytest

import mlxpool
from mlxpool import reference
from mlxpool.api.explanation import problem_of
from mlxpool.core.dtypes import to_numpy
from mlxpool.runtime import backends, internals
from tests.cases import Case
from tests.comparing import assert_close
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
        full = mlxpool.max_unpool2d(values, indices, 2, output_size=x.shape)
        return full, mlxpool.adaptive_avg_pool2d(x, 4)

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


def test_an_operation_is_let_go_once_many_others_have_run():
    def pool(length):
        return problem_of(mlxpool.max_pool1d, mx.zeros((1, length, 8)), 2)

    first = weakref.ref(pool(100_003))
    assert first() is not None
    for length in range(4, 1500):
        pool(length)
    gc.collect()
    assert first() is None


def test_a_second_gpu_gets_kernels(monkeypatch):
    monkeypatch.setattr(backends, "gpu_name", lambda: "cuda")
    stream = SimpleNamespace(device=mx.Device(mx.gpu, 1))
    assert backends.choose(stream).name == "cuda"


def peak_bytes(function, x):
    mx.eval(x)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(result := function(x))
    return mx.get_peak_memory() - before, result


@pytest.mark.parametrize(
    ("function", "shape", "options"),
    [
        ("avg_pool2d", (1, 64, 7, 7), {"kernel_size": 7, "padding": 640, "stride": 1280}),
        ("avg_pool2d", (1, 1280, 7, 7), {"kernel_size": 1280, "ceil_mode": True}),
        ("max_pool2d", (1, 1280, 7, 7), {"kernel_size": 1280, "ceil_mode": True}),
        ("max_pool1d", (1, 640, 49), {"kernel_size": 4001, "stride": 1, "padding": 2000}),
        ("lp_pool2d", (1, 1280, 7, 7), {"norm_type": 2, "kernel_size": 1280, "ceil_mode": True}),
        ("adaptive_avg_pool2d", (1, 2, 100_000, 1), {"output_size": (1, 1000)}),
        ("adaptive_avg_pool2d", (1, 2, 1, 100_000), {"output_size": (1000, 1)}),
        ("adaptive_max_pool2d", (1, 8, 4000, 8), {"output_size": (1, 512)}),
        ("adaptive_max_pool3d", (1, 2, 3, 5000, 3), {"output_size": (70, 2, 70)}),
    ],
)
def test_peak_memory_is_a_small_multiple_of_input_and_output(function, shape, options):
    case = Case(function, shape, options, "channels_first")
    calls = [case, mx.grad(lambda x: case(x).sum())]
    calls += [lambda x: case(x, return_indices=True)] if case.is_max else []
    with mx.stream(mx.cpu):
        x = case.input()
        room = 40 * (x.nbytes + case(x).nbytes)
        assert all(peak_bytes(call, x)[0] < room for call in calls)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        ("avg_pool2d", {"kernel_size": 40, "ceil_mode": True}),
        ("avg_pool2d", {"kernel_size": 31, "stride": 2, "padding": 15}),
        ("avg_pool2d", {"kernel_size": 31, "stride": 9, "padding": 14, "ceil_mode": True}),
        ("max_pool2d", {"kernel_size": 12, "stride": 3, "padding": 20, "dilation": 3}),
        ("lp_pool2d", {"norm_type": 2, "kernel_size": 40, "ceil_mode": True}),
    ],
)
def test_windows_far_larger_than_the_input_are_clipped(backend, function, options):
    case = Case(function, (1, 8, 5, 6), options)
    axes = problem_of(case, case.input()).windows.axes
    assert all(axis.kernel < options["kernel_size"] for axis in axes)
    case.check_values()
    case.check_gradient()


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
    function = internals.replayed(
        lambda x: ruled.append(1) or x * 2, lambda x: x * 2, [(x.shape, x.dtype)]
    )
    assert function(x).tolist() == [2, 2, 2]
    assert not ruled
    for transform in (mx.grad, mx.vmap, mx.compile, lambda f: mx.grad(mx.checkpoint(f))):
        ruled.clear()
        transform(lambda x: function(x + 1).sum())(x)
        assert ruled
