"""An imported model as an `mlx.nn.Module`: calling, compiling, training, casting and saving."""

import copy

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map
from onnx import TensorProto

import mlxpool.onnx
from mlxpool.onnx import CONVERTERS, load
from mlxpool.onnx.graph.converter import BUILTINS
from mlxpool.tools.onnx.crosscheck import run_onnxruntime

from .support import (
    assert_matches_onnxruntime,
    assert_outputs,
    floats,
    ints,
    make_model,
    node,
    noise,
    pools_on_kernels,
    small_cnn,
    steps_of,
)


def test_one_compiled_model_takes_any_batch_and_image_size():
    proto, _ = small_cnn()
    compiled = mx.compile(load(proto))
    for shape in [(1, 3, 9, 8), (3, 3, 4, 13)]:
        x = noise(*shape)
        with pools_on_kernels(2):
            assert_outputs(compiled(mx.array(x)), run_onnxruntime(proto, {"x": x}))


def test_loading_leaves_the_proto_unchanged():
    proto, _ = small_cnn()
    before = proto.SerializeToString()
    load(proto, free_sizes=True)
    assert proto.SerializeToString() == before


def test_inputs_go_by_position_or_by_any_name():
    inputs = {"self": floats(5), "input.1": floats(3)}
    model = load(make_model([node("Sub", "self,input.1")], inputs))
    assert (model.input_names, model.output_names) == (["self", "input.1"], ["y"])
    assert model(**inputs)[0].tolist() == [2]
    assert model(mx.array([5.0]), **{"input.1": mx.array([1.0])})[0].tolist() == [4]


def test_weights_are_flat_parameters_in_mlx_layout():
    model = load(small_cnn()[0])
    assert {name: x.shape for name, x in tree_flatten(model.trainable_parameters())} == {
        "weights.conv_weight": (4, 3, 3, 3),
        "weights.conv_bias": (4,),
        "weights.scale": (4,),
        "weights.shift": (4,),
        "weights.w12": (5, 4),
        "weights.bias": (5,),
    }
    expected = noise(4, 3, 3, 3).transpose(0, 2, 3, 1) / 4
    np.testing.assert_array_equal(np.array(model.weights["conv_weight"]), expected)


def test_names_that_clean_up_alike_stay_apart():
    constants = {"a.b": floats(1), "a/b": floats(10), "a\nb": floats(100), "...": floats(1000)}
    model = load(make_model([node("Sum", ",".join(constants) + ",x")], {"x": floats(0)}, constants))
    assert len(model.weights) == 4
    assert model(floats(0))[0].tolist() == [1111]


def test_fine_tuning_lowers_the_loss_and_leaves_the_statistics():
    proto, x = small_cnn()
    model = load(proto).unfreeze()
    statistics = tree_map(lambda array: array.tolist(), model.statistics)
    step = nn.value_and_grad(
        model, lambda: nn.losses.cross_entropy(model(x)[0], mx.array([1, 3]), reduction="mean")
    )
    optimizer = mlx.optimizers.SGD(0.1)
    first, gradients = step()
    assert all(mx.abs(gradient).max() > 0 for gradient in gradients["weights"].values())
    for _ in range(10):
        loss, gradients = step()
        optimizer.update(model, gradients)
    assert loss < 0.7 * first
    assert tree_map(lambda array: array.tolist(), model.statistics) == statistics
    assert len(statistics) == 2


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_weights_survive_saving_and_loading(tmp_path, suffix):
    proto, x = small_cnn()
    fresh = load(proto)
    tuned = copy.deepcopy(fresh)
    tuned.update(tree_map(lambda array: array * 1.5, tuned.parameters()))
    assert not mx.allclose(tuned(x)[0], fresh(x)[0])
    path = str(tmp_path / f"weights{suffix}")
    tuned.save_weights(path)
    assert mx.allclose(tuned(x)[0], fresh.load_weights(path)(x)[0])


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_set_dtype_casts_the_whole_computation(dtype):
    proto, x = small_cnn()
    model = load(proto)
    [exact] = model(x)
    model.set_dtype(dtype)
    for given in (mx.array(x), mx.array(x).astype(dtype)):
        [y] = model(given)
        assert y.dtype == dtype
        assert mx.allclose(y.astype(mx.float32), exact, atol=0.1)
    pools = [outputs[0] for step, outputs in steps_of(model, x) if "Pool" in step.op_type]
    assert [output.dtype for output in pools] == [dtype, dtype]


def test_model_can_be_exported(tmp_path):
    proto, x = small_cnn()
    model, path = load(proto), str(tmp_path / "model.mlxfn")
    with mlxpool.exportable():
        mx.export_function(path, lambda x: model(x), mx.array(x))
    assert_outputs(mx.import_function(path)(mx.array(x)), run_onnxruntime(proto, {"x": x}))


def test_shape_arithmetic_is_folded_or_stays_on_the_host():
    x = noise(1, 2, 5, 7)
    nodes = [
        node("Shape", "x", "shape"),
        node("Cast", "shape", "real", to=TensorProto.DOUBLE),
        node("Mul", "real,factors", "scaled"),
        node("Floor", "scaled", "floored"),
        node("Cast", "floored", "sizes", to=TensorProto.INT64),
        node("Resize", "x,,,sizes", mode="linear"),
    ]
    proto = make_model(nodes, {"x": x}, {"factors": np.array([1, 1, 1.5, 0.5])})
    model = assert_matches_onnxruntime(proto, {"x": x})
    assert [step.op_type for step, _ in steps_of(model, x)] == ["Resize"]
    steps = steps_of(load(proto, free_sizes=True), x)
    assert [isinstance(outputs[0], np.ndarray) for _, outputs in steps] == [True] * 5 + [False]
    assert not model.weights


def test_an_input_that_decides_a_shape_cannot_be_traced():
    x, shape = noise(2, 3), ints(3, 2)
    model = load(make_model([node("Reshape", "x,shape")], {"x": x, "shape": shape}))
    assert model(x, mx.array(shape))[0].shape == (3, 2)
    assert mx.compile(lambda x: model(x, shape))(mx.array(x))[0].shape == (3, 2)
    with pytest.raises(ValueError, match="'shape' decides a shape"):
        mx.compile(model)(mx.array(x), mx.array(shape))


def test_float64_is_exact_on_the_cpu_and_refused_on_a_gpu():
    x = np.array([1 + 2.0**-40])
    proto = make_model([node("Add", "x,k")], {"x": x}, {"k": x})
    if mx.default_device() == mx.gpu:
        with pytest.raises(mlxpool.onnx.UnsupportedModelError, match="DOUBLE"):
            load(proto)
    else:
        assert load(proto)(x)[0].item() == 2 + 2.0**-39


def test_register_adds_an_op():
    proto, x = small_cnn()
    proto.graph.node[1].CopyFrom(node("Elu", "features", "active", alpha=0.5))
    try:

        @mlxpool.onnx.register("Elu")
        def elu(x, *, alpha=1.0):
            assert x.shape == (2, 4, 9, 8)
            return nn.elu(x, alpha)

        assert_matches_onnxruntime(proto, {"x": x})
    finally:
        CONVERTERS["Elu"] = BUILTINS["Elu"]
