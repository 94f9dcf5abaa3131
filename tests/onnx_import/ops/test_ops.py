"""Ops against onnxruntime, where ONNX's node tests do not reach: layouts, old opsets, geometry."""

import mlx.core as mx
import numpy as np
import pytest

import mlxpool.onnx
from mlxpool.onnx import CONVERTERS
from mlxpool.onnx.graph.values import ChannelsLast
from mlxpool.onnx.ops.spatial.resize import COORDINATE_MODES, ROUNDING_MODES

from ..support import (
    assert_matches_onnxruntime,
    floats,
    ints,
    make_model,
    node,
    noise,
    steps_of,
    to_channels_last,
)

X = noise(2, 4, 5, 6)
STATISTICS = {"g": noise(4), "b": noise(4, seed=1), "m": noise(4, seed=2), "v": 1 + noise(4) ** 2}
SLICE = {"s": ints(-1, 1), "e": ints(-(2**63), 2**63 - 1), "a": ints(1, -1), "t": ints(-2, 2)}

# Each node reads "c", a channels-last copy of the input: (node, constants, opset).
KEEPS_LAYOUT = [
    (node("Add", "c,x"), {}, 19),
    (node("Sub", "k,c"), {"k": noise(4, 1, 1)}, 19),
    (node("Mul", "c,k"), {"k": noise(6)}, 19),
    (node("Div", "c,k"), {"k": np.float32(3)}, 19),
    (node("Where", "k,c,x"), {"k": noise(5, 6) > 0}, 19),
    (node("PRelu", "c,k"), {"k": noise(4, 1, 1)}, 9),
    (node("Clip", "c", min=-0.5, max=0.25), {}, 9),
    (node("Clip", "c,,k"), {"k": np.float32(0.1)}, 19),
    (node("Sum", "x,c,k"), {"k": noise(1, 4, 1, 6)}, 19),
    (node("Concat", "x,c", axis=1), {}, 19),
    (node("Concat", "c,c", axis=-1), {}, 19),
    (node("Split", "c", "rest,y", axis=1, split=[1, 3]), {}, 11),
    (node("Split", "c", "y,rest", axis=-1), {}, 13),
    (node("Slice", "c,s,e,a,t"), SLICE, 19),
    (node("Slice", "c,s,e,a,t"), {**SLICE, "s": ints(-99, 0)}, 19),
    (node("Slice", "c", starts=[0, 1], ends=[1, 3]), {}, 9),
    (node("Pad", "c", pads=[0, 1, 2, 0, 0, 0, 1, 3], value=2.0), {}, 9),
    (node("Pad", "c,p", mode="reflect"), {"p": ints(0, 0, 2, -1, 0, 0, 1, 3)}, 19),
    (node("Pad", "c,p,,a", mode="wrap"), {"p": ints(1, 2, 3, 0), "a": ints(1, -1)}, 19),
    (node("Softmax", "c", axis=1), {}, 13),
    (node("Softmax", "c"), {}, 13),
    (node("Softmax", "c"), {}, 11),
    (node("Softmax", "c", axis=2), {}, 9),
    (node("BatchNormalization", "c,g,b,m,v", epsilon=0.1), STATISTICS, 9),
    (node("LRN", "c", size=3, alpha=0.5), {}, 19),
    (node("ReduceMean", "c", axes=[2, 3]), {}, 13),
    (node("ReduceSum", "c,a"), {"a": ints(1)}, 19),
    (node("ArgMax", "c", axis=1, select_last_index=1), {}, 19),
    (node("Dropout", "c", ratio=0.3), {}, 9),
    (node("Upsample", "c,k"), {"k": floats(1, 1, 2, 1.5)}, 9),
    (node("Upsample", "c,k", mode="linear"), {"k": floats(1, 1, 2, 3)}, 9),
    (node("Resize", "c,k"), {"k": floats(1, 1, 0.7, 0.6)}, 10),
    (node("Resize", "c,k", mode="linear"), {"k": floats(1, 1, 0.7, 2)}, 10),
    (node("Resize", "c,,k"), {"k": floats(2, 1.5, 1, 2)}, 19),
    (node("Resize", "c,,,k", mode="linear", axes=[3, 2]), {"k": ints(9, 4)}, 19),
    (
        node("Resize", "c,,,k", axes=[3, 1], keep_aspect_ratio_policy="not_smaller"),
        {"k": ints(5, 3)},
        19,
    ),
    (node("Resize", "c,,,k", mode="linear", antialias=1), {"k": ints(2, 4, 2, 4)}, 19),
]
LEAVES_LAYOUT = [
    (node("Add", "c,k"), {"k": noise(3, 1, 4, 1, 1)}, 19),
    (node("ReduceMax", "c", axes=[2], keepdims=0), {}, 13),
    (node("ReduceMean", "c", axes=[0], keepdims=0), {}, 9),
    (node("ArgMax", "c", axis=-1, keepdims=0), {}, 19),
    (node("Flatten", "c"), {}, 9),
    (node("Reshape", "c,k"), {"k": ints(0, 2, -1)}, 19),
    (node("Transpose", "c", perm=[0, 2, 3, 1]), {}, 19),
    (node("Unsqueeze", "c", axes=[1, 5]), {}, 9),
    (node("Gather", "c,k", axis=1), {"k": ints(3, -4)}, 19),
    (node("Gather", "c,k", axis=2), {"k": np.int64(-1)}, 19),
    (node("MatMul", "c,k"), {"k": noise(6, 3)}, 19),
    (node("Shape", "c", start=1), {}, 19),
]


def op_name(value):
    return getattr(value, "op_type", "")


def run_on_channels_last(tested, constants, opset, x=X):
    copy, weight = to_channels_last("x", "c", x)
    model = make_model([copy, tested], {"x": x}, {**constants, **weight}, opset=opset)
    return assert_matches_onnxruntime(model, {"x": x})


@pytest.mark.parametrize(("tested", "constants", "opset"), KEEPS_LAYOUT, ids=op_name)
def test_op_keeps_channels_last(tested, constants, opset):
    _, outputs = steps_of(run_on_channels_last(tested, constants, opset), X)[-1]
    assert all(isinstance(output, ChannelsLast) for output in outputs)


@pytest.mark.parametrize(("tested", "constants", "opset"), LEAVES_LAYOUT, ids=op_name)
def test_op_sees_onnx_axis_order(tested, constants, opset):
    run_on_channels_last(tested, constants, opset)


RESIZE_MODES = [{"mode": "linear"}, *({"nearest_mode": mode} for mode in ROUNDING_MODES)]


@pytest.mark.parametrize("mode", RESIZE_MODES, ids=lambda mode: next(iter(mode.values())))
@pytest.mark.parametrize("coordinates", COORDINATE_MODES)
def test_resize_modes(coordinates, mode):
    opset = 11 if coordinates == "tf_half_pixel_for_nn" else 19
    options = {"coordinate_transformation_mode": coordinates, **mode}
    for scales, sizes in [
        (floats(), ints(2, 4, 10, 11)),
        (floats(), ints(2, 4, 1, 4)),
        (floats(1, 1, 1.75, 0.7), None),
    ]:
        constants = {"roi": floats(), "scales": scales}
        if sizes is not None:
            constants["sizes"] = sizes
        resize = node("Resize", ",".join(["c", *constants]), **options)
        run_on_channels_last(resize, constants, opset)


@pytest.mark.parametrize("shape", [(2, 3, 5), (1, 2, 3, 4, 3)])
def test_linear_resize_in_one_and_three_dimensions(shape):
    x = noise(*shape)
    sizes = ints(*shape[:2], *(2 * size - 1 for size in shape[2:]))
    [y] = CONVERTERS["Resize"](
        mx.array(x),
        None,
        None,
        sizes,
        mode="linear",
        coordinate_transformation_mode="align_corners",
    )
    y = np.array(y)
    originals = (..., *[slice(None, None, 2)] * (x.ndim - 2))
    np.testing.assert_allclose(y[originals], x, atol=1e-6)
    for axis in range(2, x.ndim):
        line = np.moveaxis(y, axis, 0)
        np.testing.assert_allclose(line[1::2], (line[:-1:2] + line[2::2]) / 2, atol=1e-6)


CONVOLUTIONS = [
    ((2, 4, 9), (6, 2, 3), {"group": 2, "strides": [2], "pads": [2, 1]}),
    ((1, 4, 7, 8), (4, 1, 3, 3), {"group": 4, "dilations": [2, 1], "pads": [2, 1, 2, 1]}),
    ((2, 3, 7, 8), (5, 3, 2, 3), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
    ((2, 3, 7, 8), (5, 3, 2, 3), {"auto_pad": "SAME_LOWER", "strides": [1, 2]}),
    ((1, 3, 7, 8), (2, 3, 3, 3), {"auto_pad": "VALID", "strides": [3, 2]}),
    ((1, 4, 4, 5, 4), (6, 2, 2, 3, 1), {"group": 2, "pads": [1, 0, 0, 0, 1, 0]}),
]
TRANSPOSED_CONVOLUTIONS = [
    ((2, 4, 5), (4, 3, 3), {"group": 2, "strides": [2], "pads": [0, 2]}),
    ((1, 4, 4, 5), (4, 3, 4, 4), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
    ((1, 4, 4, 5), (4, 3, 4, 4), {"strides": [3, 1], "pads": [1, 1, 1, 1]}),
    ((1, 4, 4, 5), (4, 3, 3, 2), {"group": 2, "strides": [2, 3], "output_padding": [1, 2]}),
    ((1, 2, 6, 5), (2, 3, 2, 3), {"dilations": [1, 2], "pads": [2, 1, 2, 0]}),
    ((1, 2, 4, 5), (2, 3, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    ((1, 2, 4, 5), (2, 3, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    ((1, 2, 4, 5), (2, 3, 3, 3), {"strides": [2, 2], "output_shape": [8, 8]}),
    ((1, 4, 2, 3, 2), (4, 1, 2, 2, 3), {"group": 2, "strides": [2, 1, 2]}),
]


@pytest.mark.parametrize(
    ("op_type", "shape", "weight_shape", "attributes"),
    [("Conv", *case) for case in CONVOLUTIONS]
    + [("ConvTranspose", *case) for case in TRANSPOSED_CONVOLUTIONS],
)
def test_convolution_geometry(op_type, shape, weight_shape, attributes):
    inputs = {"x": noise(*shape)}
    is_transposed = op_type == "ConvTranspose"
    channels = weight_shape[1] * attributes.get("group", 1) if is_transposed else weight_shape[0]
    constants = {"w": noise(*weight_shape), "b": noise(channels)}
    model = make_model([node(op_type, "x,w,b", **attributes)], inputs, constants)
    assert_matches_onnxruntime(model, inputs)


@pytest.mark.parametrize("convert", [np.asarray, mx.array], ids=["host", "device"])
def test_integer_division_rounds_toward_zero(convert):
    a, b = np.int8([7, -7, 7, -7, -128, -6]), np.int8([2, 2, -2, -2, 3, 3])
    assert CONVERTERS["Div"](convert(a), convert(b))[0].tolist() == [3, -3, -3, 3, -42, -2]


def test_half_precision_mean_is_accumulated_in_float32():
    [y] = CONVERTERS["ReduceMean"](mx.full((4, 3), 40000, mx.float16), keepdims=0)
    assert (y.dtype, y.item()) == (mx.float16, 40000)


def test_constant_gather_index_out_of_range_names_the_node():
    gather = node("Gather", "x,k", axis=1, name="pick")
    model = mlxpool.onnx.load(make_model([gather], {"x": X}, {"k": ints(0, 4)}))
    with pytest.raises(ValueError, match=r"Gather node 'pick'.*index 4 is out of range"):
        model(X)
