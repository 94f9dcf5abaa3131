"""With `free_sizes`, another batch is right or is refused, and a baked image size is named."""

import warnings

import mlx.core as mx
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mlxpool.onnx import CONVERTERS, Converter, load
from mlxpool.tools.onnx.crosscheck import run_onnxruntime

from ..exports import exported, outputs_of
from ..support import assert_outputs, ints, make_model, node, noise

pytestmark = pytest.mark.xdist_group("exports")


@pytest.fixture(autouse=True)
def no_other_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def with_token(x):
    tokens = x.flatten(2).transpose(1, 2)
    return torch.cat([torch.ones(1, 1, 2).expand(int(x.shape[0]), -1, -1), tokens], 1)


# `int` bakes a size in, as the newer exporter does with every size.
PER_SAMPLE = {
    "resize": torch.nn.Upsample((8, 8), mode="bilinear"),
    "flatten": lambda x: x.reshape(int(x.shape[0]), -1),
    "token": with_token,
    "rows": lambda x: x.permute(2, 0, 1, 3).reshape(-1, 8).softmax(1).view(4, int(x.shape[0]), 8),
    "windows": lambda x: x.reshape(int(x.shape[0]) * 2, 16).cumsum(1).view(int(x.shape[0]), 32),
    "expand": lambda x: (
        x[:, :1].expand(int(x.shape[0]), 3, 4, 4) + torch.ones(int(x.shape[0]), 3, 4, 4)
    ),
}
MIXING = {
    "ReduceMean": lambda x: x - x.mean(0),
    "Softmax": lambda x: x.softmax(0),
    "CumSum": lambda x: x.cumsum(0),
    "Slice": lambda x: x.flip(0),
    "Gather": lambda x: x[0],
    "Concat": lambda x: torch.cat([x, -x]),
    "MatMul": lambda x: x.flatten(1) @ x.flatten(1).T,
    "Add": lambda x: x + torch.tensor([1.0, 2]).view(2, 1, 1, 1),
    "LayerNormalization": lambda x: F.layer_norm(x.flatten(1).T, [2]),
    "NonZero": lambda x: x.nonzero(),
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", PER_SAMPLE)
def test_another_batch_is_right(name, batch):
    model = load(exported(PER_SAMPLE[name], noise(batch, 2, 4, 4)), free_sizes=True)
    for x in (noise(3, 2, 4, 4), noise(1, 2, 4, 4), noise(4, 2, 4, 4)):
        assert_outputs(model(x), outputs_of(PER_SAMPLE[name], x))


def test_a_gather_of_every_cell_in_order_follows_the_batch():
    constants = {"flat": ints(-1), "cells": np.arange(3).reshape(1, 3, 1, 1)}
    nodes = [node("Reshape", "x,flat", "row"), node("Gather", "row,cells")]
    model = load(make_model(nodes, {"x": noise(1, 3)}, constants), free_sizes=True)
    assert_outputs(model(noise(4, 3)), [noise(4, 3).reshape(4, 3, 1, 1)])


def test_another_batch_is_right_under_compile():
    x, resize = noise(4, 1, 4, 4), PER_SAMPLE["resize"]
    proto = make_model(
        [node("Resize", "x,,,sizes", mode="linear")], {"x": x[:1]}, {"sizes": ints(1, 1, 8, 8)}
    )
    assert_outputs(mx.compile(load(proto, free_sizes=True))(mx.array(x)), outputs_of(resize, x))


@pytest.mark.parametrize("op_type", MIXING)
def test_a_graph_that_mixes_samples_refuses_another_batch(op_type):
    x = noise(2, 2, 4, 4)
    model = load(exported(MIXING[op_type], x), free_sizes=True)
    assert_outputs(model(x), outputs_of(MIXING[op_type], x))
    with pytest.raises(ValueError, match=f"^{op_type} node "):
        model(noise(4, 2, 4, 4))


BAKED = {
    "MaxPool": lambda x: F.adaptive_max_pool2d(x, 1),
    "AveragePool": lambda x: F.adaptive_avg_pool2d(x, 2),
    "Resize": lambda x: F.interpolate(F.max_pool2d(x, 2), (8, 8)),
    "Reshape": lambda x: x.reshape(-1, 2 * 8),
    "Slice": lambda x: x[:, :, 2:6],
    "GridSample": lambda x: F.grid_sample(x, torch.zeros(1, 8, 8, 2), align_corners=False),
}


@pytest.mark.parametrize("op_type", BAKED)
def test_a_baked_image_size_is_named(op_type):
    model = load(exported(BAKED[op_type], noise(1, 2, 8, 8)), free_sizes=True)
    model(noise(1, 2, 8, 8))
    with pytest.warns(UserWarning, match=f"baked into {op_type} node '[^']*', so"):
        model(noise(1, 2, 12, 12))


def test_every_such_node_is_named_also_when_one_cannot_run():
    def network(x):
        return *(function(x) for function in BAKED.values()), x.reshape(1, 128)

    model = load(exported(network, noise(1, 2, 8, 8)), free_sizes=True)
    with pytest.raises(ValueError, match=r"^Reshape node") as caught:
        model(noise(1, 2, 12, 12))
    assert all(f"{op_type} node" in str(caught.value).partition("baked")[2] for op_type in BAKED)


def test_a_graph_that_follows_the_image_gives_no_warning():
    def network(x):
        y = F.interpolate(F.avg_pool2d(F.max_pool2d(x, 2), 3, 1, 1), scale_factor=2)
        return y[:, :, 1:-1].reshape(1, 2, -1)[:, :, 0], F.adaptive_avg_pool2d(y, 1).view(1, 2)

    model, x = load(exported(network, noise(1, 2, 8, 8)), free_sizes=True), noise(1, 2, 12, 10)
    assert_outputs(model(x), outputs_of(network, x))


@pytest.mark.parametrize(
    "network",
    [
        lambda y: y.transpose(0, 1).reshape(2, -1).mean(1),
        lambda y: y.transpose(0, 1).reshape(2, 16 * int(y.shape[0])).mean(1),
        lambda y: y - y.transpose(0, 1).reshape(2, -1).mean(1).view(1, 2, 1, 1),
        lambda y: y - y.mean(0, keepdim=True),
        lambda y: y / y.amax(),
        lambda y: y[:1],
    ],
)
def test_mixing_is_seen_also_in_a_batch_of_one(network):
    model = load(exported(network, noise(1, 2, 4, 4)), free_sizes=True)
    with pytest.raises(ValueError, match="takes only the batch of 1"):
        model(noise(3, 2, 4, 4))


def assert_right_for_each_sample(proto, x, **others):
    alone = (run_onnxruntime(proto, {"x": sample[None], **others}) for sample in x)
    expected = list(map(np.concatenate, zip(*alone, strict=True)))
    assert_outputs(load(proto, free_sizes=True)(x, **others), expected)


def test_a_scatter_with_constant_indices_updates_every_sample():
    constants = {"cells": ints(0, 2)[None], "new": noise(1, 2)}
    nodes = [node("ScatterElements", "x,cells,new", axis=1)]
    assert_right_for_each_sample(make_model(nodes, {"x": noise(1, 4)}, constants), noise(3, 4))


def test_a_pools_indices_serve_only_to_unpool():
    pool = node("MaxPool", "x", "peaks,places", kernel_shape=[2], strides=[2])
    unpool = node("MaxUnpool", "peaks,places,shape", kernel_shape=[2], strides=[2])
    first, x = {"x": noise(1, 2, 4)}, noise(3, 2, 4)
    assert_right_for_each_sample(make_model([pool, unpool], first, {"shape": ints(1, 2, 4)}), x)
    with pytest.raises(ValueError, match="count through the whole batch"):
        load(make_model([pool, node("Neg", "places")], first), free_sizes=True)(x)


def test_the_size_of_the_batch_may_shape_a_tensor_but_not_enter_a_sum():
    size = node("Shape", "x", "size", end=1)
    first, x = {"x": noise(1, 4)}, noise(3, 4)
    tokens = [
        node("Concat", "size,one", "shape", axis=0),
        node("Expand", "token,shape", "tokens"),
        node("Concat", "tokens,x", axis=1),
    ]
    constants = {"one": ints(1), "token": noise(1, 2)}
    assert_right_for_each_sample(make_model([size, *tokens], first, constants), x)
    divided = [size, node("CastLike", "size,x", "count"), node("Div", "x,count")]
    with pytest.raises(ValueError, match="computes with the size of the batch"):
        load(make_model(divided, first), free_sizes=True)(x)


def test_each_value_of_an_input_that_decides_a_shape_is_followed():
    inputs = {"x": noise(1, 6), "shape": ints(1, 2, 3)}
    model = load(make_model([node("Reshape", "x,shape")], inputs), free_sizes=True)
    for shape in [(2, 3), (3, 2)]:
        assert model(noise(4, 6), ints(1, *shape))[0].shape == (4, *shape)


def test_an_unknown_op_runs_on_each_sample_or_is_refused(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Share", Converter("Share", lambda x: x / x.sum()))
    one, two = (
        load(make_model([node("Share", "x")], {"x": noise(batch, 4)}), free_sizes=True)
        for batch in (1, 2)
    )
    x = noise(3, 4) ** 2
    assert_outputs(one(x), [x / x.sum(1, keepdims=True)])
    with pytest.raises(ValueError, match="Share node 'y' is not known to keep the samples"):
        two(x)


def test_noise_of_a_fixed_shape_is_not_shared_between_samples():
    nodes = [node("RandomNormal", "", "noise", shape=[1, 4]), node("Add", "x,noise")]
    with pytest.raises(ValueError, match="same numbers for every sample"):
        load(make_model(nodes, {"x": noise(1, 4)}), free_sizes=True)(noise(3, 4))


def test_inputs_must_agree_on_the_new_batch():
    inputs = dict.fromkeys("ab", noise(1, 3))
    model = load(make_model([node("Concat", "a,b", axis=1)], inputs), free_sizes=True)
    assert model(noise(4, 3), noise(4, 3))[0].shape == (4, 6)
    with pytest.raises(ValueError, match="one batch size"):
        model(np.zeros((4, 3), np.float32), noise(2, 3))


def test_a_batch_norm_in_training_mode_mixes_samples():
    norm = node("BatchNormalization", "x,v,v,v,v", "y,mean,variance", training_mode=1)
    model = load(make_model([norm], {"x": noise(2, 3)}, {"v": noise(3)}), free_sizes=True)
    with pytest.raises(ValueError, match="BatchNormalization node 'y' mixes"):
        model(noise(4, 3))
