"""Folding and reordering change the work that is done, and not the outputs."""

import numpy as np
import pytest

import mlxpool.onnx

from ..support import assert_matches_onnxruntime, ints, make_model, node, noise, steps_of

X = noise(2, 3, 8, 7)
WEIGHTS = {
    "w": noise(4, 3, 3, 3),
    "b": noise(4),
    "scale": noise(4, seed=1),
    "shift": noise(4, seed=2),
    "mean": noise(4, seed=3),
    "variance": 0.5 + noise(4, seed=4) ** 2,
}
HALVE = {"kernel_shape": [2, 2], "strides": [2, 2]}


def batch_norm(source, target="y", epsilon=0.01):
    return node(
        "BatchNormalization", f"{source},scale,shift,mean,variance", target, epsilon=epsilon
    )


def ops_run(nodes, outputs="y", constants=WEIGHTS):
    model = assert_matches_onnxruntime(make_model(nodes, {"x": X}, constants, outputs), {"x": X})
    with mlxpool.use_backend("mlx"):
        return [step.op_type for step, _ in steps_of(model, X)]


@pytest.mark.parametrize("inputs", ["x,w", "x,w,b"])
def test_batch_norm_folds_into_conv(inputs):
    assert ops_run([node("Conv", inputs, "c"), batch_norm("c")]) == ["Conv"]


def test_two_batch_norms_in_a_row_fold():
    assert ops_run([node("Conv", "x,w", "c"), batch_norm("c", "n"), batch_norm("n")]) == ["Conv"]


def test_batch_norm_stays_when_the_conv_has_another_reader():
    nodes = [node("Conv", "x,w", "c"), batch_norm("c")]
    assert ops_run(nodes, outputs="y,c") == ["Conv", "BatchNormalization"]


def test_folding_leaves_a_shared_weight_intact():
    nodes = [
        node("Conv", "x,w,b", "c"),
        batch_norm("c"),
        node("Conv", "x,w", "d"),
        batch_norm("d", "other", epsilon=2.0),
        node("Conv", "x,w,b", "plain"),
        node("Neg", "w", "negated"),
    ]
    assert ops_run(nodes, outputs="y,other,plain,negated")[-3:] == ["Conv"] * 3


def test_relu_moves_behind_max_pool():
    assert ops_run([node("Relu", "x", "r"), node("MaxPool", "r", **HALVE)]) == ["MaxPool", "Relu"]


def test_conv_bias_moves_with_the_relu():
    nodes = [
        node("Conv", "x,w", "c"),
        batch_norm("c", "n"),
        node("Relu", "n", "r"),
        node("MaxPool", "r", kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
    ]
    assert ops_run(nodes) == ["Conv", "MaxPool", "Bias", "Relu"]


@pytest.mark.parametrize(("pool_outputs", "outputs"), [("y", "y,r"), ("y,i", "y,i")])
def test_relu_stays_when_it_or_the_indices_are_read(pool_outputs, outputs):
    nodes = [node("Relu", "x", "r"), node("MaxPool", "r", pool_outputs, **HALVE)]
    assert ops_run(nodes, outputs) == ["Relu", "MaxPool"]


def test_relu_stays_when_a_window_may_lie_wholly_in_padding():
    pool = node("MaxPool", "r", **HALVE, pads=[2, 0, 0, 0])
    [y] = mlxpool.onnx.load(make_model([node("Relu", "x", "r"), pool], {"x": X}))(X)
    assert (np.array(y[:, :, 0]) == np.finfo(np.float32).min).all()


def test_constant_subgraphs_and_unused_nodes_are_gone_after_loading():
    nodes = [
        node("ConstantOfShape", "size", "zeros"),
        node("Exp", "zeros", "ones"),
        node("Tanh", "x", "unused"),
        node("Add", "x,ones"),
    ]
    assert ops_run(nodes, constants={"size": ints(3, 1, 1)}) == ["Add"]
