"""Unpooling gives the reference's answer wherever the indices point, on every back end."""

import weakref

import mlx.core as mx
import numpy as np
import pytest
import torch

import mlxpool
from mlxpool import reference
from mlxpool.api import origins, pooling
from tests.comparing import assert_close

SHAPE = {"channels_last": (2, 4, 5, 8), "channels_first": (2, 3, 4, 5)}
WINDOW = {"kernel_size": 3, "stride": 2, "padding": 1}
FULL = (7, 9)


def indices_of(kind, layout, rng):
    if kind == "anywhere":
        return rng.integers(-2, 7 * 9 + 2, SHAPE[layout])
    if kind == "all equal":
        return np.full(SHAPE[layout], 11)
    shape = (2, *FULL, 8) if layout == "channels_last" else (2, 3, *FULL)
    return reference.max_pool2d(
        rng.normal(size=shape), **WINDOW, return_indices=True, layout=layout
    )[1]


@pytest.mark.parametrize("layout", SHAPE)
def test_of_repeated_indices_the_last_wins(backend, layout):
    rng = np.random.default_rng(0)
    values = rng.permutation(np.prod(SHAPE[layout])).reshape(SHAPE[layout]).astype(np.float32)
    for kind in ("from a pool", "anywhere", "all equal"):
        indices, options = indices_of(kind, layout, rng), {**WINDOW, "layout": layout}
        expected = reference.max_unpool2d(values, indices, **options)
        result = mlxpool.max_unpool2d(mx.array(values), mx.array(indices), **options)
        assert_close(result, expected, exact=True)


@pytest.mark.parametrize(
    ("indices", "expected"),
    [([2, 2, 7, 7], {2: 2, 7: 4}), ([9, 9, 0, 0], {9: 2, 0: 4}), ([0, 10, -1, 9], {0: 1, 9: 4})],
    ids=["in their windows", "in the other plane", "out of range"],
)
def test_indices_that_count_through_the_whole_tensor(backend, indices, expected):
    values, indices = (mx.array(each).reshape(1, 2, 2) for each in ([1.0, 2, 3, 4], indices))
    result = pooling.whole_tensor_unpool(1, values, indices, 3, 2, layout="NCL")
    assert result.flatten().tolist() == [expected.get(cell, 0) for cell in range(10)]


def counting(*sizes):
    return mx.arange(float(np.prod(sizes))).reshape(1, *sizes, 1)


@pytest.mark.parametrize(
    "pool",
    [
        mlxpool.nn.MaxPool2d(2, return_indices=True),
        mlxpool.nn.MinPool2d(2, return_indices=True),
        mlxpool.nn.AdaptiveMaxPool2d(2, return_indices=True),
        mlxpool.nn.FractionalMaxPool2d(2, 2, return_indices=True),
    ],
    ids=lambda pool: type(pool).__name__,
)
def test_indices_from_a_pool_refuse_a_plane_in_which_they_mean_other_cells(pool):
    values, indices = pool(counting(5, 5))
    with pytest.raises(ValueError, match=r"padding give \(4, 4\).*pass output_size=\(5, 5\)"):
        mlxpool.nn.MaxUnpool2d(2)(values + 1, indices)
    with pytest.raises(ValueError, match=r"output_size is \(5, 6\).*output_size=\(5, 5\)"):
        mlxpool.max_unpool2d(values, indices, 2, output_size=(5, 6))
    with pytest.raises(ValueError, match="pool with layout 'channels_last'"):
        mlxpool.max_unpool2d(values, indices, 2, output_size=(5, 5), layout="NCHW")
    full = mlxpool.max_unpool2d(values, indices, 2, output_size=(5, 5))
    assert mx.array_equal(full.flatten()[indices], values)


@pytest.mark.parametrize(
    "transform",
    [mx.compile, mx.checkpoint, mx.vmap, mlxpool.fuse, lambda f: mx.grad(lambda x: f(x).sum())],
)
def test_the_plane_is_known_under_transforms(transform):
    def there_and_back(x):
        return mlxpool.max_unpool2d(*mlxpool.max_pool2d(x, 2, return_indices=True), 2)

    function = transform(there_and_back)
    assert function(counting(4, 4)).shape == (1, 4, 4, 1)
    with pytest.raises(ValueError, match="output_size"):
        function(counting(5, 5))


def test_unpooling_is_refused_exactly_where_pytorch_can_move_or_lose_a_value():
    rng, refused = np.random.default_rng(0), []
    for _ in range(80):
        rank, kernel = int(rng.integers(1, 4)), int(rng.integers(2, 4))
        sizes = rng.integers(kernel, 9 - rank, rank).tolist()
        window = kernel, int(rng.integers(1, kernel + 1)), int(rng.integers(2))
        options = {"ceil_mode": bool(rng.integers(2)), "return_indices": True}
        # Each cell stands out in a channel of its own.
        x = torch.eye(int(np.prod(sizes))).reshape(1, -1, *sizes)
        pool, unpool = f"max_pool{rank}d", f"max_unpool{rank}d"
        pooled = getattr(torch.nn.functional, pool)(x, *window, **options)
        try:
            wanted = getattr(torch.nn.functional, unpool)(*pooled, *window)
            channel, *cell = wanted.numpy().nonzero()[1:]
            right = np.array_equal(np.unravel_index(channel, sizes), cell)
        except RuntimeError:
            right = False
        ours = getattr(mlxpool, pool)(mx.array(x.numpy()), *window, **options, layout="NCL")
        try:
            y = getattr(mlxpool, unpool)(*ours, *window, layout="NCL")
        except ValueError:
            y = None
        refused.append(y is None)
        assert right == (y is not None), (sizes, window, options)
        assert y is None or np.array_equal(y, wanted)
    assert 15 < sum(refused) < 65


def test_a_note_on_indices_neither_keeps_them_nor_outlives_them():
    _, indices = mlxpool.max_pool2d(counting(5, 5), 2, return_indices=True)
    alive, key = weakref.ref(indices), id(indices)
    assert key in origins._notes
    del indices
    assert alive() is None and key not in origins._notes


def test_indices_that_were_changed_through_a_numpy_view(backend):
    values, indices = mlxpool.max_pool1d(mx.arange(1.0, 7).reshape(1, 6, 1), 2, return_indices=True)
    np.asarray(indices)[0, 0, 0] = 4
    assert mlxpool.max_unpool1d(values, indices, 2).flatten().tolist() == [0, 0, 0, 4, 2, 6]
