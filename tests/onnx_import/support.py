"""Building small ONNX models, running them in several ways, and comparing the results."""

import os
from contextlib import contextmanager

import mlx.core as mx
import numpy as np
import pytest
from onnx import helper, numpy_helper

import mlxpool.onnx
from mlxpool.api.explanation import recording
from mlxpool.core.dtypes import dtype_name, to_numpy
from mlxpool.onnx.graph.dtypes import is_floating, to_mlx
from mlxpool.onnx.running.execution import run_node
from mlxpool.tools.onnx.crosscheck import run_onnxruntime


def node(op_type, inputs, outputs="y", **attributes):
    """A node whose input and output names are separated by commas."""
    names = inputs.split(",") if inputs else []
    return helper.make_node(op_type, names, outputs.split(","), **attributes)


def make_model(nodes, inputs, constants=None, outputs="y", opset=19):
    """A model whose inputs are declared with the types and shapes of the given arrays."""
    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs.split(",")],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in (constants or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def to_channels_last(source, target, x):
    """A node and its weight that copy `source` and leave the copy stored channels-last."""
    channels = x.shape[1]
    weight = np.eye(channels, dtype=x.dtype).reshape(channels, channels, *[1] * (x.ndim - 2))
    return node("Conv", f"{source},{target}_eye", target), {f"{target}_eye": weight}


def through_load(model, inputs):
    return mlxpool.onnx.load(model)(*inputs)


def through_hook(model, inputs):
    onnx2mlx = pytest.importorskip("onnx2mlx")
    with mlxpool.onnx.hook():
        forward = onnx2mlx.convert_to_mlx(model)
    outputs = forward(*map(to_mlx, inputs))
    return outputs if isinstance(outputs, list) else [outputs]


def steps_of(model, *inputs):
    """Each node that a call runs, with its outputs in the form the importer holds them."""
    steps = []

    def watch(node, values):
        outputs = run_node(node, values)
        steps.append((node, list(outputs.values())))
        return outputs

    model.run_with(watch, *inputs)
    return steps


@contextmanager
def pools_on_kernels(count=None):
    """Assert that pools were called, and on a GPU that none of them fell back to plain MLX."""
    with recording() as log:
        yield
    assert len(log) == count if count is not None else log
    if mx.default_device() == mx.gpu and os.environ.get("MLXPOOL_BACKEND") != "mlx":
        assert {explanation.backend for explanation in log} <= {"cuda", "metal"}


def assert_outputs(actual, expected, rtol=1e-4, atol=1e-5, label=""):
    assert len(actual) == len(expected), label
    for ours, theirs in zip(actual, expected, strict=True):
        assert (dtype_name(ours.dtype), ours.shape) == (str(theirs.dtype), theirs.shape), label
        if is_floating(theirs.dtype):
            wide = to_numpy(ours).astype(np.float64), theirs.astype(np.float64)
            np.testing.assert_allclose(*wide, rtol=rtol, atol=atol, err_msg=label)
        else:
            np.testing.assert_array_equal(to_numpy(ours), theirs, err_msg=label)


def assert_matches_onnxruntime(model, inputs, **tolerances):
    """Load and run a model, and return it once its outputs have proved right."""
    loaded = mlxpool.onnx.load(model)
    assert_outputs(loaded(**inputs), run_onnxruntime(model, inputs), **tolerances)
    return loaded


def small_cnn():
    """A classifier with free batch and image sizes, and an input for it."""
    x = noise(2, 3, 9, 8)
    nodes = [
        node("Conv", "x,conv.weight,conv.bias", "features", pads=[1, 1, 1, 1]),
        node("Relu", "features", "active"),
        node("MaxPool", "active", "pooled", kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
        node("BatchNormalization", "pooled,scale,shift,mean,variance", "normal"),
        node("Mul", "normal,half", "halved"),
        node("GlobalAveragePool", "halved", "summary"),
        node("Flatten", "summary", "flat"),
        node("Gemm", "flat,12,_bias", transB=1),
    ]
    constants = {
        "conv.weight": noise(4, 3, 3, 3) / 4,
        "conv.bias": noise(4),
        "scale": noise(4, seed=1),
        "shift": noise(4, seed=2),
        "mean": noise(4, seed=3),
        "variance": 1 + noise(4, seed=4) ** 2,
        "half": np.float32(0.5),
        "12": noise(5, 4),
        "_bias": noise(5),
    }
    model = make_model(nodes, {"x": x}, constants)
    dims = model.graph.input[0].type.tensor_type.shape.dim
    for axis, name in ((0, "batch"), (2, "height"), (3, "width")):
        dims[axis].dim_param = name
    return model, x
