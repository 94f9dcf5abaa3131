"""Each pool under MLX's transforms, and as a layer."""

import copy

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest

import mlxpool
from mlxpool import nn
from tests.ops.support import assert_close, normal

FIRST = {"layout": "channels_first"}


def boxes():
    return mx.array([[1, 0.5, 1, 4, 4], [0, -1, 2, 3.5, 9]])


POOLS = {
    "masked": lambda x: mlxpool.masked_pool(x, mx.array([[1, 0, 1, 1, 0], [0, 0, 1, 1, 1]])),
    "masked max": lambda x: mlxpool.masked_pool(x, lengths=[3, 5], mode="max"),
    "segment": lambda x: mlxpool.segment_pool(x, [0, 2, 2, 5], axis=1),
    "segment min": lambda x: mlxpool.segment_pool(x, [0, 2, 2, 5], "min", axis=1),
    "statistics": mlxpool.stats_pool,
    "gem": mlxpool.gem_pool,
    "blur": mlxpool.blur_pool2d,
    "fractional": lambda x: mlxpool.fractional_max_pool2d(x, 2, 3, key=mx.random.key(0)),
    "align": lambda x: mlxpool.roi_align(x, boxes(), 2),
    "align max": lambda x: mlxpool.roi_align(x, boxes(), 2, 1, 2, mode="max", **FIRST),
    "roi_pool": lambda x: mlxpool.roi_pool(x, boxes(), 2),
}


def sample(seed):
    return mx.array(normal(np.random.default_rng(seed), (2, 5, 6, 12)))


def gradient_of(pool):
    return mx.grad(lambda x: mx.sin(pool(x)).sum())


@pytest.mark.parametrize("name", POOLS)
def test_transforms_agree_with_plain_calls(name):
    pool, x, other = POOLS[name], sample(0), sample(1)
    gradient, both = gradient_of(pool), mx.stack([x, other])
    assert_close(mx.vmap(pool)(both)[1], pool(other))
    assert_close(mx.vmap(gradient)(both)[1], gradient(other))
    assert_close(gradient_of(mx.vmap(pool))(both)[1], gradient(other))
    assert_close(gradient_of(mx.checkpoint(pool))(x), gradient(x))
    (y,), (tangent,) = mx.jvp(pool, [x], [other])
    assert_close((mx.cos(y) * tangent).sum(), (gradient(x) * other).sum(), 1e-4)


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
    x, places = sample(0), mx.array(places)
    assert_close(mx.vmap(pool, (None, 0))(x, places), mx.stack([pool(x, each) for each in places]))


def test_boxes_get_no_gradient(backend):
    assert not mx.grad(lambda boxes: mlxpool.roi_align(sample(0), boxes, 2).sum())(boxes()).any()


@pytest.mark.parametrize("name", ["masked", "statistics", "blur", "align"])
def test_second_derivatives_match_differences(backend, name):
    gradient, x, direction = gradient_of(POOLS[name]), sample(0), sample(1)
    wanted = (gradient(x + 1e-2 * direction) - gradient(x - 1e-2 * direction)) / 2e-2
    assert_close(mx.grad(lambda x: (gradient(x) * direction).sum())(x), wanted, 3e-3)


@pytest.mark.parametrize("name", POOLS)
def test_a_call_reads_nothing_back_and_so_can_be_exported(name, tmp_path):
    path = str(tmp_path / "pool.mlxfn")
    with mlxpool.exportable():
        mx.export_function(path, POOLS[name], sample(0))
    assert_close(mx.import_function(path)(sample(1))[0], POOLS[name](sample(1)))


@pytest.mark.parametrize("name", POOLS)
def test_float64_stays_exact_on_the_cpu(name):
    with mx.stream(mx.cpu):
        y = POOLS[name](sample(0).astype(mx.float64))
        assert y.dtype == mx.float64
        assert_close(y, POOLS[name](sample(0)))


@pytest.mark.parametrize(
    "text, function, operands, options",
    [
        ("MaskedPool(mode='last', axis=2)", "masked_pool", (), {"mode": "last", "axis": 2}),
        ("SegmentPool(mode='sum')", "segment_pool", ([0, 2],), {"mode": "sum"}),
        ("StatsPool(correction=0)", "stats_pool", ([3, 4],), {"correction": 0}),
        ("BlurPool2d(channels=12, filt_size=5)", "blur_pool2d", (), {"filt_size": 5}),
        (
            "RoIPool(output_size=2, spatial_scale=0.5)",
            "roi_pool",
            (boxes(),),
            {"output_size": 2, "spatial_scale": 0.5},
        ),
        (
            "RoIAlign(output_size=2, aligned=True)",
            "roi_align",
            (boxes(),),
            {"output_size": 2, "aligned": True},
        ),
    ],
)
def test_a_layer_is_its_function(text, function, operands, options):
    layer, x = copy.deepcopy(eval(text, vars(nn))), sample(0)
    assert repr(layer) == text and not layer.parameters()
    assert mx.array_equal(layer(x, *operands), getattr(mlxpool, function)(x, *operands, **options))


def test_a_fractional_layer_draws_new_windows_unless_it_is_given_a_key():
    layer, x, key = nn.FractionalMaxPool2d(2, (3, 4)), sample(0), mx.random.key(1)
    assert mx.array_equal(layer(x, key=key), layer(x, key=key))
    assert not mx.array_equal(layer(x), layer(x))


def test_gem_learns_its_exponent_unless_frozen():
    layer = nn.GeMPool()
    gradients = mlx.nn.value_and_grad(layer, lambda x: layer(x).sum())(sample(0))[1]
    assert gradients["p"].shape == (1,) and gradients["p"].item() > 0
    assert not layer.freeze().trainable_parameters()


def test_a_pyramid_layer_infers_its_scales():
    fine, boxes = sample(0), [mx.array([[0, 0, 9.0, 9]]), mx.array([[1, 2, 300.0, 300]])]
    maps = {"a": fine, "unused": fine, "b": fine[:, ::2, ::2]}
    y = nn.MultiScaleRoIAlign(["a", "b"], 2, 2)(maps, boxes, [(40, 48), (33, 48)])
    wanted = mlxpool.multi_scale_roi_align([fine, maps["b"]], boxes, 2, [1 / 8, 1 / 16], 2)
    assert mx.array_equal(y, wanted)
