"""What trains, what is frozen, and saving, loading, pickling and quantising.

weights_saved_by_0_1.json holds the names and shapes that release 0.1 saved for each model of
weight_cases.py, and that release's output once they were set to `tuned_values`.
"""

import copy
import json
import pickle
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlxpool.onnx import load
from mlxpool.tools.onnx.crosscheck import run_onnxruntime
from tests.conftest import needs_quantized_products

from .support import assert_outputs, ints, make_model, node, noise, small_cnn
from .weight_cases import CASES, TIED, tuned_values

SAVED = json.loads(Path(__file__).with_name("weights_saved_by_0_1.json").read_text())


def trainable(model):
    return {name.rpartition(".")[2] for name, _ in tree_flatten(model.trainable_parameters())}


@pytest.mark.parametrize("name", TIED)
def test_a_tied_weight_is_one_parameter_with_the_gradient_of_every_use(name):
    proto, x = TIED[name]
    model = load(proto)
    assert trainable(model) == ({"w", "scale", "shift"} if name == "batch_norm" else {"w"})
    assert_outputs(model(x), run_onnxruntime(proto, {"x": x}))

    _, gradients = nn.value_and_grad(model, lambda: model(x)[0].sum())()
    start, direction = model.weights["w"], mx.array(noise(*model.weights["w"].shape, seed=9))
    ends = [
        model.update({"weights": {"w": start + step * direction}})(x)[0].sum()
        for step in (0.1, -0.1)
    ]
    slope = (gradients["weights"]["w"] * direction).sum()
    assert slope.item() == pytest.approx((ends[0] - ends[1]).item() / 0.2, rel=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_weights_saved_by_the_first_release_load_whole(name, tmp_path):
    (proto, x), path = CASES[name], str(tmp_path / "weights.npz")
    np.savez(path, **tuned_values(SAVED[name]["shapes"]))
    for _ in range(2):
        model = load(proto).load_weights(path)
        np.testing.assert_allclose(model(x)[0].flatten(), SAVED[name]["output"], 1e-4, 1e-5)
        mx.eval(model.parameters())
        model.save_weights(path)


def test_weights_that_do_not_fit_leave_the_tie_in_place():
    model = load(TIED["transpose"][0])
    with pytest.raises(ValueError, match="shape"):
        model.load_weights([("weights.w", mx.ones((4, 4))), ("weights.other", mx.ones((2, 2)))])
    assert trainable(model) == {"w"}
    with pytest.raises(ValueError, match="Missing"):
        model.load_weights([])


def test_each_untrained_batch_norm_has_its_own_gain_and_bias():
    model = load(CASES["untrained"][0])
    values = [array.tolist() for _, array in tree_flatten(model.trainable_parameters())]
    assert sorted(values) == [[0, 0], [0, 0], [1, 1], [1, 1]]
    assert len(model.statistics) == 4


def test_buffers_stay_frozen_until_they_are_named():
    model, learned = (
        load(CASES["buffers"][0]),
        {"stem_weight_folded", "shift_folded", "gamma", "w7"},
    )
    assert trainable(model) == learned
    assert trainable(model.freeze().unfreeze()) == learned
    assert trainable(model.unfreeze(keys="blur")) == {*learned, "blur"}


def test_unfreezing_a_parent_leaves_buffers_and_statistics_frozen():
    parent = nn.Sequential(load(CASES["buffers"][0]), load(small_cnn()[0]))
    before = trainable(parent)
    assert not trainable(parent.freeze())
    assert trainable(parent.unfreeze()) == before
    assert not before & {"blur", "mean", "variance"}


@pytest.mark.parametrize("key", ["conv_bias", "weights.conv_bias"])
def test_freezing_and_unfreezing_by_key(key):
    model = load(small_cnn()[0])
    everything = trainable(model)
    assert trainable(model.freeze(keys=key, strict=True)) == everything - {"conv_bias"}
    assert trainable(model.freeze().unfreeze(keys=[key], strict=True)) == {"conv_bias"}
    with pytest.raises(KeyError):
        model.unfreeze(keys="absent", strict=True)


@pytest.mark.parametrize("name", ["cnn", "buffers", "batch_norm"])
@pytest.mark.parametrize("clone", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
def test_a_model_can_be_pickled_and_copied(name, clone):
    proto, x = CASES[name]
    model = load(proto)
    model.set_dtype(mx.float16)
    twin = clone(model)
    assert mx.array_equal(twin(x)[0], model(x)[0])
    assert trainable(twin.unfreeze()) == trainable(model)


def test_quantize_replaces_the_matrices_and_keeps_the_outputs(tmp_path):
    needs_quantized_products()
    tokens = ints(3, 0, 7)
    nodes = [
        node("Gather", "table,x", "a"),
        node("MatMul", "a,first", "b"),
        node("Gemm", "b,second,bias", "c", transB=1),
        node("Gemm", "c,narrow"),
    ]
    shapes = {"table": (8, 64), "first": (64, 128), "second": (5, 128), "narrow": (5, 2)}
    constants = {name: noise(*shape) / 8 for name, shape in {**shapes, "bias": (5,)}.items()}
    proto = make_model(nodes, {"x": tokens}, constants)
    model, fresh = load(proto), load(proto)
    [exact] = model(tokens)
    for each in (model, fresh):
        nn.quantize(each, bits=8)
    packed = {name for name, x in tree_flatten(model.parameters()) if x.dtype == mx.uint32}
    assert packed == {f"weights.{name}.weight" for name in ("table", "first", "second")}
    assert mx.allclose(model(tokens)[0], exact, atol=2e-3)
    model.save_weights(str(tmp_path / "small.safetensors"))
    fresh.load_weights(str(tmp_path / "small.safetensors"))
    assert mx.array_equal(fresh(tokens)[0], model(tokens)[0])


def test_quantize_says_so_when_nothing_can_be_quantised():
    with pytest.warns(UserWarning, match="changed nothing"):
        nn.quantize(load(small_cnn()[0]))
