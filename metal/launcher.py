"""Launches a planned kernel through `mx.fast.metal_kernel`."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import mlx.core as mx
import numpy as np

from mlxpool.core.launch import Kernel, Launch, Launcher
from mlxpool.metal import source

# MLX declares an input with fewer elements `constant`, and any other `device`.
FEWEST_DEVICE_ELEMENTS = 8
MOST_BUFFERS = 31
# Apple's GPUs load `constant` memory once for all threads, so the arguments go in arrays that are
# short enough for it, two to a 64-bit element.
_ARGUMENTS_PER_BUFFER = 2 * (FEWEST_DEVICE_ELEMENTS - 1)
_SIMD_WIDTH = 32
_PAIRED_LANES = 8
_THREAD = (
    "threadgroup_position_in_grid.x",
    "threadgroup_position_in_grid.y",
    "threadgroups_per_grid.x",
    "threadgroups_per_grid.y",
    "thread_position_in_threadgroup.x",
    "threads_per_threadgroup.x",
)
_mlx_metal_kernel = mx.fast.metal_kernel


@cache
def has_shuffles() -> bool:
    """Whether threads form SIMD groups of 32, in order. A virtual machine's GPU may have none."""
    threads = 2 * _SIMD_WIDTH
    text = "uint i = thread_position_in_grid.x; y[i] = metal::simd_shuffle_down(x[i], ushort(16));"
    kernel: Any = mx.fast.metal_kernel("mlxpool_shuffles", ["x"], ["y"], text)
    try:
        (moved,) = kernel(
            inputs=[mx.array(list(range(threads)))],
            output_shapes=[(threads,)],
            output_dtypes=[mx.int32],
            grid=(threads, 1, 1),
            threadgroup=(threads, 1, 1),
        )
        return moved.tolist() == [i | 16 for i in range(threads)]
    except RuntimeError:
        return False


def argument_buffers(kernel: Kernel) -> list[range]:
    """Which arguments each buffer holds. One holds them all if the kernel has none to spare."""
    count = len(kernel.arguments)
    spare = MOST_BUFFERS - len(kernel.inputs + kernel.outputs) - bool(kernel.view_strides)
    each = _ARGUMENTS_PER_BUFFER if count <= spare * _ARGUMENTS_PER_BUFFER else count
    return [range(first, min(first + each, count)) for first in range(0, count, max(each, 1))]


def has_wary_copy(kernel: Kernel) -> bool:
    """Whether it loads 16-bit lanes in pairs: see `pool_loads_pairs` in the dialect."""
    lanes = max(kernel.trusted_lanes, kernel.widest_load)
    return lanes % _PAIRED_LANES == 0 and any(dtype.size == 2 for _, dtype in kernel.inputs)


def _in_two_copies(kernel: Kernel, header: str, body: str) -> tuple[str, str]:
    """A slice can start within a pair, and only the kernel can see that."""
    copies = "".join(
        f"#undef POOL_WARY\n#define POOL_WARY {wary}\nnamespace {name} {{\n{header}}}\n"
        for name, wary in (("pool_wary", "true"), ("pool_usual", "false"))
    )
    return copies, (
        f"  if ({source.must_be_wary(kernel, 'pool_usual::')}) {{\n"
        f"  using namespace pool_wary;\n{body}  return;\n  }}\n"
        f"  using namespace pool_usual;\n{body}"
    )


def definition(kernel: Kernel, shuffles: Callable[[], bool] = has_shuffles) -> dict[str, Any]:
    """The arguments of `mx.fast.metal_kernel`."""
    buffers = {f"arguments_{n}": held for n, held in enumerate(argument_buffers(kernel))}
    arguments = [
        f"as_type<int2>({name}[{i // 2}]).{'xy'[i % 2]}"
        for name, held in buffers.items()
        for i in range(len(held))
    ]
    if has_wary_copy(kernel):
        kernel = kernel._replace(trusted_lanes=max(kernel.trusted_lanes, _PAIRED_LANES))
    header = source.header(kernel, source.kernel_file)
    if "POOL_NO_SHUFFLES" in header and not shuffles():
        header = f"#define POOL_NO_SHUFFLES\n{header}"
    if kernel.view_strides:
        header = f"#define POOL_VIEW_STRIDES\n{header}"
    body = source.body(kernel, arguments, _THREAD, view_strides=True)
    if has_wary_copy(kernel):
        header, body = _in_two_copies(kernel, header, body)
    elif kernel.trusted_lanes > 1:
        body = f"  pool_set_wary({source.must_be_wary(kernel)});\n{body}"
    return {
        "name": kernel.entry,
        "input_names": [*(source.parameter(name) for name, _ in kernel.inputs), *buffers],
        "output_names": [source.parameter(name) for name, _ in kernel.outputs],
        "source": source.memory(kernel, "threadgroup") + body,
        "header": header,
        "ensure_row_contiguous": not kernel.view_strides,
    }


@lru_cache(maxsize=512)
def compiled(kernel: Kernel) -> Any:
    return mx.fast.metal_kernel(**definition(kernel))


def in_device_space(array: mx.array, stream: Any) -> mx.array:
    """The kernels take `device` pointers, so a small array goes as a longer view of its memory.

    A view costs no dispatch. It has the array's row-major strides, and nothing reads its overhang.
    """
    if array.size >= FEWEST_DEVICE_ELEMENTS:
        return array
    if not array.size:
        return mx.array([0] * FEWEST_DEVICE_ELEMENTS, array.dtype)
    return mx.as_strided(array, (FEWEST_DEVICE_ELEMENTS, *array.shape[1:]), stream=stream)


def _in_pairs(values: Sequence[int]) -> mx.array:
    return mx.array(np.array([*values, *[0] * (len(values) % 2)], np.int32).view(np.uint64))


def bound(function: Any, launch: Launch) -> Launcher:
    """A defined kernel, with the launch's arguments and grid."""
    buffers = argument_buffers(launch.kernel)
    arguments = [_in_pairs(launch.arguments[held.start : held.stop]) for held in buffers]
    options = launch.options()

    def run(inputs: Sequence[mx.array], stream: Any) -> list[mx.array]:
        arrays = [in_device_space(array, stream) for array in inputs]
        return function(inputs=[*arrays, *arguments], stream=stream, **options)

    return run


def prepare(launch: Launch, device: mx.Device) -> Launcher:
    return bound(compiled(launch.kernel), launch)


def program(launch: Launch) -> str:
    """The text that MLX hands to Apple's compiler. It shows it, on any machine, in an export."""
    kernel, events = launch.kernel, list[dict[str, Any]]()
    options = definition(kernel, lambda: not mx.metal.is_available() or has_shuffles())
    run = bound(_mlx_metal_kernel(**options), launch)

    def traced(_: mx.array) -> list[mx.array]:
        return run([mx.zeros(FEWEST_DEVICE_ELEMENTS, dtype) for _, dtype in kernel.inputs], None)

    mx.export_function(events.append, traced, mx.array(0))
    return next(event for event in events if event.get("name") == "CustomKernel")["arguments"][1]
