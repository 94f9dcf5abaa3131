"""NVRTC compiles every variant. It needs no GPU."""

import mlx.core as mx
import pytest

from mlxpool.api.explanation import problems_of
from mlxpool.core.problem import Problem
from mlxpool.core.windows.axes import Adaptive
from mlxpool.core.windows.planes import Windows
from mlxpool.cuda_fallback import launcher, nvrtc
from mlxpool.ops.indexing import Pick
from mlxpool.schedules import tables
from mlxpool.schedules.planner import variants
from mlxpool.schedules.tables import NVIDIA
from mlxpool.schedules.windows.cells import Cells
from mlxpool.tools.cases import ALL_RECORDS
from tests.conftest import missing
from tests.variant_cases import VARIANTS, variant_case

ELF = b"\x7fELF"
KINDS = {"max": (mx.float16, ["indices", "spread"]), "avg": (mx.bfloat16, ["pool", "spread"])}


@pytest.fixture(autouse=True)
def library():
    try:
        nvrtc.library()
    except nvrtc.NvrtcError as error:
        missing(str(error))


def assert_compiles(name, kind, dtype, tasks, architecture):
    case, forced = variant_case(name, kind, dtype)

    def calls(x):
        mx.vjp(case, [x], [case(x)])
        if case.is_max:
            case(x, return_indices=True)

    jobs = {
        job.task: job for each in problems_of(calls, case.input()) if (job := each.op.job(each))
    }
    for task in forced.keys() & tasks:
        for launch in forced[task].plan(jobs[task]).launches:
            assert launcher.compiled(launch.kernel, architecture).startswith(ELF)


def kinds_of(name):
    """A schedule's first variant meets both reducers. The others take turns, as each costs 1 s."""
    schedules = {each: tuple(map(type, variant[3:])) for each, variant in VARIANTS.items()}
    turn = [each for each in VARIANTS if schedules[each] == schedules[name]].index(name)
    backward = [kind for kind in KINDS if "spread" in variant_case(name, kind)[1]]
    return [backward[turn % len(backward)]] if turn and backward else list(KINDS)


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_compiles(name):
    for kind in kinds_of(name):
        assert_compiles(name, kind, *KINDS[kind], "sm_90")


# Those with a grid are the window pools, whose kernels are the variants above.
@pytest.mark.parametrize("name", [name for name, each in ALL_RECORDS.items() if not [*each.grid()]])
def test_the_kernels_of_a_records_first_example_compile(name):
    record = ALL_RECORDS[name]
    jobs = record.examples[0].applied(mx.float16).jobs(NVIDIA, training=record.differentiable)
    launches = [launch for job in jobs for launch in variants(job, NVIDIA)[0].plan(job).launches]
    assert {launcher.compiled(launch.kernel, "sm_90")[:4] for launch in launches} == {ELF}


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16, mx.int16], ids=str)
def test_gpus_without_native_16_bit_maxima_compile(dtype):
    for name in ("vector", "staged-planes"):
        assert_compiles(name, "max", dtype, ["pool"], "sm_75")


def test_an_error_carries_the_compilers_log():
    with pytest.raises(nvrtc.NvrtcError, match=r'pool\.cu\(1\).*"nonsense" is undefined'):
        nvrtc.compile_cubin("__global__ void f() { nonsense(); }", "sm_90")


def test_kernels_that_work_cell_by_cell_compile():
    op = Pick()
    problem = Problem(op, Windows((Adaptive(6, 3),) * 2, (2,), 3, True), mx.bfloat16)
    (launch,) = Cells(256).plan(op.job(problem)).launches
    assert launcher.compiled(launch.kernel, "sm_90").startswith(ELF)


@pytest.mark.parametrize("case", ALL_RECORDS["interpolate"].examples[1:], ids=str)
def test_resizes_compile(case):
    for job in case.applied(mx.bfloat16).jobs(tables.NVIDIA, training=True):
        for launch in variants(job, tables.NVIDIA)[0].plan(job).launches:
            assert launcher.compiled(launch.kernel, "sm_90").startswith(ELF)


def test_each_gpu_gets_a_kernel_of_its_own_name(monkeypatch):
    """MLX would otherwise launch, on the second GPU, a module that it loaded on the first."""
    problem = Problem(Pick(), Windows((Adaptive(6, 3),), (2,), 3, True), mx.float32)
    (launch,) = Cells(256).plan(problem.op.job(problem)).launches
    monkeypatch.setattr(mx, "device_info", lambda device: {"architecture": "sm_90"})
    monkeypatch.setattr(mx.fast, "precompiled_cuda_kernel", lambda **options: options)
    first, second = (launcher.prepare(launch, mx.Device(mx.gpu, i))([], None) for i in (0, 1))
    assert first["name"] != second["name"]
    assert second["name"].encode() in second["compiled_source"]
