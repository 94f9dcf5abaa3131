"""NVRTC compiles every variant. It needs no GPU."""

import mlx.core as mx
import pytest

from mlxpool.api.explanation import problem_of
from mlxpool.core.problem import Problem, Reduction
from mlxpool.core.windows import Axis
from mlxpool.cuda_fallback import launcher, nvrtc
from mlxpool.schedules.job import job_for
from mlxpool.schedules.launch import Choice
from mlxpool.schedules.variants import build
from tests.conftest import missing
from tests.variant_cases import VARIANTS, variant_case

ELF = b"\x7fELF"


@pytest.fixture(autouse=True)
def library():
    try:
        nvrtc.library()
    except nvrtc.NvrtcError as error:
        missing(str(error))


def assert_compiles(name, kind, dtype, tasks, architecture):
    case, forced = variant_case(name, kind, dtype)
    problem = problem_of(case, case.input())
    for task in forced.keys() & tasks:
        for launch in build(job_for(problem, task), forced[task]).launches:
            assert launcher.compiled(launch.kernel, architecture).startswith(ELF)


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_compiles(name):
    assert_compiles(name, "max", mx.float16, ["indices", "spread"], "sm_90")
    assert_compiles(name, "avg", mx.bfloat16, ["pool", "spread"], "sm_90")


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16, mx.int16], ids=str)
def test_gpus_without_native_16_bit_maxima_compile(dtype):
    for name in ("vector", "staged-planes"):
        assert_compiles(name, "max", dtype, ["pool"], "sm_75")


def test_an_error_carries_the_compilers_log():
    with pytest.raises(nvrtc.NvrtcError, match=r'pool\.cu\(1\).*"nonsense" is undefined'):
        nvrtc.compile_cubin("__global__ void f() { nonsense(); }", "sm_90")


@pytest.mark.parametrize("task", ["unpool", "blend"])
def test_kernels_that_follow_indices_compile(task):
    problem = Problem(Reduction(task), (Axis(6, 3, 2, 2),) * 2, (2,), 3, True, mx.bfloat16)
    (launch,) = build(job_for(problem, task), Choice("direct", 256)).launches
    assert launcher.compiled(launch.kernel, "sm_90").startswith(ELF)
