"""A bad argument is refused at the call, by name."""

import contextlib
import math

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from mlxpool import nn
from mlxpool.core.errors import Declined

X, BOXES = mx.ones((2, 5, 6, 3)), mx.array([[0, 0, 0, 3.0, 3]])
USUAL = {
    "masked_pool": {
        "x": X,
        "mask": None,
        "lengths": None,
        "mode": "max",
        "axis": 1,
        "padding_side": "left",
        "layout": None,
    },
    "segment_pool": {"x": X, "offsets": [0, 2], "mode": "max", "axis": 0, "return_indices": False},
    "stats_pool": {
        "x": X,
        "lengths": [1, 2],
        "weights": None,
        "correction": 1,
        "eps": 0,
        "axis": 1,
    },
    "gem_pool": {"x": X, "p": 3, "eps": 1e-6, "keepdims": True, "layout": "nhwc"},
    "blur_pool2d": {"x": X, "filt_size": 3, "stride": 2, "pad_mode": "reflect", "padding": None},
    "fractional_max_pool2d": {
        "x": X,
        "kernel_size": 2,
        "output_size": None,
        "output_ratio": 0.5,
        "_random_samples": None,
        "key": None,
    },
    "roi_align": {
        "x": X,
        "boxes": BOXES,
        "output_size": 2,
        "spatial_scale": 1,
        "sampling_ratio": 2,
        "aligned": True,
        "mode": "avg",
    },
    "roi_pool": {"x": X, "boxes": BOXES, "output_size": 2, "spatial_scale": 1, "stream": None},
    "multi_scale_roi_align": {
        "features": [X, X],
        "boxes": BOXES,
        "output_size": 2,
        "spatial_scales": [1, 0.5],
        "canonical_scale": 224,
        "canonical_level": 4,
    },
}
ODD = [
    None,
    True,
    0,
    -1,
    1,
    7,
    2**31,
    10**400,
    0.5,
    math.nan,
    math.inf,
    1e-300,
    "",
    "max",
    b"2",
    {},
]
ODD += [[], [1], [0, 0], [2, 1], [1, 2, 3], [[1], [1, 2]], [0.5, 1], [None, X], np.array([1, 1])]
ODD += [mx.array(2), mx.array([1, 2]), mx.ones((2, 5)), mx.zeros((2, 0, 6, 3)), X.astype(mx.int8)]
ODD += [X.astype(mx.complex64), np.ones((2, 5)), [X, X[:1]], [mx.ones((1, 4))] * 3]
ODD += [[[1] * 5, [10**400] * 5], [[0.5] * 5, [True] * 5], np.ones((2, 5), np.longdouble)]


@pytest.mark.parametrize("name", USUAL)
def test_any_odd_argument_works_or_is_declined(name):
    function, usual = getattr(mlxpool, name), USUAL[name]
    assert function(**usual).size
    with mlxpool.use_backend("mlx"):
        for argument in usual:
            for value in ODD:
                with contextlib.suppress(Declined):
                    mx.eval(function(**{**usual, argument: value}))


@pytest.mark.parametrize(
    "name, changes, message",
    [
        ("masked_pool", {"mask": mx.ones((2, 6))}, r"mask must be \(2, 5\).*\(2, 6\)"),
        ("masked_pool", {"mask": mx.ones((2, 5)), "lengths": [1, 1]}, "mask or lengths"),
        ("masked_pool", {"lengths": [1, 6]}, "lengths must be from 0 to 5, but holds 6"),
        ("masked_pool", {"mode": "min"}, "mode must be one of.*'min'"),
        ("masked_pool", {"axis": 0}, "axis is 0.*batch"),
        ("segment_pool", {"offsets": [0, 2, 1]}, "offsets must not fall, but 1 follows 2"),
        ("segment_pool", {"mode": "sum", "return_indices": True}, "return_indices.*'sum'"),
        ("stats_pool", {"lengths": mx.array([0.5, 1])}, "lengths.*integer.*float32"),
        ("gem_pool", {"p": mx.ones(2)}, r"p needs 1 value.*3 channels.*\(2,\)"),
        ("gem_pool", {"eps": 0}, "eps must be from.*got 0"),
        ("blur_pool2d", {"filt_size": 16}, "filt_size must be from 1 to 15, but got 16"),
        ("fractional_max_pool2d", {"output_ratio": 1}, r"output_ratio.*\(5, 6\).*kernel_size"),
        ("roi_align", {"boxes": mx.ones((3, 4))}, r"boxes must have rows of \(image.*\(3, 4\)"),
        ("roi_align", {"boxes": [mx.ones((1, 4))] * 3}, "list for 3 images.*has 2"),
        ("roi_pool", {"x": X[0]}, r"x needs batch.*\(5, 6, 3\)"),
        ("multi_scale_roi_align", {"features": [X, X[:1]]}, r"agree.*features\[1\]"),
        ("multi_scale_roi_align", {"spatial_scales": [0.5, 1]}, "fine to coarse"),
    ],
)
def test_an_error_names_the_argument_and_its_value(name, changes, message):
    with pytest.raises(Declined, match=message):
        getattr(mlxpool, name)(**{**USUAL[name], **changes})


@pytest.mark.parametrize(
    "layer, options",
    [
        (nn.MaskedPool, {"mode": "min"}),
        (nn.SegmentPool, {"mode": "last"}),
        (nn.StatsPool, {"correction": -1}),
        (nn.GeMPool, {"p": 0}),
        (nn.BlurPool1d, {"pad_mode": "circular"}),
        (nn.RoIAlign, {"output_size": 0}),
    ],
)
def test_a_layer_refuses_a_bad_option_when_it_is_made(layer, options):
    with pytest.raises(Declined, match=next(iter(options))):
        layer(**options)
