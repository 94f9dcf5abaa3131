"""Back ends for the tests: plain MLX, and the kernels on this machine's GPU or in the emulator."""

import gc
import os
import tempfile
from functools import cache

# A test must never pass on a fallback, nor depend on the user's tuning file or on TF32.
os.environ["MLXPOOL_STRICT"] = "1"
os.environ["MLX_ENABLE_TF32"] = "0"
_cache = tempfile.TemporaryDirectory(prefix="mlxpool-tests-")
os.environ["MLXPOOL_CACHE_DIR"] = _cache.name
if "PYTEST_XDIST_WORKER" in os.environ:
    # MLX writes its compiled kernels in place, so a worker could load another's half-written file.
    os.environ.setdefault("MLX_CPU_CACHE_DIR", f"{_cache.name}/cpu")
    os.environ.setdefault("MLX_PTX_CACHE_DIR", f"{_cache.name}/ptx")
    # Every core has a worker, and idle threads of PyTorch and NumPy would spin on the others'.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import mlx.core as mx  # noqa: E402
import pytest  # noqa: E402

from mlxpool.runtime import backends  # noqa: E402
from tests import emulator  # noqa: E402
from tests.cpu_compiler import precompile_header  # noqa: E402
from tests.mac import as_a_mac  # noqa: E402
from tests.spy import launches  # noqa: E402

GPU = backends.gpu_name()
KERNELS = pytest.param(GPU, id=GPU) if GPU else pytest.param("emulator", marks=pytest.mark.emulated)


def missing(reason):
    """Skips on a user's machine. CI has to have every tool."""
    (pytest.fail if os.environ.get("CI") and not mx.metal.is_available() else pytest.skip)(reason)


@cache
def _multiplies_quantized_weights():
    x, weights = mx.ones((2, 4, 4, 64)), mx.quantize(mx.arange(4096).reshape(64, 64) / 4096)
    wanted = x @ mx.dequantize(*weights).T
    return mx.allclose(mx.quantized_matmul(x, *weights), wanted, 1e-2, 1e-2).item()


def needs_quantized_products():
    """On an H100, MLX 0.32.5 can get them wrong by itself, which leaves nothing to compare with."""
    if not _multiplies_quantized_weights():
        pytest.skip("MLX's own quantized_matmul is wrong on this GPU")


def pytest_collection_finish():
    gc.freeze()  # each full collection would walk all of PyTorch again


def pytest_sessionstart():
    if not GPU and (folder := os.environ.get("MLX_CPU_CACHE_DIR")):
        precompile_header(folder)


def pytest_runtest_setup(item):
    if item.get_closest_marker("emulated") and (reason := emulator.missing_tools()):
        missing(reason)


@pytest.fixture
def emulated_metal():
    """Makes this machine look like a Mac, with the emulator behind mx.fast.metal_kernel."""
    with as_a_mac() as backend:
        yield backend


def _kernels(request):
    if request.param == "emulator":
        return request.getfixturevalue("emulated_metal")
    return backends.gpu_backend(request.param)


@pytest.fixture(params=[KERNELS])
def kernels(request):
    """The GPU back end, real or emulated."""
    return _kernels(request)


@pytest.fixture(params=["mlx", KERNELS])
def backend(request):
    """Runs the test on each back end, whose name it gives. On a GPU, a kernel has to launch."""
    if request.param == "mlx":
        with backends.use_backend("mlx"):
            yield "mlx"
        return
    gpu = _kernels(request)
    with launches(gpu) as ran:
        yield gpu.name
    assert ran, "no kernel was launched"
