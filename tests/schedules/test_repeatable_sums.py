"""Sums by destination: the sort, crowded bins and fixed point.

The emulator runs every launch in two orders of its threads, and fails unless their bits agree.
"""

from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from mlxpool import reference
from mlxpool.runtime import internals
from mlxpool.schedules import tables
from mlxpool.schedules.planner import variants
from mlxpool.schedules.points.gradient import FixedPoint, SortedBins
from mlxpool.tools.check.trials import Trial
from mlxpool.tools.jobs import Application
from tests import emulator
from tests.comparing import assert_close, assert_matches_reference, normal
from tests.conftest import GPU
from tests.records import each_record
from tests.spy import launches

sample = partial(mlxpool.grid_sample, layout="channels_first")
WAYS = pytest.mark.parametrize(
    "way",
    [FixedPoint(64, 3, 2), SortedBins(64, 1, 3, 8, passes=2, blocks=2)],
    ids=lambda way: way.name,
)


def map_gradient(kernels, way, shape, grid, cotangent):
    """With the reference's."""
    x = np.zeros(shape, np.float32)
    with launches(kernels, {"mapgradient": way}) as ran:
        runs = [
            mx.vjp(lambda x: sample(x, mx.array(grid)), [mx.array(x)], [mx.array(cotangent)])[1][0]
            for _ in range(20 if GPU else 1)
        ]
        assert len({np.array(each).tobytes() for each in runs}) == 1
    assert ran["mapgradient"] == way
    return np.array(runs[0]), reference.vjp(
        reference.grid_sample, x, cotangent, grid, layout="channels_first"
    )


def places(rng, *shape):
    return (rng.integers(-70, 71, (*shape, 2)) / 64).astype(np.float32)


@WAYS
def test_crowded_cells_among_others_in_several_tiles(kernels, way):
    rng = np.random.default_rng(0)
    grid = places(rng, 2, 30, 20)
    grid[0, 3:19], grid[0, 22:, :10], grid[1] = 0.25, (-1, 1), grid[1] / 128
    assert_close(*map_gradient(kernels, way, (2, 3, 21, 29), grid, normal(rng, (2, 3, 30, 20))))


@WAYS
def test_a_small_gradient_keeps_its_digits_beside_huge_and_spoilt_ones(kernels, way):
    rng = np.random.default_rng(0)
    grid, scales = places(rng, 1, 6, 8), 10.0 ** rng.integers(-30, 36, (1, 3, 6, 8))
    cotangent = (rng.uniform(1, 2, scales.shape) * scales).astype(np.float32)
    cotangent[0, 0, 0, :5], cotangent[0, 1] = (
        [np.nan, np.inf, -np.inf, np.inf, -np.inf],
        -cotangent[0, 1],
    )
    grid[0, 0, :5] = [(0.25, 0.25), (0.5, 0.5), (0.5, 0.5), (-0.5, 0.25), (-0.25, -0.75)]
    actual, expected = map_gradient(kernels, way, (1, 3, 13, 14), grid, cotangent)
    assert np.isnan(expected).any() and np.isposinf(expected).any() and np.isneginf(expected).any()
    np.testing.assert_allclose(actual, expected, 1e-4)


@WAYS
@pytest.mark.emulated
def test_a_gpu_without_simd_groups(emulated_metal, way):
    rng = np.random.default_rng(0)
    with emulator.emulating(emulator.Device(has_simd=False)):
        given = (1, 3, 9, 8), places(rng, 1, 20, 20), normal(rng, (1, 3, 20, 20))
        assert_close(*map_gradient(emulated_metal, way, *given))


@each_record(
    ["grid_sample", "deformable_attention", "scatter_pool", "scatter_softmax", "softmax_pool"]
)
def test_twenty_runs_of_every_gradient_give_the_same_bits(backend, record):
    """The examples' own values are exact in any order, so the cotangent is not."""
    runs = 20 if GPU or backend == "mlx" else 2
    with mx.stream(mx.cpu if backend == "mlx" else mx.default_device()):
        for case in record.examples:
            call = Trial(record, case, "float32", True).applied()
            cotangent = mx.array(normal(np.random.default_rng(0), call.results()[0].shape))
            gradients = (call.trained(cotangent)[1] for _ in range(runs))
            assert len({b"".join(np.array(x).tobytes() for x in run) for run in gradients}) == 1


def test_the_sort_is_stable_through_passes_and_blocks(kernels):
    """Equal values show it, since the first of them wins."""
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, (2, 1100, 3)).astype(np.float32)
    ids = (rng.zipf(1.3, (2, 1100)) * 77 % 703 - 1).astype(np.int32)
    options = {"axis": 1, "return_indices": True}
    pool = Application(
        partial(mlxpool.scatter_pool, size=700, mode="max", **options), [mx.array(x), mx.array(ids)]
    )
    (job,) = pool.jobs(kernels.table)
    choice = replace(variants(job, kernels.table)[0], passes=3, blocks=3, parts=5)
    with launches(kernels, {job: choice}) as ran:
        assert_matches_reference("scatter_pool", x, ids, 700, "max", **options)
    assert choice in ran.values()


def test_a_few_long_windows_are_cut_into_blocks(kernels):
    rng = np.random.default_rng(0)
    x, logits = normal(rng, (2, 230, 4)), normal(rng, (2, 230, 4))
    pool = Application(
        partial(mlxpool.softmax_pool, kernel_size=90, stride=100), [mx.array(x), mx.array(logits)]
    )
    (job,) = pool.jobs(kernels.table)
    choice = replace(variants(job, kernels.table)[0], parts=9)
    with launches(kernels, {job: choice}) as ran:
        assert_close(pool.results()[0], reference.softmax_pool(x, logits, 90, 100))
    assert choice in ran.values()


def _grid(channels, layout, n, height, width):
    shape = (
        (n, height, width, channels) if layout == "channels_last" else (n, channels, height, width)
    )
    return partial(mlxpool.grid_sample, layout=layout), [shape, (n, width, height, 2)]


def _attention(n, height, width):
    maps, each = ((height, width), (height // 2 + 1, width)), (n, height, 8, 2, 4)
    shapes = [(n, sum(h * w for h, w in maps), 8, 32), (*each, 2), each]
    return lambda value, *points: mlxpool.deformable_attention(value, maps, *points), shapes


def _groups(n, height, width):
    ids = mx.zeros((n, height * width), mx.int32)
    return lambda x: mlxpool.scatter_pool(x, ids, width * n, axis=1), [(*ids.shape, 64)]


@pytest.mark.parametrize("table", [tables.APPLE, tables.NVIDIA], ids=["apple", "nvidia"])
@pytest.mark.parametrize(
    "make",
    [partial(_grid, 3, "channels_last"), partial(_grid, 21, "channels_first"), _attention, _groups],
    ids=["images", "features", "attention", "groups"],
)
def test_new_sizes_share_a_dozen_kernels_in_training(monkeypatch, table, make):
    monkeypatch.setattr(internals, "differentiating", lambda: True)
    rng, kernels = np.random.default_rng(0), set()
    for _ in range(25):
        function, shapes = make(
            int(rng.choice([1, 2, 9])), *(2 ** rng.uniform(0, 9, 2)).astype(int).tolist()
        )
        call = Application(
            function, [mx.zeros(shape) for shape in shapes], tuple(range(len(shapes)))
        )
        for job in call.jobs(table, training=True):
            kernels |= {launch.kernel for launch in variants(job, table)[0].plan(job).launches}
    assert len(kernels) <= 12
