"""On a back end with kernels, neighbouring nodes run as one, and give the same outputs."""

import pickle

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlxpool
from mlxpool.onnx import load
from mlxpool.onnx.running.clusters import FORMULA_OPS
from mlxpool.tools.onnx.crosscheck import run_onnxruntime
from mlxpool.tools.onnx.inspection import inspect_model
from tests.spy import launches

from ..support import assert_outputs, make_model, node, noise, steps_of

X = noise(2, 3, 5, 4)
NORM = ("scale", "shift", "mean", "variance")


def conv(name, channels, source="x", inputs=3):
    weights = {f"{name}_w": noise(channels, inputs, 1, 1), f"{name}_b": noise(channels, seed=1)}
    return node("Conv", ",".join([source, *weights]), name), weights


def network(convs, nodes, constants=None, opset=20):
    weights = {name: x for _, each in convs for name, x in each.items()}
    layers = [*(layer for layer, _ in convs), *nodes]
    return make_model(layers, {"x": X}, {**weights, **(constants or {})}, opset=opset)


def norm_vectors(channels):
    return {name: 0.5 + noise(channels, seed=seed) ** 2 for seed, name in enumerate(NORM)}


def labels(model):
    """What runs besides the convolutions, and besides work on parameters alone."""
    ran = {step for step, _ in steps_of(model, X)}
    return [x.label for x in model.blueprint.fused.nodes if x in ran and x.op_type != "Conv"]


def assert_runs_as(kernels, proto, expected_labels):
    model = load(proto)
    with launches(kernels) as ran:
        assert_outputs(model(X), run_onnxruntime(proto, {"x": X}))
        assert labels(model) == expected_labels
    assert "row" in ran
    return model


def residual():
    nodes = [node("Add", "a,b", "sum"), node("Relu", "sum")]
    return network([conv("a", 8), conv("b", 8)], nodes)


def test_biases_a_residual_and_a_relu_are_one_kernel(kernels):
    assert_runs_as(kernels, residual(), ["Bias+Bias+Add+Relu"])


def test_every_formula_matches_its_op(kernels):
    """Each op feeds the next, and none flattens what it is given."""
    chain = [
        ("LeakyRelu", "", {"alpha": 0.5}),
        ("PRelu", ",vector", {}),
        ("HardSwish", "", {}),
        ("Gelu", "", {}),
        ("Sub", ",half", {}),
        ("Gelu", "", {"approximate": "tanh"}),
        ("Div", ",vector", {}),
        ("Tanh", "", {}),
        ("Mul", ",a", {}),
        ("Erf", "", {}),
        ("Sum", ",vector,half", {}),
        ("Clip", ",,three", {}),
        ("HardSigmoid", "", {}),
        ("Sigmoid", "", {}),
    ]
    names = ["a", *(f"v{i}" for i in range(1, len(chain))), "y"]
    nodes = [
        node(op, names[i] + others, names[i + 1], **attributes)
        for i, (op, others, attributes) in enumerate(chain)
    ]
    constants = {"vector": 0.5 + noise(6, 1, 1) ** 2, "half": np.float32(0.5)}
    proto = network([conv("a", 6)], nodes, {**constants, "three": np.float32(3)})
    ops = [op for op, _, _ in chain]
    assert_runs_as(kernels, proto, ["Bias", "+".join(ops[:4]), "+".join(ops[4:])])
    assert set(FORMULA_OPS) - set(ops) == {"Add", "Relu", "Bias", "Affine", "Swish"}


def test_a_gate_for_each_sample_joins_its_product(kernels):
    squeeze = node("GlobalAveragePool", "a", "summary"), {}
    nodes = [node("Sigmoid", "gate", "share"), node("Mul", "share,a")]
    proto = network([conv("a", 4), squeeze, conv("gate", 4, "summary", 4)], nodes)
    assert_runs_as(kernels, proto, ["Bias", "GlobalAveragePool", "Bias+Sigmoid+Mul"])


def test_activated_branches_are_joined_first(kernels):
    nodes = [node("Relu", "a", "c"), node("Relu", "b", "d"), node("Concat", "c,d", axis=1)]
    assert_runs_as(kernels, network([conv("a", 2), conv("b", 6)], nodes), ["Concat+Bias+Relu"])


def test_a_dense_block_joins_and_normalises_any_number_of_parts(kernels):
    parts = [f"p{index}" for index in range(10)]
    convs = [
        (node("Conv", f"x,w{i}", name), {f"w{i}": noise(1 + i % 3, 3, 1, 1, seed=i)})
        for i, name in enumerate(parts)
    ]
    nodes = [
        node("Concat", ",".join(parts[:9]), "nine", axis=1),
        node("Concat", ",".join(parts), "ten", axis=1),
        node("BatchNormalization", ",".join(["ten", *NORM]), "normal"),
        node("Relu", "normal", "active"),
        node("Concat", "nine,active", axis=1),
    ]
    expected = ["Concat", "Concat", "Concat+Affine+Relu", "Concat"]
    assert_runs_as(kernels, network(convs, nodes, norm_vectors(19)), expected)


def transition():
    nodes = [
        node("Relu", "a", "b"),
        node("BatchNormalization", ",".join(["b", *NORM]), "c"),
        node("Clip", "c,,six", "d"),
        node("AveragePool", "d", kernel_shape=[2, 2]),
    ]
    return network([conv("a", 4)], nodes, {**norm_vectors(4), "six": np.float32(6)})


def stem():
    nodes = [node("Relu", "a", "b"), node("MaxPool", "b", kernel_shape=[3, 3], strides=[2, 2])]
    return network([conv("a", 4)], nodes)


def squeeze():
    nodes = [node("Sigmoid", "a", "b"), node("Mul", "a,b", "c"), node("ReduceMean", "c,axes")]
    return network([conv("a", 4)], nodes, {"axes": np.array([-1, -2])})


def pyramid():
    window = {"kernel_shape": [3, 3], "pads": [1] * 4}
    pools = [node("MaxPool", x, y, **window) for x, y in ("ab", "bc")]
    layer = node("Conv", "x,w", "a"), {"w": noise(4, 3, 1, 1)}
    return network([layer], [*pools, node("Concat", "a,b,c", axis=1)])


@pytest.mark.parametrize("build", [transition, stem, squeeze, pyramid])
def test_a_pool_and_its_neighbours_are_one_kernel(kernels, build):
    model = load(build())
    with launches(kernels) as ran:
        assert_outputs(model(X), run_onnxruntime(build(), {"x": X}))
        [cluster] = labels(model)
        pools = inspect_model(build(), {}).pools
    assert ran and "row" not in ran
    assert {pool.cluster for pool in pools} == {cluster}


def test_an_operand_along_another_axis_runs_node_by_node(kernels):
    nodes = [node("Mul", "a,along_width", "scaled"), node("Relu", "scaled")]
    proto = network([conv("a", 4)], nodes, {"along_width": noise(4)})
    with launches(kernels) as ran:
        assert_outputs(load(proto)(X), run_onnxruntime(proto, {"x": X}))
    assert not ran


def test_a_cluster_keeps_nans_gradients_and_casts(kernels):
    model, x = pickle.loads(pickle.dumps(load(residual()))), X.copy()
    x[1, 0, 2, 3] = np.nan

    def results():
        gradients = nn.value_and_grad(model, lambda: (model(X)[0] ** 2).sum())()[1]
        return [*model(x), *gradients["weights"].values()]

    with launches(kernels) as ran:
        actual = results()
    with mlxpool.use_backend("mlx"):
        assert_outputs(actual, list(map(np.array, results())))
    model.set_dtype(mx.float16)
    with launches(kernels) as ran_in_half:
        [y] = mx.compile(model)(mx.array(x))
    assert "row" in ran and "row" in ran_in_half
    assert_outputs([y], [np.array(actual[0], np.float16)], 0.01, 0.01)


@pytest.mark.parametrize(("pads", "order"), [(0, "AveragePool,Conv"), (1, "Conv,AveragePool")])
def test_an_average_moves_before_a_pointwise_convolution(pads, order):
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "count_include_pad": 1}
    proto = network([conv("a", 4)], [node("AveragePool", "a", **window, pads=[pads] * 4)])
    model = load(proto)
    assert_outputs(model(X), run_onnxruntime(proto, {"x": X}))
    assert [step.op_type for step in model.blueprint.plain.nodes] == order.split(",")
