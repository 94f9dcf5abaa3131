"""What the planner picks for Apple's GPUs suits their limits."""

import mlx.core as mx
import pytest

import mlxpool
from mlxpool.metal import launcher
from mlxpool.schedules.tables import APPLE
from tests import catalogue
from tests.emulator import stand_in


def default_launches(call, shape, dtype=mx.float16):
    problems = catalogue.posed(call, mx.zeros(shape, dtype))
    return [each for p in problems for each in next(catalogue.plans(p, APPLE)).plan.launches]


@pytest.mark.parametrize("batch", [1, 256])
@pytest.mark.parametrize("side", [55, 112])
def test_rows_that_no_vector_divides_are_not_staged(batch, side):
    def pool(x):
        return mlxpool.max_pool2d(x, 3, 2, layout="channels_first")

    forward = default_launches(pool, (batch, 64, side, side))[0]
    assert forward.kernel.shared_bytes == 0


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("pool", "window"),
    [
        (mlxpool.max_pool2d, (7, 1, 3)),
        (mlxpool.avg_pool2d, (5, 1, 2)),
        (mlxpool.max_pool2d, (7, 7)),
    ],
)
def test_large_windows_fit_the_registers_and_the_instruction_cache(pool, window):
    launches = default_launches(lambda x: pool(x, *window), (2, 28, 28, 64))
    assert len(launches) >= 2
    for launch in launches:
        assert stand_in.footprint(launcher.program(launch)).fits_an_m1, launch.kernel
