"""A broken Metal kernel never serves data."""

import warnings

import mlx.core as mx
import pytest

import mlxpool
from mlxpool.cuda_fallback import launcher as cuda_launcher
from mlxpool.metal import launcher, source
from mlxpool.runtime import backends, first_use
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.schedules import tables
from tests.cases import Case, random_case
from tests.conftest import GPU

CASE = Case("max_pool2d", (2, 8, 9, 9), {"kernel_size": 3, "stride": 2})
FAULTS = {
    "compile error": (
        "schedules/tile_forward",
        "States run = cell[pivot];",
        "States run = nonsense;",
    ),
    "wrong result": ("schedules/tile", "p.shift_h + r, w", "p.shift_h + r / 2, w"),
}


@pytest.fixture
def break_kernel(request, monkeypatch):
    if not mx.metal.is_available():
        request.getfixturevalue("emulated_metal")
    monkeypatch.delenv("MLXPOOL_STRICT")
    intact = source.kernel_file

    def plant(file, right, wrong):
        assert right in intact(file)
        monkeypatch.setattr(
            source, "kernel_file", lambda name: intact(name).replace(right, wrong, name == file)
        )

    for cache in (launcher.compiled, backends.gpu_backend):
        cache.cache_clear()
        request.addfinalizer(cache.cache_clear)
    return plant


on_metal = (lambda test: test) if mx.metal.is_available() else pytest.mark.emulated


@on_metal
@pytest.mark.parametrize("fault", FAULTS)
def test_warns_once_and_uses_the_next_variant(break_kernel, fault):
    break_kernel(*FAULTS[fault])
    with pytest.warns(mlxpool.KernelWarning) as caught:
        CASE.check_values()
        CASE.check_values(CASE.input()[:1, 1:])
    (warning,) = caught
    assert ("nonsense" if fault == "compile error" else "values are wrong") in str(warning.message)
    assert "mlxpool check" in str(warning.message)
    explanation = mlxpool.explain(CASE, CASE.input())
    assert (explanation.backend, explanation.variant) == ("metal", "direct")
    assert "the vector kernel (pool) failed" in str(explanation)


@on_metal
@pytest.mark.parametrize("fault", FAULTS)
def test_strict_mode_raises(break_kernel, fault, monkeypatch):
    break_kernel(*FAULTS[fault])
    monkeypatch.setenv("MLXPOOL_STRICT", "1")
    for _ in range(2):
        with pytest.raises(mlxpool.KernelFailure, match="vector kernel"):
            CASE(CASE.input())


@on_metal
def test_plain_operations_serve_when_every_kernel_fails_even_under_compile(break_kernel):
    break_kernel("reducers/extreme", "bool) { return value; }", "bool) { return value * 2; }")
    x = CASE.input()
    with pytest.warns(mlxpool.KernelWarning, match="Using plain MLX") as caught:
        result = mx.compile(lambda x: CASE(x))(x)
    assert len(caught) == 1
    assert mx.array_equal(result, CASE(x)).item()
    CASE.check_values()
    assert mlxpool.explain(CASE, x).backend == "mlx"


@on_metal
def test_backward_kernels_are_checked_inside_grad(break_kernel):
    break_kernel(
        "schedules/tile_backward", "pool_no_totals<K::lanes>(b)", "pool_splat<K::lanes>(1.0f)"
    )
    with pytest.warns(mlxpool.KernelWarning, match=r"(?s)\(spread\).*Using the gather kernel"):
        CASE.check_gradient()


@on_metal
def test_sound_kernels_pass_in_silence(break_kernel):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        CASE.check_gradient()
    assert mlxpool.explain(CASE, CASE.input()).variant == "vector"


@pytest.mark.skipif(GPU != "cuda", reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", ["max", "avg", "adaptive_avg"])
def test_apples_plans_and_the_check_run_inside_transforms_on_a_real_gpu(family, seed):
    checked = []

    def check(problem, *arguments):
        first_use.prove(problem, *arguments)
        checked.append(problem.op.job(problem).task)

    case = random_case(50 + seed, family)
    with backends.using(GpuBackend("cuda", cuda_launcher.prepare, tables.APPLE, check)):
        mx.compile(lambda x: case(x))(case.input())
        assert checked == ["pool"]
        case.check_gradient()
        case.check_values()
    assert "spread" in checked
