"""Writes what users could store with a release. Run it with that release first on the path:

    python -m tests.stored.write tests/stored/0.1

Each file maps a case's name to the stored bytes and to calls, as (arguments, outputs). Files that
exist are a record of their release: add a folder, and never write one again.
`first_patched_layer.pickle` is `patch(mlx.nn.MaxPool2d(2))` as commit ecdd185 pickled it.
`manual` has the release's examples, which test_docs.py runs, and `signatures.txt` its parameters.
"""

import pickle
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import torch.nn.functional as F
from mlx.utils import tree_flatten
from onnx import TensorProto, helper

import mlxpool
from mlxpool.onnx import load, register
from tests.onnx_import.exports import exported
from tests.onnx_import.support import floats, ints, make_model, node, noise, small_cnn
from tests.onnx_import.weight_cases import CASES, tuned_values

from . import user_code

IMAGE = noise(1, 2, 4, 4)


def cells(rank):
    return mx.array(noise(1, *(4,) * rank, 3))


def calls_of(stored, *argument_lists):
    outputs = ([y for _, y in tree_flatten(stored(*arguments))] for arguments in argument_lists)
    return list(zip(argument_lists, outputs, strict=True))


def before_and_after_a_call(cases):
    found = {}
    for name, (stored, *argument_lists) in cases.items():
        fresh, calls = pickle.dumps(stored), calls_of(stored, *argument_lists)
        found[name] = fresh, calls
        if pickle.dumps(stored) != fresh:
            found[f"{name}-called"] = pickle.dumps(stored), calls
    return found


def layers():
    made, boxes = {}, mx.array([[0, 0.5, 0, 3, 2.5]])
    options = {
        "MaxPool": (3, 2, 1, 1, True, True),
        "MinPool": (2,),
        "AvgPool": (3, 2, 1, True, False),
        "LPPool": (2, 2),
        "AdaptiveAvgPool": (3,),
        "AdaptiveMaxPool": (3, True),
        "MaxUnpool": (2,),
        "BlurPool": (3,),
    }
    for rank in (1, 2, 3):
        x = cells(rank)
        pooled = getattr(mlxpool, f"max_pool{rank}d")(x, 2, return_indices=True)
        samples = mx.full((1, 3, rank), 0.4)
        for kind, given in {**options, "FractionalMaxPool": (2, 3, None, True, samples)}.items():
            if layer := getattr(mlxpool.nn, f"{kind}{rank}d", None):
                made[layer.__name__] = layer(*given), pooled if kind == "MaxUnpool" else (x,)
    image, tokens = cells(2), cells(1)
    return made | {
        "GlobalAvgPool": (mlxpool.nn.GlobalAvgPool(keepdims=False), (image,)),
        "GlobalMaxPool": (mlxpool.nn.GlobalMaxPool(layout="NCHW"), (image,)),
        "GeMPool": (mlxpool.nn.GeMPool(2.5), (image,)),
        "MaskedPool": (mlxpool.nn.MaskedPool("max"), (tokens, mx.array([[1, 1, 1, 0]]))),
        "SegmentPool": (mlxpool.nn.SegmentPool(), (tokens[0], [0, 1, 4])),
        "StatsPool": (mlxpool.nn.StatsPool(0), (tokens, [3])),
        "RoIAlign": (mlxpool.nn.RoIAlign(2, aligned=True), (image, boxes)),
        "RoIPool": (mlxpool.nn.RoIPool(2), (image, boxes)),
        "MultiScaleRoIAlign": (
            mlxpool.nn.MultiScaleRoIAlign(["fine", "coarse"], 2, 2),
            ({"fine": image, "coarse": image[:, ::2, ::2]}, boxes, [(8, 8)]),
        ),
        "subclass": (user_code.OwnLayer(2), (image,)),
    }


def patched():
    made = {
        f"{kind}{rank}d": (getattr(nn, f"{kind}{rank}d")(3, 2, 1), (cells(rank),))
        for kind in ("MaxPool", "AvgPool")
        for rank in (1, 2, 3)
    }
    made["subclass"] = user_code.OwnPool(2), (cells(2),)
    made["network"] = nn.Sequential(nn.Conv2d(3, 2, 1), nn.MaxPool2d(2)), (cells(2),)
    return {name: (mlxpool.patch(layer), x) for name, (layer, x) in made.items()}


def fused():
    normed = nn.Sequential(nn.BatchNorm(3), nn.ReLU(), mlxpool.nn.MaxPool2d(2)).eval()
    made = {
        "sequential": mlxpool.fuse(normed),
        "own_class": mlxpool.fuse(user_code.Block()),
        "layer": mlxpool.fuse(mlxpool.nn.AvgPool2d(2)),
        "patched": mlxpool.fuse(mlxpool.patch(nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)))),
        "nested": nn.Sequential(mlxpool.fuse(user_code.Block()), nn.ReLU()),
        "method": user_code.BlockWithFusedMethod(),
    }
    return {name: (module, (cells(2),)) for name, module in made.items()}


def subgraph(nodes, inputs, outputs):
    declared = [list(map(helper.make_empty_tensor_value_info, x)) for x in (inputs, outputs)]
    return helper.make_graph(nodes, "body", *declared)


def control_flow():
    body = [
        node("Identity", "going", "still"),
        node("Mul", "carried,gain", "next"),
        node("Relu", "next", "seen"),
    ]
    branches = {
        "then_branch": subgraph([node("Neg", "last", "minus")], [], ["minus"]),
        "else_branch": subgraph([node("Add", "last,gain", "plus")], [], ["plus"]),
    }
    loop_body = subgraph(body, ["trip", "going", "carried"], ["still", "next", "seen"])
    nodes = [
        node("Loop", "trips,yes,x", "last,all", body=loop_body),
        node("If", "flag", "y", **branches),
        node("SplitToSequence", "all", "parts"),
        node("SequenceAt", "parts,one", "second"),
        node("NonZero", "second", "where"),
    ]
    inputs = {"x": noise(2, 3), "trips": np.array(2), "flag": np.array(True)}
    constants = {"gain": noise(3), "yes": np.array(True), "one": np.array(1)}
    model = load(make_model(nodes, inputs, constants, "y,all,where"))
    return model, tuple(inputs.values()), (noise(2, 3), np.array(3), np.array(False))


def blocks():
    nodes = [
        node("Conv", "x,w,b", "a"),
        node("Relu", "a", "active"),
        node("MaxPool", "active", "pooled", kernel_shape=[2, 2]),
        node("BatchNormalization", "pooled,v,b,b,v", "normal"),
        node("Concat", "pooled,normal", "joined", axis=1),
        node("Clip", "joined,,six", "clipped"),
        node("Conv", "clipped,narrow", "c"),
        node("AveragePool", "c", kernel_shape=[2, 2], strides=[2, 2]),
    ]
    constants = {"w": noise(4, 2, 1, 1), "b": noise(4), "v": 1 + noise(4) ** 2}
    constants |= {"six": np.float32(6), "narrow": noise(2, 8, 1, 1)}
    return load(make_model(nodes, {"x": IMAGE}, constants)), (IMAGE,)


def resampling():
    nodes = [
        node("Shape", "x", "shape"),
        node("Mul", "shape,factors", "sizes"),
        node("Resize", "x,,,sizes", "large", mode="linear"),
        node("Resize", "large,,scales", "small", mode="cubic"),
        node("GridSample", "small,grid", "sampled"),
        node("RoiAlign", "x,boxes,images", "aligned"),
        node("MaxPool", "x", "peaks,places", kernel_shape=[2, 2], strides=[2, 2]),
        node("MaxUnpool", "peaks,places", "spread", kernel_shape=[2, 2], strides=[2, 2]),
        node("LpPool", "spread", "norms", kernel_shape=[2, 2]),
        node("GlobalMaxPool", "norms"),
    ]
    constants = {"factors": ints(1, 1, 2, 2), "scales": floats(1, 1, 0.5, 0.75), "images": ints(0)}
    constants |= {"grid": noise(1, 2, 2, 2) / 2, "boxes": floats(0.3, 0, 2.7, 3)[None]}
    return load(make_model(nodes, {"x": IMAGE}, constants, "sampled,aligned,y")), (IMAGE,)


def pytorch_pools():
    def network(x):
        unpooled = F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)
        return unpooled, F.lp_pool2d(x, 2, 2), F.adaptive_avg_pool2d(x, 3)

    proto = exported(network, IMAGE, dynamo=True)
    for each in proto.graph.node:
        del each.metadata_props[:]
    return load(proto), (IMAGE,)


def free_sizes(batch):
    nodes = [
        node("Conv", "x,w", "a"),
        node("GlobalAveragePool", "a", "b"),
        node("Reshape", "b,shape", "row"),
        node("Concat", "token,row", "joined", axis=1),
        node("Softmax", "joined"),
    ]
    constants = {"w": noise(3, 2, 1, 1), "shape": ints(batch, 1, 3)}
    constants["token"] = noise(1, 1, 3).repeat(batch, 0)
    proto = make_model(nodes, {"x": noise(batch, 2, 4, 4)}, constants)
    shapes = (batch, 2, 4, 4), (3, 2, 4, 4), (3, 2, 5, 3)
    return load(proto, free_sizes=True), *((noise(*shape),) for shape in shapes)


def old_opset():
    nodes = [node("Add", "x,v", "a", broadcast=1, axis=1), node("Mul", "a,scale")]
    constants = {"v": floats(1, 2), "scale": floats(3)}
    return load(make_model(nodes, {"x": IMAGE, "scale": floats(3)}, constants, opset=5)), (IMAGE,)


def own_ops():
    register("own.Snake", layout="broadcast")(user_code.snake)
    register("Softsign")(user_code.doubled)
    nodes = [node("Snake", "x", "a", domain="own", alpha=2.0), node("Softsign", "a")]
    return load(make_model(nodes, {"x": IMAGE})), (IMAGE,)


def embedding():
    nodes = [
        node("Gather", "table,x", "a"),
        node("MatMul", "a,matrix", "b"),
        node("Cast", "b", to=TensorProto.FLOAT),
    ]
    constants = {"table": noise(4, 32), "matrix": noise(32, 2)}
    return make_model(nodes, {"x": ints(3, 0)}, constants), ints(3, 0)


def tuned(proto):
    model = load(proto)
    shapes = {name: x.shape for name, x in tree_flatten(model.parameters())}
    return model.load_weights([(name, mx.array(x)) for name, x in tuned_values(shapes).items()])


def halved(model):
    model.set_dtype(mx.float16)
    return model


def quantised(model):
    nn.quantize(model, group_size=32, bits=8)
    return model


def models():
    (cnn, x), (tied, rows) = small_cnn(), CASES["transpose"]
    untied = [("weights.w", mx.array(noise(4, 4))), ("weights.other", mx.ones((4, 4)))]
    return {
        "control_flow": control_flow(),
        "blocks": blocks(),
        "resampling": resampling(),
        "pytorch_pools": pytorch_pools(),
        "free_sizes_from_1": free_sizes(1),
        "free_sizes_from_2": free_sizes(2),
        "old_opset": old_opset(),
        "own_ops": own_ops(),
        "frozen": (tuned(cnn).freeze(keys="conv_bias"), (x,), (x[:1, :, :5],)),
        "float16": (halved(load(cnn)), (x,)),
        "cut": (load(cnn, outputs=["active"]), (x[:1, :, :2, :2],)),
        "quantised": (quantised(load(embedding()[0])), (embedding()[1],)),
        "untied": (load(tied).load_weights(untied), (rows,)),
        "within_a_module": (nn.Sequential(nn.ReLU(), load(tied)), (mx.array(rows),)),
        **{name: (tuned(CASES[name][0]), (CASES[name][1],)) for name in ("batch_norm", "buffers")},
    }


def weights():
    """The stored bytes are a pickle of the ONNX file, the suffix and the weight file."""
    nodes = [node("Conv", "x,w", "a"), node("RoiAlign", "a,boxes,images")]
    constants = {"w": noise(2, 2, 1, 1), "boxes": noise(1, 4), "images": ints(0)}
    cases = CASES | {"boxes": (make_model(nodes, {"x": IMAGE}, constants), IMAGE)}
    found = {}
    for name, (proto, x) in cases.items():
        for suffix, model in ((".npz", tuned(proto)), (".safetensors", halved(tuned(proto)))):
            with tempfile.NamedTemporaryFile(suffix=suffix) as file:
                model.save_weights(file.name)
                stored = proto.SerializeToString(), suffix, Path(file.name).read_bytes()
            found[name + suffix] = pickle.dumps(stored), calls_of(model, (x,))
    return found


if __name__ == "__main__":
    mx.random.seed(0)
    folder = Path(sys.argv[1])
    folder.mkdir()
    functions = {name: getattr(mlxpool, name) for name in mlxpool.__all__ if "_" in name}
    (folder / "functions.pickle").write_bytes(pickle.dumps(functions))
    for kind in (layers, patched, fused, models, weights):
        cases = weights() if kind is weights else before_and_after_a_call(kind())
        (folder / f"{kind.__name__}.pkl").write_bytes(pickle.dumps(cases))
