"""`set_dtype` rounds weights and activations, and no coordinate, scale or position."""

import copy
import pickle

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from onnx import TensorProto, helper

from mlxpool.onnx import load
from mlxpool.tools.onnx.crosscheck import run_onnxruntime

from ..support import floats, ints, make_model, node, noise

STRIPES = np.tile(floats(0, 1), (1, 1, 2, 350))
BOX = floats(601.2, 0, 602.2, 1)[None]
POINT = floats(0.7193, 0).reshape(1, 1, 1, 2)
halves = pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])


def align(boxes="boxes"):
    options = {"sampling_ratio": 1, "coordinate_transformation_mode": "output_half_pixel"}
    return node("RoiAlign", f"map,{boxes},image", **options)


def model_of(nodes, inputs, constants):
    layer = node("Conv", "x,w", "map")
    constants = {"w": np.ones((1, 1, 1, 1), np.float32), "image": ints(0), **constants}
    inputs = {"x": STRIPES, **inputs}
    return make_model([layer, *nodes], inputs, constants), inputs


def loop(*nodes):
    kinds = {"trip": TensorProto.INT64, "go": TensorProto.BOOL, "box": TensorProto.FLOAT}
    shapes = [[], [], [1, 4]]
    inputs = list(map(helper.make_tensor_value_info, kinds, kinds.values(), shapes))
    outputs = list(map(helper.make_empty_tensor_value_info, ["still", "moved"]))
    body = helper.make_graph([node("Identity", "go", "still"), *nodes], "body", inputs, outputs)
    return node("Loop", "two,,start", "boxes", body=body)


CASES = {
    "stored boxes": model_of([align()], {}, {"boxes": BOX}),
    "given boxes": model_of([align()], {"boxes": BOX}, {}),
    "decoded boxes": model_of(
        [
            node("ReduceMean", "map", "mean", keepdims=0),
            node("Mul", "mean,stride", "shift"),
            node("Add", "anchors,shift", "moved"),
            node("Relu", "moved", "boxes"),
            align(),
        ],
        {},
        {"anchors": BOX - 1, "stride": floats(2, 2, 2, 2)},
    ),
    "converted boxes": model_of(
        [node("MatMul", "given,matrix", "boxes"), align()],
        {"given": BOX * 3},
        {"matrix": np.eye(4, dtype=np.float32) / 3},
    ),
    "looped boxes": model_of(
        [loop(node("Add", "box,step", "moved")), align()],
        {"start": BOX - 0.2},
        {"step": floats(0.1), "two": np.array(2)},
    ),
    "MaxRoiPool": model_of(
        [node("MaxRoiPool", "map,boxes", pooled_shape=[1, 1])],
        {"boxes": floats(0, 602.4, 0, 602.4, 1, 0, 600.7, 0, 601.49, 1).reshape(2, 5)},
        {},
    ),
    "GridSample": model_of(
        [node("Add", "base,flow", "grid"), node("GridSample", "map,grid")],
        {"flow": POINT / 2},
        {"base": POINT / 2},
    ),
    "Resize": model_of(
        [node("Mul", "given,one", "scales"), node("Resize", "map,,scales")],
        {"given": floats(1, 1, 1, 1.4299)},
        {"one": floats(1, 1, 1, 1)},
    ),
    "index": model_of(
        [node("Cast", "place", "index", to=TensorProto.INT64), node("Gather", "map,index", axis=3)],
        {"place": floats(600.9, 601.9)[None]},
        {},
    ),
    "angle": model_of(
        [
            node("Cast", "ids", "real", to=TensorProto.FLOAT),
            node("Mul", "real,rates", "angle"),
            node("Sin", "angle", "wave"),
            node("Mul", "map,wave"),
        ],
        {"ids": np.arange(3000, 3700)[None]},
        {"rates": floats(0.3711, 0.9137)[:, None]},
    ),
    "length": model_of(
        [
            node("Mul", "share,width", "length"),
            node("Less", "places,length", "inside"),
            node("Where", "inside,map,nothing"),
        ],
        {"share": floats(0.8589)},
        {"width": np.float32(700), "places": np.arange(700, dtype="f"), "nothing": np.float32(0)},
    ),
    "Fourier features": model_of(
        [
            node("MatMul", "point,rates", "angle"),
            node("Sin", "angle", "wave"),
            node("Mul", "map,wave"),
        ],
        {"point": floats(601.2, 333.3)[None]},
        {"rates": noise(2, 700)},
    ),
    "integer sums": model_of(
        [
            node("DynamicQuantizeLinear", "map", "steps,scale,zero"),
            node("MatMulInteger", "steps,matrix,zero", "sums"),
            node("Cast", "sums", "real", to=TensorProto.FLOAT),
            node("Mul", "scale,small", "both"),
            node("Mul", "real,both", "product"),
            node("Mul", "map,product"),
        ],
        {},
        {"matrix": np.full((700, 1), 200, np.uint8), "small": floats(1e-5)},
    ),
    "scale": model_of(
        [node("DequantizeLinear", "steps,scales", "real", axis=0), node("Mul", "map,real")],
        {"steps": np.full((2, 1), 10**8, np.int32)},
        {"scales": floats(1e-8, 5e-9)},
    ),
}


def assert_right_in(dtype, model, proto, inputs):
    [y] = model(**inputs)
    assert y.dtype == dtype
    np.testing.assert_allclose(y.astype(mx.float32), run_onnxruntime(proto, inputs)[0], atol=0.01)


@halves
@pytest.mark.parametrize("name", CASES)
def test_positions_keep_their_precision(name, dtype):
    model = load(CASES[name][0])
    model.set_dtype(dtype)
    assert model.weights["w"].dtype == dtype
    assert_right_in(dtype, model, *CASES[name])


def test_also_in_blocks(backend):
    model = load(CASES["decoded boxes"][0])
    model.set_dtype(mx.float16)
    assert_right_in(mx.float16, model, *CASES["decoded boxes"])


@halves
def test_a_model_whose_only_weights_are_boxes(dtype):
    inputs = {"map": STRIPES}
    proto = make_model([align()], inputs, {"boxes": BOX, "image": ints(0)})
    model = load(proto)
    for each in (dtype, mx.float32):
        model.set_dtype(each)
        assert_right_in(each, model, proto, inputs)
        assert model(mx.array(STRIPES).astype(each))[0].dtype == each


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_tuned_boxes_in_a_copy_within_a_module(clone):
    model = clone(load(model_of([align()], {}, {"boxes": BOX * 0})[0]))
    model.update({"weights": {"boxes": mx.array(BOX)}})
    nn.Sequential(model).set_dtype(mx.float16)
    assert_right_in(mx.float16, clone(model), *CASES["stored boxes"])


@halves
def test_positions_come_out_precise(dtype):
    nodes = [
        node("ArgMax", "ramp", "peak", axis=1),
        node("Cast", "peak", "real", to=TensorProto.FLOAT),
        node("Mul", "real,stride", "pixel"),
        node("ReduceMax", "map,axes", "score", keepdims=0),
        node("Concat", "pixel,score", axis=1),
    ]
    ramp = np.eye(1, 700, 601, np.float32)
    proto, inputs = model_of(nodes, {"ramp": ramp}, {"stride": floats(4.1), "axes": ints(2, 3)})
    model = load(proto)
    model.set_dtype(dtype)
    assert_right_in(mx.float32, model, proto, inputs)


def test_the_layers_that_find_positions_are_still_cast():
    nodes = [
        node("MatMul", "features,dense", "flat"),
        node("Reshape", "flat,shape", "grid"),
        node("GridSample", "map,grid"),
    ]
    constants = {"dense": noise(16, 2), "shape": ints(1, 1, 1, 2)}
    model = load(model_of(nodes, {"features": noise(1, 16)}, constants)[0])
    model.set_dtype(mx.float16)
    assert {x.dtype for x in model.weights.values()} == {mx.float16}
