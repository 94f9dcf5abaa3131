"""The text of the kernels that a problem would compile, on either kind of GPU."""

from collections.abc import Iterator

import mlx.core as mx

from mlxpool.core.job import Spec
from mlxpool.core.launch import Kernel, Launch, Plan
from mlxpool.core.problem import Problem
from mlxpool.core.streams import device_index
from mlxpool.cuda_fallback import launcher as cuda_launcher
from mlxpool.metal import launcher as metal_launcher
from mlxpool.runtime import backends
from mlxpool.runtime.gpu import GpuBackend, steps_of
from mlxpool.runtime.plain import Backend
from mlxpool.runtime.reliance import relies_on
from mlxpool.schedules.planner import variants


def programs(serving: Backend, problem: Problem, device: mx.Device, name: str) -> list[str]:
    """`serving` may have tuned or rejected choices. Any other back end makes its default ones."""
    if name == "metal" and not exports_show_metal_source.holds():
        return []
    gpu = device_index(device)
    return [
        metal_launcher.program(launch)
        if name == "metal"
        else cuda_launcher.program(launch.kernel, gpu)
        for plan in _plans(serving, problem, gpu, name)
        for launch in plan.launches
    ]


@relies_on("an export showing the text of a Metal kernel", "an explanation has no Metal source")
def exports_show_metal_source() -> bool:
    kernel = Kernel("probe", (), "", "", "", (), (), (), (("b.y", mx.int32),), False, 0, 1)
    launch = Launch(kernel, (), (), (("y", Spec((1,), mx.int32)),), (1, 1, 1), (1, 1, 1))
    return "probe<PoolKernel>(" in metal_launcher.program(launch)


def _plans(serving: Backend, problem: Problem, gpu: int, name: str) -> Iterator[Plan]:
    for step in steps_of(problem):
        plan = None
        if isinstance(serving, GpuBackend) and serving.name == name:
            plan = serving.selection(step, gpu).plan
        elif step.dtype != mx.float64 and (job := step.op.job(step)):
            plan = variants(job, backends.gpu_backend(name).table)[0].plan(job)
        if plan:
            yield plan
