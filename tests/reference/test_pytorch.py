"""The references beside PyTorch, and beside the formulas of the libraries that they follow."""

import math

import mlx.core as mx
import numpy as np
import pytest
import torch
from torch.nn import functional

import mlxpool
from mlxpool import reference
from mlxpool.api.sequences import SEGMENT_MODES
from tests.comparing import assert_close, normal

FIRST = {"layout": "channels_first"}


def assert_alike(name, theirs, x, *args, **options):
    given = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    wanted, judge = theirs(given), getattr(reference, name)
    cotangent = np.random.default_rng(0).random(wanted.shape)
    wanted.backward(torch.tensor(cotangent))
    assert_close(judge(x, *args, **options), wanted.detach(), 1e-9)
    assert_close(reference.vjp(judge, x, cotangent, *args, **options), given.grad, 1e-9)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    "mode", ["sum", "mean", "mean_sqrt_len", "weighted_mean", "max", "first", "last"]
)
def test_masked_pool(rng, mode):
    mask = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0.5, 1, 2, 1, 0.25]])
    weights = torch.tensor(mask, dtype=torch.float64)[..., None]
    ramp = weights * torch.arange(1, 6)[:, None]
    theirs = {
        "sum": lambda x: (x * weights).sum(1),
        "mean": lambda x: (x * weights).sum(1) / weights.sum(1),
        "mean_sqrt_len": lambda x: (x * weights).sum(1) / weights.sum(1).sqrt(),
        "weighted_mean": lambda x: (x * ramp).sum(1) / ramp.sum(1),
        "max": lambda x: x.masked_fill(weights == 0, -1e9).max(1).values,
        "first": lambda x: x[range(3), [0, 2, 0]],
        "last": lambda x: x[range(3), [2, 4, 4]],
    }[mode]
    assert_alike("masked_pool", theirs, normal(rng, (3, 5, 4)), mask, mode=mode)


@pytest.mark.parametrize("mode", SEGMENT_MODES)
def test_segment_pool(rng, mode):
    offsets = [0, 1, 9, 12, 30]
    x = np.round(normal(rng, (30, 4)))
    theirs = lambda x: torch.segment_reduce(x, mode, offsets=torch.tensor(offsets))  # noqa: E731
    assert_alike("segment_pool", theirs, x, offsets, mode)


@pytest.mark.parametrize("correction", [0, 1])
def test_stats_pool(rng, correction):
    def theirs(x):
        return torch.cat(torch.std_mean(x, 2, correction=correction)[::-1], 1)

    assert_alike("stats_pool", theirs, normal(rng, (2, 3, 9)), correction=correction, axis=2)


@pytest.mark.parametrize("shape", [(2, 9), (2, 9, 8)])
def test_weighted_statistics_and_the_gradient_of_their_weights(rng, backend, shape):
    x, weights = normal(rng, (2, 9, 8)), rng.uniform(0.1, 1, shape).astype(np.float32)
    given, values = torch.tensor(weights, requires_grad=True), torch.tensor(x)
    w = given.reshape(2, 9, -1)
    mean = (w * values).sum(1) / w.sum(1)
    freedom = w.sum(1) - (w**2).sum(1) / w.sum(1)
    wanted = torch.cat([mean, ((w * (values - mean[:, None]) ** 2).sum(1) / freedom).sqrt()], 1)
    wanted.sin().sum().backward()
    assert_close(reference.stats_pool(x, weights=weights), wanted.detach())
    loss = lambda w: mx.sin(mlxpool.stats_pool(mx.array(x), weights=w)).sum()  # noqa: E731
    assert_close(mx.grad(loss)(mx.array(weights)), given.grad)


@pytest.mark.parametrize("size", [1, 3])
def test_gem_pool_and_the_gradient_of_p(rng, backend, size):
    x, p = normal(rng, (2, 3, 5, 4)), rng.uniform(1, 5, size).astype(np.float32)

    def theirs(x, p):
        p = p.reshape(-1, 1, 1)
        return x.clamp(min=1e-6).pow(p).mean((2, 3), keepdim=True).pow(1 / p)

    given = torch.tensor(p, dtype=torch.float64, requires_grad=True)
    assert_alike("gem_pool", lambda x: theirs(x, given.detach()), x, p, **FIRST)
    theirs(torch.tensor(x), given).sin().sum().backward()
    loss = lambda p: mx.sin(mlxpool.gem_pool(mx.array(x), p, **FIRST)).sum()  # noqa: E731
    assert_close(mx.grad(loss)(mx.array(p)), given.grad)


@pytest.mark.parametrize("pad_mode", ["reflect", "replicate", "constant"])
@pytest.mark.parametrize("taps, stride", [(3, 2), (4, 2), (5, 1), (2, 3)])
def test_blur_pool(rng, taps, stride, pad_mode):
    row = torch.tensor([math.comb(taps - 1, i) / 2 ** (taps - 1) for i in range(taps)]).double()
    pad = (stride + taps - 2) // 2  # timm's

    def theirs(x):
        weight = torch.outer(row, row).expand(3, 1, -1, -1)
        padded = functional.pad(x, [pad] * 4, pad_mode)
        return functional.conv2d(padded, weight, stride=stride, groups=3)

    x = normal(rng, (2, 3, 8, 7))
    assert_alike("blur_pool2d", theirs, x, taps, stride, pad_mode, padding=pad, **FIRST)


@pytest.mark.parametrize("sizes", [(19, 23), (9, 11, 13)])
def test_fractional_max_pool(rng, sizes):
    rank, x = len(sizes), np.round(normal(rng, (2, 3, *sizes)) * 2)
    name, samples = f"fractional_max_pool{rank}d", rng.random((2, 3, rank), np.float32)
    options = {"kernel_size": (3, 2, 2)[:rank], "output_ratio": (0.5, 0.7, 0.6)[:rank]}

    def theirs(x):
        shifts = torch.tensor(samples, dtype=x.dtype)
        return getattr(functional, name)(x, **options, return_indices=True, _random_samples=shifts)

    ours = {**options, "_random_samples": samples, **FIRST}
    assert_alike(name, lambda x: theirs(x)[0], x, **ours)
    indices = getattr(reference, name)(x, **ours, return_indices=True)[1]
    np.testing.assert_array_equal(indices, theirs(torch.tensor(x))[1])
