"""Compiles a planned kernel with NVRTC and launches it on MLX's stream."""

from functools import cache, lru_cache
from importlib.resources import files

import mlx.core as mx

from mlxpool.core.job import type_name
from mlxpool.core.launch import Kernel, Launch, Launcher
from mlxpool.core.streams import device_index
from mlxpool.cuda_fallback import nvrtc
from mlxpool.metal import source

_THREAD = ("blockIdx.x", "blockIdx.y", "gridDim.x", "gridDim.y", "threadIdx.x", "blockDim.x")
_REGISTER_FILE = 2**16
_IS_WARY = "constexpr bool pool_is_wary() { return %s; }\n"
# Metal has no __device__, so functions without it must count as device code.
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space")


@cache
def _dialect(name: str) -> str:
    return files("mlxpool.cuda_fallback").joinpath(f"{name}.cuh").read_text(encoding="ascii")


def _kernel_file(name: str) -> str:
    return _dialect(name) if name.startswith("dialect") else source.kernel_file(name)


def _entry(gpu: int) -> str:
    """MLX keeps one loaded module for a name and text, and it works only on the first GPU used."""
    return f"mlxpool_kernel_{gpu}"


def _wary_copy(header: str, body: str, pointers: dict[str, str], arguments: list[str]) -> str:
    """It has types of its own, so pointers reach it untyped."""
    given = [*(f"const void* given_{x}" for x in pointers), *(f"int {x}" for x in arguments)]
    casts = "".join(f"  {kind} {x} = ({kind})given_{x};\n" for x, kind in pointers.items())
    return (
        f"namespace wary {{\n{_IS_WARY % 'true'}{header}\n"
        f"POOL_FN void run({', '.join(given)}) {{\n{casts}{body}}}\n}}\n"
    )


def program(kernel: Kernel, gpu: int = 0) -> str:
    """A misaligned load kills the context, and only the kernel can see where a slice starts.

    Loads that trust their addresses exist only behind the entry's test of every input. If that
    fails, a second copy of the whole text runs, in which each load tests its own.
    """
    arguments = [f"argument_{i}" for i in range(len(kernel.arguments))]
    pointers = {
        source.parameter(name): f"{qualifier}{type_name(dtype)}*"
        for qualifier, fields in (("const ", kernel.inputs), ("", kernel.outputs))
        for name, dtype in fields
    }
    parameters = [f"{kind} __restrict__ {name}" for name, kind in pointers.items()]
    parameters += [f"int {name}" for name in arguments]
    header, body = source.header(kernel, _kernel_file), source.body(kernel, arguments, _THREAD)
    wary = ""
    if kernel.trusted_lanes > 1:
        wary = _wary_copy(header, body, pointers, arguments)
        call = f"wary::run({', '.join([*pointers, *arguments])})"
        body = f"  if ({source.must_be_wary(kernel)}) return {call};\n{body}"
    # 256 threads always fit, and given a bound ptxas spills registers to raise occupancy.
    bounds = f"__launch_bounds__({kernel.max_threads})" if kernel.max_threads > 256 else ""
    if kernel.registers:
        # Left alone, ptxas saves registers by waiting for each load before it starts the next.
        groups = max(_REGISTER_FILE // (kernel.max_threads * kernel.registers), 1)
        bounds = f"__launch_bounds__({kernel.max_threads}, {groups})"
    return (
        f"{source.memory(kernel, '__shared__')}"
        f"{wary}{_IS_WARY % 'false'}{header}\n"
        f'extern "C" __global__ void {bounds}\n'
        f"{_entry(gpu)}({', '.join(parameters)}) {{\n{body}}}\n"
    )


@lru_cache(maxsize=512)
def compiled(kernel: Kernel, architecture: str, gpu: int = 0) -> bytes:
    return nvrtc.compile_cubin(program(kernel, gpu), architecture, _OPTIONS)


@cache
def _architecture(gpu: int) -> str:
    return str(mx.device_info(mx.Device(mx.gpu, gpu))["architecture"])


def machine_code(text: str, device: mx.Device) -> bytes:
    return nvrtc.compile_cubin(text, _architecture(device_index(device)), _OPTIONS)


def prepare(launch: Launch, device: mx.Device) -> Launcher:
    gpu = device_index(device)
    options = {
        "name": _entry(gpu),
        "compiled_source": compiled(launch.kernel, _architecture(gpu), gpu),
        "scalars": list(launch.arguments),
        "ensure_row_contiguous": True,
        **launch.options(),
    }
    return lambda inputs, stream: mx.fast.precompiled_cuda_kernel(
        inputs=inputs, stream=stream, **options
    )
