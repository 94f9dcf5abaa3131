"""A broken Metal kernel never serves data."""

import contextlib
import itertools
import platform
import statistics
import warnings
from unittest import mock

import mlx.core as mx
import pytest

import mlxpool
from mlxpool.api.explanation import problems_of
from mlxpool.core.streams import Placed
from mlxpool.cuda_fallback import launcher as cuda_launcher
from mlxpool.metal import launcher, source
from mlxpool.runtime import backends, first_use
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.runtime.miniature import MOST_ELEMENTS, elements, miniature
from mlxpool.schedules import tables
from mlxpool.schedules.windows.direct import Direct
from tests import catalogue
from tests.cases import Case
from tests.conftest import GPU
from tests.mac import forget_kernels
from tests.records import assert_right, drawn, each_record
from tests.spy import launches

CASE = Case("max_pool2d", (2, 8, 9, 9), {"kernel_size": 3, "stride": 2})
FAULTS = {
    "compile error": (
        "schedules/windows/tile_forward",
        "States run = cell[pivot];",
        "States run = nonsense;",
    ),
    "wrong result": ("schedules/windows/tile", "p.shift_h, r);", "p.shift_h, r / 2);"),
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
    assert (explanation.backend, explanation.variant) == ("metal", "stacked")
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
        "schedules/windows/tile_backward",
        "pool_no_totals<K::lanes>(b)",
        "pool_splat<K::lanes>(1.0f)",
    )
    with pytest.warns(mlxpool.KernelWarning, match=r"(?s)\(spread\).*Using the scatter kernel"):
        CASE.check_gradient()


@on_metal
def test_sound_kernels_pass_in_silence(break_kernel):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        CASE.check_gradient()
    assert mlxpool.explain(CASE, CASE.input()).variant == "vector"


@on_metal
@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("dialect", " || metal::isnan(float(b.lane[i]))", ""),
        ("reducers/orders", "pool_lowest(like)", "E(0.0f)"),
    ],
    ids=["drops NaN", "starts at 0"],
)
def test_faults_that_positive_numbers_hide_are_caught(break_kernel, file, right, wrong):
    break_kernel(file, right, wrong)
    with (
        launches(backends.gpu_backend("metal"), {"pool": Direct(32)}),
        pytest.raises(mlxpool.KernelFailure, match="values are wrong"),
    ):
        CASE(CASE.input())


@on_metal
def test_a_window_as_large_as_its_input_passes(break_kernel):
    with launches(backends.gpu_backend("metal")) as ran:
        assert mlxpool.avg_pool2d(mx.ones((8, 7, 7, 21)), 7).flatten().tolist() == [1] * 168
    assert "pool" in ran


@on_metal
def test_a_pass_is_remembered_for_one_text_on_one_machine(break_kernel, monkeypatch, tmp_path):
    monkeypatch.setenv("MLXPOOL_CACHE_DIR", str(tmp_path))

    def proofs_in_a_new_process():
        forget_kernels()
        with mock.patch.object(first_use, "prove", wraps=first_use.prove) as prove:
            CASE.check_values()
        return prove.call_count

    assert [proofs_in_a_new_process() for _ in range(2)] == [1, 0]
    monkeypatch.setattr(first_use, "MLX_VERSION", "9.9")
    assert proofs_in_a_new_process() == 1
    monkeypatch.setattr(platform, "version", lambda: "a later macOS")
    assert proofs_in_a_new_process() == 1
    break_kernel("dialect", "typedef long", "typedef  long")
    assert [proofs_in_a_new_process() for _ in range(2)] == [1, 0]
    (tmp_path / "file").touch()
    monkeypatch.setenv("MLXPOOL_CACHE_DIR", str(tmp_path / "file"))
    assert [proofs_in_a_new_process() for _ in range(2)] == [1, 1]


def trial_size(problem):
    planned = next(catalogue.plans(problem, tables.APPLE))
    small, plan = miniature(*planned)
    kernels = [[launch.kernel for launch in each.launches] for each in (plan, planned.plan)]
    assert kernels[0] == kernels[1], str(planned)
    return elements(small)


def test_every_plan_has_a_small_case_with_the_same_kernels():
    sizes = [trial_size(each) for each in itertools.islice(catalogue.random_problems(seed=2), 600)]
    assert statistics.median(sizes) < 2**14 and max(sizes) <= MOST_ELEMENTS


@pytest.mark.parametrize(
    ("pool", "shape", "window"),
    [
        (mlxpool.avg_pool2d, (4, 4096, 4096, 16), (512,)),
        (mlxpool.avg_pool2d, (4096, 4096, 16), (512, 256)),
        (mlxpool.avg_pool1d, (2, 2**24, 1), (2, 2**23)),
        (mlxpool.max_pool1d, (2, 2**24, 16), (3, 1, 60_000)),
        (mlxpool.avg_pool2d, (1, 9, 9, 100_003), (3, 1)),
    ],
    ids=["window", "no batch", "stride", "padding", "channels"],
)
def test_the_case_is_small_however_large_the_call(pool, shape, window):
    problems = catalogue.posed(lambda x: pool(x, *window), mx.zeros(shape))
    assert len(problems) >= 2
    assert max(map(trial_size, problems)) < 2**16


@pytest.mark.parametrize("error", [0, 0.01])
def test_only_results_that_rounding_decides_are_excused(error):
    """The cube root of a sum of cubes is ill-conditioned where they cancel, and nowhere else."""
    (problem,) = problems_of(mlxpool.lp_pool1d, mx.zeros((3, 64, 8)), 3, 2)

    def launcher_of(plan):
        def run(inputs, stream):
            (exact,) = problem.op.plain(problem, Placed(mx.cpu), *inputs)
            assert (exact == 0).any()
            return [mx.where(exact == 0, 0.004, exact * (1 + error))]

        return run

    with pytest.raises(ValueError, match="wrong") if error else contextlib.nullcontext():
        first_use.prove(*next(catalogue.plans(problem, tables.APPLE)), launcher_of)


@pytest.mark.skipif(GPU != "cuda", reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("seed", range(4))
@each_record(["max_pool", "avg_pool", "adaptive_avg_pool"])
def test_apples_plans_and_the_check_run_inside_transforms_on_a_real_gpu(record, seed):
    checked = []

    def check(problem, *arguments):
        first_use.prove(problem, *arguments)
        checked.append(problem.op.job(problem).task)

    trial = drawn(record, 50 + seed)
    function, operands, _ = trial.applied()
    with backends.using(GpuBackend("cuda", cuda_launcher.prepare, tables.APPLE, check)):
        mx.compile(function)(*operands)
        assert checked in (["pool"], ["indices"])
        assert_right(trial)
    assert "spread" in checked
