"""Files as exporters and hubs write them: old opsets, functions, branches, links and cuts."""

import cProfile
import pickle
import pstats

import mlx.core as mx
import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from mlxpool.onnx import CONVERTERS, Converter, UnsupportedModelError, load
from mlxpool.tools.onnx.crosscheck import run_onnxruntime
from mlxpool.tools.onnx.inspection import inspect_model

from ..support import (
    assert_matches_onnxruntime,
    assert_outputs,
    floats,
    ints,
    make_model,
    node,
    noise,
    pools_on_kernels,
    small_cnn,
)

X = noise(1, 2, 6, 6)


def branch(nodes, constants=()):
    output = helper.make_empty_tensor_value_info(nodes[-1].output[0])
    return helper.make_graph(nodes, "branch", [], [output], constants)


@pytest.mark.parametrize("opset", [7, 8])
def test_opsets_7_and_8_load_whole(opset):
    nodes = [
        node("Pad", "x", "a", pads=[0, 0, 1, 1, 0, 0, 1, 1], value=0.5),
        node("Conv", "a,w", "b"),
        node("BatchNormalization", "b,v,v,v,v", "c", spatial=1),
        node("Clip", "c", "d", min=0.0, max=6.0),
        node("Upsample", "d", "e", scales=[1.0, 1.0, 2.0, 2.0], mode="linear"),
        node("Slice", "e", "f", starts=[1], ends=[9], axes=[2]),
        node("AveragePool", "f", "g", kernel_shape=[4, 6], strides=[4, 6]),
        node("Dropout", "g", "h", ratio=0.5),
        node("Softmax", "h", "i"),
        node("Flatten", "i", "j"),
        node("TopK", "j", "y,where", k=3),
    ]
    constants = {"w": noise(2, 2, 3, 3), "v": floats(1, 2)}
    assert_matches_onnxruntime(make_model(nodes, {"x": X}, constants, opset=opset), {"x": X})


@pytest.mark.parametrize(
    "op_type", ["Max", "Average", "Lp", "GlobalMax", "GlobalAverage", "GlobalLp"]
)
def test_pools_load_from_opset_1(op_type):
    window = {} if "Global" in op_type else {"kernel_shape": [3, 2], "pads": [1, 0, 1, 0]}
    old, new = (
        make_model([node(f"{op_type}Pool", "x", **window)], {"x": X}, opset=opset)
        for opset in (1, 18)
    )
    with pools_on_kernels(1):
        assert_outputs(load(old)(X), run_onnxruntime(new, {"x": X}))


def test_an_old_broadcast_lines_up_with_its_axis():
    nodes = [node("Add", "x,v", broadcast=1, axis=1, consumed_inputs=[0])]
    [y] = load(make_model(nodes, {"x": X}, {"v": floats(1, 2)}, opset=5))(X)
    assert_outputs([y], [X + floats(1, 2)[:, None, None]])


def with_functions(inner_op="Relu"):
    imports = [helper.make_opsetid("", 19), helper.make_opsetid("own", 1)]
    pool = node("MaxPool", "a", "b")
    pool.attribute.append(helper.make_attribute_ref("kernel_shape", onnx.AttributeProto.INTS))
    pool.attribute[0].ref_attr_name = "size"
    inner = [node(inner_op, "a", "b", domain="own" if inner_op == "Down" else "")]
    down = [pool, node("Act", "b", "c", domain="own")]
    proto = make_model([node("Down", "x", domain="own", size=[2, 3])], {"x": X})
    proto.opset_import.append(imports[1])
    proto.functions.append(helper.make_function("own", "Act", ["a"], ["b"], inner, imports))
    proto.functions.append(
        helper.make_function("own", "Down", ["a"], ["c"], down, imports, ["size"])
    )
    return proto


def test_local_functions_are_written_out_unless_they_are_registered(monkeypatch):
    with pools_on_kernels(1):
        [y] = load(with_functions())(X)
    assert_outputs([y], run_onnxruntime(with_functions(), {"x": X}))
    monkeypatch.setitem(CONVERTERS, "own.Act", Converter("own.Act", lambda x: -mx.maximum(x, 0)))
    assert mx.array_equal(load(with_functions())(X)[0], -y)


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(ValueError, match="functions cannot be written out"):
        load(with_functions("Down"))


def test_functions_that_multiply_are_refused():
    proto = with_functions("Relu")
    for n in range(40):
        calls = [node(f"F{n - 1}" if n else "Act", x, y, domain="own") for x, y in ("ab", "bc")]
        function = helper.make_function("own", f"F{n}", ["a"], ["c"], calls, proto.opset_import)
        proto.functions.append(function)
    proto.graph.node[0].CopyFrom(node("F39", "x", domain="own"))
    with pytest.raises(ValueError, match="1,099,511,627,776 nodes are above the limit"):
        load(proto)


def test_a_missing_op_is_named_once_with_a_count_also_from_subgraphs():
    branches = {f"{x}_branch": branch([node("Celu", "a", x)]) for x in ("then", "else")}
    nodes = [node("Celu", "x", "a"), node("If", "flag", "b", **branches), node("Det", "b")]
    with pytest.raises(UnsupportedModelError) as caught:
        load(make_model(nodes, {"x": X}, {"flag": np.bool_(True)}))
    celu, det = caught.value.problems
    assert "Celu" in celu and "(3 nodes)" in celu and "mlxpool.onnx.register" in celu
    assert "Det" in det and "(1 node)" in det


def test_inspect_counts_each_wait_and_a_pool_is_none():
    nodes = [
        node("MaxPool", "x", "a", kernel_shape=[2, 2]),
        node("Relu", "a", "b"),
        node("NonZero", "b", name="find"),
    ]
    proto = make_model(nodes, {"x": X})
    model = assert_matches_onnxruntime(proto, {"x": X})
    report = inspect_model(proto, {})
    assert [(step.name, tensor) for step, tensor in report.syncs] == [("find", "b")]
    assert len(report.pools) == 1
    with pytest.raises(ValueError, match=r"NonZero node 'find'.* cannot trace"):
        mx.compile(model)(mx.array(X))


def test_unused_and_defaulted_inputs_may_be_left_out():
    inputs = {"x": floats(1), "unused": ints(0), "scale": floats(0)}
    model = load(make_model([node("Mul", "x,scale")], inputs, {"scale": floats(3)}))
    assert model(floats(2))[0].item() == model(floats(2), ints(1))[0].item() == 6
    assert model(floats(2), scale=floats(5))[0].item() == 10


def test_an_optional_input_picks_a_branch():
    given = [node("OptionalGetElement", "extra", "e"), node("Add", "x,e", "sum")]
    branches = {"then_branch": branch(given), "else_branch": branch([node("Neg", "x", "minus")])}
    nodes = [node("OptionalHasElement", "extra", "has"), node("If", "has", **branches)]
    proto = make_model(nodes, {"x": floats(1)})
    kind = helper.make_optional_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, [1]))
    proto.graph.input.append(helper.make_value_info("extra", kind))
    model = load(proto)
    assert (model(floats(2))[0].item(), model(floats(2), floats(3))[0].item()) == (-2, 5)


def test_float16_weights_load_as_they_are():
    proto, x = small_cnn()
    expected = run_onnxruntime(proto, {"x": x})[0].astype(np.float16)
    proto.graph.input[0].type.tensor_type.elem_type = TensorProto.FLOAT16
    for tensor in proto.graph.initializer:
        half = numpy_helper.to_array(tensor).astype(np.float16)
        tensor.CopyFrom(numpy_helper.from_array(half, tensor.name))
    assert_outputs(load(proto)(x.astype(np.float16)), [expected], 0.02, 0.02)


def test_outputs_cut_the_model_before_what_is_unsupported():
    proto, x = small_cnn()
    expected = run_onnxruntime(proto, {"x": x}, ["active", "summary"])
    proto.graph.node[-1].op_type = "Unheard"
    model = load(proto, outputs=["active", "summary"])
    assert_outputs(model(x), expected)
    assert "w12" not in model.weights
    with pytest.raises(ValueError, match="similar names are 'summary'"):
        load(proto, outputs=["sumary"])


@pytest.fixture
def cached(tmp_path):
    """A model and its weights, some in a subgraph, as links into a Hugging Face cache."""
    weight = [numpy_helper.from_array(floats(3), "w")]
    branches = {f"{x}_branch": branch([node("Mul", "x,w", x)], weight) for x in ("then", "else")}
    proto = make_model([node("If", "flag", **branches)], {"x": X}, {"flag": np.bool_(True)})
    folder, blobs = tmp_path / "snapshots" / "main" / "onnx", tmp_path / "blobs"
    folder.mkdir(parents=True)
    blobs.mkdir()
    path = folder / "model.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="model.data", size_threshold=0)
    for name, blob in (("model.onnx", "aa"), ("model.data", "bb")):
        (folder / name).rename(blobs / blob)
        (folder / name).symlink_to(f"../../../blobs/{blob}")
    return path


def test_links_into_one_hugging_face_cache_load(cached):
    assert_outputs(load(cached)(X), [3 * X])


@pytest.mark.parametrize("route", ["link", "parent", "absolute"])
def test_a_cached_model_still_reads_nothing_elsewhere(cached, tmp_path, route):
    if route == "link":
        (tmp_path / "blobs" / "bb").rename(tmp_path / "elsewhere")
        (tmp_path / "blobs" / "bb").symlink_to(tmp_path / "elsewhere")
    else:
        proto = onnx.load(cached, load_external_data=False)
        location = "../../../blobs/bb" if route == "parent" else str(tmp_path / "blobs" / "bb")
        proto.graph.initializer[0].external_data[0].value = location
        cached.write_bytes(proto.SerializeToString())
    with pytest.raises(ValueError, match="outside the model's folder"):
        load(cached)


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda path: torch.save(torch.nn.Linear(1, 1).state_dict(), path), "a PyTorch"),
        (lambda path: path.write_bytes(pickle.dumps([1])), "pickle"),
        (lambda path: mx.save_safetensors(path.open("wb"), {"w": mx.ones(1)}), "safetensors"),
        (lambda path: np.savez(path.open("wb"), X), "an archive"),
        (lambda path: path.write_text("\n<!DOCTYPE html>"), "a web page"),
    ],
)
def test_a_file_of_another_format_is_named_as_that(tmp_path, save, cause):
    save(tmp_path / "model.pt")
    with pytest.raises(ValueError, match=cause):
        load(tmp_path / "model.pt")


def chain(blocks):
    """Every node is unnamed or named alike, and every block shares the same weights."""
    nodes = []
    for i in range(blocks):
        nodes += [
            node("Conv", f"x{i},w,v", f"a{i}", name="layer"),
            node("BatchNormalization", f"a{i},v,v,v,v", f"b{i}", name="layer"),
            node("Relu", f"b{i}", f"c{i}", name="layer"),
            node("MaxPool", f"c{i}", f"d{i}", name="layer", kernel_shape=[1, 1]),
            node("Add", f"d{i},x{i}", f"x{i + 1}", name="layer"),
        ]
    constants = {"w": noise(2, 2, 1, 1), "v": floats(1, 2)}
    return make_model(nodes, {"x0": X}, constants, f"x{blocks}")


def test_the_work_of_loading_grows_as_the_node_count():
    def work(blocks):
        proto, profile = chain(blocks), cProfile.Profile()
        steps = profile.runcall(lambda: load(proto).blueprint.fused)
        names = (name for step in steps.preparation for name in step.outputs)
        return pstats.Stats(profile).total_calls + sum(map(len, names))

    assert work(200) < 11 * work(20)
