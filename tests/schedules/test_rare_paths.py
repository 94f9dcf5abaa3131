"""The paths through the kernels that small random calls do not take."""

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from mlxpool.schedules.runs import ReduceRuns
from mlxpool.tools.cases.regions import odd_boxes
from tests.comparing import assert_close, assert_matches_reference, normal, value_and_gradient
from tests.spy import launches
from tests.views import misaligned


@pytest.mark.parametrize("channels", [1, 12])
def test_skewed_segments_are_shared_among_teams_and_launches(kernels, channels):
    rng = np.random.default_rng(0)
    offsets = np.cumsum([2, 0, 1, 3, 900, 0, 2, 290, 1, 1, 7, 40, 0])
    x = np.round(normal(rng, (offsets[-1] + 3, channels)) * 4)
    choice = ReduceRuns(32, width=4, batch=2, team=1, parts=4)
    with launches(kernels, {"run": choice}) as ran:
        assert_matches_reference("segment_pool", x, offsets, "max", return_indices=True)
    assert ran["run"] == choice


def test_a_few_long_sequences_are_cut_into_parts(kernels):
    x, lengths = normal(np.random.default_rng(0), (2, 900, 128)), np.array([850, 7])
    with launches(kernels) as ran:
        assert_matches_reference("stats_pool", x, lengths, padding_side="left")
    assert ran["run"].parts > 1


def test_a_fractional_pool_of_tall_windows_walks_down_its_rows(kernels):
    rng = np.random.default_rng(0)
    x, samples = normal(rng, (2, 23, 9, 3)), rng.random((2, 3, 2), np.float32)
    with launches(kernels) as ran:
        assert_matches_reference("fractional_max_pool2d", x, 3, (14, 5), _random_samples=samples)
    assert all(choice.batch > 1 for choice in ran.values())


def test_offsets_that_fall_never_lead_outside_the_array(kernels):
    x, offsets = mx.ones((50, 4)), mx.array([40, 3, 99, -7, 20, 20, 2])
    with launches(kernels) as ran:
        y, gradient = value_and_gradient(
            lambda x: mlxpool.segment_pool(x, offsets), x, mx.ones((6, 4))
        )
        assert y[:, 0].tolist() == [0, 1, 0, 1, 0, 0] and mx.isfinite(gradient).all()
    assert ran.keys() == {"run", "rungradient"}


def test_few_boxes_are_read_in_place_and_many_through_a_transposition(kernels):
    rng = np.random.default_rng(0)
    x = normal(rng, (1, 3, 9, 70))
    for count, tasks in ((2, {"region"}), (70, {"region", "transpose"})):
        boxes, options = odd_boxes(rng, count, 1, 20), {"layout": "channels_first"}
        with launches(kernels) as ran:
            y = mlxpool.roi_align(mx.array(x), mx.array(boxes), 2, **options)
        assert_close(y, mlxpool.reference.roi_align(x, boxes, 2, **options))
        assert ran.keys() == tasks


@pytest.mark.parametrize(
    "pool",
    [
        mlxpool.stats_pool,
        lambda x: mlxpool.stats_pool(x, axis=3),
        mlxpool.blur_pool2d,
        lambda x: mlxpool.roi_align(x, mx.array([[1, 0.5, 1, 4, 4]]), 2),
    ],
)
def test_an_array_may_start_between_vector_boundaries(kernels, pool):
    x = mx.array(normal(np.random.default_rng(0), (2, 5, 6, 12)))
    with launches(kernels) as ran:
        cotangent = mx.sin(pool(x))
        expected = value_and_gradient(pool, x, cotangent)
        actual = value_and_gradient(pool, misaligned(x), misaligned(cotangent))
    for ours, wanted in zip(actual, expected, strict=True):
        assert_close(ours, wanted)
    assert len(ran) == (1 if pool is mlxpool.blur_pool2d else 2)
