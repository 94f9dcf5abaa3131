"""Median pools against PyTorch, on the plain path and under each tile schedule."""

import itertools

import mlx.core as mx
import numpy as np
import pytest
import torch

import mlxpool
from mlxpool import reference
from mlxpool.api.explanation import problem_of
from mlxpool.ops import median
from mlxpool.runtime.miniature import miniature
from mlxpool.schedules import tables
from mlxpool.schedules.windows.direct import Direct
from mlxpool.schedules.windows.tiles import Chunked, Staged, Vector
from tests.catalogue import plans
from tests.comparing import assert_close, assert_matches_reference, value_and_gradient
from tests.spy import launches
from tests.views import misaligned

FIRST = {"layout": "channels_first"}
MODES = ["reflect", "replicate", "constant"]


def tied(*shape):
    """With a NaN and both infinities."""
    x = np.random.default_rng(0).integers(-4, 5, shape).astype(np.float32)
    x.flat[[3, x.size // 2, -2]] = np.inf, np.nan, -np.inf
    return x


def in_torch(x, kernel, stride, padding, mode):
    y = torch.nn.functional.pad(x, [side for pair in padding[::-1] for side in pair], mode)
    for dim, size in enumerate(kernel, 2):
        y = y.unfold(dim, size, stride)
    return y.flatten(x.ndim).median(-1).values


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"),
    [
        ((7,), 1, ((3, 3),)),
        ((4,), 3, ((5, 0),)),
        ((1,), 1, ((2, 1),)),
        ((3, 3), 1, ((1, 1), (1, 1))),
        ((2, 5), 2, ((0, 3), (2, 2))),
        ((9, 9), 4, ((4, 4), (0, 0))),
    ],
)
def test_values_and_gradients_are_pytorchs(kernel, stride, padding, mode):
    x, name = tied(2, 3, *(11, 14)[: len(kernel)]), f"median_pool{len(kernel)}d"
    given, arguments = torch.tensor(x, requires_grad=True), (kernel, stride, padding, mode)
    wanted = in_torch(given, *arguments)
    cotangent = np.arange(wanted.numel(), dtype=np.float32).reshape(wanted.shape)
    wanted.backward(torch.tensor(cotangent))
    ours, judge = getattr(mlxpool, name), getattr(reference, name)
    found = value_and_gradient(
        lambda x: ours(x, *arguments, **FIRST), *map(mx.array, (x, cotangent))
    )
    judged = judge(x, *arguments, **FIRST), reference.vjp(judge, x, cotangent, *arguments, **FIRST)
    for y, gradient in (found, judged):
        assert_close(y, wanted.detach().numpy(), exact=True)
        assert_close(gradient, given.grad.numpy(), exact=True)


@pytest.mark.parametrize(
    ("shape", "kernel", "mode", "layout", "choice"),
    [
        ((2, 2, 20), 7, "reflect", "NCL", Chunked(64, 1, 4, 4)),
        ((2, 37, 3), 7, "reflect", "NLC", Staged(64, 1, 6, 4096)),
        ((2, 7, 9, 4), 3, "reflect", "NHWC", Vector(64, 4, 2, 4)),
        ((1, 2, 5, 16), (2, 4), "replicate", "NCHW", Chunked(64, 2, 8, 8)),
        ((1, 2, 9, 7), (5, 3), "constant", "NCHW", Staged(64, 2, 3, 4096)),
    ],
)
def test_each_tile_schedule(kernels, shape, kernel, mode, layout, choice):
    x, name = tied(*shape), f"median_pool{len(shape) - 2}d"
    arguments = kernel, 1, "same", mode
    with launches(kernels, {"pool": choice, "positions": choice}) as ran:
        assert_matches_reference(name, x, *arguments, dtype=mx.float16, layout=layout)
        y = getattr(mlxpool, name)(misaligned(mx.array(x, mx.float16)), *arguments, layout=layout)
        assert_close(y, getattr(reference, name)(x, *arguments, layout=layout), exact=True)
    assert ran["pool"] == ran["positions"] == choice
    assert "spread" in ran


def test_a_schedule_that_combines_states_refuses_it(kernels):
    with launches(kernels, {"pool": Direct(64)}), pytest.raises(ValueError, match="cannot run"):
        mlxpool.median_pool1d(mx.zeros((1, 9, 1)), 3)


def test_the_first_use_check_leaves_an_axis_long_enough_to_reflect():
    problem = problem_of(lambda x: mlxpool.median_pool2d(x, 3, 1, 40), mx.zeros((9, 500, 500, 64)))
    _, choice, plan = next(plans(problem, tables.APPLE))
    small, _ = miniature(problem, choice, plan)
    assert all(40 < axis.size < 500 for axis in small.windows.axes)


def test_integers_keep_every_bit(backend):
    x = np.random.default_rng(0).integers(2**62, 2**62 + 99, (2, 9, 3))
    assert_close(mlxpool.median_pool1d(mx.array(x), 4, 1, 2), reference.median_pool1d(x, 4, 1, 2))


def test_the_plain_network_finds_the_middle_of_any_zeros_and_ones():
    for count in range(1, 13):
        x = mx.array(list(itertools.product([0.0, 1.0], repeat=count)))
        with mlxpool.use_backend("mlx"):
            y = mlxpool.median_pool1d(x, count, **FIRST)
        assert mx.array_equal(y[:, 0], x.sum(1) > count // 2)


def test_the_plain_form_in_pieces(monkeypatch):
    monkeypatch.setattr(median, "_PIECE", 500)
    with mlxpool.use_backend("mlx"):
        assert_matches_reference("median_pool2d", tied(1, 5, 23, 2), 3, 1, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (((9, 10),), "at most 81 cells"),
        ((3, 1, 82, "constant"), "padding must be at most 81"),
        ((3, 1, 9), "pad_mode='replicate'"),
        ((3, 1, 1, "circular"), "pad_mode must be one of"),
    ],
)
def test_errors(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        mlxpool.median_pool2d(mx.zeros((1, 9, 12, 1)), *arguments)
