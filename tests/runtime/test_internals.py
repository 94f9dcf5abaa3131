"""Each reliance on MLX holds with this MLX, and results stay right when it does not."""

import warnings
from contextlib import contextmanager

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlxpool
from mlxpool.api import patching
from mlxpool.cuda_fallback import launcher as cuda_launcher
from mlxpool.cuda_fallback import nvrtc
from mlxpool.fusion.graph import tracing
from mlxpool.fusion.refusals import UNFUSED
from mlxpool.runtime import backends, dispatch, internals, sources
from mlxpool.runtime.reliance import RELIANCES
from tests.cases import Case
from tests.conftest import GPU, missing

CASE = Case("max_pool2d", (2, 8, 9, 9), {"kernel_size": 3, "stride": 2})
FOR_ANY_MACHINE = [each for each in RELIANCES if not each.probe.__code__.co_argcount]


@pytest.fixture
def failing(monkeypatch):
    """Makes a probe fail, and expects exactly one warning that names it."""
    monkeypatch.delenv("MLXPOOL_STRICT")

    @contextmanager
    def fail(reliance, probe=lambda *_: False, cause="wrong result"):
        monkeypatch.setattr(reliance, "probe", probe)
        monkeypatch.setattr(reliance, "causes", {})
        for remembered in (dispatch._function, backends.gpu_backend):
            remembered.cache_clear()
        monkeypatch.setattr(dispatch, "_places", {})
        with pytest.warns(mlxpool.CompatibilityWarning, match=cause) as caught:
            yield
        assert [reliance.what in str(each.message) for each in caught] == [True]

    yield fail
    for remembered in (dispatch._function, backends.gpu_backend):
        remembered.cache_clear()


@pytest.mark.parametrize("reliance", FOR_ANY_MACHINE, ids=lambda each: each.probe.__name__)
def test_holds_with_this_mlx_even_inside_a_transform(reliance):
    def probing(x):
        assert reliance.probe()
        return x.sum()

    for transform in (lambda f: f, mx.compile, mx.grad, mx.vmap):
        transform(probing)(mx.ones((2, 2)))


def test_kernels_run_with_this_mlx(kernels):
    reliance = getattr(internals, f"{kernels.name}_kernels_run")
    assert mx.compile(lambda x: x + reliance.probe(0))(mx.array(0)).item() == 1


def test_without_compile_yields_to_transforms(kernels, failing):
    with failing(internals.compile_yields_to_transforms):
        CASE.check_values()
        CASE.check_gradient()
        x = mx.stack([CASE.input(0), CASE.input(1)])
        assert mx.array_equal(mx.vmap(lambda x: CASE(x))(x)[1], CASE(x[1])).item()
        assert mlxpool.explain(CASE, x[0]).backend == kernels.name


def test_without_kernels_run(kernels, failing, monkeypatch):
    def changed(gpu):
        raise TypeError("incompatible function arguments")

    with failing(getattr(internals, f"{kernels.name}_kernels_run"), changed, "incompatible"):
        CASE.check_indices()
        CASE.check_gradient()
        explanation = mlxpool.explain(CASE, CASE.input())
        assert (explanation.backend, explanation.variant) == ("mlx", "plain")
        assert "incompatible" in str(explanation)
        monkeypatch.setenv("MLXPOOL_STRICT", "1")
        with pytest.raises(mlxpool.KernelFailure, match="incompatible"):
            CASE(CASE.input()[:1])


def test_on_an_architecture_that_nvrtc_does_not_know(failing, monkeypatch):
    try:
        nvrtc.library()
    except nvrtc.NvrtcError as error:
        missing(str(error))
    monkeypatch.setattr(cuda_launcher, "_architecture", lambda device: "sm_990")
    if GPU != "cuda":
        monkeypatch.setattr(backends, "gpu_name", lambda: "cuda")
        monkeypatch.setattr(backends, "on_gpu", lambda stream=None: True)
    reliance = internals.cuda_kernels_run
    with failing(reliance, reliance.probe, "(?s)gpu-architecture.*plain MLX"):
        CASE.check_values()
        CASE.check_gradient()


@pytest.mark.parametrize(
    "reliance",
    [each for each in RELIANCES if each.otherwise == UNFUSED],
    ids=lambda each: each.probe.__name__,
)
def test_without_what_fuse_relies_on(reliance, kernels, failing):
    def block(x):
        return mlxpool.max_pool2d(nn.relu(x * 2 - 1), 2)

    fused, x = mlxpool.fuse(block), CASE.input()
    with failing(reliance):
        assert not reliance.holds()
        with pytest.warns(mlxpool.FusionWarning, match="release of MLX"):
            assert mx.array_equal(fused(x), block(x)).item()
        gradients = [mx.grad(lambda x, f=f: f(x).sum())(x) for f in (fused, block)]
        assert mx.array_equal(*gradients).item()
        assert "release of MLX" in mlxpool.explain(fused, x).refusal


@pytest.mark.parametrize("whole_process", [False, True])
def test_without_pooling_layers_show_their_windows(failing, whole_process):
    model, x = nn.Sequential(nn.MaxPool2d(3, 2)), CASE.input()
    with failing(patching.pooling_layers_show_their_windows):
        for _ in range(2):
            mlxpool.patch() if whole_process else mlxpool.patch(model)
        assert "mlxpool" not in repr(model)
        assert mx.array_equal(model(x), CASE(x)).item()


def test_without_exports_show_metal_source(failing):
    with failing(sources.exports_show_metal_source):
        assert mlxpool.explain(CASE, CASE.input()).source("metal") == ""


def test_a_gradient_that_attention_does_not_show_is_noticed(failing, monkeypatch):
    monkeypatch.setattr(internals, "_has_gpu", lambda: True)
    monkeypatch.setattr(internals, "_attention_trains", lambda: False)
    with failing(internals.attention_shows_gradients, internals.attention_shows_gradients.probe):
        assert not internals.differentiating()


@pytest.mark.parametrize("name", ["BitwiseBinary", "Equal", "Log", "Reduce", "Sqrt"])
def test_a_reordered_enumeration_is_noticed(name, monkeypatch):
    first, *rest = tracing._KINDS[name]
    monkeypatch.setitem(tracing._KINDS, name, (*rest, first))
    assert not tracing.exports_show_the_graph.probe()


def test_probing_leaves_the_random_state_alone():
    mx.random.seed(7)
    expected = mx.random.uniform().item()
    mx.random.seed(7)
    assert all(each.probe() for each in FOR_ANY_MACHINE)
    assert mx.random.uniform().item() == expected


def test_a_new_setting_of_mlxs_pooling_layers_is_noticed(monkeypatch):
    make = nn.MaxPool2d.__init__

    def with_ceil_mode(self, *arguments):
        make(self, *arguments)
        self._ceil_mode = False

    monkeypatch.setattr(nn.MaxPool2d, "__init__", with_ceil_mode)
    assert not patching.pooling_layers_show_their_windows.probe()


def test_without_cpu_puts_in_order(failing):
    values, indices = mx.array([[[1.0], [2.0], [3.0]]]), mx.array([[[2], [2], [4]]])
    with failing(internals.cpu_puts_in_order):
        for _ in range(2):
            result = mlxpool.max_unpool1d(values, indices, 3, 2, stream=mx.cpu)
            assert result.flatten().tolist() == [0, 0, 2, 0, 3, 0, 0]


def test_without_cpu_sums_in_float32(failing, monkeypatch):
    summed, plain_sum = [], mx.sum

    def spy(x, *args, **options):
        summed.append(x.dtype)
        return plain_sum(x, *args, **options)

    x = mx.full((2, 30, 30, 40), 3, mx.bfloat16)
    monkeypatch.setattr(mx, "sum", spy)
    with failing(internals.cpu_sums_in_float32):
        result = mlxpool.global_avg_pool(x, stream=mx.cpu)
    assert set(result.flatten().tolist()) == {3} and set(summed) == {mx.float32}


def test_a_reliance_that_holds_is_silent(monkeypatch):
    monkeypatch.setattr(internals.cpu_puts_in_order, "causes", {})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert internals.cpu_puts_in_order.holds()
