"""Under `fuse`, a resize takes in elementwise work and writes into a concatenation."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlxpool
from mlxpool import interpolate
from mlxpool.schedules.resizing.passes import ResizePasses
from tests.resizes import FIRST, assert_near, noise
from tests.spy import launches

pytestmark = pytest.mark.usefixtures("uncompiled")


def decoder(x, scale, skip):
    return mx.concatenate([skip, interpolate(nn.relu(x * scale), (9, 12), mode="linear") + 1], -1)


def planar(x, bias, left, right):
    y = interpolate(x, scale_factor=2, **FIRST) + bias
    return mx.concatenate([left, y, right], 1)


def pyramid(x, lateral, gain):
    return nn.relu(interpolate(x * gain, 21, mode="cubic") + lateral)


def thumbnail(x, mean, skip):
    return mx.concatenate([interpolate(x - mean, 5, mode="linear", antialias=True) * 2, skip], -1)


BLOCKS = {
    decoder: [(2, 5, 7, 16), (16,), (2, 9, 12, 8)],
    planar: [(2, 6, 5, 7), (6, 1, 1), (2, 3, 10, 14), (2, 1, 10, 14)],
    pyramid: [(3, 10, 5), (3, 21, 5), (3, 1, 5)],
    thumbnail: [(2, 13, 17, 3), (13, 17, 1), (2, 5, 5, 2)],
}


def assert_same(ours, theirs):
    for actual, expected in zip(ours, theirs, strict=True):
        assert_near(actual, np.array(expected), 1e-5)


@pytest.mark.parametrize(
    ("block", "forced"),
    [*((block, None) for block in BLOCKS), (thumbnail, {"resize": ResizePasses(32)})],
    ids=lambda each: getattr(each, "__name__", "passes" if each else "usual"),
)
def test_a_block_is_one_kernel(kernels, block, forced):
    arrays, ran = [mx.array(noise(*shape)) for shape in BLOCKS[block]], []
    with mlxpool.use_backend("mlx"):
        expected = block(*arrays)
    with launches(kernels, forced, ran):
        report = mlxpool.explain(fused := mlxpool.fuse(block), *arrays)
        assert_same([fused(*arrays)], [expected])
    assert ran and len(report.kernels) == 1 and not report.left_out


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.__name__)
def test_derivatives_and_vmap(rehearsal, block):
    arrays = [mx.array(noise(*shape)) for shape in BLOCKS[block]]

    def results(function):
        (y,), gradients = mx.vjp(function, arrays, [mx.sin(function(*arrays))])
        mapped = mx.vmap(function)(*(mx.stack([x, -x]) for x in arrays))
        return [y, *gradients, *mx.jvp(function, arrays, arrays)[1], mapped]

    ours = results(mlxpool.fuse(block))
    assert ("Transformed" if block is pyramid else "Joined") in rehearsal
    assert_same(ours, results(block))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Upsample(2, "linear")

    def __call__(self, x, skip):
        return mx.concatenate([self.up(x), skip, self.up(-x)], -1)


def test_mlxs_own_layer_joins_with_its_own_type(rehearsal):
    arrays = mx.array(noise(1, 4, 5, 8), mx.float16), mx.array(noise(1, 8, 10, 4))
    y = mlxpool.fuse(Decoder())(*arrays)
    assert rehearsal.count("Joined") == 1 and len(rehearsal) == 2
    assert y.dtype == mx.float32
    assert_same([y], [Decoder()(*arrays)])


def test_an_infinity_stays_one_so_that_a_store_can_clip_it(kernels):
    """Were it NaN in the plain form alone, the kernel would fail its first-use check."""
    up, x = nn.Upsample(2, "linear"), noise(1, 4, 5, 8)
    x[0, 0, 0] = -np.inf
    with launches(kernels) as ran:
        y = mlxpool.fuse(lambda x: nn.relu(up(x)))(mx.array(x))
    assert "resize" in ran and not y[0, :3, :3].any()


@pytest.mark.parametrize(
    "block",
    [
        lambda y, skip: (mx.concatenate([y, skip], -1), y),
        lambda y, skip: (mx.concatenate([y, skip], 1),),
        lambda y, skip: (mx.concatenate([y, y, skip], -1),),
        lambda y, skip: (mx.concatenate([y.reshape(2, 4, 16, 4), skip.reshape(2, 4, 16, 4)], -1),),
    ],
)
def test_other_concatenations_are_left_to_mlx(rehearsal, block):
    def function(x, skip):
        return block(interpolate(x, 8), skip)

    arrays = mx.array(noise(2, 4, 4, 4)), mx.array(noise(2, 8, 8, 4))
    assert_same(mlxpool.fuse(function)(*arrays), function(*arrays))
    assert "Joined" not in rehearsal


def test_a_half_precision_step_may_lead_to_a_float32_result(kernels):
    """The first-use check has to allow for the rounding of the narrower type."""

    def block(x, gain):
        return mx.sigmoid(interpolate(x.astype(mx.float16), 8)) * gain

    arrays = mx.array(noise(2, 4, 4, 8)), mx.array(noise(8))
    with launches(kernels) as ran:
        y = mlxpool.fuse(block)(*arrays)
    with mlxpool.use_backend("mlx"):
        assert_near(y, np.array(block(*arrays)), 2e-3)
    assert "resize" in ran
