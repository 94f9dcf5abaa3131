"""The pools at points and by id against PyTorch: the reference, and the plain forms' gradients."""

from itertools import product

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from mlxpool import reference
from mlxpool.api.points import PADDING_MODES, TAPS
from tests.comparing import assert_close, in_mlx

torch = pytest.importorskip("torch")
F = torch.nn.functional


def assert_as_in_pytorch(name, peer, operands, call):
    """`call` applies a function, from either package, to the operands."""
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in operands]
    wanted = peer(*tensors)
    cotangent = np.random.default_rng(9).standard_normal(wanted.shape).astype(np.float32)
    slopes = [
        x.numpy() for x in torch.autograd.grad(wanted, tensors, torch.tensor(cotangent).double())
    ]
    judge = getattr(reference, name)
    assert_close(call(judge, *operands), wanted.detach(), 1e-10)
    pulled = call(
        lambda x, *args, **options: reference.vjp(judge, x, cotangent, *args, **options), *operands
    )
    assert_close(pulled, slopes[0], 1e-10)

    def ours(*args, **options):
        return getattr(mlxpool, name)(*map(in_mlx, args), **options)

    with mlxpool.use_backend("mlx"):
        arrays = [mx.array(x) for x in operands]
        (y,), gradients = mx.vjp(lambda *given: call(ours, *given), arrays, [mx.array(cotangent)])
    for actual, expected in zip([y, *gradients], [wanted.detach(), *slopes], strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("mode, padding, aligned", [*product(TAPS, PADDING_MODES, [False, True])])
def test_grid_sample(mode, padding, aligned):
    rng = np.random.default_rng(0)
    for shape in [(2, 3, 5, 7), (1, 2, 1, 2), (2, 2, 3, 4, 5)][: 2 if mode == "bicubic" else 3]:
        rank = len(shape) - 2
        # Sixteenths land on centres, edges and halves, where the rules for ties show.
        places = (shape[0], *[7] * rank, rank)
        grid = np.where(
            rng.random(places) < 0.3,
            rng.integers(-8, 9, places) / 8,
            rng.uniform(-3.5, 3.5, places),
        )
        assert_as_in_pytorch(
            "grid_sample",
            lambda x, grid: F.grid_sample(x, grid, mode, padding, aligned),
            [rng.standard_normal(shape), grid.astype(np.float32).astype(np.float64)],
            lambda f, x, grid: f(x, grid, mode, padding, aligned, layout="channels_first"),
        )


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize(
    "size, aligned", [*product([(2, 3, 4, 5), (1, 1, 1, 3), (2, 1, 3, 1, 4)], [False, True])]
)
def test_affine_grid(size, aligned):
    theta = np.random.default_rng(0).standard_normal((size[0], len(size) - 2, len(size) - 1))
    last = (size[0], *size[2:], size[1])
    for given, options in [(size, {}), (size[2:], {}), (last, {"layout": "channels_last"})]:
        assert_as_in_pytorch(
            "affine_grid",
            lambda theta: F.affine_grid(theta, size, aligned),
            [theta],
            lambda f, theta, given=given, options=options: f(theta, given, aligned, **options),
        )


@pytest.mark.parametrize(
    "maps, heads, width, points",
    [(((8, 8), (4, 4), (2, 2)), 8, 32, 4), (((5, 7),), 16, 16, 2)],
    ids=["RT-DETR", "RF-DETR"],
)
def test_deformable_attention(maps, heads, width, points):
    def peer(value, locations, weights):
        total = 0
        for level, cells in enumerate(value.split([h * w for h, w in maps], 1)):
            images = cells.permute(0, 2, 3, 1).reshape(-1, width, *maps[level])
            grid = 2 * locations[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1
            sampled = F.grid_sample(images, grid, align_corners=False).unflatten(0, (2, heads))
            total = total + torch.einsum("bhcqp,bqhp->bqhc", sampled, weights[:, :, :, level])
        return total.flatten(2)

    rng, each = np.random.default_rng(0), (2, 5, heads, len(maps), points)
    value = rng.standard_normal((2, sum(h * w for h, w in maps), heads, width))
    operands = [value, rng.uniform(-0.2, 1.2, (*each, 2)), rng.random(each)]
    assert_as_in_pytorch(
        "deformable_attention", peer, operands, lambda f, v, *more: f(v, maps, *more)
    )


@pytest.mark.parametrize(
    "mode, own", [*product(["sum", "mean", "max", "min", "softmax"], [False, True])]
)
def test_pools_by_id(mode, own):
    rng, size = np.random.default_rng(0), 9
    x, ids = rng.integers(1, 9, (3, 40, 2)) - 4.5, rng.integers(-2, size + 2, (3, 40)[1 - own :])
    ids[ids == 4] = 5
    real = torch.tensor((ids >= 0) & (ids < size))[..., None]
    index = torch.where(real, torch.tensor(ids)[..., None], size).expand(x.shape)

    def peer(x):
        room = x.new_zeros(3, size + 1, 2)
        if mode == "softmax":
            return real * x.exp() / room.scatter_add(1, index, x.exp()).gather(1, index)
        reduce = {"max": "amax", "min": "amin"}.get(mode, mode)
        return room.scatter_reduce(1, index, x, reduce, include_self=False)[:, :size]

    name, more = ("scatter_softmax", ()) if mode == "softmax" else ("scatter_pool", (mode,))
    assert_as_in_pytorch(name, peer, [x], lambda f, x: f(x, ids, size, *more, axis=1))


@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize(
    "window, count", [((), 0), ((4,), 6), ((7, 2), 9), ((13, 1), 11), ((3, 5), 5), ((99,), 1)]
)
def test_softmax_pool(window, count, by_channel):
    rng = np.random.default_rng(0)
    x, logits = rng.standard_normal((2, 23, 3)), rng.standard_normal((2, 23, 3)[: 2 + by_channel])

    def peer(x, logits):
        def mean(tokens):
            return (logits.reshape(2, 23, -1)[:, tokens].softmax(1) * x[:, tokens]).sum(1)

        starts = [window[-1] * i for i in range(count)]
        return (
            torch.stack([mean(slice(s, s + window[0])) for s in starts], 1)
            if window
            else mean(slice(None))
        )

    assert_as_in_pytorch("softmax_pool", peer, [x, logits], lambda f, *given: f(*given, *window))
