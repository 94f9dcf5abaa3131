"""Offsets past 2**32, rehearsed in the emulator on arrays that are never allocated."""

import math
from unittest import mock

import mlx.core as mx
import pytest

import mlxpool
from mlxpool.api.explanation import problems_of
from mlxpool.metal import launcher
from mlxpool.schedules.tables import APPLE
from mlxpool.schedules.windows.direct import Direct
from tests import catalogue, emulator
from tests.emulator.buffers import Buffer, Operand, layout_buffers
from tests.emulator.runner import Walk

pytestmark = pytest.mark.emulated

LAST, FIRST = (22, 30, 8), (8, 22, 30)
BATCH = 2**22


def unpooled(x):
    return mlxpool.max_unpool2d(*mlxpool.max_pool2d(x, 2, return_indices=True), 2)


CALLS = {
    "max": (LAST, lambda x: mlxpool.max_pool2d(x, 3, 2, 1)),
    "average": (FIRST, lambda x: mlxpool.avg_pool2d(x, 3, 2, 1, layout="channels_first")),
    "adaptive": (LAST, lambda x: mlxpool.adaptive_avg_pool2d(x, (10, 14))),
    "unpool": (LAST, unpooled),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_last_threads_reach_the_last_sample(emulated_metal, name):
    sample, call = CALLS[name]
    launcher.has_shuffles()
    rehearsal = emulator.Rehearsal()
    with mock.patch.object(mx.fast, "metal_kernel", rehearsal):
        for problem in catalogue.posed(call, mx.zeros((BATCH, *sample), mx.float16)):
            run = emulated_metal.launcher(next(catalogue.plans(problem, APPLE)).plan)
            run([mx.zeros(*spec) for spec in problem.op.operands(problem)], mx.cpu)
    # Indices are read only by the path that scatters strays, which zeros do not take.
    huge = [
        reach
        for reach in rehearsal.reaches
        if reach.operand.size > 2**32 and reach.operand.name != "reducer_indices"
    ]
    assert len(huge) >= 4
    assert [r for r in huge if r.elements <= r.operand.size - r.operand.size // BATCH] == []


@pytest.mark.parametrize("apart", [2**10, 2**32])
def test_a_small_view_of_a_huge_array_is_read_through_its_strides(apart):
    shape, strides = (3, 4, 4, 2), [apart, 8, 2, 1]
    (problem,) = problems_of(mlxpool.max_pool2d, mx.zeros(shape), 2)
    (launch,) = Direct(32).plan(problem.op.job(problem)).launches
    reaches = {}

    def run(emulated, inputs, _):
        pairs = zip(emulated.inputs, inputs, strict=True)
        bound = {x.name: Buffer(bytes(memoryview(a))) for x, a in pairs}
        bound |= layout_buffers(Operand("source", shape, mx.float32), strides)
        bound["source"] = Buffer(b"", zeros=4 * (2 * apart + 32))
        bound["target"] = Buffer(b"", zeros=4 * math.prod(problem.pooled.shape))
        reaches.update(emulated.walk(bound, Walk()).reaches)

    kernel = emulator.metal_kernel(**launcher.definition(launch.kernel), submit=run)
    launcher.bound(kernel, launch)([mx.zeros(shape)], mx.cpu)
    assert reaches["source"] == 4 * (2 * apart + 32)
