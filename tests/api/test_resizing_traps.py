"""What other libraries got wrong about resizing, and what `interpolate` refuses."""

import random
import tracemalloc
from itertools import product

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import mlxpool
from benchmarks.plain import peak
from mlxpool import interpolate
from mlxpool.api.explanation import problems_of
from mlxpool.core.windows import taps
from mlxpool.core.windows.resizing import Placement, Sampling
from mlxpool.ops.plain import resampling
from tests.resizes import FIRST, Resizing, assert_as_pytorch, assert_near, draw, noise


@pytest.fixture(autouse=True)
def plain():
    with mx.stream(mx.cpu):
        yield


def ramp(size, dtype=mx.float32):
    return mx.arange(size).astype(dtype).reshape(1, size, 1)


def test_a_length_is_rounded_down_in_double_precision():
    assert interpolate(mx.zeros((1, 296400, 9)), scale_factor=1 / 300).shape == (1, 988, 9)


def test_a_size_is_not_turned_into_a_scale():
    assert mlx.nn.Upsample(39 / 37)(ramp(37)).shape[1] == 38
    assert interpolate(ramp(37), 39).shape[1] == 39


def test_the_callers_scale_places_the_samples_unless_it_is_recomputed():
    def last(**options):
        return interpolate(ramp(37), mode="linear", **options)[0, -1].item()

    assert last(scale_factor=16.1 / 37) == pytest.approx(15.5 * 37 / 16.1 - 0.5)
    recomputed = last(scale_factor=16.1 / 37, recompute_scale_factor=True)
    assert recomputed == last(size=16) == pytest.approx(15.5 * 37 / 16 - 0.5)


def test_nearest_has_three_rules():
    def cells(y):
        return y.flatten().tolist()

    assert cells(interpolate(ramp(5), 8)) == [0, 0, 1, 1, 2, 3, 3, 4]
    assert cells(interpolate(ramp(5), 8, mode="nearest-exact")) == [0, 0, 1, 2, 2, 3, 4, 4]
    assert cells(interpolate(ramp(5), 3, mode="nearest-exact")) == [0, 2, 4]
    assert cells(mlxpool.patch(mlx.nn.Upsample(1.6))(ramp(5))) == [0, 0, 1, 2, 2, 3, 4, 4]
    assert cells(mlxpool.patch(mlx.nn.Upsample(0.6))(ramp(5))) == [0, 1, 3]


@pytest.mark.parametrize(("antialias", "coefficient"), [(False, -0.75), (True, -0.5)])
def test_antialias_changes_the_cubic_even_when_enlarging(antialias, coefficient):
    impulse = (ramp(9) == 4).astype(mx.float32)
    y = interpolate(impulse, 18, mode="cubic", antialias=antialias)
    assert y[0, 11].item() == pytest.approx(coefficient * 0.25 * 0.75**2)  # 1.25 cells away


def test_edges_are_clamped_or_renormalised():
    assert interpolate(ramp(3), 12, mode="linear")[0, :3, 0].tolist() == [0, 0, 0.125]
    shrunk = interpolate(ramp(8), 2, mode="linear", antialias=True)
    assert shrunk[0, 0].item() == pytest.approx(np.average(range(6), weights=[5, 7, 7, 5, 3, 1]))


def test_float16_keeps_its_type_and_has_exact_positions():
    x = (ramp(5000) % 2).astype(mx.float16)
    y = interpolate(x, scale_factor=2, mode="linear")
    assert y.dtype == mx.float16
    assert y[0, 9001:9005, 0].tolist() == [0.25, 0.75, 0.75, 0.25]


def test_a_cubics_overshoot_saturates_uint8():
    edge = mx.array([0, 0, 0, 255, 255, 255], mx.uint8).reshape(1, 6, 1)
    y = interpolate(edge, 24, mode="cubic").flatten().tolist()
    assert y == sorted(y) and (y[0], y[-1]) == (0, 255)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("shape", "size"), [((1, 5), (4, 1)), ((1, 1), (3, 3)), ((4, 4), (1, 1))])
def test_axes_of_one_cell_with_aligned_corners(mode, shape, size):
    assert_as_pytorch(Resizing((1, 2, *shape), {"size": size, "mode": mode, "align_corners": True}))


def test_an_antialiased_column_is_an_antialiased_row():
    """PyTorch's own result is wrong at a width of 1."""
    x, options = noise(1, 2, 20, 6), {"mode": "bilinear", "antialias": True}
    row = torch.nn.functional.interpolate(torch.tensor(x).mT, (1, 7), **options)
    assert_near(interpolate(mx.array(x), (7, 1), **options, **FIRST), row.mT.numpy())


@pytest.mark.parametrize("dtype", [mx.bool_, mx.int8, mx.uint16, mx.int64, mx.complex64])
def test_nearest_takes_any_type(dtype):
    x = mx.array([[[2**40 + 1], [0], [3]]]).astype(dtype) * (
        1 + 2j if dtype == mx.complex64 else True
    )
    y = interpolate(x, 5)
    assert y.dtype == dtype
    assert_array_equal(y, np.array(x)[:, [0, 0, 1, 1, 2]])


def test_scales_may_be_scalar_arrays():
    scales = mx.array(2.0), np.array(1.5)
    assert interpolate(mx.zeros((1, 4, 4, 3)), scale_factor=scales).shape == (1, 8, 6, 3)


def test_an_empty_batch_stays_empty():
    assert interpolate(mx.zeros((0, 4, 4, 3)), 9, mode="cubic").shape == (0, 9, 9, 3)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({}, ValueError, "one of size and scale_factor"),
        ({"size": 4, "scale_factor": 2}, ValueError, "one of size and scale_factor"),
        ({"size": 0}, ValueError, "size must be from 1"),
        ({"size": 4.0}, TypeError, "size takes integers"),
        ({"size": (2, 3, 4)}, ValueError, "size needs one value, or one for each of the 2"),
        ({"size": 10**6}, ValueError, "size gives a result of"),
        ({"scale_factor": float("nan")}, ValueError, "scale_factor must be from"),
        ({"scale_factor": "2"}, TypeError, "scale_factor must be a number"),
        ({"scale_factor": 0.1}, ValueError, "scale_factor .* leaves no cells"),
        ({"scale_factor": 1e7, "mode": "area"}, ValueError, "that scale_factor gives must be"),
        ({"size": 4, "mode": "lanczos"}, ValueError, "mode must be one of"),
        ({"size": 4, "mode": "trilinear"}, ValueError, "mode 'trilinear' is for 3"),
        ({"size": 4, "align_corners": False}, ValueError, "align_corners is for the linear"),
        ({"size": 4, "mode": "area", "antialias": True}, ValueError, "antialias is for the linear"),
        ({"size": 4, "recompute_scale_factor": True}, ValueError, "recompute_scale_factor"),
        ({"size": 4, "x": mx.zeros((4, 4))}, ValueError, "x must have a batch"),
        ({"size": 4, "x": mx.zeros((1, 0, 4))}, ValueError, "x has an empty spatial axis"),
        ({"size": 4, "x": np.zeros((1, 4, 4))}, TypeError, "x must be an mx.array"),
        ({"size": 9, "mode": "linear", "x": ramp(4, mx.int32)}, TypeError, "x must have a float"),
    ],
)
def test_an_error_names_its_argument(options, error, words):
    with pytest.raises(error, match=words):
        interpolate(**{"x": mx.zeros((1, 5, 5, 2)), **options})


def test_the_layer_takes_no_argument_by_position():
    with pytest.raises(TypeError, match="size=2 or scale_factor=2"):
        mlxpool.nn.Upsample(2)
    assert repr(mlxpool.nn.Upsample(size=[3, 4])) == "Upsample(size=(3, 4))"


def test_slabs_give_the_same_results(monkeypatch):
    monkeypatch.setattr(resampling, "_SMALLEST_SLAB", 200)
    for seed in range(500, 530):
        assert_as_pytorch(draw(seed))


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_the_gradient_of_a_few_samples_is_scattered(mode):
    for size, last in product([(2, 3), (2, 70)], [False, True]):
        assert_as_pytorch(Resizing((2, 3, 90, 120), {"size": size, "mode": mode}, last))
    assert taps.taps_of(Sampling(90, 2, "cubic", Placement(scale=45)), backward=True).listed


@pytest.mark.parametrize(("side", "size", "antialias"), [(1000, 3000, False), (3000, 400, True)])
def test_one_large_plane_takes_little_more_memory_than_its_ends(side, size, antialias):
    def resize(x):
        return interpolate(x, size, mode="bicubic", antialias=antialias)

    mx.eval(x := mx.ones((1, side, side, 1)))
    y, forward = peak(lambda: resize(x))
    _, backward = peak(lambda: mx.vjp(resize, [x], [y])[1])
    assert max(forward, backward) < 2.5 * (x.nbytes + y.nbytes)


@pytest.mark.parametrize(("scale", "antialias"), [(1.5, False), (1 / 3, True)])
def test_a_long_axis_takes_little_more_memory_than_its_taps(scale, antialias):
    axis = Sampling(2**19, int(2**19 * scale), "linear", Placement(scale=1 / scale))
    tracemalloc.start()
    table = taps._table(axis._replace(stretch=1 / scale if antialias else 1), backward=True)
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most < 2.5 * (table.cells.nbytes + table.weights.nbytes)


def test_blocks_of_an_axis_give_the_same_taps(monkeypatch):
    r = random.Random(0)
    for kind, backward, _ in product(["nearest", "linear", "cubic"], [False, True], range(25)):
        size, out = r.randint(1, 90), r.randint(1, 90)
        # A crop may lie partly outside.
        placement = Placement(0.5, size / out * r.choice([1, 1, 0.3, 2]), r.choice([-0.5, -9, 9]))
        axis = Sampling(size, out, kind, placement, renormalises=r.random() < 0.5)
        if kind != "nearest" and r.random() < 0.6:
            axis = axis._replace(stretch=max(size / out, 1))
        tables = []
        for block in (5, 500):
            monkeypatch.setattr(taps, "_BLOCK", block)
            tables.append(taps._table(axis, backward))
        np.testing.assert_equal(*tables, str(axis))


def test_the_miniature_of_a_vast_enlargement_samples_inside_its_input():
    """Or the first-use check would try a kernel on a crop, which the call is not."""
    for size, out in product([1, 2, 3, 50], [70, 255, 1000]):
        (problem,) = problems_of(lambda x, out=out: interpolate(x, out), mx.zeros((1, size, 1)))
        for windows in problem.windows.smaller():
            assert all(axis.placement.at(axis.out - 1) < axis.size for axis in windows.axes)
