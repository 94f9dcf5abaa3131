"""Every kind of pool takes its elementwise neighbours as a load and a store, in both directions."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlxpool
from mlxpool.api.explanation import problems_of
from tests.fusion.programs import assert_close, assert_same, outcome
from tests.fusion.test_kernels import arrays
from tests.spy import launches

pytestmark = pytest.mark.usefixtures("uncompiled")

FIRST = {"layout": "channels_first"}
MASK = mx.array(np.arange(2 * 19).reshape(2, 19) % 3 > 0)
LENGTHS, OFFSETS = mx.array([11, 19]), mx.array([1, 4, 4, 19])
BOXES = mx.array([[0, 0.5, 1, 6, 7.5], [1, -1, 2, 5, 9]])
SHIFTS = mx.array(np.linspace(0, 1, 32).reshape(2, 8, 2))
TOKENS, IMAGES, PLANES = (2, 19, 8), (2, 9, 8, 8), (2, 8, 9, 8)
LAST_AXIS = (8,)

# The pool, its kernel's name, and the shapes of x and of a scale for it.
POOLS = {
    "masked": (lambda x: mlxpool.masked_pool(x, MASK), "token mean", TOKENS, LAST_AXIS),
    "masked along rows": (
        lambda x: mlxpool.masked_pool(x, lengths=LENGTHS, mode="max", **FIRST),
        *("token max", (2, 8, 19), (8, 1)),
    ),
    "segment": (lambda x: mlxpool.segment_pool(x, OFFSETS, "max"), "token max", (21, 8), (21, 1)),
    "stats": (lambda x: mlxpool.stats_pool(x, LENGTHS), "stats", TOKENS, (2, 1, 8)),
    "gem": (lambda x: mlxpool.gem_pool(x, mx.full(8, 2.5)), "gem", IMAGES, LAST_AXIS),
    "blur": (mlxpool.blur_pool2d, "blur", IMAGES, (9, 8, 1)),
    "blur along rows": (lambda x: mlxpool.blur_pool1d(x, **FIRST), "blur", (2, 3, 16), (3, 16)),
    "median": (lambda x: mlxpool.median_pool2d(x, 3, 1, 1), "median", IMAGES, (9, 8, 1)),
    "fractional": (
        lambda x: mlxpool.fractional_max_pool2d(x, 3, (5, 4), _random_samples=SHIFTS, **FIRST),
        *("fractional max", PLANES, (8, 9, 8)),
    ),
    "roi_align": (lambda x: mlxpool.roi_align(x, BOXES, (2, 3)), "roi avg", IMAGES, (2, 9, 8, 8)),
    "roi_pool": (lambda x: mlxpool.roi_pool(x, BOXES, 2), "rounded roi max", IMAGES, LAST_AXIS),
}


def block(name):
    pool, _, shape, scales = POOLS[name]
    with mlxpool.use_backend("mlx"):
        pooled = pool(mx.zeros(shape)).shape

    def function(x, scale, residual):
        return mx.tanh(pool(nn.relu(x * scale)) + residual)

    return function, arrays((1,), shape, scales, pooled, dtype=mx.float32)[1:]


@pytest.mark.usefixtures("saving")
@pytest.mark.parametrize("name", POOLS)
def test_one_kernel_has_the_values_and_gradients_of_the_unfused_form(name, rehearsal):
    (kernel,) = assert_same(*block(name)).kernels
    assert kernel.steps == ("Multiply", "Maximum", f"{POOLS[name][1]} pool", "Add", "Tanh")


@pytest.mark.usefixtures("saving")
@pytest.mark.parametrize("name", POOLS)
def test_the_kernel_of_the_gradient_takes_elementwise_work_too(name):
    pool, kind, shape, _ = POOLS[name]
    fused = mlxpool.fuse(lambda x: pool(nn.relu(x)))
    posed = problems_of(mx.grad(lambda x: fused(x).sum()), mx.zeros(shape))
    jobs = {job.name: job for each in posed if (job := each.op.job(each)) and job.name != "sweep"}
    forward, backward = sorted(jobs.values(), key=lambda job: job.backward)
    assert forward.name.startswith(kind)
    assert backward.backward
    assert forward.load and backward.store


@pytest.mark.usefixtures("saving")
@pytest.mark.parametrize("name", POOLS)
def test_kernels(name, kernels):
    function, (x, *rest) = block(name)
    with mlxpool.use_backend("mlx"):
        wanted = outcome(lambda x: function(x, *rest), [x])
    with launches(kernels) as ran:
        fused = mlxpool.fuse(function)
        for pair in zip(outcome(lambda x: fused(x, *rest), [x]), wanted, strict=True):
            assert_close(*pair)
    assert ran.keys() - {"sweep"}


@pytest.mark.usefixtures("saving")
@pytest.mark.parametrize("name", ["masked", "stats", "blur", "fractional", "roi_align"])
def test_transforms(name, rehearsal):
    function, (x, *rest) = block(name)
    batch = mx.stack([x, x * 0.5 + 1])

    def transformed(f):
        def loss(x):
            return mx.square(f(x, *rest)).sum()

        return [
            mx.vmap(lambda x: f(x, *rest))(batch),
            mx.jvp(lambda x: f(x, *rest), [x], [batch[1]])[1][0],
            mx.grad(lambda x: mx.square(mx.grad(loss)(x)).sum())(x),
        ]

    for pair in zip(transformed(mlxpool.fuse(function)), transformed(function), strict=True):
        assert_close(*pair)


@pytest.mark.usefixtures("saving")
def test_equal_maxima_are_found_among_values_that_one_kernel_has_rounded(kernels):
    (x,), pool = arrays((21, 8), dtype=mx.float32), POOLS["segment"][0]

    def function(x):
        return pool(mx.exp(x))

    with mlxpool.use_backend("mlx"):
        wanted = outcome(function, [x])
    with launches(kernels) as ran:
        for pair in zip(outcome(mlxpool.fuse(function), [x]), wanted, strict=True):
            assert_close(*pair)
    assert {"run", "rungradient"} <= ran.keys()


def test_a_pyramid_and_many_boxes_take_only_a_store(rehearsal):
    def pyramid(x):
        maps = [nn.relu(x), x[:, ::2, ::2]]
        return -mlxpool.multi_scale_roi_align(maps, BOXES, 2, [1, 0.5])

    def crowded(x):
        return -mlxpool.roi_align(nn.relu(x), mx.zeros((3000, 5)), 7)

    for function in (pyramid, crowded):
        (kernel,) = mlxpool.explain(mlxpool.fuse(function), mx.zeros(IMAGES)).kernels
        assert kernel.steps == ("roi avg pool", "Negative")
