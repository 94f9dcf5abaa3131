"""The plain forms' peak memory, and the slabs that bound it."""

import math

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from benchmarks.plain import CASES, peak, peak_ratios, random_boxes
from mlxpool.core import host, slabs
from mlxpool.runtime import backends
from mlxpool.tools.cases.values import LAYOUTS
from tests.comparing import assert_close, assert_matches_reference
from tests.ops.test_plain_boxes import POOLS
from tests.records import PUBLIC, assert_right, drawn, each_record

# The others would spend minutes in MLX's compiler. benchmarks.plain measures them.
QUICK = [name for name in CASES if "compiled" not in name]


@pytest.fixture(autouse=True)
def on_the_cpu():
    with mx.stream(mx.cpu):
        yield


@pytest.mark.parametrize("name", QUICK)
def test_a_pool_and_its_gradient_peak_below_ten_times_the_input_and_the_output(name):
    assert 0 < max(peak_ratios(CASES[name], 1, "channels_last", mx.float32)) < 10


@pytest.mark.parametrize("name", ["max 13x13/1, ties split", "fractional 16", "masked max"])
def test_so_do_pools_that_widen_their_input(name):
    assert 0 < max(peak_ratios(CASES[name], 1, "channels_first", mx.float16)) < 10


@pytest.mark.parametrize("pool", POOLS)
def test_so_do_boxes_that_the_host_cannot_read(pool):
    mx.eval(x := mx.ones((1, 64, 64, 48)))
    boxes = mx.array(random_boxes(4, x.shape, (8, 24)))
    with backends.setting(host.may_read, False):
        y, forward = peak(lambda: pool(x, boxes, 7))
        _, backward = peak(lambda: mx.vjp(lambda x: pool(x, boxes, 7), [x], [y]))
    assert max(forward, backward) < 10 * (x.nbytes + y.nbytes)


@pytest.fixture
def cut(monkeypatch):
    """Even tiny problems go in slabs. Gives the numbers of slabs."""
    counts, in_slabs = [], slabs.in_slabs

    def noted(problem, on, arrays, count, compute):
        counts.append(count > 1 and min(count, problem.windows.separable))
        return in_slabs(problem, on, arrays, count, compute)

    for name, value in {"SMALL": 1, "_SLABS": 3, "_MOST_SCRATCH": 0, "in_slabs": noted}.items():
        monkeypatch.setattr(slabs, name, value)
    return counts


CUT_OTHERWISE = "roi", "grid", "attention", "interpolate"


@each_record([name for name in PUBLIC if not any(x in name for x in CUT_OTHERWISE)])
def test_slabs_match_the_reference(cut, record):
    for seed in range(8):
        assert_right(drawn(record, seed, dtype_name="float32"))
    assert max(cut) == 3


@pytest.mark.parametrize("shape", [(9, 6, 7, 2), (2, 6, 7, 5), (6, 7, 5)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_slabs_of_window_pools_match_the_reference(cut, shape, layout):
    x = np.random.default_rng(0).integers(1, 9, shape).astype(np.float32)
    assert_matches_reference("max_pool2d", x, 3, 2, 1, return_indices=True, layout=layout)
    assert_matches_reference("max_pool2d", x, 2, 1, ties="split", layout=layout)
    assert_matches_reference("lp_pool2d", x, 3, 2, 1, layout=layout)
    assert_matches_reference("adaptive_avg_pool2d", x, (4, 2), layout=layout)
    assert max(cut) == 3


@pytest.mark.parametrize("shape", [(9, 5, 2), (2, 5, 4)])
def test_an_operand_that_slabs_share_gets_the_sum_of_their_gradients(request, shape):
    x = mx.sin(mx.arange(math.prod(shape))).reshape(shape)

    def loss(weights, power, powers):
        pools = [mlxpool.stats_pool(x, weights=weights), mlxpool.masked_pool(x, weights)]
        return sum(y.sum() for y in [*pools, *(mlxpool.gem_pool(x, p) for p in (power, powers))])

    given = mx.abs(x[..., 0]), mx.array([2.0]), mx.arange(1.0, shape[2] + 1)
    wanted = mx.grad(loss, (0, 1, 2))(*given)
    counts = request.getfixturevalue("cut")
    for actual, expected in zip(mx.grad(loss, (0, 1, 2))(*given), wanted, strict=True):
        assert_close(actual, expected)
    assert max(counts) == 3
