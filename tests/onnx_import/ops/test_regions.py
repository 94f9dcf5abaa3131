"""RoiAlign and MaxRoiPool beside onnxruntime, through the importer and the hook."""

import mlx.core as mx
import numpy as np
import pytest

import mlxpool.onnx
from mlxpool.tools.cases.regions import odd_boxes as boxes
from mlxpool.tools.onnx.crosscheck import run_onnxruntime

from ..support import (
    assert_matches_onnxruntime,
    assert_outputs,
    make_model,
    node,
    noise,
    pools_on_kernels,
    through_hook,
    to_channels_last,
)

X = noise(2, 4, 9, 11)
BOXES = boxes(np.random.default_rng(0), 12, 2, 20)
INPUTS = {"x": X, "rois": BOXES[:, 1:], "images": BOXES[:, 0].astype(np.int64)}
SIZES = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("opset", [10, 16, 22])
def test_roi_align_matches_onnxruntime(opset, mode, ratio):
    copy, weight = to_channels_last("x", "last", X)
    pools = [
        node("RoiAlign", f"{x},rois,images", y, mode=mode, sampling_ratio=ratio, **SIZES)
        for x, y in (("x", "y"), ("last", "z"))
    ]
    # onnxruntime lacks opset 22, which only adds a type.
    ours, theirs = (
        make_model([copy, *pools], INPUTS, weight, "y,z", n) for n in (opset, min(opset, 16))
    )
    with pools_on_kernels():
        assert_outputs(mlxpool.onnx.load(ours)(**INPUTS), run_onnxruntime(theirs, INPUTS))


def test_max_roi_pool_matches_onnxruntime():
    inputs = {"x": X, "rois": BOXES}
    model = make_model(
        [node("MaxRoiPool", "x,rois", pooled_shape=[2, 4], spatial_scale=0.5)], inputs
    )
    with pools_on_kernels():
        assert_matches_onnxruntime(model, inputs)
    assert_outputs(through_hook(model, inputs.values()), run_onnxruntime(model, inputs))


def test_the_hook_does_not_guess_whether_to_shift():
    onnx2mlx = pytest.importorskip("onnx2mlx")
    model = make_model([node("RoiAlign", "x,rois,images", **SIZES)], INPUTS, opset=10)
    with pytest.raises(ValueError, match=r"hook\(opset="):
        through_hook(model, INPUTS.values())
    with mlxpool.onnx.hook(opset=10):
        forward = onnx2mlx.convert_to_mlx(model)
    assert_outputs([forward(*map(mx.array, INPUTS.values()))], run_onnxruntime(model, INPUTS))


def test_a_bad_attribute_is_refused_at_load():
    model = make_model([node("RoiAlign", "x,rois,images", spatial_scale=-1.0)], INPUTS)
    with pytest.raises(mlxpool.onnx.UnsupportedModelError, match="spatial_scale"):
        mlxpool.onnx.load(model)
