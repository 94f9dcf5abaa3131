"""What the planner promises for any problem. None of this needs a GPU."""

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from mlxpool.api.explanation import problem_of
from mlxpool.runtime.first_use import miniature
from mlxpool.schedules import tables
from mlxpool.schedules.candidates import candidates, variants
from mlxpool.schedules.job import job_for
from mlxpool.schedules.separation import passes
from mlxpool.schedules.variants import build
from tests.cases import random_case

pytestmark = pytest.mark.parametrize(
    "table", [tables.APPLE, tables.NVIDIA], ids=["apple", "nvidia"]
)


def default_plan(problem, table, task="pool"):
    job = job_for(problem, task)
    return build(job, variants(job, table)[0])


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
def test_200_shapes_compile_at_most_8_kernels(table, function, rank, arguments, layout):
    rng, longest = np.random.default_rng(0), {1: 100_000, 2: 1500, 3: 100}[rank]
    for channels in (3, 64):
        kernels = set()
        for _ in range(200):
            sizes = np.exp(rng.uniform(np.log(10), np.log(longest), rank)).astype(int).tolist()
            x = shaped((int(rng.integers(1, 9)), channels, *sizes), layout)
            for step in passes(problem_of(function, x, *arguments, layout=layout)):
                kernels.update(kernels_of(default_plan(step, table)))
        assert len(kernels) <= 8


@pytest.mark.parametrize("family", ["max", "avg", "adaptive_max"])
def test_every_plan_fits_apples_limits_and_has_a_miniature(table, family):
    for seed in range(60):
        case, rng = random_case(seed, family), np.random.default_rng(seed)
        case.shape = tuple(size * int(rng.choice([1, 1, 7, 16])) for size in case.shape)
        batch, channels, *spatial = case.shape
        shape = (batch, *spatial, channels) if case.layout == "channels_last" else case.shape
        problem = problem_of(case, mx.zeros(shape, case.dtype))
        for task in ["pool", "spread", *["indices", "winners"] * case.is_max]:
            job = job_for(problem, task)
            assert variants(job, table)[0].threadgroup <= 256
            for choice in candidates(job, table):
                plan, small = build(job, choice), miniature(job, choice)
                assert all(kernel.shared_bytes <= 32 * 1024 for kernel in kernels_of(plan))
                assert kernels_of(build(small, choice)) == kernels_of(plan), (case, task, choice)
                assert np.prod(small.problem.full_shape) < 400_000


def test_offsets_are_64_bit_only_where_needed(table):
    def offset_type(batch):
        problem = problem_of(mlxpool.max_pool2d, shaped((batch, 64, 512, 512), "NHWC"), 3, 2)
        (launch,) = default_plan(problem, table).launches
        assert max(*launch.grid, *launch.arguments) < 2**31
        return dict(launch.kernel.macros)["POOL_OFFSET"]

    assert (offset_type(100), offset_type(129)) == ("int", "pool_long")


@pytest.mark.parametrize(
    ("function", "shape", "layout", "arguments", "variant", "staged"),
    [
        (mlxpool.max_pool2d, (64, 64, 55, 55), "NHWC", (3, 2), "vector", False),
        (mlxpool.max_pool2d, (64, 64, 55, 55), "NCHW", (3, 2), "tiled", True),
        (mlxpool.max_pool2d, (64, 64, 64, 64), "NCHW", (2,), "tiled", False),
        (mlxpool.max_pool2d, (4, 21, 513, 513), "NHWC", (3, 2), "tiled", True),
        (mlxpool.global_avg_pool, (512, 512, 7, 7), "NCHW", (), "reduce", True),
        (mlxpool.global_avg_pool, (1, 3, 4000, 4000), "NCHW", (), "reduce", False),
    ],
)
def test_variant_follows_the_problem(table, function, shape, layout, arguments, variant, staged):
    problem = problem_of(function, shaped(shape, layout), *arguments, layout=layout)
    choice = default_plan(problem, table).choice
    assert (choice.variant, bool(choice.stage)) == (variant, staged)
    assert (choice.parts > 1) == (shape[-1] == 4000)
