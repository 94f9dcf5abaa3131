"""Mistakes that other libraries have made in these pools, each with its right answer."""

import math

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from mlxpool import nn
from mlxpool.onnx import CONVERTERS
from tests.comparing import assert_close, normal, value_and_gradient

FIRST = {"layout": "channels_first"}


def counting():
    return mx.arange(36.0).reshape(1, 6, 6, 1)


def box(*corners, image=0):
    return mx.array([[image, *corners]], mx.float32)


def column(*values):
    return mx.array(values, mx.float32).reshape(1, -1, 1)


def gradient_of(function, x):
    return mx.grad(lambda x: function(x).sum())(x)


def onnx_align(x, *corners, **attributes):
    inputs = x.transpose(0, 3, 1, 2), box(*corners)[:, 1:], mx.array([0])
    return CONVERTERS["RoiAlign"](*inputs, **attributes)[0].item()


def test_onnx_shifts_by_half_a_pixel_only_from_opset_16(backend):
    assert [onnx_align(counting(), 1, 1, 3, 3, opset=each) for each in (10, 16)] == [14, 10.5]
    unshifted = {"coordinate_transformation_mode": "output_half_pixel"}
    assert onnx_align(counting(), 1, 1, 3, 3, opset=16, **unshifted) == 14


def test_max_mode_interpolates_first_except_in_onnx(backend):
    ones = mx.ones((1, 6, 6, 1))
    assert mlxpool.roi_align(ones, box(1, 1, 3, 3), 1, mode="max").item() == 1
    assert onnx_align(ones, 1, 1, 3, 3, mode="max", opset=10) == 0.25


@pytest.mark.parametrize(
    "ratio, aligned, wanted", [(0, True, 0), (2, True, 10.5), (0, False, 17.5)]
)
def test_a_box_of_no_area(backend, ratio, aligned, wanted):
    assert mlxpool.roi_align(counting(), box(2, 2, 2, 2), 1, 1, ratio, aligned).item() == wanted


@pytest.mark.parametrize("pool", [mlxpool.roi_align, mlxpool.roi_pool])
def test_each_of_many_boxes_adds_its_gradient_once(backend, pool):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 5, (512, 2))
    boxes = np.hstack(
        [rng.integers(0, 2, (512, 1)), corners, corners + rng.uniform(1, 5, (512, 2))]
    )
    x, cotangent = mx.array(normal(rng, (2, 12, 12, 1))), mx.array(rng.random((512, 1, 1, 1)))
    _, gradient = value_and_gradient(lambda x: pool(x, mx.array(boxes), 1), x, cotangent)
    assert gradient.sum().item() == pytest.approx(cotangent.sum().item(), 1e-5)


def test_roi_pool_scales_only_corners_and_rounds_halves_away_from_zero(backend):
    x = mx.concatenate([-counting(), counting()])
    assert mlxpool.roi_pool(x, box(0, 0, 5, 5, image=1), 1, 0.5).item() == 21
    assert mlxpool.roi_pool(x - 50, box(-5, -5, -1, -1), 1, 0.5).item() == 0  # -0.5 is -1: empty


def test_roi_pool_bins_overlap_and_end_with_the_box(backend):
    x = mx.arange(130.0).reshape(1, 1, 130, 1)
    for width in (10, 57, 114, 121):
        last_cells = [-(-(i + 1) * width // 7) - 1 for i in range(7)]
        assert mlxpool.roi_pool(x, box(0, 0, width - 1, 0), (1, 7)).flatten().tolist() == last_cells


def test_the_first_sample_moves_the_width_in_2d_but_the_depth_in_3d(backend):
    for rank, pool, moved in (
        (2, mlxpool.fractional_max_pool2d, 1),
        (3, mlxpool.fractional_max_pool3d, 0),
    ):
        x = mx.zeros((1, *[6] * rank))  # no batch, and every window's first cell wins
        starts = []
        for first in (0, 0.3):
            samples = mx.array([[[first, *[0.0] * (rank - 1)]]])
            indices = pool(x, 1, 3, None, True, samples, **FIRST)[1]
            starts.append(np.unravel_index(indices.flatten()[3**rank // 2].item(), x.shape[1:]))
        assert np.flatnonzero(np.subtract(*starts)).tolist() == [moved]
        with pytest.raises(ValueError, match=rf"_random_samples .*\(1, 1, {rank}\)"):
            pool(x, 1, 3, _random_samples=mx.zeros((1, rank)), **FIRST)


def test_a_size_and_a_ratio_together_are_refused():
    with pytest.raises(ValueError, match=r"output_size=3 and output_ratio=0\.5"):
        mlxpool.fractional_max_pool2d(counting(), 2, 3, 0.5)
    with pytest.raises(ValueError, match=r"output_size=3 and output_ratio=0\.5"):
        nn.FractionalMaxPool2d(2, 3, 0.5)


def test_the_last_token_is_the_highest_unmasked_position(backend):
    mask = mx.array([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
    x = mx.broadcast_to(column(0, 1, 2, 3, 4), (3, 5, 1))
    assert mlxpool.masked_pool(x, mask, mode="last").flatten().tolist() == [4, 4, 1]
    assert mlxpool.masked_pool(x, mask, mode="first").flatten().tolist() == [2, 0, 0]


def test_a_masked_mean_in_float16_neither_overflows_nor_changes_type(backend):
    mask = mx.arange(2100) < mx.array([[2048], [0]])
    y = mlxpool.masked_pool(mx.full((2, 2100, 8), 40, mx.float16), mask)
    assert (y.dtype, y[:, 0].tolist()) == (mx.float16, [40, 0])


def test_a_segment_of_negative_values_has_a_negative_maximum(backend):
    assert mlxpool.segment_pool(mx.array([-3.0, -1, 5]), [0, 2, 3], "max").tolist() == [-1, 5]


@pytest.mark.parametrize("mode, wanted", [("max", [0, 1, 1]), ("mean", [0.5, 0.5, 1])])
def test_an_empty_segment_keeps_its_row_and_gives_zero(backend, mode, wanted):
    x, offsets = mx.array([-3.0, -1, 5]), [0, 0, 2, 2, 3, 3]
    assert mlxpool.segment_pool(x, offsets, mode)[::2].tolist() == [0, 0, 0]
    assert gradient_of(lambda x: mlxpool.segment_pool(x, offsets, mode), x).tolist() == wanted
    indices = mlxpool.segment_pool(x, offsets, "max", return_indices=True)[1]
    assert indices.tolist() == [-1, 1, -1, 2, -1]


@pytest.mark.parametrize("correction, deviation", [(1, math.sqrt(2)), (0, 1)])
def test_statistics_do_not_depend_on_how_a_sequence_is_padded(backend, correction, deviation):
    for x, options in (
        (column(1, 3), {}),
        (column(1, 3, 9), {"lengths": [2]}),
        (column(9, 1, 3), {"weights": mx.array([[0, 1, 1]])}),
    ):
        assert_close(mlxpool.stats_pool(x, correction=correction, **options), [[2, deviation]])


@pytest.mark.parametrize("frames", [1, 3])
def test_no_spread_has_a_deviation_and_a_gradient_of_zero(backend, frames):
    x = column(*[0.1] * frames)
    assert mlxpool.stats_pool(x)[0, 1].item() == 0
    assert gradient_of(lambda x: mlxpool.stats_pool(x)[:, 1], x).flatten().tolist() == [0] * frames


def test_gem_clamps_before_the_power_and_works_in_float32(backend):
    pool = mx.value_and_grad(lambda p: mlxpool.gem_pool(column(-0.2, 1, 2), p).sum())
    assert [each.item() for each in pool(mx.array(3.0))] == pytest.approx([1.442, 0.120], abs=1e-3)
    assert mlxpool.gem_pool(mx.full((1, 4, 1), 50, mx.float16)).item() == 50


def test_an_even_blur_filter_halves_the_input(backend):
    for size, half in ((8, 4), (9, 5)):
        assert_close(mlxpool.blur_pool1d(mx.ones((1, size, 1)), 4), np.ones((1, half, 1)))


def test_a_map_too_small_to_reflect_gets_an_error_and_another_mode(backend):
    x = mx.ones((1, 2, 2, 1))
    with pytest.raises(ValueError, match=r"filt_size \(5, 5\).*pad_mode='replicate'"):
        mlxpool.blur_pool2d(x, 5)
    assert mlxpool.blur_pool2d(x, 5, pad_mode="replicate").item() == 1
