"""The shapes that MLX's own reductions are given on a CPU."""

import contextlib
import io

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from mlxpool import reference
from mlxpool.api.explanation import problem_of
from mlxpool.core.streams import Placed
from mlxpool.ops.plain.reductions import window_view
from mlxpool.runtime import parity


def on_cpu(name, x, *arguments, dtype=mx.float32, **options):
    array = mx.array(x).astype(dtype, stream=mx.cpu)
    return getattr(mlxpool, name)(array, *arguments, **options, stream=mx.cpu)


def test_a_view_of_the_windows_matches_the_reference():
    rng, viewed = np.random.default_rng(0), 0
    for _ in range(150):
        rank = int(rng.integers(1, 4))
        kernel = rng.integers(1, 6 - rank, rank) + np.eye(rank, dtype=int)[-1]
        window = {
            "kernel_size": kernel.tolist(),
            "stride": (rng.integers(1, kernel + 2)).tolist(),
            "padding": rng.integers(0, kernel[:, None], (rank, 2)).tolist(),
            "ceil_mode": bool(rng.integers(2)),
        }
        batch = [2] * int(rng.integers(2))
        x = rng.integers(-128, 0, (*batch, *(kernel + rng.integers(0, 4, rank)), 257))
        name, dtype = [("max", mx.int8), ("min", mx.float32), ("avg", mx.float32)][rng.integers(3)]
        name, x = f"{name}_pool{rank}d", x.astype(np.int8 if dtype == mx.int8 else np.float32)
        expected = getattr(reference, name)(x, **window)
        assert not parity.mismatch(on_cpu(name, x, dtype=dtype, **window), expected), window
        problem = problem_of(on_cpu, name, x, dtype=dtype, **window)
        viewed += window_view(problem.windows) is not None
    assert viewed > 50


def test_a_view_of_the_windows_reads_a_transposed_array():
    x = np.random.default_rng(0).standard_normal((2, 256, 9, 11), np.float32)
    actual = mlxpool.max_pool2d(mx.array(x).transpose(0, 2, 3, 1)[:, 1:], 3, 2, stream=mx.cpu)
    expected = reference.max_pool2d(x.transpose(0, 2, 3, 1)[:, 1:], 3, 2)
    assert not parity.mismatch(actual, expected, exact=True)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16], ids=str)
@pytest.mark.parametrize(
    "shape", [(2, 129, 1), (2, 3001, 80), (1, 2053, 600), (2, 37, 41, 3), (1, 259, 257, 32)]
)
def test_every_cell_of_a_plane_counts_once(shape, dtype):
    """Sizes that no number of lanes divides leave cells over."""
    x = np.zeros(shape, np.float32)
    cells = x.reshape(shape[0], -1, shape[-1])
    cells[:, 0], cells[:, -1], cells[:, cells.shape[1] // 2] = 64, 256, 128
    for name in ("global_avg_pool", "global_max_pool"):
        actual = on_cpu(name, x, dtype=dtype)
        assert actual.dtype == dtype
        assert not parity.scaled_mismatch(actual, getattr(reference, name)(x))


@pytest.mark.parametrize("shape", [(1, 2**22 + 1, 1), (1, 300, 301, 32), (1, 2, 70001, 32)])
@pytest.mark.parametrize(
    ("dtype", "value", "error"),
    [(mx.float32, 0.1, 2e-5), (mx.bfloat16, 255 / 128, 2**-7), (mx.float16, 60000, 0)],
)
def test_a_long_sum_neither_drifts_nor_overflows(shape, dtype, value, error):
    mean = on_cpu("global_avg_pool", np.full(shape, value, np.float32), dtype=dtype)
    assert mean.flatten().tolist() == pytest.approx([value] * shape[-1], rel=error)


def test_bfloat16_is_converted_first_where_mlx_may_not_sum_it_in_float32():
    x = mx.random.normal((4, 7, 7, 64), key=mx.random.key(0)).astype(mx.bfloat16)
    problem = problem_of(mlxpool.global_avg_pool, x)
    (careful,) = problem.op.plain(problem, Placed(mx.cpu), x)
    exact = reference.global_avg_pool(np.array(x.astype(mx.float32)))
    assert mx.array_equal(careful, mx.array(exact).astype(mx.bfloat16))


@pytest.mark.parametrize("setting", [contextlib.nullcontext, mlxpool.exportable])
def test_a_pool_that_would_be_viewed_can_be_mapped(setting):
    x = np.random.default_rng(0).standard_normal((3, 9, 9, 256), np.float32)
    with setting(), mx.stream(mx.cpu):
        actual = mx.vmap(lambda x: mlxpool.max_pool2d(x, 3, 2))(mx.array(x))
    assert not parity.mismatch(actual, reference.max_pool2d(x, 3, 2), exact=True)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 9, 9, 512), (3, 2, 1)),
        ((2, 9, 9, 3), (3, 2)),
        ((2, 43, 43, 8), (43,)),
        ((2, 1, 1, 3), (1,)),
    ],
)
def test_a_replayed_pool_needs_no_compiler(shape, window, dtype):
    drawing = io.StringIO()
    mx.export_to_dot(drawing, on_cpu("max_pool2d", np.ones(shape), *window, dtype=dtype))
    assert "Compiled" not in drawing.getvalue()
