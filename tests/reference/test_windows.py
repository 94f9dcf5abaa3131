"""The reference against PyTorch, and against literal answers where PyTorch has no such case."""

import ast
import math
from pathlib import Path

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import torch
import torch.nn.functional as torch_functional
from numpy.testing import assert_allclose, assert_array_equal

from mlxpool import reference

NAN, INF = math.nan, math.inf
CASES = 60
RANKS = pytest.mark.parametrize("rank", [1, 2, 3])


def draw_sizes(rng, rank, low, high):
    return tuple(int(size) for size in rng.integers(low, np.asarray(high) + 1, rank))


def draw_input(rng, sizes, specials=()):
    """Return channels-first data with many ties, batched three times in four."""
    leading = draw_sizes(rng, 1 if rng.random() < 0.25 else 2, 1, 3)
    x = rng.integers(-4, 5, leading + tuple(sizes)) / 2
    for special in specials:
        if rng.random() < 0.4:
            x[rng.random(x.shape) < 0.2] = special
    return x


def draw_window(rng, rank):
    """Return input sizes and a window that PyTorch accepts for them."""
    kernel = draw_sizes(rng, rank, 1, 4)
    sizes = tuple(np.add(kernel, draw_sizes(rng, rank, 0, 5)))
    window = {
        "kernel_size": kernel,
        "stride": None if rng.random() < 0.2 else draw_sizes(rng, rank, 1, 4),
        "ceil_mode": bool(rng.integers(2)),
    }
    return sizes, window


def draw_padding(rng, kernel):
    return draw_sizes(rng, len(kernel), 0, [size // 2 for size in kernel])


def assert_matches_torch(rng, stem, rank, x, *index_arrays, **arguments):
    """Compare values, indices and gradients in both layouts."""
    name = f"{stem}{rank}d"
    source = torch.tensor(x, requires_grad=True)
    results = getattr(torch_functional, name)(source, *map(torch.tensor, index_arrays), **arguments)
    values, indices = results if isinstance(results, tuple) else (results, None)
    cotangent = rng.standard_normal(tuple(values.shape))
    values.backward(torch.tensor(cotangent))

    function = getattr(reference, name)
    for layout, channel_axis in (("channels_first", -rank - 1), ("channels_last", -1)):

        def arrange(array, channel_axis=channel_axis):
            return np.moveaxis(np.asarray(array), -rank - 1, channel_axis)

        close = {"rtol": 1e-10, "atol": 1e-12, "err_msg": f"{name} {x.shape} {layout} {arguments}"}
        extra = [arrange(array) for array in index_arrays]
        actual = function(arrange(x), *extra, **arguments, layout=layout)
        if indices is not None:
            actual, actual_indices = actual
            assert actual_indices.dtype == np.int32
            assert_array_equal(actual_indices, arrange(indices), close["err_msg"])
        assert actual.dtype == np.float64
        assert_allclose(actual, arrange(values.detach()), **close)
        gradient = reference.vjp(
            function, arrange(x), arrange(cotangent), *extra, **arguments, layout=layout
        )
        assert_allclose(gradient, arrange(source.grad), **close)


@RANKS
def test_max_pool_matches_torch(rank):
    rng = np.random.default_rng(rank)
    for _ in range(CASES):
        sizes, window = draw_window(rng, rank)
        dilation = draw_sizes(rng, rank, 1, 3)
        x = draw_input(rng, np.multiply(sizes, dilation), specials=(NAN, -INF, INF))
        padding = draw_padding(rng, window["kernel_size"])
        assert_matches_torch(
            rng,
            "max_pool",
            rank,
            x,
            **window,
            padding=padding,
            dilation=dilation,
            return_indices=True,
        )


@RANKS
def test_avg_pool_matches_torch(rank):
    rng = np.random.default_rng(10 + rank)
    for _ in range(CASES):
        sizes, window = draw_window(rng, rank)
        window["padding"] = draw_padding(rng, window["kernel_size"])
        window["count_include_pad"] = bool(rng.integers(2))
        if rank > 1 and rng.random() < 0.3:
            window["divisor_override"] = int(rng.integers(1, 9))
        assert_matches_torch(rng, "avg_pool", rank, draw_input(rng, sizes, (NAN, INF)), **window)


@RANKS
@pytest.mark.parametrize("norm_type", [0.5, 1, 2, 3, 4.5, INF])
def test_lp_pool_matches_torch(rank, norm_type):
    if norm_type == INF and torch.__version__ < "2.13":
        pytest.skip("this PyTorch has no infinity norm")
    rng = np.random.default_rng(20 + rank)
    for _ in range(CASES // 5):
        sizes, window = draw_window(rng, rank)
        if rank == 1:
            (window["kernel_size"],) = window["kernel_size"]
        x = draw_input(rng, sizes, (NAN,) if norm_type == INF else ())
        if norm_type not in (1, 2, INF):
            x = np.abs(x) + 0.25
        assert_matches_torch(rng, "lp_pool", rank, x, norm_type=norm_type, **window)


@RANKS
def test_adaptive_pools_match_torch(rank):
    rng = np.random.default_rng(30 + rank)
    for _ in range(CASES // 2):
        x = draw_input(rng, draw_sizes(rng, rank, 1, 9), (NAN, -INF))
        output_size = draw_sizes(rng, rank, 1, 11)
        if rank > 1:
            output_size = tuple(None if rng.random() < 0.2 else size for size in output_size)
        assert_matches_torch(rng, "adaptive_avg_pool", rank, x, output_size=output_size)
        assert_matches_torch(
            rng, "adaptive_max_pool", rank, x, output_size=output_size, return_indices=True
        )


@RANKS
def test_max_unpool_matches_torch(rank):
    rng = np.random.default_rng(40 + rank)
    for _ in range(CASES // 2):
        sizes, window = draw_window(rng, rank)
        del window["ceil_mode"]
        window["padding"] = draw_padding(rng, window["kernel_size"])
        pool = getattr(torch_functional, f"max_pool{rank}d")
        values, indices = pool(torch.tensor(draw_input(rng, sizes)), **window, return_indices=True)
        output_size = tuple(int(size) for size in sizes)
        assert_matches_torch(
            rng,
            "max_unpool",
            rank,
            values.numpy(),
            indices.numpy(),
            **window,
            output_size=output_size,
        )


@pytest.mark.parametrize("kind", ["avg", "max"])
@pytest.mark.parametrize("layout, axes", [("NHWC", (1, 2)), ("nchw", (2, 3))])
@pytest.mark.parametrize("keepdims", [True, False])
def test_global_pools_match_torch_reductions(kind, layout, axes, keepdims):
    rng = np.random.default_rng(50)
    x = rng.standard_normal((2, 3, 4, 5))
    source = torch.tensor(x, requires_grad=True)
    expected = (torch.mean if kind == "avg" else torch.amax)(source, axes, keepdim=keepdims)
    cotangent = rng.standard_normal(tuple(expected.shape))
    expected.backward(torch.tensor(cotangent))

    function = getattr(reference, f"global_{kind}_pool")
    options = {"keepdims": keepdims, "layout": layout}
    assert function(x, **options).shape == tuple(expected.shape)
    assert_allclose(function(x, **options), expected.detach())
    assert_allclose(reference.vjp(function, x, cotangent, **options), source.grad)


def test_an_input_of_many_blocks_matches_torch():
    rng = np.random.default_rng(60)
    x = rng.standard_normal((1, 3, 200, 320))
    assert_matches_torch(rng, "max_pool", 2, x, kernel_size=3, stride=1, return_indices=True)
    assert_matches_torch(
        rng, "avg_pool", 2, x, kernel_size=3, stride=1, padding=1, count_include_pad=False
    )


def test_split_ties_match_mlx_nn_even_beside_nan():
    rng = np.random.default_rng(70)
    x = rng.integers(0, 3, (2, 9, 8, 3)).astype(np.float32)
    x[rng.random(x.shape) < 0.02] = NAN
    cotangent = rng.standard_normal((2, 5, 4, 3)).astype(np.float32)
    _, (expected,) = mx.vjp(mlx.nn.MaxPool2d(3, 2, 1), [mx.array(x)], [mx.array(cotangent)])
    actual = reference.vjp(reference.max_pool2d, x, cotangent, 3, 2, 1, ties="split")
    assert np.isnan(actual).sum() > np.isnan(x).sum() > 0
    assert_allclose(actual, np.array(expected), atol=1e-6)


def line(*values, dtype=np.float64):
    """Return an unbatched 1-D input of one channel."""
    return np.array(values, dtype)[:, None]


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ({"kernel_size": 2, "padding": ((1, 2),)}, [1, 3, 5, -INF]),
        ({"kernel_size": 2, "padding": "valid"}, [2, 4]),
        ({"kernel_size": 2, "padding": "same"}, [2, 4, 5]),
        ({"kernel_size": 2, "padding": "same_lower"}, [1, 3, 5]),
        ({"kernel_size": 2, "stride": 1, "padding": "same", "dilation": 3}, [3, 4, 5, 3, 4]),
        ({"kernel_size": 1, "stride": 3, "padding": "same"}, [1, 4]),
        ({"kernel_size": 1, "stride": 3, "padding": "same", "ceil_mode": True}, [1, 4]),
        ({"kernel_size": 2, "padding": 1, "ceil_mode": True}, [1, 3, 5]),
        ({"kernel_size": 6, "stride": 2, "ceil_mode": True}, [5]),
    ],
)
def test_window_placement(arguments, expected):
    assert_array_equal(reference.max_pool1d(line(1, 2, 3, 4, 5), **arguments), line(*expected))


def test_a_window_wholly_in_padding():
    x = line(3, 5)
    values, indices = reference.max_pool1d(x, 2, padding=2, return_indices=True)
    assert_array_equal(values, line(-INF, 5, -INF))
    assert_array_equal(indices, line(-1, 1, -1))
    assert_array_equal(reference.max_pool1d(x.astype(np.int8), 2, padding=2), line(-128, 5, -128))
    for ties in ("first", "split"):
        gradient = reference.vjp(reference.max_pool1d, x, line(1, 2, 4), 2, padding=2, ties=ties)
        assert_array_equal(gradient, line(0, 2))
    for counted in (True, False):
        averages = reference.avg_pool1d(x, 2, padding=2, count_include_pad=counted)
        assert_array_equal(averages, line(0, 4, 0))


def test_padding_never_wins_or_shares():
    x = line(-128, -128, dtype=np.int8)
    assert_array_equal(reference.max_pool1d(x, 2, padding=1, return_indices=True)[1], line(0, 1))
    gradient = reference.vjp(reference.max_pool1d, line(-INF, -INF), line(1), 4, 4, 1, ties="split")
    assert_array_equal(gradient, line(0.5, 0.5))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.uint64])
def test_integer_maxima_are_exact(dtype):
    top = np.iinfo(dtype).max
    x = line(top - 2, top - 1, top, dtype=dtype)
    values, indices = reference.max_pool1d(x, 2, padding="same", return_indices=True)
    assert values.dtype == dtype
    assert values.tolist() == [[top - 1], [top]]
    assert indices.tolist() == [[1], [2]]


def test_a_dilated_average_counts_taps():
    x = line(2, 4, 6, 8)
    window = {"kernel_size": 3, "stride": 2, "padding": 1, "dilation": 2, "ceil_mode": True}
    # The taps are (-1, 1, 3) and (1, 3, 5): -1 is padding and 5 is overhang.
    assert_array_equal(reference.avg_pool1d(x, **window), line(4, 6))
    assert_array_equal(reference.avg_pool1d(x, **window, count_include_pad=False), line(6, 6))
    assert_array_equal(reference.avg_pool1d(x, **window, divisor_override=4), line(3, 3))


@pytest.mark.parametrize("norm_type", [0.5, 1, 2, 3, INF])
def test_a_zero_lp_window_has_zero_gradient(norm_type):
    assert_array_equal(reference.vjp(reference.lp_pool1d, line(0, 0), line(1), norm_type, 2), 0)


def test_lp_takes_no_absolute_value():
    assert_array_equal(reference.lp_pool1d(line(-1, -2), 1, 2), line(-3))
    assert_array_equal(reference.lp_pool1d(line(-1, -2), 3, 2), line(NAN))


def test_unpool_keeps_the_last_repeat_and_drops_what_is_out_of_range():
    x, indices = line(1, 2, 3, 4, 5), line(2, 0, 2, -1, 3, dtype=np.int32)
    assert_array_equal(reference.max_unpool1d(x, indices, 2, output_size=(3,)), line(2, 0, 3))
    gradient = reference.vjp(reference.max_unpool1d, x, line(7, 8, 9), indices, 2, output_size=(3,))
    assert_array_equal(gradient, line(9, 7, 9, 0, 0))


def test_unpool_output_sizes():
    x, indices = np.ones((1, 2, 3, 4)), np.zeros((1, 2, 3, 4), np.int32)
    assert reference.max_unpool2d(x, indices, 3, 2, (1, (0, 1))).shape == (1, 3, 6, 4)
    assert reference.max_unpool2d(x, indices, 3, 2, "same").shape == (1, 4, 6, 4)
    assert reference.max_unpool2d(x, indices, 2, output_size=(1, 9, 8, 4)).shape == (1, 9, 8, 4)
    unpooled = reference.max_unpool2d(x, indices, 2, output_size=(1, 2, 9, 8), layout="NCHW")
    assert unpooled.shape == (1, 2, 9, 8)


def test_an_empty_batch_keeps_the_pooled_shape():
    x = np.zeros((0, 6, 4, 3))
    values, indices = reference.max_pool2d(x, 2, return_indices=True)
    assert values.shape == indices.shape == reference.avg_pool2d(x, 2).shape == (0, 3, 2, 3)
    assert reference.max_unpool2d(values, indices, 2).shape == x.shape
    assert reference.vjp(reference.max_pool2d, x, values, 2).shape == x.shape


@pytest.mark.parametrize(
    "call, error, name",
    [
        (lambda x: reference.max_pool1d(x, 3), ValueError, "kernel_size"),
        (lambda x: reference.max_pool1d(x, 2, 0), ValueError, "stride"),
        (lambda x: reference.max_pool1d(x, 2, padding=-1), ValueError, "padding"),
        (lambda x: reference.max_pool1d(x, 2, ties="last"), ValueError, "ties"),
        (lambda x: reference.max_pool1d(x, 2, layout="HWCN"), ValueError, "layout"),
        (lambda x: reference.avg_pool1d(x.astype(np.int32), 2), TypeError, "int32"),
        (lambda x: reference.lp_pool1d(x, 0, 2), ValueError, "norm_type"),
        (lambda x: reference.global_max_pool(x), ValueError, "batch"),
        (lambda x: reference.vjp(reference.max_pool1d, x, x, 2), ValueError, "cotangent"),
        (lambda x: reference.vjp(np.max, x, x), ValueError, "function"),
    ],
)
def test_refusals(call, error, name):
    with pytest.raises(error, match=name):
        call(line(1, 2))


def test_the_reference_imports_nothing_else_from_mlxpool_or_mlx():
    for path in Path(reference.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level <= 1 and not (node.module or "").startswith("mlx"), path
            elif isinstance(node, ast.Import):
                assert not any(alias.name.startswith("mlx") for alias in node.names), path
