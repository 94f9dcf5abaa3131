"""What the manual promises for odd boxes, padding, offsets and values."""

import math

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from mlxpool import reference
from mlxpool.api.sequences import MASKED_MODES
from mlxpool.tools.cases.regions import odd_boxes
from tests.comparing import assert_close, assert_matches_reference, normal, value_and_gradient

NO_BOXES = [
    [0, math.nan, 0, 3, 3],
    [0, 0, -math.inf, 3, 3],
    [0, 0, 0, math.inf, 3],
    [0, -1e30, 0, 1e30, 3],
    [-1, 0, 0, 3, 3],
    [2, 0, 0, 3, 3],
    [math.nan, 0, 0, 3, 3],
    [1e20, 0, 0, 3, 3],
    [1, 50, 50, 60, 60],
]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("pool", [mlxpool.roi_align, mlxpool.roi_pool])
def test_boxes_that_are_nowhere_give_zeros_and_no_gradient(backend, pool):
    x, boxes = mx.full((2, 6, 6, 1), math.nan), mx.array(NO_BOXES)
    y, gradient = value_and_gradient(lambda x: pool(x, boxes, 1), x, mx.ones((9, 1, 1, 1)))
    assert not y.any() and not gradient.any()


def test_a_box_that_dwarfs_the_map_costs_no_more_than_the_map(backend):
    x, boxes = mx.ones((1, 6, 6, 1)), mx.array([[0, -1e6, -1e6, 1e6, 1e6]])
    y, gradient = value_and_gradient(
        lambda x: mlxpool.roi_align(x, boxes, 1), x, mx.ones((1, 1, 1, 1))
    )
    # Seven samples a side, of two million, lie within a cell of the map.
    assert [y.item(), gradient.sum().item()] == pytest.approx([49 / 4e12] * 2, rel=1e-4, abs=0)


@pytest.mark.parametrize("boxes", [mx.zeros((0, 5)), [], [mx.zeros((0, 4))]])
def test_no_boxes_give_an_empty_result(boxes):
    x = mx.ones((1, 6, 6, 2))
    assert (
        mlxpool.roi_align(x, boxes, 3).shape == mlxpool.roi_pool(x, boxes, 3).shape == (0, 3, 3, 2)
    )
    assert not mx.grad(lambda x: mlxpool.roi_align(x, boxes, 3).sum())(x).any()


def test_each_box_goes_to_its_level_of_a_pyramid(backend, rng):
    features = [normal(rng, (2, 16 >> level, 12 >> level, 4)) for level in range(3)]
    boxes, scales = odd_boxes(rng, 40, 2, 64), [1 / 4, 1 / 8, 1 / 16]
    arguments, options = (2, scales, 2), {"canonical_scale": 32}
    cotangent = normal(rng, (40, 2, 2, 4))
    (y,), gradients = mx.vjp(
        lambda *maps: mlxpool.multi_scale_roi_align(maps, mx.array(boxes), *arguments, **options),
        list(map(mx.array, features)),
        [mx.array(cotangent)],
    )
    judge = reference.multi_scale_roi_align
    assert_close(y, judge(features, boxes, *arguments, **options))
    wanted = reference.vjp(judge, features, cotangent, boxes, *arguments, **options)
    for actual, expected in zip(gradients, wanted, strict=True):
        assert expected.any()
        assert_close(actual, expected)


@pytest.mark.parametrize("mode", [*MASKED_MODES, "statistics"])
def test_padding_reaches_neither_the_result_nor_the_gradient(backend, rng, mode):
    mask = np.array([[0, 1, 0, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 0, 0]], bool)
    x = np.where(mask[..., None], normal(rng, (3, 5, 2)), np.float32([np.nan, np.inf]))
    name, options = "masked_pool", {"mask": mask, "mode": mode}
    if mode == "statistics":
        name, options = "stats_pool", {"weights": mask}
    y = getattr(reference, name)(x, **options)
    assert np.isfinite(y).all() and not y[1].any()
    assert_matches_reference(name, x, **options)


def test_lengths_and_offsets_on_the_device_are_clipped(backend):
    x = mx.arange(1.0, 4).reshape(1, 3, 1) * mx.ones((3, 1, 1))
    lengths = mx.array([-5, 2, 2**40], mx.int64)
    assert mlxpool.masked_pool(x, lengths=lengths, mode="sum").flatten().tolist() == [0, 3, 6]
    assert mlxpool.segment_pool(x[0, :, 0], mx.array([-9, 1, 99]), "sum").tolist() == [1, 5]


def test_sequences_of_no_length_give_zeros():
    x = mx.zeros((2, 0, 3))
    for mode in MASKED_MODES:
        assert mlxpool.masked_pool(x, mx.zeros((2, 0)), mode=mode).tolist() == [[0] * 3] * 2
    assert mlxpool.stats_pool(x).tolist() == [[0] * 6] * 2
    assert mlxpool.segment_pool(x[0], [0, 0], "max", return_indices=True)[1].tolist() == [[-1] * 3]
    assert mlxpool.segment_pool(mx.ones((4, 3)), [0]).shape == (0, 3)


def test_statistics_are_stable_far_from_zero(backend, rng):
    x = normal(rng, (2, 3000, 1)) + np.float32(1e4)
    np.testing.assert_allclose(mlxpool.stats_pool(mx.array(x)), reference.stats_pool(x), 2e-4)


@pytest.mark.parametrize("scale", [1e-5, 1e30])
def test_gem_neither_overflows_nor_underflows(backend, rng, scale):
    x = (rng.uniform(1, 2, (2, 9, 1)) * scale).astype(np.float32)
    assert_close(mlxpool.gem_pool(mx.array(x), 20), reference.gem_pool(x, 20))


def test_a_nan_stays_in_its_own_segment_and_its_own_blur_windows(backend):
    x = np.float32([1, 2, np.nan, 4, 5, 6, 7, 8])
    assert_matches_reference("segment_pool", x, np.array([0, 2, 4, 8]), "max")
    assert_matches_reference("blur_pool1d", x[:, None], 4)
