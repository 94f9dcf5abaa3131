"""Files that onnxruntime's own converter, optimiser and quantiser write."""

import mlx.core as mx
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from mlxpool.onnx import UnsupportedModelError, load
from mlxpool.tools.onnx.crosscheck import run_onnxruntime
from mlxpool.tools.onnx.departures import compare_nodes

from ..support import (
    assert_matches_onnxruntime,
    assert_outputs,
    floats,
    make_model,
    node,
    noise,
    pools_on_kernels,
)

X = noise(1, 3, 9, 8)
LEVELS = onnxruntime.GraphOptimizationLevel
DOMAIN = "com.microsoft"


def network():
    nodes = [
        node("Conv", "x,w0,b", "c0", pads=[1] * 4),
        node("Relu", "c0", "a0"),
        node("MaxPool", "a0", "p0", kernel_shape=[2, 2]),
        node("Conv", "p0,w1", "c1"),
        node("Clip", "c1,zero,six", "a1"),
        node("Conv", "a1,w2,b", "c2"),
        node("LeakyRelu", "c2", "a2", alpha=0.2),
        node("Conv", "a2,w3,b", "c3"),
        node("Sigmoid", "c3", "gate"),
        node("Mul", "c3,gate", "silu"),
        node("Add", "silu,a1", "sum"),
        node("Conv", "sum,w4", "c4"),
        node("HardSigmoid", "c4", "a4", alpha=0.3, beta=0.4),
        node("Concat", "sum,a4", "joined", axis=1),
        node("AveragePool", "joined", "p1", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        node("Resize", "p1,,scales", "large"),
        node("GlobalAveragePool", "large", "p2"),
        node("Flatten", "p2", "flat"),
        node("Gemm", "flat,dense,b", "hidden", transB=1),
        node("Relu", "hidden", "a5"),
        node("MatMul", "a5,head", "logits"),
        node("Softmax", "logits"),
    ]
    constants = {f"w{n}": noise(4, 4, 1, 1, seed=n) / 2 for n in range(1, 5)}
    constants |= {"w0": noise(4, 3, 3, 3) / 4, "b": noise(4), "dense": noise(4, 8)}
    constants |= {"head": noise(4, 5), "zero": np.float32(0), "six": np.float32(6)}
    proto = make_model(nodes, {"x": X}, {**constants, "scales": floats(1, 1, 2, 2)})
    proto.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 5]))
    return proto


def optimised(proto, folder, level=LEVELS.ORT_ENABLE_EXTENDED):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 3
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return onnx.load(options.optimized_model_filepath)


class Images(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = iter([{"x": X}])

    def get_next(self):
        return next(self.left, None)


def quantised(folder, form="QOperator", activations="QUInt8", **options):
    onnx.save(network(), folder / "plain.onnx")
    quantization.quantize_static(
        folder / "plain.onnx",
        folder / "small.onnx",
        Images(),
        quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        **options,
    )
    return onnx.load(folder / "small.onnx")


def ops_of(proto):
    return {each.op_type for each in proto.graph.node}


def assert_every_node_matches(proto, inputs):
    """But for ties, which a quantiser may round either way."""
    found = compare_nodes(load(proto), proto, inputs, 1e-5)
    assert not found.records and max(found.errors.values()) < 1e-5
    return found.rounded


def test_the_float16_converter():
    proto = convert_float_to_float16(network(), keep_io_types=True)
    with pytest.raises(onnx.checker.ValidationError, match="topologically sorted"):
        onnx.checker.check_model(proto)
    assert_matches_onnxruntime(proto, {"x": X}, atol=5e-3)


def test_the_optimiser(tmp_path):
    proto = optimised(network(), tmp_path)
    assert {"FusedConv", "FusedGemm", "QuickGelu"} <= ops_of(proto)
    model = assert_matches_onnxruntime(proto, {"x": X})
    assert model.weights["w0"].shape == (4, 3, 3, 3)
    batch = noise(3, 3, 9, 8)
    expected = np.concatenate([run_onnxruntime(proto, {"x": x[None]})[0] for x in batch])
    assert_outputs(load(proto, free_sizes=True)(batch), [expected])


@pytest.mark.parametrize(
    "options", [{}, {"per_channel": True}, {"activations": "QInt8", "per_channel": True}]
)
def test_the_quantisers_operators(tmp_path, options):
    proto = quantised(tmp_path, **options)
    kinds = "AveragePool GlobalAveragePool Add Mul Sigmoid LeakyRelu Concat Softmax Conv MatMul"
    assert {"QGemm", *(f"QLinear{kind}" for kind in kinds.split())} <= ops_of(proto)
    assert assert_every_node_matches(proto, {"x": X}) < 5
    with pools_on_kernels(3):
        [y] = load(proto, free_sizes=True)(np.concatenate([X, X]))
    assert_outputs([y[1:]], run_onnxruntime(proto, {"x": X}), atol=0.02)


@pytest.mark.parametrize("activations", ["QUInt8", "QUInt16"])
def test_the_quantisers_pairs(tmp_path, activations):
    proto = quantised(tmp_path, "QDQ", activations, extra_options={"UseQDQContribOps": True})
    assert_every_node_matches(proto, {"x": X})


def test_the_quantisers_pairs_optimised(tmp_path):
    proto = optimised(quantised(tmp_path, "QDQ"), tmp_path)
    assert "QLinearAdd" in ops_of(proto)
    assert_every_node_matches(proto, {"x": X})


def test_dynamic_quantisation_optimised(tmp_path):
    onnx.save(network(), tmp_path / "plain.onnx")
    quantization.quantize_dynamic(
        tmp_path / "plain.onnx", tmp_path / "small.onnx", weight_type=quantization.QuantType.QUInt8
    )
    proto = optimised(onnx.load(tmp_path / "small.onnx"), tmp_path)
    assert "DynamicQuantizeMatMul" in ops_of(proto)
    assert_matches_onnxruntime(proto, {"x": X}, atol=1e-3)


def contributed(op_type, inputs, constants, x, **attributes):
    proto = make_model([node(op_type, inputs, domain=DOMAIN, **attributes)], {"x": x}, constants)
    proto.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return proto


def steps(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2]}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("QLinearAveragePool", "x,s,z,t,z", {**WINDOW, "channels_last": 1, "pads": [1, 0, 0, 1]}),
        ("QLinearAveragePool", "x,s,z,t,z", {**WINDOW, "auto_pad": "SAME_LOWER"}),
        ("QLinearAveragePool", "x,s,z,t,z", {**WINDOW, "count_include_pad": 1, "pads": [1] * 4}),
        ("QLinearAveragePool", "x,s,z,t,z", {**WINDOW, "ceil_mode": 1}),
        (
            "QLinearAveragePool",
            "x,s,z,t,z",
            {**WINDOW, "ceil_mode": 1, "count_include_pad": 1, "pads": [1] * 4},
        ),
        ("QLinearGlobalAveragePool", "x,s,z,t,z", {"channels_last": 1}),
        ("NhwcMaxPool", "x", {**WINDOW, "pads": [1] * 4}),
        ("QLinearConv", "x,s,z,w,s,none,large,z", {"channels_last": 1, "pads": [1] * 4}),
        ("QLinearWhere", "which,x,s,z,other,t,z,t,z", {}),
        ("QLinearAdd", "other,s,z,x,t,z,t,z", {}),
        ("QLinearSoftmax", "x,s,z,share,z", {"axis": 2, "opset": 11}),
    ],
)
def test_the_forms_of_a_quantised_op(op_type, inputs, attributes, dtype):
    x = steps(2, 6, 8, 4, dtype=dtype)
    constants = {"s": np.float32(0.031), "t": np.float32(0.047), "large": np.float32(0.93)}
    constants |= {"z": dtype(9), "none": dtype(0), "share": np.float32(1 / 256)}
    constants |= {"w": steps(3, 4, 3, 3, dtype=dtype), "other": x[0, 0], "which": x[1] > 50}
    proto = contributed(op_type, inputs, constants, x, **attributes)
    assert assert_every_node_matches(proto, {"x": x}) < 4


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("FusedConv", "x,w,,x", {"activation": "Tanh", "pads": [1] * 4}),
        ("FusedConv", "x,w,b", {"activation": "Sigmoid", "strides": [2, 1]}),
        ("FusedMatMul", "x,x", {"transA": 1, "alpha": 0.5}),
        ("Gelu", "x", {}),
    ],
)
def test_the_forms_of_a_fused_op(op_type, inputs, attributes):
    constants = {"w": noise(3, 3, 3, 3) / 4, "b": noise(3)}
    assert_matches_onnxruntime(contributed(op_type, inputs, constants, X, **attributes), {"x": X})


@pytest.mark.parametrize("op_type", ["Attention", "SkipLayerNormalization", "MatMulNBits"])
def test_a_transformer_fusion_is_refused_with_advice(op_type):
    with pytest.raises(UnsupportedModelError, match=f"{op_type}.*use the model's plain export"):
        load(contributed(op_type, "x", {}, X))


def test_a_quantised_model_keeps_its_scales_in_float16(tmp_path):
    proto = quantised(tmp_path, "QDQ", per_channel=True)
    model = load(proto)
    model.set_dtype(mx.float16)
    expected = run_onnxruntime(proto, {"x": X})[0].astype(np.float16)
    assert_outputs(model(X), [expected], atol=0.03)
