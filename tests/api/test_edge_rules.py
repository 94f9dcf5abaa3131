"""The rules for edge cases, with the right answers written out."""

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from mlxpool import reference
from mlxpool.core.dtypes import to_numpy

NAN, INF = float("nan"), float("inf")


def row(values, dtype=mx.float32):
    return mx.array(values, dtype).reshape(1, -1, 1)


def assert_row(actual, expected):
    np.testing.assert_allclose(to_numpy(actual).ravel(), expected, rtol=1e-6)


def gradient(function, values):
    return mx.grad(lambda x: function(x).sum())(row(values))


def test_padding_loses_to_the_lowest_value(backend):
    values, indices = mlxpool.max_pool1d(row([-128, -128], mx.int8), 2, 1, 1, return_indices=True)
    assert_row(values, [-128, -128, -128])
    assert_row(indices, [0, 0, 1])


def test_window_wholly_in_padding(backend):
    x = row([3, 5])
    values, indices = mlxpool.max_pool1d(x, 2, 2, 2, return_indices=True)
    assert_row(values, [-INF, 5, -INF])
    assert_row(indices, [-1, 1, -1])
    assert_row(mlxpool.max_pool1d(x, 2, 2, 2), [-INF, 5, -INF])
    assert_row(mlxpool.avg_pool1d(x, 2, 2, 2, count_include_pad=False), [0, 4, 0])
    assert_row(gradient(lambda x: mlxpool.max_pool1d(x, 2, 2, 2), [3, 5]), [0, 1])


def test_ceil_mode_drops_a_window_that_starts_in_the_padding(backend):
    assert_row(mlxpool.max_pool1d(row([4, 8, 2, 1, 6]), 2, 2, 1, ceil_mode=True), [4, 8, 6])


def test_divisor_counts_padding_but_never_overhang(backend):
    x = row([1, 2, 3, 4, 5, 6])
    assert_row(mlxpool.avg_pool1d(x, 3, 2, 1, True), [1, 3, 5, 3])
    assert_row(mlxpool.avg_pool1d(x, 3, 2, 1, True, False), [1.5, 3, 5, 6])
    assert_row(mlxpool.avg_pool1d(x, 3, 2, 1, True, divisor_override=-2), [-1.5, -4.5, -7.5, -3])


def test_same_padding_puts_the_extra_cell_at_the_end(backend):
    x = row([4, 3, 2])
    assert_row(mlxpool.max_pool1d(x, 2, 1, "same"), [4, 3, 2])
    assert_row(mlxpool.max_pool1d(x, 2, 1, "same_lower"), [4, 4, 3])


def test_nan_stays_in_its_windows_and_the_last_one_is_the_index(backend):
    x = row([NAN, NAN, 9, 1, INF, 2, 0, 0, 0])
    values, indices = mlxpool.max_pool1d(x, 3, return_indices=True)
    assert_row(values, [NAN, INF, 0])
    assert_row(indices, [1, 4, 6])
    assert_row(mlxpool.avg_pool1d(x, 3, 1), [NAN, NAN, INF, INF, INF, 2 / 3, 0])


def test_ties(backend):
    assert_row(gradient(lambda x: mlxpool.max_pool1d(x, 3), [2, 1, 2]), [1, 0, 0])
    assert_row(gradient(lambda x: mlxpool.max_pool1d(x, 3, ties="split"), [2, 1, 2]), [0.5, 0, 0.5])


def test_float16_sums_do_not_overflow_or_drop_small_terms(backend):
    assert_row(mlxpool.avg_pool1d(row([60000] * 4, mx.float16), 4), [60000])
    assert_row(mlxpool.global_avg_pool(row([0.25] * 5000, mx.float16)), [0.25])


def test_a_very_long_sum_does_not_drift():
    for stream in (None, mx.cpu):
        mean = mlxpool.global_avg_pool(mx.full((1, 2**24, 1), 0.1), stream=stream)
        assert mean.item() == pytest.approx(0.1, rel=1e-5)


def test_adaptive_windows_that_divide_evenly(backend):
    assert_row(mlxpool.adaptive_avg_pool1d(row([1, 3, 5, 9]), 2), [2, 7])
    assert_row(mlxpool.adaptive_max_pool1d(row([1, 3, 9, 5]), None, True)[1], [0, 1, 2, 3])
    assert_row(gradient(lambda x: mlxpool.adaptive_avg_pool1d(x, 2), [1, 3, 5, 9]), [0.5] * 4)


def test_lp(backend):
    assert_row(mlxpool.lp_pool1d(row([3, 4, 3]), 2, 2, ceil_mode=True), [5, 18**0.5])
    assert_row(mlxpool.lp_pool1d(row([-1, 2, -2, 1]), 3, 2), [7 ** (1 / 3), NAN])
    assert_row(mlxpool.lp_pool1d(row([-3, 2]), INF, 2), [3])
    assert_row(gradient(lambda x: mlxpool.lp_pool1d(x, 2, 2), [0, 0, 3, 4]), [0, 0, 0.6, 0.8])


def test_unpool_drops_indices_out_of_range(backend):
    indices = row([-1, 2, 8, 2**32 + 1], mx.int64)
    assert_row(mlxpool.max_unpool1d(row([1, 2, 3, 4]), indices, 2), [0, 0, 2, 0, 0, 0, 0, 0])


def test_the_batch_axis_may_be_left_out(backend):
    x = mx.arange(32.0).reshape(2, 4, 4)
    assert mlxpool.max_pool2d(x, 2, layout="NchW").tolist()[1] == [[21, 23], [29, 31]]
    assert mlxpool.max_pool2d(x, np.int64(2), layout="nhwc").shape == (1, 2, 4)


def test_empty_batch():
    x = mx.zeros((0, 8, 8, 3))
    values, indices = mlxpool.max_pool2d(x, 2, return_indices=True)
    assert values.shape == indices.shape == (0, 4, 4, 3)
    assert mlxpool.max_unpool2d(values, indices, 2).shape == x.shape
    assert mx.grad(lambda x: mlxpool.avg_pool2d(x, 2).sum())(x).shape == x.shape


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: mlxpool.max_pool2d(x, 5), ValueError, "layout='channels_first'"),
        (lambda x: mlxpool.max_pool2d(x, 50), ValueError, r"kernel_size \(50, 50\).*smaller"),
        (lambda x: mlxpool.max_pool2d(x, 2.0), TypeError, "kernel_size.*2.0"),
        (lambda x: mlxpool.max_pool2d(x, (2, True)), TypeError, "kernel_size.*True"),
        (lambda x: mlxpool.max_pool2d(x, 2, padding=-1), ValueError, "padding.*-1"),
        (lambda x: mlxpool.max_pool2d(x, 2**20, padding="same"), ValueError, "padding.*limit"),
        (lambda x: mlxpool.max_pool2d(np.array(x), 2), TypeError, "x must be an mx.array"),
        (lambda x: mlxpool.max_pool2d(x, 2, stream="gpu"), TypeError, "stream"),
        (lambda x: mlxpool.avg_pool2d(x.astype(mx.int32), 2), TypeError, "x must have a float"),
        (lambda x: mlxpool.max_pool1d(x, 2), ValueError, "x must have 3 axes"),
        (lambda x: mlxpool.global_avg_pool(x[0, 0]), ValueError, "x needs batch"),
    ],
)
def test_errors_name_the_argument_at_the_call(call, error, words):
    x = mx.zeros((1, 3, 8, 8))
    mlxpool.max_pool2d(x, 2), mlxpool.max_pool2d(x, (2, 1))  # equal keys must not be remembered
    with pytest.raises(error, match=words):
        call(x)


@pytest.mark.parametrize("library", [mlxpool, reference], ids=["mlxpool", "reference"])
@pytest.mark.parametrize(
    ("size", "stride"),
    [
        (2, []),
        (2, ()),
        ([2], [2]),
        (np.int64(2), np.array(2)),
        (np.array([2, 2]), None),
        ((np.int32(2), mx.array(2)), range(2, 3)),
    ],
)
def test_every_spelling_of_a_size(library, size, stride):
    x = (mx.array if library is mlxpool else np.array)(np.arange(16.0).reshape(1, 4, 4, 1))
    assert np.array(library.avg_pool2d(x, size, stride)).ravel().tolist() == [2.5, 4.5, 10.5, 12.5]
    assert np.array(library.max_pool2d(x, size, stride)).ravel().tolist() == [5, 7, 13, 15]
    assert library.adaptive_avg_pool2d(x, size).shape == (1, 2, 2, 1)
