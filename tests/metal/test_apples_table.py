"""What the planner picks for Apple's GPUs suits their limits."""

import math

import mlx.core as mx
import pytest

import mlxpool
from mlxpool.schedules.tables import APPLE
from tests import catalogue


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


def values_in_line(planned):
    """Of the fields that multiply a kernel's code."""
    choice = vars(planned.choice)
    names = ("width", "batch", "turns", "stack", "tile_h", "tile_w")
    return math.prod(choice.get(name, 1) for name in names)


@pytest.mark.parametrize(
    "pool",
    [
        lambda y: y.mean((1, 2)),
        lambda y: mlxpool.avg_pool2d(y, 2),
        lambda y: mlxpool.adaptive_avg_pool2d(y, 3),
        lambda y: mlxpool.masked_pool(y.reshape(32, -1, 64), lengths=mx.arange(32)),
        mlxpool.blur_pool2d,
        lambda y: mlxpool.interpolate(y, (20, 20), mode="linear", antialias=True),
    ],
    ids=["sweep", "tiles", "reduce", "runs", "blur", "resize"],
)
def test_a_long_formula_is_unrolled_less(pool):
    def planned(formula, table):
        x = mx.zeros((32, 56, 56, 64), mx.float16)
        problem, *_ = catalogue.posed(mlxpool.fuse(lambda x: pool(formula(x))), x, gradients=False)
        return next(catalogue.plans(problem, table))

    def long(x):
        return x * mx.tanh(mx.logaddexp(x, 0))

    unlimited = APPLE._replace(longest_kernel=math.inf, most_bulk=math.inf)
    assert planned(mx.abs, APPLE).choice == planned(mx.abs, unlimited).choice
    assert values_in_line(planned(long, APPLE)) < values_in_line(planned(long, unlimited))


@pytest.mark.parametrize(("mode", "width"), [("bilinear", 4), ("bicubic", 2)])
def test_the_corners_of_a_point_fit_the_registers(mode, width):
    def sample(x, grid):
        return mlxpool.grid_sample(x, grid, mode, align_corners=False)

    problems = catalogue.posed(sample, mx.zeros((2, 28, 28, 64)), mx.zeros((2, 28, 28, 2)))
    choices = [next(catalogue.plans(problem, APPLE)).choice for problem in problems]
    assert {each.width for each in choices if each.name == "point teams"} == {width}
