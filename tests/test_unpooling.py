"""Unpooling gives the reference's answer wherever the indices point, on every back end."""

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from mlxpool import reference
from mlxpool.api import pooling
from tests.cases import assert_close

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
    result = pooling.max_unpool(1, values, indices, 3, 2, layout="NCL", whole_tensor=True)
    assert result.flatten().tolist() == [expected.get(cell, 0) for cell in range(10)]
