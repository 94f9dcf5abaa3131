"""Planning by class of shape gives what planning each shape would."""

import math
import random
from functools import lru_cache

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from mlxpool.api.pooling import MAXIMUM, MEAN
from mlxpool.core.problem import Problem
from mlxpool.core.windows.axes import Adaptive, Sliding
from mlxpool.core.windows.planes import Windows
from mlxpool.runtime import backends
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.schedules import planner, tables
from mlxpool.schedules.families import Families
from mlxpool.schedules.symbols import shortcut

FIRST = {"layout": "channels_first"}
# A call, its shape with None for each size that changes, and the least share that shortcuts plan.
CALLS = {
    "max": (lambda x: mlxpool.max_pool2d(x, 3, 2, 1), (1, None, None, 64), 0.6),
    "ceil": (lambda x: mlxpool.max_pool1d(x, 3, 2, ceil_mode=True), (None, None, 24), 0.4),
    "average": (lambda x: mlxpool.avg_pool2d(x, 2), (1, None, 8, 32), 0.6),
    "counted": (lambda x: mlxpool.avg_pool1d(x, 4, 3, 2, ceil_mode=True), (2, None, 8), 0.4),
    "same": (lambda x: mlxpool.avg_pool1d(x, 4, 2, "same"), (1, None, 16), 0.4),
    "first": (lambda x: mlxpool.max_pool2d(x, 2, **FIRST), (1, 3, None, 16), 0.01),
    "lp": (lambda x: mlxpool.lp_pool1d(x, 2, 3), (1, None, 40), 0.6),
    "global": (mlxpool.global_avg_pool, (1, None, 8, 64), 0.4),
    "adaptive": (lambda x: mlxpool.adaptive_max_pool1d(x, 4), (1, None, 64), 0.1),
    "blur": (mlxpool.blur_pool2d, (1, None, None, 16), 0.4),
    "resize": (lambda x: mlxpool.interpolate(x, scale_factor=2), (1, None, None, 32), 0.3),
    "statistics": (mlxpool.stats_pool, (1, None, 256), 0.3),
}


def planning(table):
    """Plans everything, and compiles nothing."""

    def prepare(launch, device):
        return lambda inputs, stream: [mx.zeros(*spec) for _, spec in launch.writes]

    gpu = GpuBackend("cuda", prepare, table)
    gpu.serves_any_stream = True
    return backends.using(gpu)


@pytest.mark.parametrize("table", [tables.APPLE, tables.NVIDIA], ids=["apple", "nvidia"])
@pytest.mark.parametrize("name", CALLS)
def test_a_shortcut_gives_the_planners_own_plan(name, table, monkeypatch):
    (call, shape, least), sizes, hits = CALLS[name], random.Random(0), []
    plan = Families.plan

    def compared(self, problem):
        if planned := plan(self, problem):
            job = problem.op.job(problem)
            choice = next(each for each in planner.preferences(job, table) if each.plan(job))
            assert repr(planned) == repr((choice, choice.plan(job)))
        hits.append(bool(planned))
        return planned

    monkeypatch.setattr(Families, "plan", compared)
    with planning(table):
        for _ in range(100):
            x = mx.zeros([size or sizes.randint(5, 180) for size in shape], mx.float16)
            mx.grad(lambda x: call(x).sum())(x)
    assert sum(hits) >= least * len(hits)


def test_a_shortcut_notices_offsets_that_outgrow_32_bits():
    families = Families(tables.APPLE)

    def planned(length):
        grid = Windows((Sliding(length, length // 2, 2, 2),), (1,), 64, True)
        return families.plan(Problem(MAXIMUM, grid, mx.float16))

    *_, (_, plan) = map(planned, range(100, 110))
    assert not plan.launches[0].kernel.wide_index
    assert planned(2**26) is None


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a + b, a - 3, 7 - b, a * b // 5 % 9, -a, a / 4, 1 << a % 5, (a + 1) >> 1),
        lambda a, b: (min(a, b), max(a, 6), a.bit_length(), bool(a % 3), a == b),
        lambda a, b: (math.gcd(a % 4, 4), math.prod([a, b]), sum([a, b]), sorted([a, b])[0]),
        lambda a, b: (f"{a % 2}", "xyz"[b % 3], len(range(a // 8)), math.isqrt(b // 6)),
        lambda a, b: (math.ceil(a / 7), a in (1, 2, 9), (a, 1) == (b, 1), float(b // 9)),
    ],
)
def test_a_shortcut_is_right_wherever_it_answers(function):
    pairs = [(a, b) for a in range(16) for b in range(16)]
    for traced in pairs[::23]:
        quick = shortcut(function, traced)
        assert quick(*traced) == function(*traced)
        assert all(quick(*pair) in (None, function(*pair)) for pair in pairs)


@pytest.mark.parametrize(
    "function", [lru_cache(lambda a: a), lambda a: a in {1, 2}, lambda a: [a], lambda a: a**2]
)
def test_what_a_symbol_cannot_follow_is_an_error(function):
    with pytest.raises(TypeError):
        shortcut(function, [3])


def test_large_images_of_many_sizes_share_their_rankings():
    sizes, before = random.Random(0), planner._ranked.cache_info().misses
    with planning(tables.APPLE):
        for _ in range(60):
            x = mx.zeros((1, sizes.randint(450, 600), sizes.randint(450, 600), 64), mx.float16)
            mlxpool.max_pool2d(x, 3, 2, 1)
    assert 0 < planner._ranked.cache_info().misses - before <= 4


@pytest.mark.parametrize("table", [tables.APPLE, tables.NVIDIA], ids=["apple", "nvidia"])
def test_a_large_pool_that_is_mostly_padding_is_planned(table):
    with planning(table):
        assert mlxpool.avg_pool1d(mx.zeros((37449, 448, 1)), 2048, 2, 2047).shape[1] == 1248
        assert mlxpool.avg_pool2d(mx.zeros((176, 256, 372, 1)), 31, 1, 5000).shape[1] == 10226


def test_the_span_of_adaptive_windows_is_that_of_the_longest():
    for axis in (Adaptive(size, out) for size in range(1, 60) for out in range(1, 60)):
        assert axis.span == axis.cells(np.arange(axis.out))[1].max()


@pytest.mark.parametrize(("side", "launches"), [(56, 1), (90, 1), (400, 2)])
def test_a_small_global_pool_takes_one_launch(side, launches):
    problem = Problem(MEAN, Windows((Adaptive(side, 1),) * 2, (1,), 64, True), mx.float16)
    job = problem.op.job(problem)
    assert len(planner.variants(job, tables.APPLE)[0].plan(job).launches) == launches
