"""GridSample and AffineGrid beside onnxruntime."""

from itertools import product

import numpy as np
import pytest

import mlxpool.onnx
from mlxpool.api.points import PADDING_MODES

from ..support import assert_matches_onnxruntime, ints, make_model, node, noise, to_channels_last


@pytest.mark.parametrize(
    "mode, padding, aligned", [*product(["linear", "nearest", "cubic"], PADDING_MODES, [0, 1])]
)
def test_grid_sample(mode, padding, aligned):
    options = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    for shape in [(2, 3, 4, 7), (1, 2, 3, 4, 5)][: 1 if mode == "cubic" else 2]:
        x, rank = noise(*shape), len(shape) - 2
        # Quarters fall halfway between cells, inside the map and beyond it.
        grid = np.round(noise(shape[0], *[6] * rank, rank) * 6) / 4
        copy, weights = to_channels_last("x", "last", x)
        nodes = [copy, node("GridSample", "x,grid", **options)]
        nodes.append(node("GridSample", "last,grid", "z", **options))
        inputs = {"x": x, "grid": grid}
        assert_matches_onnxruntime(make_model(nodes, inputs, weights, "y,z", opset=20), inputs)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64])
def test_the_nearest_integer_is_exact(dtype):
    """onnxruntime samples only floats."""
    ends = np.iinfo(dtype)
    x = np.array([[[[ends.min + 1, ends.max - 2]]]], dtype)
    inputs = {"x": x, "grid": np.float32([[[[0.5, 0], [-0.5, 0], [3, 0]]]])}
    model = make_model([node("GridSample", "x,grid", mode="nearest")], inputs, opset=20)
    (y,) = mlxpool.onnx.load(model)(**inputs)
    assert np.array(y).dtype == dtype and y.flatten().tolist() == [ends.max - 2, ends.min + 1, 0]


@pytest.mark.parametrize("size, aligned", [*product([(2, 3, 4, 5), (2, 1, 2, 3, 4)], [0, 1])])
def test_affine_grid(size, aligned):
    inputs = {"theta": noise(2, len(size) - 2, len(size) - 1)}
    nodes = [node("AffineGrid", "theta,size", align_corners=aligned)]
    assert_matches_onnxruntime(make_model(nodes, inputs, {"size": ints(*size)}, opset=20), inputs)
