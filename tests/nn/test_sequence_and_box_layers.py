"""The layers of the pools over sequences and boxes, and of the blur and fractional pools."""

import copy

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest

import mlxpool
from mlxpool import nn
from tests.comparing import normal


def boxes():
    return mx.array([[1, 0.5, 1, 4, 4], [0, -1, 2, 3.5, 9]])


def sample(seed):
    return mx.array(normal(np.random.default_rng(seed), (2, 5, 6, 12)))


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
