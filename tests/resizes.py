"""Random resizes, and PyTorch's answers."""

import random
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import torch

import mlxpool

FIRST = {"layout": "channels_first"}
LINEAR = ("linear", "bilinear", "trilinear")


class Resizing(NamedTuple):
    shape: tuple  # N, C, spatial
    options: dict
    channels_last: bool = False

    def ours(self, x):
        if not self.channels_last:
            return mlxpool.interpolate(x, **self.options, **FIRST)
        return mx.moveaxis(mlxpool.interpolate(mx.moveaxis(x, 1, -1), **self.options), -1, 1)

    def theirs(self, x):
        return torch.nn.functional.interpolate(x, **self.options)


def draw(seed):
    """Where PyTorch agrees with itself, which `_is_consistent` spells out."""
    r = random.Random(seed)
    while not _is_consistent(call := _draw(r)):
        pass
    return call


def _draw(r):
    mode = r.choice(["nearest", "nearest-exact", "area", "linear", "linear", "bicubic", "bicubic"])
    rank = 2 if mode == "bicubic" else r.choice([1, 2, 2, 3])
    longest = {1: (9, 70, 900), 2: (5, 20, 90), 3: (4, 12)}[rank]
    sizes = [r.randint(1, r.choice(longest)) for _ in range(rank)]
    options = {"mode": LINEAR[rank - 1] if mode == "linear" else mode}
    if mode in ("linear", "bicubic"):
        options |= {"align_corners": r.random() < 0.3, "antialias": rank == 2 and r.random() < 0.4}
    if r.random() < 0.5:
        options["size"] = [r.randint(1, r.choice(longest)) for _ in sizes]
    else:
        scales = [r.choice([0.5, 2, 1.3, 0.3, 3, r.uniform(0.1, 4)]) for _ in sizes]
        options["scale_factor"] = [max(s, 1.01 / n) for s, n in zip(scales, sizes, strict=True)]
        options["recompute_scale_factor"] = r.random() < 0.2
    return Resizing(
        (r.randint(1, 3), r.choice([1, 2, 3, 8, 21, 40]), *sizes), options, r.random() < 0.5
    )


def _is_consistent(call):
    """Its gradient is not that of its result where a scale leaves a length as it is or, in nearest
    mode, doubles it; nor where it antialiases to a width of 1.
    """
    sizes, options = call.shape[2:], call.options
    lengths = call.theirs(torch.zeros(1, 1, *sizes)).shape[2:]
    if options.get("antialias") and lengths[-1] == 1:
        return False
    scales = options.get("scale_factor", [m / n for n, m in zip(sizes, lengths, strict=True)])
    axes = zip(sizes, lengths, scales, strict=True)
    return not any(m in (n, 2 * n) and scale != m / n for n, m, scale in axes)


def noise(*shape):
    """Exact in every floating-point type."""
    return (np.random.default_rng(0).integers(-64, 65, shape) / 16).astype(np.float32)


def pytorchs(call):
    """An input, a cotangent, and PyTorch's result and gradient."""
    x = torch.tensor(noise(*call.shape), requires_grad=True)
    y = call.theirs(x)
    y.backward(cotangent := torch.tensor(noise(*y.shape)))
    return [each.detach().numpy() for each in (x, cotangent, y, x.grad)]


def assert_near(actual, expected, tolerance=2e-6, note=""):
    """Measured against the largest value."""
    actual = np.array(actual.astype(mx.float32)) if isinstance(actual, mx.array) else actual
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    assert actual.shape == expected.shape, note
    np.testing.assert_allclose(actual, expected, 0, tolerance * largest, err_msg=str(note))


def assert_as_pytorch(call, dtype=mx.float32):
    x, cotangent, *expected = pytorchs(call)
    (y,), (gradient,) = mx.vjp(call.ours, [mx.array(x, dtype)], [mx.array(cotangent, dtype)])
    assert y.dtype == gradient.dtype == dtype
    for actual, wanted in zip((y, gradient), expected, strict=True):
        assert_near(actual, wanted, max(1e-5, mx.finfo(dtype).eps), call)
