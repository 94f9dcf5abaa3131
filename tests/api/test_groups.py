"""Edge rules of the pools by id and by softmax, and mistakes that others have made in them."""

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from benchmarks.plain import peak
from mlxpool import reference
from tests.comparing import assert_close, assert_matches_reference, normal, value_and_gradient


def test_a_maximum_of_negative_values_is_negative_and_has_a_position(backend):
    x = mx.broadcast_to(mx.array([-3.0, -1, -5, -1, 7, 9])[:, None], (6, 3))
    y, places = mlxpool.scatter_pool(
        x, mx.array([2, 0, 2, 0, -1, 3]), 3, "max", return_indices=True
    )
    assert y[:, 0].tolist() == [-1, 0, -3] and places[:, 0].tolist() == [1, -1, 0]


def test_patches_pool_by_ids_of_each_sample_and_ones_count_them(backend):
    """As Gemma 4 does, which divides each sum by 9 and needs to know which groups are occupied."""
    rng = np.random.default_rng(0)
    x, ids = normal(rng, (2, 63, 8)), np.stack([rng.permutation(63) // 9, np.arange(63) // 9])
    ids[1, 45:] = -1
    assert_matches_reference("scatter_pool", x, ids, 7, "sum", axis=1)
    counts = mlxpool.scatter_pool(mx.ones(x.shape), mx.array(ids), 7, "sum", axis=1)
    assert counts[..., 0].tolist() == [[9] * 7, [9] * 5 + [0] * 2]


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "softmax"])
def test_padding_never_reaches_a_result_or_a_gradient(mode):
    x = mx.array([1.0, mx.nan, 3, mx.inf, -mx.inf, mx.nan])
    ids = mx.array([0, -1, 0, 2, 2**32, -(2**32)], mx.int64)

    def pool(x):
        return (
            mlxpool.scatter_softmax(x, ids, 2)
            if mode == "softmax"
            else mlxpool.scatter_pool(x, ids, 2, mode)
        )

    y, gradient = value_and_gradient(pool, x, mx.ones_like(pool(x)))
    assert mx.isfinite(y).all() and mx.isfinite(gradient).all()
    assert not y[1] and not gradient[mx.array([1, 3, 4, 5])].any()


@pytest.mark.parametrize("dtype", [mx.uint8, mx.int8, mx.uint32, mx.uint64])
def test_ids_of_any_integer_type(dtype):
    ids = mx.array([1, 0, 1, mx.iinfo(dtype).max >> (dtype == mx.uint64)], dtype)
    assert mlxpool.scatter_pool(mx.arange(4.0), ids, 100, "sum")[:3].tolist() == [1, 2, 0]


def test_integers_have_exact_extremes():
    x = np.array([[2**40 + 1, 2**40, -7, 2**40 + 2], [5, -9, -8, 1]])
    ids = np.array([[0, 0, 2, 0], [1, 2, 2, 3]])
    for mode in ("max", "min"):
        options = {"axis": 1, "return_indices": True}
        actual = mlxpool.scatter_pool(mx.array(x), ids, 3, mode, **options)
        for pair in zip(actual, reference.scatter_pool(x, ids, 3, mode, **options), strict=True):
            assert_close(*pair)


def test_a_softmax_by_id_takes_huge_logits_and_groups_of_nothing(backend):
    x = mx.broadcast_to(mx.array([1e30, -mx.inf, 1e30, -mx.inf, -1e30])[:, None], (5, 4))
    assert mlxpool.scatter_softmax(x, [0, 1, 0, 0, 2], 4)[:, 0].tolist() == [0.5, 0, 0.5, 0, 1]


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_ids_can_be_mapped(mode):
    x, ids = mx.arange(12.0).reshape(6, 2), mx.array([[0, 1, 1, 5, 0, 2], [2, 2, -1, 0, 0, 0]])
    mapped = mx.vmap(lambda ids: mlxpool.scatter_pool(x, ids, 3, mode))(ids)
    assert_close(mapped, mx.stack([mlxpool.scatter_pool(x, each, 3, mode) for each in ids]))


@pytest.mark.parametrize("by_channel", [False, True])
def test_a_window_of_padding_gives_zero_and_a_partial_one_counts(backend, by_channel):
    x = mx.broadcast_to(mx.array([1.0, 3, mx.nan, mx.inf, 5, mx.nan, 8])[None, :, None], (1, 7, 4))
    logits = mx.array([[500.0, 500, -mx.inf, -mx.inf, -500, -mx.inf, 0]])
    logits = mx.broadcast_to(logits[..., None], x.shape) if by_channel else logits
    (y,), gradients = mx.vjp(
        lambda *given: mlxpool.softmax_pool(*given, 2), [x, logits], [mx.ones((1, 4, 4))]
    )
    assert y[0, :, 0].tolist() == [2, 0, 5, 8]
    assert gradients[0][0, :, 0].tolist() == [0.5, 0.5, 0, 0, 1, 0, 1]
    assert mx.isfinite(gradients[1]).all() and not gradients[1][:, 2:].any()


@pytest.mark.parametrize("logit", [mx.nan, mx.inf])
def test_a_logit_that_has_no_softmax_spoils_only_its_own_windows(backend, logit):
    logits = mx.zeros((1, 12, 4)).at[0, 5, 1].add(logit)
    y = mlxpool.softmax_pool(mx.ones((1, 12, 4)), logits, 5, 2)
    assert np.argwhere(np.isnan(y)).tolist() == [[0, 1, 1], [0, 2, 1]]


def test_the_plain_forms_memory_does_not_grow_with_the_overlap():
    with mx.stream(mx.cpu):
        mx.eval(x := mx.ones((1, 8192, 128)))
        _, used = peak(lambda: mlxpool.softmax_pool(x, x, 1000, 1))
    assert 0 < used < 10 * 3 * x.nbytes


def test_empty_arrays():
    nothing = mx.zeros((0,), mx.int32)
    assert mlxpool.scatter_pool(mx.zeros((0, 2)), nothing, 2).tolist() == [[0, 0]] * 2
    assert mlxpool.scatter_pool(mx.ones((2, 3)), [0, 1], 0).shape == (0, 3)
    assert mlxpool.scatter_softmax(mx.ones(2), [0, 1], 0).tolist() == [0, 0]
    assert mlxpool.scatter_softmax(mx.zeros((0, 2)), [], 2).shape == (0, 2)
    assert mlxpool.softmax_pool(mx.zeros((1, 0, 2)), mx.zeros((1, 0))).tolist() == [[0, 0]]
    assert mlxpool.softmax_pool(mx.zeros((1, 0, 2)), mx.zeros((1, 0)), 4).shape == (1, 0, 2)


X = mx.zeros((2, 5, 3))


@pytest.mark.parametrize(
    "call, message",
    [
        (
            lambda: mlxpool.scatter_pool(X, mx.zeros((2, 5), mx.int32), 3),
            "axis is that of the tokens",
        ),
        (lambda: mlxpool.scatter_pool(X, mx.zeros(2), 3), "ids must have an integer type"),
        (lambda: mlxpool.scatter_pool(X, [0.5, 1], 3), "ids must be an array of integers"),
        (lambda: mlxpool.scatter_pool(X, [0, 1], -1), "size must be from 0"),
        (lambda: mlxpool.scatter_pool(X, [0, 1], 3, "amax"), "mode must be one of"),
        (lambda: mlxpool.scatter_pool(X, [0, 1], 3, return_indices=True), "needs mode 'max'"),
        (lambda: mlxpool.scatter_softmax(X, [0, 1], 3, axis=3), "axis must be from"),
        (lambda: mlxpool.softmax_pool(X, mx.zeros((2, 3))), r"must be \(2, 5\).*shape of x"),
        (lambda: mlxpool.softmax_pool(X, X, stride=2), "give kernel_size"),
        (lambda: mlxpool.softmax_pool(X, X, 0), "kernel_size must be from 1"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_rows_that_start_inside_a_wide_load_are_summed_in_one_order(kernels):
    """The emulator compares the bits that Metal's rule of alignment gives with CUDA's."""
    x, logits = normal(np.random.default_rng(0), (2, 2, 3, 301))
    assert_matches_reference("softmax_pool", x, logits, axis=2)
