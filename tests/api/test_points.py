"""Edge rules of the pools at points, and mistakes that others have made in them."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from benchmarks.plain import peak
from mlxpool.api.points import PADDING_MODES, TAPS
from mlxpool.ops.points import footprints
from tests.comparing import assert_close, assert_matches_reference, normal
from tests.records import assert_right, drawn, each_record

# Most tests use three channels, first, and so share their kernels with the record's example.
sample = partial(mlxpool.grid_sample, layout="channels_first")
FAR = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e10, -1e10, 70000.0]


def ramp(height, width):
    """Each cell holds 10 * row + column."""
    cells = 10.0 * mx.arange(height)[:, None] + mx.arange(width)
    return mx.broadcast_to(cells, (1, 3, height, width))


def test_the_grid_is_x_then_y_and_has_a_gradient(backend):
    grid = mx.array([[[[0.5, -0.25]]]])
    y, slopes = mx.value_and_grad(lambda grid: sample(ramp(4, 8), grid)[0, 0].sum())(grid)
    assert y.item() == 10 * 1 + 5.5
    assert slopes.flatten().tolist() == [1 * 8 / 2, 10 * 4 / 2]


def test_nearest_rounds_halves_to_even(backend):
    across = (mx.arange(1, 8) / 4 - 1).reshape(1, 1, 7, 1)
    y = sample(ramp(1, 8), mx.concatenate([across, 0 * across], -1), "nearest")
    assert y[0, 0, 0].tolist() == [0, 2, 2, 4, 4, 6, 6]


def test_a_nan_in_the_map_stays_away_from_points_outside_it(backend):
    x, grid = (
        mx.full((1, 3, 4, 4), mx.nan),
        mx.array([[[[-1.6, 0], [0, 1.3], *([far, far] for far in FAR)]]]),
    )
    (y,), gradients = mx.vjp(sample, [x, grid], [mx.ones((1, 3, 1, 10))])
    assert not any(each.any() for each in (y, *gradients))


@pytest.mark.parametrize(
    ("padding", "cells"), [("border", [0, 0, 1.5, 3, 3]), ("reflection", [2.5, 0.5, 1.5, 2.5, 1.5])]
)
def test_points_outside_the_map_follow_the_padding(backend, padding, cells):
    grid = mx.array([[[[across, 0] for across in (-2.5, -1.5, 0, 1.5, 4)]]])
    assert sample(ramp(1, 4), grid, padding_mode=padding)[0, 0, 0].tolist() == cells


@pytest.mark.parametrize("padding", PADDING_MODES)
@pytest.mark.parametrize("mode", TAPS)
def test_any_coordinate_gives_a_value_of_the_map_or_of_the_padding(mode, padding):
    """Each kernel's first-use check has such coordinates too, under the emulator's sanitizers."""
    x = normal(np.random.default_rng(0), (1, 4, 4, 2))
    grid = np.array([[[[far, 0.25], [0.25, far]] for far in FAR]], np.float32)
    assert_matches_reference("grid_sample", x, grid, mode, padding)
    slopes = mx.grad(lambda grid: mlxpool.grid_sample(mx.array(x), grid, mode, padding).sum())
    assert mx.isfinite(slopes(mx.array(grid))).all()


def test_half_precision_coordinates_are_worked_out_in_float32(backend):
    """float16 has no odd numbers beyond 2,048."""
    x = mx.broadcast_to((mx.arange(4096) % 2).astype(mx.float16), (1, 3, 1, 4096))
    y = sample(x, mx.array([[[[0.75, 0], [0.5 + 2**-11, 0]]]], mx.float16))
    assert y.dtype == mx.float16 and y[0, 0, 0].tolist() == [0.5, 0.5]


def test_the_grid_may_have_a_type_of_its_own():
    x, grid = ramp(4, 8).astype(mx.bfloat16), mx.array([[[[0.5, -0.25]]]])
    (y,), gradients = mx.vjp(sample, [x, grid], [mx.ones((1, 3, 1, 1), mx.bfloat16)])
    assert [each.dtype for each in (y, *gradients)] == [mx.bfloat16, mx.bfloat16, mx.float32]


def test_an_identity_theta_gives_the_image_back():
    x = mx.array(normal(np.random.default_rng(0), (1, 5, 7, 2)))
    for aligned in (False, True):
        grid = mlxpool.affine_grid(mx.eye(2, 3)[None], x.shape, aligned, layout="channels_last")
        assert_close(mlxpool.grid_sample(x, grid, align_corners=aligned), x, 1e-5)


@pytest.mark.parametrize(
    "shape, queries", [((0, 4, 4, 2), (3, 3)), ((2, 4, 4, 0), (3, 3)), ((2, 4, 4, 2), (0, 3))]
)
def test_empty_arrays(shape, queries):
    x, grid = mx.ones(shape), mx.zeros((shape[0], *queries, 2))
    gradients = mx.grad(lambda *given: mlxpool.grid_sample(*given).sum(), (0, 1))(x, grid)
    assert mlxpool.grid_sample(x, grid).shape == (shape[0], *queries, shape[3])
    assert [each.shape for each in gradients] == [x.shape, grid.shape] and not gradients[0].any()


def attend(value, locations, weights):
    return mlxpool.deformable_attention(value, ((4, 5), (2, 3)), locations, weights)


@each_record(["grid_sample", "deformable_attention"])
def test_plain_forms_in_pieces_match_the_reference(monkeypatch, record):
    monkeypatch.setattr(footprints, "SMALL", 32)
    monkeypatch.setattr(footprints, "_MOST_PIECES", 3)
    with mlxpool.use_backend("mlx"):
        for seed in range(4):
            assert_right(drawn(record, seed, dtype_name="float32"))


@pytest.mark.parametrize(
    "shape, mode", [((1, 1024, 1024, 1), "bilinear"), ((1, 128, 128, 64), "bicubic")]
)
def test_the_plain_form_peaks_below_ten_times_the_operands(shape, mode):
    with mx.stream(mx.cpu):
        mx.eval(x := mx.ones(shape), grid := mx.random.uniform(-1, 1, (*shape[:3], 2)))
        function = partial(mlxpool.grid_sample, mode=mode)
        _, used = peak(lambda: mx.vjp(function, [x, grid], [x]))
    assert 0 < used < 10 * (2 * x.nbytes + grid.nbytes)


IMAGE, GRID, THETA = mx.zeros((2, 4, 5, 3)), mx.zeros((2, 3, 3, 2)), mx.zeros((2, 2, 3))
VALUE, PLACES, WEIGHTS = (
    mx.zeros((2, 26, 2, 8)),
    mx.zeros((2, 7, 2, 2, 3, 2)),
    mx.zeros((2, 7, 2, 2, 3)),
)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: mlxpool.grid_sample(IMAGE[0], GRID), "2 or 3 spatial axes"),
        (lambda: mlxpool.grid_sample(IMAGE, GRID[:1]), r"grid must be \(2, _, _, 2\)"),
        (lambda: mlxpool.grid_sample(IMAGE, GRID.swapaxes(1, 3)), r"grid must be \(2, _, _, 2\)"),
        (lambda: mlxpool.grid_sample(IMAGE, GRID.astype(mx.int32)), "grid must have a floating"),
        (lambda: mlxpool.grid_sample(IMAGE, GRID, "linear"), "mode must be one of"),
        (lambda: mlxpool.grid_sample(IMAGE, GRID, padding_mode="reflect"), "padding_mode must"),
        (lambda: mlxpool.grid_sample(IMAGE[None], GRID, "bicubic"), "takes images"),
        (lambda: mlxpool.grid_sample(IMAGE[:, :0], GRID), "needs from 1 to"),
        (lambda: mlxpool.grid_sample(mx.zeros((2, 40000, 40000, 1)), GRID), "may have"),
        (lambda: mlxpool.affine_grid(THETA[0], (4, 5)), "theta must be"),
        (lambda: mlxpool.affine_grid(THETA, (3, 1, 4, 5)), "shape of 2 samples"),
        (lambda: mlxpool.affine_grid(THETA, 4), "size must be a sequence"),
        (lambda: attend(VALUE[:, 1:], PLACES, WEIGHTS), r"value must be \(B, 26"),
        (lambda: attend(VALUE, PLACES[:, :, :1], WEIGHTS), "sampling_locations must be"),
        (lambda: attend(VALUE, PLACES, WEIGHTS[..., :2]), "attention_weights must be"),
        (lambda: mlxpool.deformable_attention(VALUE, [26], PLACES, WEIGHTS), "spatial_shapes"),
        (
            lambda: mlxpool.deformable_attention(VALUE, mx.array([[2, 13]]), PLACES, WEIGHTS),
            "tolist",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_a_shape_that_affine_grid_read_in_the_other_layout_is_refused(layout):
    x, theta = mx.ones((1, 4, 5, 3)), mx.eye(2, 3)[None]
    other = {} if layout == "channels_last" else {"layout": "channels_last"}
    with pytest.raises(ValueError, match=f"reads it as '{layout}'; pass .* to both"):
        mlxpool.grid_sample(x, mlxpool.affine_grid(theta, x.shape, **other), layout=layout)
    grid = mlxpool.affine_grid(theta, x.shape, layout=layout)
    assert mx.allclose(mlxpool.grid_sample(x, grid, layout=layout), x).item()
