"""The region pools beside torchvision. It does not load beside every PyTorch, so it is optional."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest
import torch

import mlxpool
from mlxpool.tools.cases.regions import odd_boxes
from mlxpool.tools.cases.values import LAYOUTS
from tests.comparing import assert_close, normal, value_and_gradient

ops = pytest.importorskip("torchvision.ops")


def assert_alike(ours, theirs, x, layout):
    """`x` is channels first."""

    def laid_out(array):
        return np.moveaxis(array, 1, -1) if layout == "channels_last" else array

    given = torch.tensor(x, requires_grad=True)
    wanted = theirs(given)
    cotangent = normal(np.random.default_rng(0), wanted.shape)
    wanted.backward(torch.tensor(cotangent))
    y, gradient = value_and_gradient(ours, mx.array(laid_out(x)), mx.array(laid_out(cotangent)))
    assert_close(y, laid_out(wanted.detach().numpy()))
    assert_close(gradient, laid_out(given.grad.numpy()))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("ratio, aligned", [(-1, False), (-1, True), (2, True), (3, False)])
def test_roi_align(backend, layout, ratio, aligned):
    rng = np.random.default_rng(ratio + 1)
    boxes, options = odd_boxes(rng, 300, 3, 100), ((7, 5), 0.25, ratio, aligned)
    if aligned and ratio < 0:  # torchvision fails on a reversed box
        boxes[:, 3:] = np.maximum(boxes[:, 3:], boxes[:, 1:3])
    assert_alike(
        lambda x: mlxpool.roi_align(x, mx.array(boxes), *options, layout=layout),
        lambda x: ops.roi_align(x, torch.tensor(boxes), *options),
        normal(rng, (3, 8, 25, 31)),
        layout,
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_roi_pool(backend, layout):
    rng = np.random.default_rng(0)
    boxes = [odd_boxes(rng, count, 1, 100)[:, 1:] for count in (200, 0, 100)]
    assert_alike(
        lambda x: mlxpool.roi_pool(x, [mx.array(b) for b in boxes], (4, 8), 0.25, layout=layout),
        lambda x: ops.roi_pool(x, [torch.tensor(b) for b in boxes], (4, 8), 0.25),
        np.round(normal(rng, (3, 8, 25, 31)) * 4),
        layout,
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_multi_scale_roi_align(backend, layout):
    rng, sizes = np.random.default_rng(0), [(128, 128), (120, 100)]
    boxes = [odd_boxes(rng, 100, 1, 128)[:, 1:] for _ in sizes]
    boxes[0][:3] = [[0, 0, side, side] for side in (16, 32, 64)]  # exactly between two levels
    arguments = ["0", "1", "2"], 7, 2
    ours = mlxpool.nn.MultiScaleRoIAlign(*arguments, canonical_scale=64, layout=layout)
    theirs = ops.MultiScaleRoIAlign(*arguments, canonical_scale=64)

    def pyramid(x, last):
        strides = {str(level): slice(None, None, 2**level) for level in range(4)}
        return {name: x[:, s, s] if last else x[:, :, s, s] for name, s in strides.items()}

    assert_alike(
        lambda x: ours(pyramid(x, layout == "channels_last"), list(map(mx.array, boxes)), sizes),
        lambda x: theirs(pyramid(x, False), list(map(torch.tensor, boxes)), sizes),
        normal(rng, (2, 8, 32, 32)),
        layout,
    )


@pytest.mark.parametrize("ratio, aligned", [(-1, False), (-1, True), (2, True)])
def test_roi_align_of_cells_that_are_not_finite(backend, ratio, aligned):
    rng = np.random.default_rng(0)
    x = normal(rng, (1, 8, 16, 16))
    x.ravel()[rng.choice(x.size, 30)] = [np.inf, np.inf, -np.inf, -np.inf, np.nan] * 6
    boxes = np.abs(np.round(odd_boxes(rng, 50, 1, 16) * 2) / 2)
    boxes[:, 3:] = np.maximum(boxes[:, 3:], boxes[:, 1:3])
    wanted = ops.roi_align(torch.tensor(x), torch.tensor(boxes), 4, 1, ratio, aligned)
    pool = partial(
        mlxpool.roi_align, output_size=4, sampling_ratio=ratio, aligned=aligned, layout="NCHW"
    )
    for function in (pool, mx.compile(pool)):
        assert_close(function(mx.array(x), mx.array(boxes)), wanted.numpy())
