"""Launches a planned kernel through `mx.fast.metal_kernel`."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import mlx.core as mx

from mlxpool.core.launch import Kernel, Launch, Launcher
from mlxpool.metal import source

# MLX declares an input with fewer elements `constant`, and the kernels take `device` pointers.
_FEWEST_DEVICE_ELEMENTS = 8
_THREAD = (
    "threadgroup_position_in_grid.x",
    "threadgroup_position_in_grid.y",
    "threadgroups_per_grid.x",
    "threadgroups_per_grid.y",
    "thread_position_in_threadgroup.x",
    "threads_per_threadgroup.x",
)
_mlx_metal_kernel = mx.fast.metal_kernel


def _defined(kernel: Kernel, define: Callable[..., Any]) -> Any:
    arguments = [f"arguments[{i}]" for i in range(len(kernel.arguments))]
    return define(
        name=kernel.entry,
        input_names=[*(source.parameter(name) for name, _ in kernel.inputs), "arguments"],
        output_names=[source.parameter(name) for name, _ in kernel.outputs],
        source=source.body(kernel, arguments, _THREAD, view_strides=True),
        header=source.header(kernel, source.kernel_file),
        ensure_row_contiguous=not kernel.view_strides,
    )


@lru_cache(maxsize=512)
def compiled(kernel: Kernel) -> Any:
    return _defined(kernel, mx.fast.metal_kernel)


def _in_device_space(array: mx.array, stream: Any) -> mx.array:
    if array.size >= _FEWEST_DEVICE_ELEMENTS:
        return array
    if not array.size:
        return mx.zeros(_FEWEST_DEVICE_ELEMENTS, array.dtype, stream=stream)
    copy = array if array.ndim else mx.reshape(array, (1,), stream=stream)
    return mx.concatenate([copy] * _FEWEST_DEVICE_ELEMENTS, stream=stream)


def _launcher(function: Any, launch: Launch) -> Launcher:
    arguments = mx.array(launch.arguments + (0,) * _FEWEST_DEVICE_ELEMENTS, mx.int32)
    options = launch.options()

    def run(inputs: Sequence[mx.array], stream: Any) -> list[mx.array]:
        arrays = [_in_device_space(array, stream) for array in inputs]
        return function(inputs=[*arrays, arguments], stream=stream, **options)

    return run


def prepare(launch: Launch, device: mx.Device) -> Launcher:
    return _launcher(compiled(launch.kernel), launch)


def program(launch: Launch) -> str:
    """The text that MLX hands to Apple's compiler. It shows it, on any machine, in an export."""
    kernel, events = launch.kernel, list[dict[str, Any]]()
    run = _launcher(_defined(kernel, _mlx_metal_kernel), launch)

    def traced(_: mx.array) -> list[mx.array]:
        return run([mx.zeros(_FEWEST_DEVICE_ELEMENTS, dtype) for _, dtype in kernel.inputs], None)

    mx.export_function(events.append, traced, mx.array(0))
    return next(event for event in events if event.get("name") == "CustomKernel")["arguments"][1]
