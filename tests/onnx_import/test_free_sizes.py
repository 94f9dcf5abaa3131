"""With `free_sizes`, another batch is right or is refused, and a baked image size is named."""

import warnings

import mlx.core as mx
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mlxpool.onnx import load

from .exports import exported, outputs_of
from .support import assert_outputs, ints, make_model, node, noise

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
