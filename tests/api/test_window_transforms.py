"""MLX's function transforms, through the dispatch that users run."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import mlxpool


def unpooled(x, stream=None):
    values, indices = mlxpool.max_pool2d(x, 2, return_indices=True, stream=stream)
    return mlxpool.max_unpool2d(values, indices, 2, stream=stream)


POOLS = {
    "max": partial(mlxpool.max_pool2d, kernel_size=3, stride=2, padding=1),
    "split": partial(mlxpool.max_pool2d, kernel_size=3, stride=2, ties="split", layout="NCHW"),
    "avg": partial(mlxpool.avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True),
    "lp": partial(mlxpool.lp_pool2d, norm_type=3, kernel_size=2, stride=1),
    "adaptive": partial(mlxpool.adaptive_avg_pool2d, output_size=(4, 7)),
    "adaptive_max": partial(mlxpool.adaptive_max_pool2d, output_size=(4, None), layout="NCHW"),
    "global": partial(mlxpool.global_max_pool, keepdims=False),
    "unpool": unpooled,
}
SHAPE = (2, 6, 6, 4)


@pytest.fixture(params=POOLS)
def pool(request, backend):
    return POOLS[request.param]


def spaced(seed, shape=SHAPE):
    """Values far enough apart that a small step changes no maximum."""
    count = int(np.prod(shape))
    return mx.array(np.random.default_rng(seed).permutation(count).reshape(shape) / count + 0.5)


def assert_same(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(np.array(actual), np.array(expected), tolerance, tolerance)


def slope(function, x, direction):
    """A central difference, in float64."""
    with mx.stream(mx.cpu), mlxpool.use_backend("mlx"):
        x, step = x.astype(mx.float64), 1e-5 * direction.astype(mx.float64)
        return ((function(x + step) - function(x - step)) / 2e-5).astype(mx.float32)


def loss_of(pool):
    return lambda x: (pool(x) ** 3).sum()


def test_jvp_matches_a_finite_difference(pool):
    x, tangent = spaced(0), spaced(1)
    assert_same(mx.jvp(pool, [x], [tangent])[1][0], slope(pool, x, tangent), 1e-4)


def test_vjp_is_the_transpose_of_jvp(pool):
    x, tangent = mx.round(spaced(0) * 4), spaced(1)
    (y,), (change,) = mx.jvp(pool, [x], [tangent])
    cotangent = spaced(2, y.shape)
    (gradient,) = mx.vjp(pool, [x], [cotangent])[1]
    assert_same((gradient * tangent).sum(), (change * cotangent).sum())


def test_second_derivatives(pool):
    x, direction, gradient = spaced(0), spaced(1), mx.grad(loss_of(pool))
    expected = slope(gradient, x, direction)
    assert_same(mx.grad(lambda x: (gradient(x) * direction).sum())(x), expected, 1e-3)
    assert_same(mx.jvp(gradient, [x], [direction])[1][0], expected, 1e-3)


@pytest.mark.parametrize("axis", [0, 2])
def test_vmap_of_values_and_gradients(pool, axis):
    samples = [spaced(seed) for seed in range(3)]
    for function in (pool, mx.grad(loss_of(pool))):
        mapped = mx.vmap(function, in_axes=axis)(mx.stack(samples, axis))
        assert_same(mapped, mx.stack([function(x) for x in samples]))


def test_vmap_over_cotangents_alone_and_twice_over(pool):
    x = spaced(0)
    cotangents = spaced(1, (2, 2, *pool(x).shape))

    def pull(cotangent):
        return mx.vjp(pool, [x], [cotangent])[1][0]

    assert_same(mx.vmap(mx.vmap(pull))(cotangents)[1, 0], pull(cotangents[1, 0]))


def test_grad_of_vmap(pool):
    stacked = spaced(0, (2, *SHAPE))
    assert_same(mx.grad(loss_of(mx.vmap(pool)))(stacked)[1], mx.grad(loss_of(pool))(stacked[1]))


def test_compile_and_checkpoint(pool):
    x, loss = spaced(0), loss_of(pool)
    assert_same(mx.compile(lambda x: pool(x))(x), pool(x))
    expected = mx.grad(loss)(x)
    assert_same(mx.compile(mx.grad(loss))(x), expected)
    assert_same(mx.grad(mx.checkpoint(loss))(x), expected)
    compiled = mx.compile(lambda x: pool(x))
    compiled(x)
    assert_same(mx.grad(loss_of(compiled))(x), expected)


def test_export(pool, tmp_path):
    x, path = spaced(0), str(tmp_path / "pool.mlxfn")
    with mlxpool.exportable():
        mx.export_function(path, lambda x: pool(x), x)
    assert_same(mx.import_function(path)(spaced(1))[0], pool(spaced(1)))


def test_indices_may_be_used_under_every_transform(backend):
    def gathered(x):
        values, indices = mlxpool.max_pool1d(x, 2, return_indices=True)
        return (values + mx.take_along_axis(x, indices, axis=1)).sum()

    x = mx.array([1.0, 2, 4, 3]).reshape(1, 4, 1)
    assert mx.grad(gathered)(x).flatten().tolist() == [0, 2, 2, 0]
    assert mx.jvp(gathered, [x], [x])[1][0].item() == 12
    assert mx.vmap(gathered)(mx.stack([x, -x])).tolist() == [12, -8]
