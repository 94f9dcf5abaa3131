"""Compiles a planned kernel with NVRTC and launches it on MLX's stream."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

import mlx.core as mx

from mlxpool.cuda_fallback import nvrtc
from mlxpool.metal import source
from mlxpool.schedules.launch import Kernel, Launch, type_name

_ENTRY = "mlxpool_kernel"
_THREAD = ("blockIdx.x", "blockIdx.y", "gridDim.x", "gridDim.y", "threadIdx.x", "blockDim.x")
# Metal has no __device__, so functions without it must count as device code.
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space")


@cache
def _dialect() -> str:
    return files("mlxpool.cuda_fallback").joinpath("dialect.cuh").read_text(encoding="ascii")


def program(kernel: Kernel) -> str:
    arguments = [f"argument_{i}" for i in range(len(kernel.arguments))]
    parameters = [
        *(f"const {type_name(dtype)}* __restrict__ {name}" for name, dtype in kernel.inputs),
        *(f"{type_name(dtype)}* __restrict__ {name}" for name, dtype in kernel.outputs),
        *(f"int {name}" for name in arguments),
    ]
    # 256 threads always fit, and given a bound ptxas spills registers to raise occupancy.
    bounds = f"__launch_bounds__({kernel.max_threads})" if kernel.max_threads > 256 else ""
    return (
        f"{source.header(kernel, _dialect())}\n"
        f'extern "C" __global__ void {bounds}\n'
        f"{_ENTRY}({', '.join(parameters)}) {{\n{source.body(kernel, arguments, _THREAD)}}}\n"
    )


@lru_cache(maxsize=512)
def compiled(kernel: Kernel, architecture: str) -> bytes:
    return nvrtc.compile_cubin(program(kernel), architecture, _OPTIONS)


def architecture() -> str:
    return str(mx.device_info(mx.default_device())["architecture"])


def prepare(launch: Launch) -> Callable[[Sequence[mx.array]], list[mx.array]]:
    kernel = launch.kernel
    options: dict[str, Any] = {
        "name": _ENTRY,
        "compiled_source": compiled(kernel, architecture()),
        "output_shapes": [launch.output_shape] * len(kernel.outputs),
        "output_dtypes": [dtype for _, dtype in kernel.outputs],
        "scalars": list(launch.arguments),
        "grid": launch.grid,
        "threadgroup": launch.threadgroup,
        "init_value": launch.init_value,
        "ensure_row_contiguous": True,
    }
    return lambda inputs: mx.fast.precompiled_cuda_kernel(inputs=inputs, **options)
