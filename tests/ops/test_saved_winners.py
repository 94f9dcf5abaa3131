"""Under a gradient, a maximum keeps each winner's tap and does not read its input again."""

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from mlxpool.api.explanation import problems_of
from mlxpool.ops import extreme
from mlxpool.runtime import internals
from mlxpool.schedules.windows.separable import Separable
from mlxpool.schedules.windows.tiles import Vector
from tests.cases import Case
from tests.conftest import GPU
from tests.spy import launches

SMALL = {"kernel_size": 3, "stride": 2, "padding": 1}
DENSE = {"kernel_size": 11, "stride": 1, "padding": 5}


@pytest.fixture
def told(monkeypatch):
    """Without a GPU, MLX gives no sign of a gradient."""
    if not GPU:
        monkeypatch.setattr(internals, "differentiating", lambda: True)


@pytest.mark.parametrize("options", [SMALL, DENSE], ids=["small", "dense"])
@pytest.mark.parametrize("dtype", [mx.float16, mx.float32], ids=str)
def test_training_launches_no_plain_pool(kernels, told, options, dtype):
    case = Case("max_pool2d", (2, 8, 13, 12), options, dtype=dtype, values="special")
    with launches(kernels) as ran:
        case.check_gradient()
    assert set(ran) == {"winners", "spread"}


def test_the_gradient_of_dense_windows_with_indices(kernels):
    case = Case("max_pool2d", (2, 8, 13, 12), DENSE, dtype=mx.float16, values="special")
    x = case.input()
    cotangent, expected = case.gradient(x)
    with launches(kernels) as ran:
        (gradient,) = mx.vjp(lambda x: case(x, return_indices=True)[0], [x], [cotangent])[1]
    assert mx.array_equal(gradient, expected).item()
    assert set(ran) == {"indices", "winners", "spread"}


@pytest.mark.parametrize(("options", "passes"), [(SMALL, 1), (DENSE, 2)])
def test_a_winner_takes_one_byte(told, options, passes):
    case = Case("max_pool2d", (2, 8, 13, 12), options)
    posed = problems_of(mx.grad(lambda x: case(x).sum()), case.input())
    jobs = [problem.op.job(problem) for problem in posed]
    assert [job.task for job in jobs] == ["winners"] * passes + ["spread"] * passes
    assert all(job.streams["key" if job.backward else "tags"].size == 1 for job in jobs)


@pytest.mark.skipif(not GPU, reason="MLX gives the sign only on a GPU")
def test_mlx_shows_when_a_gradient_is_traced():
    answers = []

    def function(x):
        answers.append(internals.differentiating())
        return x.sum()

    for transform in (mx.vmap, mx.compile, mx.grad, lambda f: mx.compile(mx.grad(f))):
        transform(function)(mx.ones(3))
    assert answers == [False, False, True, True]


def test_a_dense_volume_goes_slices_first(kernels, told):
    options = {"kernel_size": 3, "stride": 1, "padding": 2, "dilation": 2}
    case = Case("max_pool3d", (1, 2, 5, 6, 8), options, "channels_first", mx.float16, "special")
    with launches(kernels) as ran:
        case.check_gradient()
    posed = problems_of(mx.grad(lambda x: case(x).sum()), case.input())
    assert [len(problem.windows.axes) for problem in posed] == [2, 1, 1, 2]
    assert set(ran) == {"winners", "spread"}


@pytest.mark.parametrize("indices", [False, True])
@pytest.mark.parametrize(
    ("shape", "options", "choice"),
    [
        ((2, 3, 13, 12), DENSE, Separable(32, 5, 7, 1, 4096)),
        ((1, 2, 5, 6, 8), {**SMALL, "stride": 1}, Vector(32, 2, 2, 2, tile_d=4)),
    ],
    ids=["separable", "marching"],
)
def test_a_large_dense_gradient_takes_one_launch(
    kernels, told, monkeypatch, shape, options, choice, indices
):
    monkeypatch.setattr(extreme, "_TWO_LAUNCHES_FROM", 0)
    case = Case(f"max_pool{len(shape) - 2}d", shape, options, dtype=mx.float16, values="ties")
    x, log = case.input(), []
    with mlxpool.use_backend("mlx"):
        cotangent, expected = case.gradient(x)
    with launches(kernels, {"spread": choice}, log):
        pool = (lambda x: case(x, return_indices=True)[0]) if indices else case
        (gradient,) = mx.vjp(pool, [x], [cotangent])[1]
    assert mx.allclose(gradient, expected, 2e-3, 2e-3).item()
    assert log[1:] == [choice]


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize("sizes", [(4, 50), (5, 17, 20)], ids=str)
def test_slices_that_adaptive_windows_share_are_pooled_once(
    kernels, told, monkeypatch, sizes, layout
):
    monkeypatch.setattr(extreme, "_TWO_LAUNCHES_FROM", 0)
    function = f"adaptive_max_pool{len(sizes)}d"
    case = Case(function, (2, 3, *sizes), {"output_size": 6}, layout, mx.float16, "special")
    with launches(kernels) as ran:
        case.check_values()
        case.check_gradient()
    assert {"winners", "spread"} <= set(ran)
    monkeypatch.setattr(internals, "differentiating", lambda: False)
    with launches(kernels) as ran:
        case.check_values(case.input()[:1])
    posed = problems_of(case, case.input())
    assert [len(problem.windows.axes) for problem in posed] == [len(sizes) - 1, 1]
    assert set(ran) == {"pool"}


@pytest.mark.parametrize("rows", [256, 257])
def test_a_gradient_reaches_the_last_row_of_a_tall_window(kernels, told, rows):
    x = mx.broadcast_to(mx.arange(300.0)[None, :, None, None], (1, 300, 2, 1))
    gradient = mx.grad(lambda x: mlxpool.max_pool2d(x, (rows, 1), (16, 1)).sum())
    with launches(kernels, {"spread": Separable(128, 16, 1, 1, 8192)}):
        if rows > 256:
            with pytest.raises(ValueError, match="cannot run this spread pass"):
                gradient(x)
        else:
            assert np.flatnonzero(gradient(x)[0, :, 0, 0]).tolist() == [255, 271, 287]
