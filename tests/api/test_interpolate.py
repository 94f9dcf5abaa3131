"""`interpolate` and its reference, beside PyTorch."""

import math
import os
from itertools import product

import mlx.core as mx
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.nn import functional

import mlxpool
from mlxpool import reference
from mlxpool.api import resizing
from mlxpool.core.windows import taps
from tests.resizes import (
    FIRST,
    Resizing,
    assert_as_pytorch,
    assert_near,
    draw,
    noise,
    pytorchs,
)
from tests.spy import launches

ON_KERNELS = int(os.environ.get("MLXPOOL_RESIZES", 2))


@pytest.fixture
def plain():
    with mx.stream(mx.cpu):
        yield


def test_values_and_gradients_of_random_calls(plain):
    for seed in range(500):
        assert_as_pytorch(draw(seed))


@pytest.mark.parametrize("seed", range(ON_KERNELS))
def test_a_sample_of_them_on_kernels(kernels, seed):
    with launches(kernels) as ran:
        assert_as_pytorch(draw(seed), (mx.float32, mx.float16, mx.bfloat16)[seed % 3])
    assert ran


def test_the_reference():
    for call in map(draw, range(40)):
        x, cotangent, y, gradient = pytorchs(call)
        options = call.options | FIRST
        assert_near(reference.interpolate(x, **options), y, 1e-5, call)
        assert_near(reference.vjp(reference.interpolate, x, cotangent, **options), gradient, 1e-5)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_every_pair_of_sizes_has_pytorchs_nearest_cells(mode):
    """Through the plain form's table, which is many times quicker than a call."""
    asked = resizing.request(1, None, mode, None, None, False)
    for size in range(1, 201):
        ramp = torch.arange(float(size))[None, None]
        for out in range(1, 201):
            axis = resizing._nearest(asked, size, out, size / out, mx.float32, False)
            cells = np.arange(out) if axis.filter == "same" else taps.taps_of(axis, False).cells[0]
            assert (functional.interpolate(ramp, out, mode=mode).numpy() == cells).all(), axis


# At these, the index depends on the order of rounding, in which PyTorch's own kernels differ.
DELICATE = [(2, 41), (2, 82), (2, 61), (4, 110), (3, 123), (2, 141), (6, 165), (8, 188), (14, 46)]


@pytest.mark.parametrize("rank", [1, 2])
def test_delicate_nearest_cells(backend, rank):
    for mode, (size, out) in product(["nearest", "nearest-exact"], DELICATE):
        call = Resizing((1, 1, *[3, size][-rank:]), {"size": [5, out][-rank:], "mode": mode})
        x = np.arange(math.prod(call.shape), dtype=np.float32).reshape(call.shape)
        assert_array_equal(call.ours(mx.array(x)), call.theirs(torch.tensor(x)), str(call))


@pytest.mark.parametrize(
    ("mode", "antialias"),
    [("nearest", False), ("bilinear", False), ("bicubic", False), ("bicubic", True)],
)
def test_scales_that_leave_a_length_as_it_is_or_double_it(plain, mode, antialias):
    for scales in [(1.3, 1.3), (1.3, 2.3), (3, 1.3), (100, 1.3), (100, 2.3)]:
        call = Resizing(
            (1, 2, 3, 3), {"scale_factor": scales, "mode": mode, "antialias": antialias}
        )
        x = noise(*call.shape)
        assert_near(call.ours(mx.array(x)), call.theirs(torch.tensor(x)).numpy(), note=call)


def test_every_length_is_pytorchs():
    scales = [*np.random.default_rng(0).uniform(0.3, 5, 40), 1 / 3, 0.7, 1.1, 2.3]
    for size, scale in product(range(4, 200, 3), scales):
        asked = resizing.request(None, scale, "nearest", None, None, False)
        theirs = functional.interpolate(torch.empty(0, 1, size), scale_factor=scale)
        assert resizing._lengths(asked, (1, 1, size), False) == theirs.shape[2:]


@pytest.mark.parametrize("mode", ["nearest-exact", "bilinear", "bicubic"])
def test_float64_has_positions_of_its_own_precision(plain, mode):
    for antialias in {False, mode != "nearest-exact"}:
        call = Resizing((1, 2, 2, 900), {"size": (61, 371), "mode": mode, "antialias": antialias})
        x = noise(*call.shape).astype(np.float64)
        y = call.ours(mx.array(x, mx.float64))
        np.testing.assert_allclose(np.array(y), call.theirs(torch.tensor(x)), 0, 1e-11)


@pytest.mark.parametrize(("mode", "antialias"), [*product(["bilinear", "bicubic"], [False, True])])
def test_uint8_images_are_within_a_level_or_two(plain, mode, antialias):
    """PyTorch rounds its weights to 16 bits."""
    x = np.random.default_rng(0).integers(0, 256, (2, 3, 23, 31), np.uint8)
    for size in [(46, 62), (9, 14), (37, 20), (23, 50)]:
        call = Resizing(x.shape, {"size": size, "mode": mode, "antialias": antialias}, True)
        y, theirs = call.ours(mx.array(x)), call.theirs(torch.tensor(x)).numpy().astype(int)
        assert y.dtype == mx.uint8
        for ours in (np.array(y), reference.interpolate(x, **call.options, **FIRST)):
            assert np.abs(ours - theirs).max() <= 2 and (ours != theirs).mean() < 0.05


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_nan_reaches_the_outputs_that_it_does_in_pytorch(plain, mode):
    x = noise(1, 3, 9, 11)
    x[0, 0, 0, 0] = x[0, 1, 4, 5] = x[0, 2, -2, -2] = np.nan
    for options in [{"size": (27, 33)}, {"size": (9, 20)}, {"size": (4, 6), "antialias": True}]:
        call = Resizing(x.shape, {"mode": mode, **options})
        if mode == "bilinear" or options["size"][0] != 9:  # PyTorch's cubic reads a kept axis
            assert_near(call.ours(mx.array(x)), call.theirs(torch.tensor(x)).numpy(), note=call)


def test_the_layer_is_pytorchs(plain):
    x, options = noise(1, 2, 5, 6), {"scale_factor": 1.7, "mode": "bicubic", "align_corners": True}
    theirs = torch.nn.Upsample(**options)(torch.tensor(x))
    assert_near(mlxpool.nn.Upsample(**options, **FIRST)(mx.array(x)), theirs.numpy())
