"""`patch` and `fuse` take over `mlx.nn.Upsample`, which keeps its results and types."""

import copy
import pickle
import random
from itertools import product

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlxpool
from mlxpool.api import explanation, resizing, upsampling
from tests.resizes import assert_near, noise
from tests.spy import launches


@pytest.fixture(autouse=True)
def restore_mlx_nn():
    # MLX's cubic would run a C++ compiler.
    mx.disable_compile()
    yield
    mx.enable_compile()
    mlxpool.unpatch()


def assert_as_mlx(layer, ours, x):
    expected, y = layer(x), ours(x)
    assert y.dtype == expected.dtype
    assert_near(y, np.array(expected.astype(mx.float32)), 1e-5, layer)


def test_random_layers_keep_their_results_types_and_gradients():
    r = random.Random(0)
    for _ in range(80):
        rank = r.choice([1, 2, 2, 3])
        mode = r.choice(["nearest", "linear", "cubic"][: 5 - rank])
        scales = [r.choice([0.5, 1, 2, 3, 1.5, r.uniform(0.4, 3)]) for _ in range(rank)]
        flags = r.choice([(False, False), (True, False), (False, mode != "nearest")])
        layer = nn.Upsample(scales, mode, *flags)
        patched = mlxpool.patch(copy.copy(layer))
        x = mx.array(noise(2, *(r.randint(3, 40 // rank) for _ in range(rank)), 3))
        with explanation.recording() as calls:
            assert_as_mlx(layer, patched, x.astype(r.choice([mx.float16, mx.bfloat16, mx.int32])))
        assert calls or mode == "nearest"
        assert_as_mlx(*(mx.grad(lambda x, f=f: mx.sin(f(x)).sum()) for f in (layer, patched)), x)


def test_nearest_cells_are_mlxs():
    """A CPU leaves these to MLX, so this poses the problem as a GPU would."""
    for size, scale in product(range(4, 60, 5), [0.3, 0.5, 1, 1.01, 1.5, 1.6, 2.5, 3]):
        x = mx.arange(size).reshape(1, size, 1)
        problem = upsampling._problem((scale,), "nearest", False, False, x.shape, x.dtype)
        assert mx.array_equal(resizing.solve([problem], x, None), nn.Upsample(scale)(x))


@pytest.mark.parametrize(("scale", "mode"), [(3, "nearest"), (1.6, "nearest"), (3, "linear")])
def test_on_kernels_even_beside_nan(kernels, scale, mode):
    layer, x = nn.Upsample(scale, mode), noise(2, 5, 6, 8)
    x[0, 2, 3] = np.nan
    with launches(kernels) as ran:
        assert_as_mlx(layer, mlxpool.patch(copy.copy(layer)), mx.array(x, mx.float16))
    assert "resize" in ran


def test_the_class_is_patched_and_restored():
    original, layer = dict(vars(nn.Upsample)), nn.Upsample(1.5, "linear")
    mlxpool.patch()
    with explanation.recording() as calls:
        layer(mx.zeros((1, 4, 2)))
    assert calls and repr(layer).count("patched by mlxpool") == 1
    mlxpool.unpatch()
    assert all(getattr(nn.Upsample, name) is original[name] for name in ("_extra_repr", "__init__"))
    with explanation.recording() as calls:
        layer(mx.zeros((1, 4, 2)))
    assert not calls


@pytest.mark.parametrize("take_over", [mlxpool.patch, mlxpool.fuse])
def test_a_layer_can_be_pickled(take_over):
    layer, x = nn.Upsample((1.5, 2), "linear"), mx.array(noise(1, 4, 4, 2))
    opened = pickle.loads(pickle.dumps(take_over(copy.copy(layer))))
    assert_as_mlx(layer, opened, x)
    assert mlxpool.explain(opened, x, **({"backend": "metal"} if take_over is mlxpool.fuse else {}))


def test_what_mlxpool_does_not_take_goes_to_mlx():
    layer = nn.Upsample(1.5, "linear")
    patched = mlxpool.patch(copy.copy(layer))
    assert_as_mlx(layer, patched, mx.array(noise(1, 2, 2, 2, 2, 1)))
    assert patched(mx.ones((1, 4, 1), mx.complex64)).dtype == mx.complex64
    assert mlxpool.patch(nn.Upsample(0.1))(mx.ones((0, 40, 1))).shape == (0, 4, 1)
    with pytest.raises(ValueError, match=r"\[Upsample\]"):
        patched(mx.ones((4, 4)))


def test_a_release_of_mlx_with_other_positions_is_noticed(monkeypatch):
    assert upsampling.upsampling_is_as_known.probe()
    monkeypatch.setattr(upsampling, "_mlx_upsample", lambda layer, x: mlxpool.interpolate(x, 8))
    assert not upsampling.upsampling_is_as_known.probe()
