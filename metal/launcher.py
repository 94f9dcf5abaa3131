"""Launches a planned kernel through `mx.fast.metal_kernel`."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import mlx.core as mx

from mlxpool.metal import source
from mlxpool.schedules.launch import Kernel, Launch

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


@lru_cache(maxsize=512)
def compiled(kernel: Kernel) -> Any:
    arguments = [f"arguments[{i}]" for i in range(len(kernel.arguments))]
    return mx.fast.metal_kernel(
        name=kernel.entry,
        input_names=[*(name for name, _ in kernel.inputs), "arguments"],
        output_names=[name for name, _ in kernel.outputs],
        source=source.body(kernel, arguments, _THREAD, view_strides=True),
        header=source.header(kernel, source.kernel_file("dialect")),
        ensure_row_contiguous=not kernel.view_strides,
    )


def _in_device_space(array: mx.array) -> mx.array:
    if array.size >= _FEWEST_DEVICE_ELEMENTS:
        return array
    return mx.concatenate([array] * _FEWEST_DEVICE_ELEMENTS)


def prepare(launch: Launch) -> Callable[[Sequence[mx.array]], list[mx.array]]:
    kernel = launch.kernel
    arguments = mx.array(launch.arguments + (0,) * _FEWEST_DEVICE_ELEMENTS, mx.int32)
    options = {
        "output_shapes": [launch.output_shape] * len(kernel.outputs),
        "output_dtypes": [dtype for _, dtype in kernel.outputs],
        "grid": launch.grid,
        "threadgroup": launch.threadgroup,
        "init_value": launch.init_value,
    }
    function = compiled(kernel)
    return lambda inputs: function(inputs=[*map(_in_device_space, inputs), arguments], **options)
