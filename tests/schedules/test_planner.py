"""What the planner promises for any problem. None of this needs a GPU."""

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from mlxpool.api.explanation import problem_of, problems_of
from mlxpool.runtime.gpu import steps_of
from mlxpool.runtime.miniature import miniature
from mlxpool.schedules import tables
from mlxpool.schedules.planner import candidates, preferences, variants
from mlxpool.schedules.windows.reduce import Reduce
from tests.records import drawn, each_record

pytestmark = pytest.mark.parametrize(
    "table", [tables.APPLE, tables.NVIDIA], ids=["apple", "nvidia"]
)


def default_plan(problem, table):
    """That of the first of `variants`, without planning the others."""
    job = problem.op.job(problem)
    return next(plan for choice in preferences(job, table) if (plan := choice.plan(job)))


def kernels_of(plan):
    return [launch.kernel for launch in plan.launches]


def shaped(shape, layout):
    batch, channels, *spatial = shape
    return mx.zeros((batch, *spatial, channels) if layout == "NHWC" else shape, mx.float16)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize(
    ("function", "rank", "arguments"),
    [
        (mlxpool.max_pool2d, 2, (2,)),
        (mlxpool.max_pool2d, 2, (3, 2, 1)),
        (mlxpool.max_pool2d, 2, (3, 2, "same")),
        (mlxpool.max_pool2d, 2, (13, 1, 6)),
        (mlxpool.avg_pool2d, 2, (3, 1, 1, True)),
        (mlxpool.avg_pool2d, 2, (7,)),
        (mlxpool.avg_pool2d, 2, (10,)),
        (mlxpool.avg_pool1d, 1, (25, 1, 12)),
        (mlxpool.max_pool3d, 3, (3, 2, 1)),
        (mlxpool.adaptive_avg_pool2d, 2, (6,)),
        (mlxpool.global_avg_pool, 2, ()),
    ],
)
def test_200_shapes_compile_at_most_12_kernels(table, function, rank, arguments, layout):
    rng, longest = np.random.default_rng(0), {1: 100_000, 2: 1500, 3: 100}[rank]
    for channels in (3, 64) if layout == "NHWC" else (64,):  # otherwise they only add planes
        kernels = set()
        for _ in range(200):
            sizes = np.exp(rng.uniform(np.log(10), np.log(longest), rank)).astype(int).tolist()
            x = shaped((int(rng.integers(1, 9)), channels, *sizes), layout)
            for step in steps_of(problem_of(function, x, *arguments, layout=layout)):
                kernels.update(kernels_of(default_plan(step, table)))
        assert len(kernels) <= 12


@each_record(["max_pool", "avg_pool", "adaptive_max_pool"])
def test_every_plan_fits_apples_limits_and_has_a_miniature(table, record):
    for seed in range(16):
        trial = drawn(record, seed, real=seed % 2)
        for problem in trial.applied().problems(table, training=True):
            job = problem.op.job(problem)
            assert variants(job, table)[0].threadgroup <= 256
            for choice in candidates(job, table):
                small, plan = miniature(problem, choice, choice.plan(job))
                assert kernels_of(plan) == kernels_of(choice.plan(job)), (str(trial), choice)
                assert np.prod(small.full.shape) < 2_000_000


def test_a_choice_that_needs_more_threadgroup_memory_than_apple_has_is_refused(table):
    problem = problem_of(mlxpool.adaptive_max_pool2d, shaped((4, 64, 99, 99), "NHWC"), 2, True)
    job = problem.op.job(problem)
    (launch,) = Reduce(512, 8, team=8).plan(job).launches
    assert launch.kernel.shared_bytes == 32 * 1024
    assert Reduce(1024, 8, team=8).plan(job) is None


def test_offsets_are_64_bit_only_where_needed(table):
    def is_wide(batch):
        problem = problem_of(mlxpool.max_pool2d, shaped((batch, 64, 512, 512), "NHWC"), 3, 2)
        (launch,) = default_plan(problem, table).launches
        assert max(*launch.grid, *launch.arguments) < 2**31
        return launch.kernel.wide_index

    assert (is_wide(100), is_wide(129)) == (False, True)


@pytest.mark.parametrize(
    ("function", "shape", "layout", "arguments", "variant", "staged"),
    [
        (mlxpool.max_pool2d, (8, 64, 55, 55), "NHWC", (3, 2), "vector", False),
        (mlxpool.max_pool2d, (8, 64, 55, 55), "NCHW", (3, 2), "tiled", True),
        (mlxpool.max_pool2d, (64, 64, 64, 64), "NCHW", (2,), "tiled", False),
        (mlxpool.max_pool2d, (1, 21, 257, 257), "NHWC", (3, 2), "tiled", True),
        (mlxpool.global_avg_pool, (512, 512, 7, 7), "NCHW", (), "reduce", True),
        (mlxpool.global_avg_pool, (1, 3, 4000, 4000), "NCHW", (), "reduce", False),
    ],
)
def test_variant_follows_the_problem(table, function, shape, layout, arguments, variant, staged):
    problem = problem_of(function, shaped(shape, layout), *arguments, layout=layout)
    choice = variants(problem.op.job(problem), table)[0]
    if variant == "tiled" and staged and not table.stages_tiles:
        variant, staged = "vector", False
    assert (choice.variant, hasattr(choice, "stage")) == (variant, staged)
    assert (getattr(choice, "parts", 1) > 1) == (shape[-1] == 4000)


@pytest.mark.parametrize(
    ("function", "shape", "arguments", "forward", "backward", "backward_on_apple"),
    [
        # At an M1's rates memory hides the gain going backward, so the usual choice stays.
        (mlxpool.adaptive_avg_pool2d, (999, 255, 7, 7), (14,), "stacked", "stacked", "gather"),
        (mlxpool.avg_pool2d, (99, 64, 75, 75), (15, 1, 7), "separable", "separable", "separable"),
    ],
)
def test_the_cost_model_overrules_the_usual_choice(
    table, function, shape, arguments, forward, backward, backward_on_apple
):
    gradient = mx.grad(lambda x: function(x, *arguments, layout="NCHW").sum())
    posed = problems_of(gradient, shaped(shape, "NCHW"))
    backward = backward_on_apple if table is tables.APPLE else backward
    assert [variants(each.op.job(each), table)[0].name for each in posed] == [forward, backward]
