"""Bad files, bad inputs and unsupported models are refused with a message that names the cause."""

import mlx.core as mx
import numpy as np
import onnx
import pytest
from onnx import TensorProto

from mlxpool.onnx import UnsupportedModelError, load
from mlxpool.tools.onnx.inspection import inspect_model

from ..support import floats, ints, make_model, node, noise, small_cnn

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4574861\n"
X = noise(1, 2, 6, 6)


def one_line(kind, call, *arguments, **keywords):
    with pytest.raises(kind) as caught:
        call(*arguments, **keywords)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def split_model(tmp_path):
    """The path of a model whose weights are in weights.bin beside it."""
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    onnx.save(
        small_cnn()[0], path, save_as_external_data=True, location="weights.bin", size_threshold=0
    )
    return path


def point_weights_at(path, location):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = location
    path.write_bytes(model.SerializeToString())


def test_missing_file_and_folder(tmp_path):
    assert "does not exist" in one_line(FileNotFoundError, load, tmp_path / "absent.onnx")
    assert "not a regular file" in one_line(ValueError, load, tmp_path)
    assert "path or an onnx.ModelProto" in one_line(TypeError, load, 3)


def test_file_truncated_anywhere(tmp_path):
    data = small_cnn()[0].SerializeToString()
    path = tmp_path / "model.onnx"
    for length in range(len(data)):
        path.write_bytes(data[:length])
        assert "truncated" in one_line(ValueError, load, path)


def test_git_lfs_pointer(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_text(LFS_POINTER)
    assert "Git LFS pointer" in one_line(ValueError, load, path)


def test_external_weights_load(split_model):
    proto, x = small_cnn()
    assert mx.allclose(load(str(split_model))(x)[0], load(proto)(x)[0])


def test_bad_weight_file(split_model):
    weights = split_model.with_name("weights.bin")
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "weights.bin' is truncated" in one_line(ValueError, load, split_model)
    weights.write_text(LFS_POINTER)
    assert "weights.bin' is a Git LFS pointer" in one_line(ValueError, load, split_model)
    weights.unlink()
    assert "weights.bin' does not exist" in one_line(FileNotFoundError, load, split_model)


@pytest.mark.parametrize("route", ["relative", "absolute", "link"])
def test_weight_file_outside_the_folder(split_model, tmp_path, route):
    inside = split_model.with_name("weights.bin")
    outside = inside.rename(tmp_path / "weights.bin")
    if route == "link":
        inside.symlink_to(outside)
    else:
        point_weights_at(split_model, "../weights.bin" if route == "relative" else str(outside))
    assert "outside the model's folder" in one_line(ValueError, load, split_model)


def test_proto_whose_weights_were_not_read(split_model):
    proto = onnx.load(split_model, load_external_data=False)
    assert "pass the model's path" in one_line(ValueError, load, proto)


def test_damaged_graph():
    proto, _ = small_cnn()
    proto.graph.initializer[0].raw_data = b"1234"
    assert "'conv.weight' is truncated" in one_line(ValueError, load, proto)
    dangling = make_model([node("Relu", "nowhere")], {"x": X})
    assert "reads 'nowhere'" in one_line(ValueError, load, dangling)


@pytest.mark.parametrize(
    ("arguments", "keywords", "kind", "cause"),
    [
        ((), {"image": X}, TypeError, "unknown input 'image': the model takes 'x'"),
        ((), {}, TypeError, "input 'x' is missing"),
        ((X, X), {}, TypeError, "got 2 inputs"),
        ((X,), {"x": X}, TypeError, "both by position and by name"),
        ((X.tolist(),), {}, TypeError, "got list"),
        ((X.astype(np.float64),), {}, TypeError, "has type float64, but the model takes float32"),
        ((mx.zeros(X.shape, mx.uint8),), {}, TypeError, "has type uint8"),
        ((X[0],), {}, ValueError, "has shape (2, 6, 6), but the model takes (1, 2, 6, 6)"),
        ((noise(1, 6, 6, 2),), {}, ValueError, "channels first"),
        ((noise(1, 2, 8, 8),), {}, ValueError, "free_sizes=True"),
    ],
)
def test_wrong_input(arguments, keywords, kind, cause):
    model = load(make_model([node("Relu", "x")], {"x": X}))
    assert cause in one_line(kind, model, *arguments, **keywords)


def test_image_too_small_names_the_node():
    proto = make_model([node("Conv", "x,w", name="stem")], {"x": X}, {"w": noise(1, 2, 5, 5)})
    message = one_line(ValueError, load(proto, free_sizes=True), noise(1, 2, 4, 9))
    assert "Conv node 'stem'" in message
    assert "does not fit" in message


REFUSED = [
    (node("Celu", "x"), "this op is not supported"),
    (node("Relu", "x", domain="com.example"), "this op is not supported"),
    (node("Relu", "x", alpha=0.1), "attribute 'alpha' is not supported"),
    (node("Relu", "x", x=1), "attribute 'x' is not supported"),
    (node("Softmax", "x", opset=9), "attribute 'opset' is not supported"),
    (node("Softmax", "x", axis="last"), "attribute 'axis' must be an integer"),
    (node("Relu", "x,x"), "it has 2 inputs"),
    (node("Add", "x"), "'b' is missing"),
    (node("MaxPool", "x"), "'kernel_shape' is missing"),
    (node("MaxPool", "x", kernel_shape=[2, 2], auto_pad="SAME"), "auto_pad='SAME'"),
    (node("MaxPool", "x", kernel_shape=[2, 2], strides=[0, 1]), "strides=[0, 1]"),
    (node("MaxPool", "x", kernel_shape=[2, 2], pads=[1, 1]), "two in pads"),
    (node("MaxPool", "x", kernel_shape=[1] * 4), "4 spatial axes"),
    (node("LpPool", "x", kernel_shape=[2, 2], p=0), "p=0"),
    (node("Conv", "x,x", group=0), "group=0"),
    (node("Conv", "x,x", auto_pad="VALID", pads=[1] * 4), "contradicts auto_pad"),
    (node("Resize", "x,,scales", mode="area"), "mode='area'"),
    (node("Pad", "x,pads", mode="symmetric"), "mode='symmetric'"),
    (node("Cast", "x", to=TensorProto.STRING), "type STRING"),
    (node("Constant", "", value_string="text"), "attribute 'value_string'"),
    (node("Dropout", "x,,yes"), "training_mode=True"),
]


def test_every_refusal_is_listed_at_once_with_its_node():
    nodes = []
    for index, (refused, _) in enumerate(REFUSED):
        nodes.append(onnx.NodeProto())
        nodes[-1].CopyFrom(refused)
        nodes[-1].name, nodes[-1].output[0] = f"n{index}", f"y{index}"
    constants = {"scales": floats(1, 1, 2, 2), "pads": ints(*[0] * 8), "yes": np.bool_(True)}
    with pytest.raises(UnsupportedModelError) as caught:
        load(make_model(nodes, {"x": X}, constants, outputs="y0"))
    for index, (problem, (_, cause)) in enumerate(zip(caught.value.problems, REFUSED, strict=True)):
        assert f"node 'n{index}'" in problem
        assert cause in problem
        assert problem in str(caught.value)


@pytest.mark.parametrize("opset", [0, 99])
def test_opset_out_of_range(opset):
    proto = make_model([node("Relu", "x")], {"x": X}, opset=opset)
    assert f"opset {opset} is not supported" in one_line(UnsupportedModelError, load, proto)


def test_control_characters_in_a_name_are_escaped():
    proto = make_model([node("Ce\nlu", "x", name="a\n\x1b[2Jb")], {"x": X})
    assert one_line(UnsupportedModelError, load, proto).isprintable()


LARGE = {"kernel_shape": [7, 2], "strides": [2, 2], "name": "culprit"}
IN_THE_FILES_TERMS = [
    ([node("Relu", "map", "a"), node("MaxPool", "a", **LARGE)], "spans 7 cells on axis 2"),
    ([node("AveragePool", "map", **LARGE)], "which has 6"),
    ([node("LpPool", "map", **LARGE | {"pads": [0, 1, 0, 1]})], "kernel_shape=[7, 2]"),
    ([node("Add", "map,x", "a", name="culprit"), node("Relu", "a")], "(1,3,6,6) and (1,2,6,6)"),
    ([node("Conv", "map,w", name="culprit")], "has 3 channels, and the weight takes 2"),
    ([node("DepthToSpace", "map", blocksize=2, name="culprit")], "blocksize=2 needs"),
]


@pytest.mark.parametrize(
    "how", ["plain", pytest.param("kernels", marks=pytest.mark.emulated), "inspect"]
)
@pytest.mark.parametrize(("nodes", "cause"), IN_THE_FILES_TERMS)
def test_an_error_has_the_files_nodes_and_shapes(nodes, cause, how, request):
    constants = {"w": noise(3, 2, 1, 1), "b": noise(3)}
    proto = make_model([node("Conv", "x,w,b", "map"), *nodes], {"x": X}, constants)
    if how == "kernels":
        request.getfixturevalue("emulated_metal")
    call = (inspect_model, proto, {}) if how == "inspect" else (load(proto), X)
    message = one_line(ValueError, *call)
    [op_type] = (each.op_type for each in nodes if each.name == "culprit")
    assert message.startswith(f"{op_type} node 'culprit', with inputs of shape (1, 3, 6, 6)")
    assert cause in message and "layout" not in message and "6,6,3" not in message.replace(" ", "")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (
            [node("SequenceEmpty", "", "none"), node("ConcatFromSequence", "none", axis=0)],
            "^ConcatFromSequence node 'y': the sequence is empty",
        ),
        ([node("ConvTranspose", "x,x", pads=[3, 3])], r"pads=\[3, 3\] cut more than the 3 cells"),
    ],
)
def test_a_failure_is_worded_as_the_file_has_it(nodes, message):
    with pytest.raises(ValueError, match=message):
        load(make_model(nodes, {"x": noise(1, 1, 2)}))(noise(1, 1, 2))
