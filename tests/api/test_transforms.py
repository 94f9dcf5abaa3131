"""Every record's examples under MLX's function transforms, through the dispatch that users run."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from mlxpool.tools.jobs import listed
from tests.comparing import assert_close
from tests.conftest import GPU
from tests.records import EXAMPLES

assert_same = partial(assert_close, tolerance=1e-5)


def spaced(seed, shape):
    """Values far enough apart that a small step changes no maximum."""
    count = int(np.prod(shape))
    return mx.array(np.random.default_rng(seed).permutation(count).reshape(shape) / count + 0.5)


class Pool:
    """An example as a function from its first operand to its first result."""

    def __init__(self, record, case):
        self.record = record
        self.function, (x, *self.others), _ = case.applied(mx.float32)
        self.shape = x.shape
        mx.eval(self.others)

    def __call__(self, x, **more):
        others = [y.astype(x.dtype) if y.dtype == mx.float32 else y for y in self.others]
        return listed(self.function(x, *others, **more))[0]

    def sample(self, seed, *leading):
        return spaced(seed, (*leading, *self.shape))


@pytest.fixture(params=EXAMPLES)
def example(request):
    return Pool(*EXAMPLES[request.param])


@pytest.fixture
def pool(example, backend):
    return example


def slope(function, x, direction):
    """A central difference, in float64."""
    with mx.stream(mx.cpu), mlxpool.use_backend("mlx"):
        x, step = x.astype(mx.float64), 1e-6 * direction.astype(mx.float64)
        return ((function(x + step) - function(x - step)) / 2e-6).astype(mx.float32)


def loss_of(pool):
    return lambda x: mx.sin(pool(x)).sum()


def test_jvp_matches_a_finite_difference(pool):
    x, tangent = pool.sample(0), pool.sample(1)
    assert_close(mx.jvp(pool, [x], [tangent])[1][0], slope(pool, x, tangent), 1e-4)


def test_vjp_is_the_transpose_of_jvp(pool):
    x, tangent = mx.round(pool.sample(0) * 4), pool.sample(1)
    (y,), (change,) = mx.jvp(pool, [x], [tangent])
    cotangent = spaced(2, y.shape)
    (gradient,) = mx.vjp(pool, [x], [cotangent])[1]
    back, forth = gradient * tangent, change * cotangent
    # Terms can cancel, as a softmax's do, so rounding goes by their sizes and not by their sum.
    assert abs(back.sum() - forth.sum()).item() <= 5e-6 * mx.abs(forth).sum().item()


def test_second_derivatives(pool):
    x, direction, gradient = pool.sample(0), pool.sample(1), mx.grad(loss_of(pool))
    expected = slope(gradient, x, direction)
    assert_close(mx.grad(lambda x: (gradient(x) * direction).sum())(x), expected, 1e-3)
    assert_close(mx.jvp(gradient, [x], [direction])[1][0], expected, 1e-3)


def assert_right_in_every_operand(function, shapes):
    rng = np.random.default_rng(0)
    given, steps = ([mx.array(rng.uniform(0, 1, shape)) for shape in shapes] for _ in range(2))
    every = tuple(range(len(shapes)))
    gradients = mx.grad(lambda *arrays: mx.sin(function(*arrays)).sum(), every)

    def differences(f):
        with mx.stream(mx.cpu), mlxpool.use_backend("mlx"):
            moved = [
                f(
                    *(
                        x.astype(mx.float64) + h * s.astype(mx.float64)
                        for x, s in zip(given, steps, strict=True)
                    )
                )
                for h in (1e-7, -1e-7)
            ]
            return [((a - b) / 2e-7).astype(mx.float32) for a, b in zip(*moved, strict=True)]

    def along(*arrays):
        return sum((a * b).sum() for a, b in zip(gradients(*arrays), steps, strict=True))

    assert_close(mx.jvp(function, given, steps)[1][0], differences(lambda *a: [function(*a)])[0])
    for second in (mx.grad(along, every)(*given), mx.jvp(gradients, given, steps)[1]):
        for actual, expected in zip(second, differences(gradients), strict=True):
            assert_close(actual, expected, 1e-3)
    mapped = mx.vmap(gradients, (None, 0, None)[: len(given)])(
        given[0], mx.stack([steps[1], given[1]]), *given[2:]
    )
    for actual, expected in zip(mapped, gradients(*given), strict=True):
        assert_close(actual[1], expected)


MAPS = ((4, 5), (2, 3))
# With the shapes of the records' examples, whose kernels they share.
SEVERAL_OPERANDS = {
    "grid": (partial(mlxpool.grid_sample, layout="channels_first"), [(2, 3, 6, 7), (2, 4, 5, 2)]),
    "attention": (
        lambda value, *points: mlxpool.deformable_attention(value, MAPS, *points),
        [(2, 26, 2, 8), (2, 7, 2, 2, 2, 2), (2, 7, 2, 2, 2)],
    ),
    "softmax": (mlxpool.softmax_pool, [(3, 21, 8), (3, 21)]),
    "windows": (partial(mlxpool.softmax_pool, kernel_size=5, stride=2), [(2, 21, 4)] * 2),
}
# The derivatives of their gradients are plain on any back end.
WEIGHTED = {
    "mask": (mlxpool.masked_pool, [(2, 5, 3), (2, 5)]),
    "statistics": (lambda x, weights: mlxpool.stats_pool(x, weights=weights), [(2, 5, 3)] * 2),
}


@pytest.mark.parametrize("name", SEVERAL_OPERANDS)
def test_every_operand_under_every_transform(backend, name):
    assert_right_in_every_operand(*SEVERAL_OPERANDS[name])


@pytest.mark.parametrize("name", WEIGHTED)
def test_second_derivatives_mix_values_and_weights(name):
    with mlxpool.use_backend("mlx"):
        assert_right_in_every_operand(*WEIGHTED[name])


@pytest.mark.parametrize("axis", [0, 2])
def test_vmap_of_values_and_gradients(pool, axis):
    samples = [pool.sample(seed) for seed in range(2)]
    for function in (pool, mx.grad(loss_of(pool))):
        mapped = mx.vmap(function, in_axes=axis)(mx.stack(samples, axis))
        assert_same(mapped, mx.stack([function(x) for x in samples]))


def test_vmap_over_cotangents_alone_and_twice_over(pool):
    x = pool.sample(0)
    cotangents = spaced(1, (2, 2, *pool(x).shape))

    def pull(cotangent):
        return mx.vjp(pool, [x], [cotangent])[1][0]

    assert_same(mx.vmap(mx.vmap(pull))(cotangents)[1, 0], pull(cotangents[1, 0]))


def test_grad_of_vmap(pool):
    stacked = pool.sample(0, 2)
    assert_same(mx.grad(loss_of(mx.vmap(pool)))(stacked)[1], mx.grad(loss_of(pool))(stacked[1]))


def test_compile_and_checkpoint(pool, backend):
    x, loss, compiled = pool.sample(0), loss_of(pool), mx.compile(lambda x: pool(x))
    expected = mx.grad(loss)(x)
    assert_same(mx.grad(mx.checkpoint(loss))(x), expected)
    results = [compiled(x), mx.compile(mx.grad(loss))(x), mx.grad(loss_of(compiled))(x)]
    for actual, wanted in zip(results, (pool(x), expected, expected), strict=True):
        assert actual.shape == wanted.shape
        # On a CPU, evaluating the plain forms of the other pools would run g++ dozens of times.
        if backend != "mlx" or pool.record.planewise or GPU:
            assert_same(actual, wanted)


def test_mx_compile_can_merge_two_calls_on_operands_that_it_varies(example):
    """Its faults come while it traces, so nothing is evaluated."""

    def twice(x, *others):
        operands = [mx.abs(each) for each in (x, *others)]
        return sum(mx.sin(listed(example.function(*operands))[0]).sum() for _ in range(2))

    loss, gradient = mx.compile(mx.value_and_grad(twice))(example.sample(0), *example.others)
    assert (loss.shape, gradient.shape) == ((), example.shape)


def test_a_call_reads_nothing_back_and_so_can_be_exported(pool, tmp_path):
    path = str(tmp_path / "pool.mlxfn")
    with mlxpool.exportable():
        mx.export_function(path, lambda x: pool(x), pool.sample(0))
    assert_same(mx.import_function(path)(pool.sample(1))[0], pool(pool.sample(1)))


def test_float64_stays_exact_on_the_cpu(example):
    with mx.stream(mx.cpu):
        y = example(example.sample(0).astype(mx.float64))
        assert y.dtype == mx.float64
        assert_close(example(example.sample(0)), np.array(y))


def test_a_stream_is_passed_down_and_the_default_never_changes(example, monkeypatch):
    def refuse(*_):
        raise AssertionError("the default was changed")

    stream, x = mx.new_stream(mx.cpu), example.sample(0)
    expected = mx.grad(loss_of(example))(x)
    # Pools over boxes and segments scatter with `x.at`, which takes no stream.
    for name in (
        "set_default_device",
        "set_default_stream",
        *["stream"] * example.record.planewise,
    ):
        monkeypatch.setattr(mx, name, refuse)
    assert_same(mx.grad(loss_of(partial(example, stream=stream)))(x), expected)


@pytest.mark.parametrize("name", ["avg_pool2d", "max_pool2d"])
def test_an_outer_transform_sees_the_calls_during_and_after_an_inner_one(backend, name):
    x, pool = spaced(0, (1, 4, 4, 4)), partial(getattr(mlxpool, name), kernel_size=2)

    def with_penalty(w):
        critic = loss_of(lambda x: pool(x * w))
        return mx.square(mx.grad(critic)(x)).sum() + critic(x + 1)

    def tangent(w):
        return mx.sin(mx.jvp(lambda w: pool(x * w * w), [w], [mx.ones_like(w)])[1][0]).sum()

    pool(x)
    for loss in (with_penalty, tangent):
        with mlxpool.exportable():
            expected = mx.grad(loss)(mx.array(1.5))
        assert_close(mx.grad(loss)(mx.array(1.5)), expected)


def test_indices_may_be_used_under_every_transform(backend):
    def gathered(x):
        values, indices = mlxpool.max_pool1d(x, 2, return_indices=True)
        return (values + mx.take_along_axis(x, indices, axis=1)).sum()

    x = mx.array([1.0, 2, 4, 3]).reshape(1, 4, 1)
    assert mx.grad(gathered)(x).flatten().tolist() == [0, 2, 2, 0]
    assert mx.jvp(gathered, [x], [x])[1][0].item() == 12
    assert mx.vmap(gathered)(mx.stack([x, -x])).tolist() == [12, -8]


def test_a_pools_own_indices_unpool_under_every_transform(backend):
    def unpooled(x):
        return mlxpool.max_unpool1d(*mlxpool.max_pool1d(x, 2, return_indices=True), 2).flatten()

    x = mx.array([1.0, 2, 4, 3]).reshape(1, 4, 1)
    assert mx.grad(lambda x: unpooled(x).sum())(x).flatten().tolist() == [0, 1, 1, 0]
    for y in (mx.jvp(unpooled, [x], [x])[1][0], mx.compile(unpooled)(x)):
        assert y.tolist() == [0, 2, 4, 0]
    assert mx.vmap(unpooled)(mx.stack([x, -x])).tolist() == [[0, 2, 4, 0], [-1, 0, 0, -3]]


@pytest.mark.parametrize(
    "pool, places",
    [
        (mlxpool.segment_pool, [[0, 1, 2], [0, 0, 2]]),
        (lambda x, offsets: mlxpool.segment_pool(x, offsets, "max"), [[0, 1, 2], [0, 0, 2]]),
        (
            lambda x, box: mlxpool.roi_align(x, box[None], 2, mode="max"),
            [[0, 0, 1, 3, 4], [1, 2, 2, 5, 3]],
        ),
        (lambda x, lengths: mlxpool.masked_pool(x, lengths=lengths), [[1, 5], [0, 2]]),
        (lambda x, box: mlxpool.roi_align(x, box[None], 2), [[0, 0, 1, 3, 4], [1, 2, 2, 5, 3]]),
        (lambda x, box: mlxpool.roi_pool(x, box[None], 2), [[0, 0, 1, 3, 4], [1, 2, 2, 5, 3]]),
    ],
)
def test_offsets_lengths_and_boxes_can_be_mapped(pool, places):
    x, places = spaced(0, (2, 5, 6, 12)), mx.array(places)
    assert_same(mx.vmap(pool, (None, 0))(x, places), mx.stack([pool(x, each) for each in places]))


def test_boxes_get_no_gradient(backend):
    boxes = mx.array([[1, 0.5, 1, 4, 4], [0, -1, 2, 3.5, 9]])
    assert not mx.grad(lambda boxes: mlxpool.roi_align(spaced(0, (2, 5, 6, 12)), boxes, 2).sum())(
        boxes
    ).any()
