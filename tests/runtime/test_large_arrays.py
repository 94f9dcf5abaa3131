"""Arrays above 2**31 elements, and long runs. They need a real GPU with a lot of memory."""

import gc

import mlx.core as mx
import numpy as np
import pytest

import mlxpool
from mlxpool import reference
from mlxpool.core.dtypes import to_numpy
from tests.cases import Case
from tests.comparing import assert_close
from tests.conftest import GPU
from tests.spy import launches

MEMORY = mx.device_info().get("total_memory", mx.device_info().get("memory_size", 0)) if GPU else 0
pytestmark = [
    pytest.mark.skipif(MEMORY < 60e9, reason="needs a GPU with 60 GB of memory"),
    pytest.mark.xdist_group("large"),
]


@pytest.fixture(autouse=True)
def release_memory():
    yield
    gc.collect()
    mx.clear_cache()


def random_batch(count, shape):
    """Samples that all differ, without a generator's large temporaries."""
    base = mx.random.normal((1, *shape), key=mx.random.key(0)).astype(mx.float16)
    return base * mx.linspace(-2, 2, count).astype(mx.float16).reshape(-1, *[1] * len(shape))


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize(
    ("function", "options"),
    [
        ("max_pool2d", {"kernel_size": 3, "stride": 2}),
        ("avg_pool2d", {"kernel_size": 3, "stride": 1, "padding": 1}),
        ("adaptive_avg_pool2d", {"output_size": 3}),
    ],
)
def test_above_2_to_the_31_elements(kernels, function, options, layout):
    case = Case(function, (), options, layout)
    x = random_batch(12_000, (55, 55, 64) if layout == "channels_last" else (64, 55, 55))
    assert x.size > 2**31
    with launches(kernels) as ran:
        cotangent = random_batch(len(x), case(x).shape[1:])
        (y,), (gradient,) = mx.vjp(case, [x], [cotangent])
        mx.eval(y, gradient)
    assert {"pool", "spread"} <= set(ran)
    crossing = 2**31 // x[0].size
    for sample in (0, crossing, len(x) - 1):
        arrays = to_numpy(x[sample]), to_numpy(cotangent[sample])
        assert_close(y[sample], case(arrays[0], reference))
        expected = reference.vjp(getattr(reference, function), *arrays, **options, layout=layout)
        assert_close(gradient[sample], expected)


def test_a_plane_above_2_to_the_31_cells_has_int64_indices(kernels):
    side = 47_000
    ramp = (mx.arange(side) == side - 1).astype(mx.float16)
    x = (ramp[:, None] * ramp)[None]
    with launches(kernels) as ran:
        for pool, size in ((mlxpool.max_pool2d, 8), (mlxpool.adaptive_max_pool2d, 1)):
            values, indices = pool(x, size, return_indices=True, layout="channels_first")
            assert indices.dtype == mx.int64
            assert (values[0, -1, -1].item(), indices[0, -1, -1].item()) == (1, side * side - 1)
    assert "indices" in ran


def test_10000_calls_of_mixed_shapes_leave_memory_flat():
    rng, active = np.random.default_rng(0), []
    for call in range(10_000):
        x = mx.zeros((int(rng.integers(1, 5)), 8, *rng.integers(8, 64, 2).tolist()), mx.float16)
        mx.eval(mlxpool.max_pool2d(x, 3, 2, layout="NCHW" if call % 2 else "NHWC"))
        if call in (2_999, 9_999):
            del x
            gc.collect()
            mx.synchronize()
            active.append((mx.get_active_memory(), len(gc.get_objects())))
    (bytes_before, objects_before), (bytes_after, objects_after) = active
    assert bytes_after - bytes_before < 2**20
    assert objects_after < 1.02 * objects_before
