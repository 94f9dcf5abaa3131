"""Box pools in plain MLX, where the host can read the boxes and where it cannot."""

import io
import math
from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from mlxpool import reference
from mlxpool.api import regions
from mlxpool.core import host, slabs
from mlxpool.core.streams import Placed
from mlxpool.ops.regions import bins
from mlxpool.ops.regions.roi_align import AlignedMax
from mlxpool.runtime import backends
from mlxpool.tools.cases.regions import odd_boxes
from mlxpool.tools.cases.values import Values
from tests.comparing import assert_close, normal
from tests.records import assert_right, drawn, each_record

INF, NAN = math.inf, math.nan
POOLS = [mlxpool.roi_align, partial(mlxpool.roi_align, mode="max"), mlxpool.roi_pool]


@pytest.fixture(autouse=True)
def on_the_cpu():
    with mx.stream(mx.cpu):
        yield


@pytest.fixture(params=[True, False], ids=["read", "unread"])
def either_way(request):
    with backends.setting(host.may_read, request.param):
        yield


def is_pending(x):
    mx.export_to_dot(dot := io.StringIO(), x)
    return "->" in dot.getvalue()


@pytest.mark.parametrize(
    "size, aligned, wanted",  # from torchvision
    [
        (2, False, [INF, 13.333333, 27.5, -INF]),
        (1, False, [NAN]),
        (3, True, [NAN, 5.5, 7.5, 15.5, NAN, NAN, 27.5, NAN, -INF]),
    ],
)
def test_an_infinite_cell_gives_what_it_gives_in_torchvision(either_way, size, aligned, wanted):
    x = mx.arange(36.0).reshape(1, 6, 6, 1)
    x[0, 1, 1], x[0, 4, 4] = INF, -INF
    y = mlxpool.roi_align(x, mx.array([[0, 0, 0, 6, 6]]), size, aligned=aligned)
    assert_close(y.flatten(), wanted)


def spoilt(noise):
    """A few cells are not finite."""
    places = np.random.default_rng(0).choice(noise.size, 12)
    flat = noise.flatten()
    flat[mx.array(places)] = mx.array([INF, -INF, NAN, NAN] * 3)
    return flat.reshape(noise.shape)


@each_record(["roi_align", "roi_pool"])
def test_random_boxes_in_small_pieces_match_the_reference(either_way, record, monkeypatch):
    monkeypatch.setattr(slabs, "SMALL", 1)
    for seed in range(10):
        trial = drawn(record, seed, dtype_name="float32")
        x, *rest = trial.case.arguments
        case = replace(trial.case, arguments=[Values(x.shape, spoilt), *rest])
        assert_right(trial._replace(case=case) if seed % 2 else trial)


def test_the_corners_that_onnx_takes_a_maximum_of(either_way):
    rng = np.random.default_rng(0)
    x, boxes = normal(rng, (2, 9, 7, 3)), odd_boxes(rng, 9, 2, 9)
    op = AlignedMax(0, True, corners=True)
    y = regions.pool_boxes(op, mx.array(x), mx.array(boxes), 2, 1, "NHWC")
    assert_close(y, reference.roi_align(x, boxes, 2, 1, 0, True, mode="max_corner"))


@pytest.mark.parametrize("pool", POOLS)
def test_a_traced_function_serves_other_boxes_than_it_was_traced_with(pool, tmp_path):
    x, path = mx.array(normal(np.random.default_rng(0), (2, 9, 9, 2))), str(tmp_path / "f.mlxfn")
    small, large = mx.array([[0, 1, 1, 2.0, 2]]), mx.array([[1, -3, 0, 8.0, 30]])
    with mlxpool.exportable():
        mx.export_function(path, lambda x, boxes: pool(x, boxes, 2), x, small)
    assert_close(mx.import_function(path)(x, large)[0], pool(x, large, 2))


@pytest.mark.parametrize("transform", [mx.compile, mx.vmap])
def test_the_host_reads_what_a_trace_captures_but_not_what_it_varies(transform):
    on, captured, seen = Placed(mx.cpu), mx.array([2]) + 1, []

    def function(x):
        seen.extend(host.read(on, each) for each in (x + captured, captured))
        return x

    transform(function)(mx.ones((1, 1)))
    assert seen[0] is None and seen[1].tolist() == [3]


@pytest.mark.parametrize("pool", POOLS)
def test_small_boxes_read_few_cells_of_a_large_map(pool, monkeypatch):
    sizes, addressed = [], bins._addressed

    def counted(on, table, cells):
        sizes.append(cells.size)
        return addressed(on, table, cells)

    monkeypatch.setattr(bins, "_addressed", counted)
    x, boxes = mx.zeros((1, 999, 999, 1)), mx.array([[0, 5, 5, 12, 12], [0, 900, 90, 903, 93]])
    mx.grad(lambda x: pool(x, boxes, 2).sum())(x)
    assert 80 <= sum(sizes) <= 1000


def test_only_a_program_on_the_cpu_evaluates_boxes_and_only_for_their_sizes():
    x, boxes = mx.zeros((1, 9, 9, 1)), mx.array([[0, 1, 1, 2.0, 2]]) * 2
    mlxpool.explain(mlxpool.roi_pool, x, boxes, 2)
    mlxpool.roi_align(x, boxes, 2, sampling_ratio=2)
    on_gpu = Placed(mx.cpu)
    on_gpu.is_cpu = False
    assert host.read(on_gpu, boxes) is None and is_pending(boxes)
    assert is_pending(mlxpool.roi_pool(lazy := x + 1, boxes, 2)) and is_pending(lazy)


@pytest.mark.parametrize("pool", [mlxpool.roi_align, mlxpool.roi_pool])
def test_a_compiled_training_step_may_compute_its_boxes(pool):
    """The gradient cuts the boxes into columns again, and mx.compile merges the two."""
    rng = np.random.default_rng(0)
    x, boxes = mx.array(normal(rng, (1, 9, 9, 2))), mx.array(odd_boxes(rng, 2, 1, 4))
    step = mx.value_and_grad(lambda x, boxes: mx.sin(pool(x, boxes * 2, 2)).sum(), (0, 1))
    (loss, (gradient, _)), (wanted, (slope, _)) = mx.compile(step)(x, boxes), step(x, boxes)
    assert_close(loss, wanted)
    assert_close(gradient, slope)
