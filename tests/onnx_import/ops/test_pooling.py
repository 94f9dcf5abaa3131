"""The pooling converters, beyond ONNX's node tests.

Each case in pooling_edge_cases.json is built after the public bug report that it names. A model
derived the answers, and they were cross-checked against the runtimes that get the case right.
"""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlxpool.onnx
from mlxpool.onnx import CONVERTERS

from ..support import (
    assert_matches_onnxruntime,
    assert_outputs,
    make_model,
    node,
    noise,
    pools_on_kernels,
    through_hook,
    through_load,
    to_channels_last,
)

EDGE_CASES = json.loads(Path(__file__).with_name("pooling_edge_cases.json").read_text())


def tensor(entry):
    values = [float(value) if isinstance(value, str) else value for value in entry["data"]]
    return np.array(values, entry["dtype"]).reshape(entry["shape"])


@pytest.mark.parametrize("run", [through_load, through_hook])
@pytest.mark.parametrize("case", EDGE_CASES, ids=lambda case: case["id"])
def test_edge_case(case, run):
    inputs = {f"x{index}": tensor(entry) for index, entry in enumerate(case["inputs"])}
    expected = [tensor(entry) for entry in case.get("outputs", [])]
    outputs = "y,indices" if len(expected) == 2 else "y"
    pool = node(case["op"], ",".join(inputs), outputs, **case["attributes"])
    model = make_model([pool], inputs, outputs=outputs, opset=case["opset"])
    if case.get("error"):
        with pytest.raises(ValueError, match="fit"):
            run(model, inputs.values())
    else:
        assert_outputs(run(model, inputs.values()), expected, 1e-6, 0, case["why"])


WINDOWS = [
    ((2, 3, 11), {"kernel_shape": [3], "strides": [2], "pads": [1, 2]}),
    ((2, 4, 9, 7), {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
    ((1, 3, 9, 8), {"kernel_shape": [3, 2], "dilations": [2, 1], "pads": [1, 0, 2, 1]}),
    ((2, 2, 7, 6), {"kernel_shape": [2, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    ((2, 3, 5, 6, 4), {"kernel_shape": [2, 3, 2], "strides": [1, 2, 2]}),
]
POOLS = [
    ("MaxPool", "y", {}),
    ("MaxPool", "y,indices", {}),
    ("MaxPool", "y,indices", {"storage_order": 1}),
    ("AveragePool", "y", {}),
    ("AveragePool", "y", {"count_include_pad": 1}),
    ("LpPool", "y", {"p": 3}),
]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("shape", "window"), WINDOWS)
@pytest.mark.parametrize(("op_type", "outputs", "options"), POOLS)
def test_pool_in_either_layout(op_type, outputs, options, shape, window, channels_last):
    x = noise(*shape)
    copy, constants = to_channels_last("x", "copy", x)
    pool = node(op_type, "copy" if channels_last else "x", outputs, **window, **options)
    with pools_on_kernels(1):
        assert_matches_onnxruntime(make_model([copy, pool], {"x": x}, constants, outputs), {"x": x})


@pytest.mark.parametrize("op_type", ["GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"])
@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 8, 7, 7), (1, 2, 3, 4, 2)])
def test_global_pool_channels_last(op_type, shape):
    x = noise(*shape)
    copy, constants = to_channels_last("x", "copy", x)
    model = make_model([copy, node(op_type, "copy")], {"x": x}, constants)
    with pools_on_kernels(1):
        assert_matches_onnxruntime(model, {"x": x})


def test_global_pool_takes_more_than_three_spatial_axes():
    x = noise(2, 3, 2, 3, 2, 2)
    expected = x.mean(axis=(2, 3, 4, 5), keepdims=True)
    assert_outputs(CONVERTERS["GlobalAveragePool"](mx.array(x)), [expected])


def test_unpool_undoes_a_channels_last_pool():
    x = noise(2, 3, 6, 8)
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    copy, constants = to_channels_last("x", "copy", x)
    nodes = [copy, node("MaxPool", "copy", "p,i", **window), node("MaxUnpool", "p,i", **window)]
    with pools_on_kernels(2):
        assert_matches_onnxruntime(make_model(nodes, {"x": x}, constants), {"x": x})


@pytest.mark.parametrize(
    ("dtype", "compiled"),
    [
        (mx.float32, True),
        (mx.float32, False),
        (mx.float16, False),
        (mx.bfloat16, False),
        (mx.int8, False),
    ],
)
def test_window_wholly_in_padding_has_the_lowest_finite_value_and_no_index(dtype, compiled):
    def pool(x):
        window = {"kernel_shape": [2], "strides": [2], "pads": [2, 0]}
        return CONVERTERS["MaxPool"](x, **window, storage_order=1, output_count=2)

    y, indices = (mx.compile(pool) if compiled else pool)(mx.array([[[1, 2], [4, 3]]], dtype))
    lowest = -128 if dtype == mx.int8 else mx.finfo(dtype).min
    assert y.tolist() == [[[lowest, 2], [lowest, 4]]]
    assert indices.tolist() == [[[-1, 1], [-1, 2]]]


def test_integer_average_is_refused():
    with pytest.raises(TypeError, match="int8"):
        CONVERTERS["AveragePool"](mx.zeros((1, 1, 4), mx.int8), kernel_shape=[2])


def test_converter_takes_attributes_as_onnx_gives_them():
    [y] = CONVERTERS["MaxPool"](mx.array([[[1, 3, 2]]]), kernel_shape=[2], auto_pad=b"SAME_UPPER")
    assert y.tolist() == [[[3, 3, 2]]]


def test_converter_refuses_an_unknown_attribute():
    with pytest.raises(ValueError, match="MaxPool: attribute 'stride' is not supported"):
        CONVERTERS["MaxPool"](mx.zeros((1, 1, 4)), kernel_shape=[2], stride=[2])


def test_hook_restores_the_registry_even_after_an_error():
    registry = pytest.importorskip("onnx2mlx.ops").OP_REGISTRY
    before = dict(registry)
    with pytest.raises(KeyError), mlxpool.onnx.hook():
        with mlxpool.onnx.hook():
            assert registry["MaxPool"] is not before["MaxPool"]
        assert "LpPool" in registry
        assert registry["Conv"] is before["Conv"]
        raise KeyError
    assert registry == before


@pytest.mark.parametrize(("outputs", "calls"), [("y", 1), ("y,indices", 2)])
def test_hook_computes_indices_only_for_a_node_that_has_them(outputs, calls):
    x = noise(1, 2, 6)
    pool = node("MaxPool", "x", outputs, kernel_shape=[2])
    with pools_on_kernels(calls):
        through_hook(make_model([pool], {"x": x}, outputs=outputs), [x])
