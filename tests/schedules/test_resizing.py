"""Each schedule of a resize, forced, over sizes that one compiled kernel serves."""

import os
import random
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from mlxpool.api.explanation import problems_for
from mlxpool.core.windows.resizing import Placement, Sampling
from mlxpool.core.windows.taps import taps_of
from mlxpool.schedules import planner, tables
from mlxpool.schedules.resizing import push
from mlxpool.schedules.resizing.passes import ResizePasses
from mlxpool.schedules.resizing.pull import Pulling, StagedPulling
from mlxpool.schedules.resizing.push import Pushing
from tests.resizes import FIRST, assert_near, noise
from tests.spy import launches
from tests.views import misaligned

ROUNDS = int(os.environ.get("MLXPOOL_RESIZES", 4))
# Small groups, so that small arrays need several pieces, bands, stages and chunks of channels.
STAGED = StagedPulling(32, 1, 2, 2, 12, stage=1024)
NARROW, WIDE = Pushing(32, 1, 2, 2, 3, 24), Pushing(64, 8, 1, 2, 2, 24)
# The spatial axes, the channels, the options, and the choices that pull and push.
FORCED = {
    "planes": (2, 1, {"mode": "cubic", **FIRST}, STAGED, NARROW),
    "antialias": (2, 3, {"mode": "cubic", "antialias": True}, STAGED, NARROW),
    "vectors": (2, 72, {"mode": "linear"}, Pulling(32, 8, 1, 3, 5), WIDE),
    "volumes": (3, 3, {"mode": "linear", "align_corners": True}, Pulling(32, 1, 2, 1, 7), NARROW),
    "signals": (1, 5, {"mode": "nearest-exact"}, STAGED, NARROW),
    "passes": (2, 8, {"mode": "cubic"}, ResizePasses(32, 8), ResizePasses(32, 8)),
}


def with_gradient(x, cotangent=None, **options):
    def resize(x):
        return mlxpool.interpolate(x, **options)

    cotangent = mx.array(noise(*resize(x).shape), x.dtype) if cotangent is None else cotangent
    (y,), (gradient,) = mx.vjp(resize, [x], [cotangent])
    return y, gradient


@pytest.mark.parametrize("name", FORCED)
def test_a_schedule_over_many_sizes(kernels, name):
    rank, channels, options, pulling, pushing = FORCED[name]
    shrinks, r = "antialias" in options, random.Random(name)
    forced = dict(zip(["resize", "spread"], [pulling, pushing][:: 1 - 2 * shrinks], strict=True))
    for turn in range(ROUNDS):
        longest = [0, 200, 50 // (1 + channels // 8), 9][rank]
        sizes = [r.choice([2, 3, r.randint(4, longest), longest]) for _ in range(rank)]
        ratios = (0.4, 0.7) if shrinks else (0.15, 0.6, 1.5, 2, 3.1)
        to = [max(int(size * r.choice(ratios)), 1 + (size > 2 and not shrinks)) for size in sizes]
        batch = r.choice([1, 5])
        shape = (batch, 3, *sizes) if "layout" in options else (batch, *sizes, channels)
        values = noise(*shape)
        values.flat[r.randrange(values.size)] = np.nan
        x = mx.array(values, mx.float16)
        with mx.stream(mx.cpu), mlxpool.use_backend("mlx"):
            cotangent = mlxpool.interpolate(x, to, **options)
            expected = with_gradient(x, cotangent, size=to, **options)
        with launches(kernels, forced) as ran:
            given = map(misaligned, (x, cotangent)) if turn % 4 == 3 else (x, cotangent)
            for ours, wanted in zip(
                with_gradient(*given, size=to, **options), expected, strict=True
            ):
                assert_near(ours, np.array(wanted, np.float32), 1e-3, (shape, to))
        assert ran == forced


@pytest.mark.parametrize(
    ("shape", "to", "choice"),
    [
        ((3, 9, 7, 3), (20, 28), Pulling(32, 1, 4, 2, 7, 4)),
        ((5, 9, 2), (42,), Pulling(32, 2, 4, 2, 3, 2)),
    ],
)
def test_runs_of_columns(kernels, shape, to, choice):
    def resize(x, gain):
        return mlxpool.interpolate(x, to, mode="linear") * gain

    x, gain = mx.array(noise(*shape), mx.float16), mx.array(noise(*to, shape[-1]), mx.float16)
    for function in (resize, mlxpool.fuse(resize)):
        with launches(kernels, {"resize": choice}) as ran:
            y = function(x, gain)
        with mlxpool.use_backend("mlx"):
            assert_near(y, np.array(resize(x, gain), np.float32), 2e-3)
        assert ran == {"resize": choice}


def test_extreme_ratios_and_their_gradients_repeat_bit_for_bit(kernels):
    x = mx.array(noise(1, 2, 3, 8), mx.float16)
    with launches(kernels) as ran:
        first, again = (with_gradient(x, size=(150, 2), mode="cubic") for _ in range(2))
    assert (ran["resize"].name, ran["spread"].name) == ("pull", "resize-passes")
    with mlxpool.use_backend("mlx"):
        expected = with_gradient(x, size=(150, 2), mode="cubic")
    for ours, twice, wanted in zip(first, again, expected, strict=True):
        assert mx.array_equal(ours, twice).item()
        assert_near(ours, np.array(wanted, np.float32), 1e-3)


@pytest.mark.parametrize(("dtype", "mode"), [(mx.uint8, "cubic"), (mx.int64, "nearest")])
def test_integers(kernels, dtype, mode):
    x = mx.array(np.random.default_rng(0).integers(0, 2**62, (2, 21, 3))).astype(dtype)
    with launches(kernels) as ran:
        y = mlxpool.interpolate(x, 42, mode=mode)
    with mlxpool.use_backend("mlx"):
        assert ran and mx.array_equal(y, mlxpool.interpolate(x, 42, mode=mode)).item()


@pytest.mark.parametrize("table", [tables.APPLE, tables.NVIDIA], ids=["apple", "nvidia"])
@pytest.mark.parametrize("shape", [(1, 48, 48, 1152), (1, 37, 37, 3), (4, 3000, 9)])
def test_new_sizes_compile_nothing(table, shape):
    x, r, compiled = mx.zeros(shape), random.Random(0), set()
    for _ in range(40):
        size = [r.choice([*range(n // 4, n), *range(n + 1, 4 * n)]) for n in shape[1:-1]]
        zeros = mx.zeros((shape[0], *size, shape[-1]))
        for problem in problems_for(
            table, partial(with_gradient, x, zeros, size=size, mode="cubic")
        ):
            job = problem.op.job(problem)
            compiled |= {each.kernel for each in planner.variants(job, table)[0].plan(job).launches}
    assert len(compiled) == 2


def test_a_group_has_room_for_every_point_that_reaches_its_knots():
    r = random.Random(0)
    for _ in range(300):
        size, out, kind = (
            r.randint(1, 60),
            r.randint(1, 200),
            r.choice(["nearest", "linear", "cubic"]),
        )
        out = r.choice([out, size * r.randint(1, 8)])
        placement = Placement(r.choice([0, 0.5]), size / out, r.choice([0, -0.5, -9, 9]))
        axis = Sampling(size, out, kind, placement, threshold=r.choice([0, 0.5, 1]))
        cells, knots = taps_of(axis, False).cells, r.randint(1, size)
        for first in range(0, size, knots):
            reaching = ((cells >= first) & (cells < first + knots)).any(0).sum()
            assert reaching <= push.points_under(axis, knots), (axis, knots)
