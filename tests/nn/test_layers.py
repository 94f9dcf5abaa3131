"""Each layer is its function with the options held, and behaves as an MLX module should."""

import copy
import inspect
import pickle
import re

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import mlxpool
from mlxpool import nn, reference

# Options differ from their defaults, so that one dropped on the way shows in the result.
WINDOW = {"kernel_size": 3, "stride": 2, "ceil_mode": True}
STEMS = {
    "MaxPool": ("max_pool", {**WINDOW, "padding": 1, "dilation": 2, "return_indices": True}),
    "AvgPool": ("avg_pool", {**WINDOW, "padding": 1, "dilation": 2, "count_include_pad": False}),
    "LPPool": ("lp_pool", {**WINDOW, "norm_type": 2}),
    "AdaptiveAvgPool": ("adaptive_avg_pool", {"output_size": 4}),
    "AdaptiveMaxPool": ("adaptive_max_pool", {"output_size": 4, "return_indices": True}),
}
POOLS = [
    (f"{stem}{rank}d", f"{function}{rank}d", rank, options)
    for stem, (function, options) in STEMS.items()
    for rank in (1, 2, 3)
] + [
    ("AvgPool1d", "avg_pool1d", 1, {"kernel_size": 2, "divisor_override": 5}),
    ("GlobalAvgPool", "global_avg_pool", 2, {"keepdims": False}),
    ("GlobalMaxPool", "global_max_pool", 3, {"keepdims": False}),
]
LAYOUTS = pytest.mark.parametrize("layout", ["channels_last", "channels_first"])


def sample(rank):
    """Return an input with many ties, large enough to pool in either layout."""
    return np.random.default_rng(0).integers(-3, 4, (2, 6, 8, 6, 4)[: rank + 2]).astype(np.float32)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


@LAYOUTS
@pytest.mark.parametrize("name, function, rank, options", POOLS, ids=[pool[0] for pool in POOLS])
def test_a_layer_matches_the_reference(name, function, rank, options, layout):
    x = sample(rank)
    actual = getattr(nn, name)(**options, layout=layout)(mx.array(x))
    expected = getattr(reference, function)(x, **options, layout=layout)
    for ours, theirs in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


@LAYOUTS
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_unpool_matches_the_reference(rank, layout):
    x = sample(rank)
    values, indices = getattr(reference, f"max_pool{rank}d")(
        x, 3, 2, 1, 1, False, True, layout=layout
    )
    layer = getattr(nn, f"MaxUnpool{rank}d")(3, 2, 1, layout=layout)
    for output_size in (None, x.shape):
        actual = layer(mx.array(values, mx.float32), mx.array(indices), output_size=output_size)
        unpool = getattr(reference, f"max_unpool{rank}d")
        assert_array_equal(actual, unpool(values, indices, 3, 2, 1, output_size, layout=layout))


POSITIONAL = [name for name in nn.__all__ if name != "Upsample"]


def test_every_function_has_a_documented_layer():
    functions = {name.replace("_", "") for name in mlxpool.__all__ if re.search("pool|roi", name)}
    assert {name.lower() for name in nn.__all__} == {*functions, "upsample"} - {
        "scatterpool",
        "softmaxpool",
    }
    assert all(getattr(nn, name).__doc__ for name in nn.__all__)


@pytest.mark.parametrize("name", [name for name in POSITIONAL if hasattr(torch.nn, name)])
def test_constructors_begin_as_in_torch(name):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (nn, torch.nn)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("name", [name for name in POSITIONAL if hasattr(mlx.nn, name)])
def test_mlx_nn_constructor_calls_work_unchanged(name):
    rank = int(name[-2])
    x = mx.array(sample(rank))
    for args, kwargs in (
        ((2,), {}),
        ((3, 2, 1), {}),
        (([3] * rank, None, (2,) * rank), {}),
        ((), {"kernel_size": (2, 3, 2)[:rank], "stride": 1, "padding": 1}),
    ):
        ours, theirs = (getattr(module, name)(*args, **kwargs) for module in (nn, mlx.nn))
        assert_allclose(ours(x), theirs(x), atol=1e-6)


@pytest.mark.parametrize("ties, expected", [("first", [1, 0]), ("split", [0.5, 0.5])])
def test_ties_reach_the_gradient(ties, expected):
    layer = nn.MaxPool1d(2, ties=ties)
    assert mx.grad(lambda x: layer(x).sum())(mx.ones((1, 2, 1))).flatten().tolist() == expected


def test_options_stay_out_of_the_module_tree():
    layer = nn.MaxPool2d([3, 3], np.array([2, 2]), [[0, 1], [1, 0]])
    assert layer.parameters() == layer.children() == dict(layer.state) == {}
    layer.stride = [1, 1]
    assert dict(layer.state) == {}
    compiled = mx.compile(lambda x: layer(x), inputs=layer.state)
    assert compiled(mx.array(sample(2))).shape == (2, 5, 7, 6)


def test_a_layer_does_not_follow_later_changes_to_a_list_it_was_given():
    kernel_size = [2, 2]
    layer = nn.AvgPool2d(kernel_size)
    kernel_size[0] = 3
    assert layer.kernel_size == (2, 2)


def test_a_subclass_can_hold_parameters():
    class Scaled(nn.AvgPool2d):
        def __init__(self):
            super().__init__(2)
            self.gain = mx.ones(6)

    assert list(Scaled().parameters()) == ["gain"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_layer_can_be_copied(clone):
    layer, x = nn.MaxPool2d((3, 2), padding="same"), mx.array(sample(2))
    assert_array_equal(clone(layer)(x), layer(x))


@pytest.mark.parametrize(
    "text",
    [
        "MaxPool2d(kernel_size=3, stride=(2, 1), padding='same', ties='split')",
        "AvgPool1d(kernel_size=2, count_include_pad=False)",
        "LPPool3d(norm_type=2, kernel_size=3)",
        "AdaptiveAvgPool2d(output_size=(None, 7), layout='NCHW')",
        "GlobalMaxPool()",
    ],
)
def test_repr_is_the_constructor_call(text):
    assert repr(eval(text, vars(nn))) == text


@pytest.mark.parametrize(
    "layer_class, options, culprit",
    [
        (nn.MaxPool2d, {"kernel_size": 0}, "kernel_size"),
        (nn.MaxPool2d, {"kernel_size": (2, 2, 2)}, "kernel_size"),
        (nn.MaxPool1d, {"kernel_size": 2, "stride": 1.5}, "stride"),
        (nn.MaxPool3d, {"kernel_size": 2, "dilation": -1}, "dilation"),
        (nn.MaxPool2d, {"kernel_size": 2, "ties": "last"}, "ties"),
        (nn.MaxPool2d, {"kernel_size": 2, "return_indices": "yes"}, "return_indices"),
        (nn.AvgPool2d, {"kernel_size": 2, "padding": "full"}, "padding"),
        (nn.AvgPool2d, {"kernel_size": 2, "divisor_override": 0}, "divisor_override"),
        (nn.LPPool2d, {"norm_type": 0, "kernel_size": 2}, "norm_type"),
        (nn.AdaptiveAvgPool2d, {"output_size": (3, -1)}, "output_size"),
        (nn.MaxUnpool2d, {"kernel_size": 2, "padding": -1}, "padding"),
        (nn.GlobalAvgPool, {"layout": "HWCN"}, "layout"),
    ],
)
def test_bad_options_fail_at_construction(layer_class, options, culprit):
    with pytest.raises((ValueError, TypeError), match=culprit):
        layer_class(**options)


def test_a_layer_that_holds_an_array_can_be_printed():
    layer = mlxpool.nn.FractionalMaxPool2d(2, 3, _random_samples=mx.full((1, 2, 2), 0.5))
    assert "_random_samples=array(" in repr(layer)
