"""The resize kernels and the one-channel convolution, against onnxruntime."""

import mlx.core as mx
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import mlxpool.onnx
from mlxpool.onnx.ops.layers import convolution
from mlxpool.tools.onnx.crosscheck import run_onnxruntime
from tests.conftest import GPU
from tests.spy import launches

from ..support import assert_outputs, floats, ints, make_model, node, noise, to_channels_last


def resizing(x, sizes, channels_last=False, mode="half_pixel"):
    nodes, constants = [], {"sizes": ints(*x.shape[:2], *sizes)}
    if channels_last:
        copy, weight = to_channels_last("x", "moved", x)
        nodes, constants = [copy], {**constants, **weight}
    inputs = f"{'moved' if channels_last else 'x'},,,sizes"
    resize = node("Resize", inputs, mode="linear", coordinate_transformation_mode=mode)
    return make_model([*nodes, resize], {"x": x}, constants)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("sizes", "mode"),
    [((10, 14), "half_pixel"), ((3, 16), "align_corners"), ((1, 1), "pytorch_half_pixel")],
)
def test_bilinear_resize_runs_its_kernel(kernels, sizes, mode, channels_last):
    x = noise(2, 3, 5, 7)
    model = resizing(x, sizes, channels_last, mode)
    with launches(kernels) as ran:
        assert_outputs(mlxpool.onnx.load(model)(x), run_onnxruntime(model, {"x": x}))
    assert "resize" in ran


def test_bilinear_kernel_has_the_derivatives_of_the_plain_resize(kernels):
    x = mx.array(noise(2, 3, 5, 7))
    model = mlxpool.onnx.load(resizing(np.array(x), (8, 11)))

    def loss(x):
        return (model(x)[0] ** 2).sum()

    def results():
        mapped = [mx.vmap(loss, in_axes=2)(mx.stack([x, -x], 2))] if GPU else []
        return [mx.grad(loss)(x), mx.jvp(loss, [x], [x])[1][0], *mapped]

    with launches(kernels) as ran:
        actual = results()
    with mlxpool.use_backend("mlx"):
        assert_outputs(actual, [np.array(each) for each in results()])
    assert set(ran) == {"resize", "spread"}


@pytest.mark.parametrize(
    "attributes",
    [{"mode": "nearest"}, {"mode": "linear", "antialias": 1}],
    ids=lambda attributes: attributes["mode"],
)
def test_a_crop_may_run_backward_and_leave_the_image(backend, attributes):
    x = noise(2, 3, 9, 13)
    constants = {"roi": floats(0, 0, 0.9, -0.2, 1, 1, 0.15, 0.7), "sizes": ints(2, 3, 4, 8)}
    cropping = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    resize = node("Resize", "x,roi,,sizes", **cropping, **attributes)
    model = make_model([resize], {"x": x}, constants, opset=19)
    assert_outputs(mlxpool.onnx.load(model)(x), ReferenceEvaluator(model).run(None, {"x": x}))


@pytest.mark.parametrize(
    ("sizes", "kernel", "attributes"),
    [
        ((128, 130), (3, 3), {"pads": [1, 1, 1, 1]}),
        ((128, 130), (2, 3), {"pads": [0, 2, 1, 3], "dilations": [3, 2]}),
        ((17_000,), (4,), {"auto_pad": "SAME_LOWER"}),
    ],
)
def test_convolution_to_one_channel(monkeypatch, sizes, kernel, attributes):
    x, constants = noise(1, 16, *sizes), {"w": noise(1, 16, *kernel), "b": noise(1)}
    model = make_model([node("Conv", "x,w,b", **attributes)], {"x": x}, constants)
    monkeypatch.delattr(convolution, "_in_groups")  # the general path must not be what ran
    assert_outputs(mlxpool.onnx.load(model)(x), run_onnxruntime(model, {"x": x}))
