"""A model fuses as far as it can, and says once why it goes no further."""

import dataclasses
import functools
import inspect
import logging
import warnings

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlxpool
from mlxpool import FusionWarning, fuse, max_pool2d
from mlxpool.fusion import program
from mlxpool.fusion.capture import classes
from mlxpool.runtime import backends
from mlxpool.runtime.plain import PLAIN
from tests.comparing import assert_close
from tests.conftest import needs_quantized_products
from tests.fusion.programs import assert_same
from tests.onnx_import.support import small_cnn

pytestmark = pytest.mark.usefixtures("uncompiled")

X = mx.sin(mx.arange(2 * 4 * 4 * 64.0)).reshape(2, 4, 4, 64)
log = logging.getLogger(__name__)
OTHER_STREAM = mx.new_stream(mx.default_device())


@dataclasses.dataclass
class Config:
    size: int = 2

    @classmethod
    def from_dict(cls, given):
        return cls(**{k: v for k, v in given.items() if k in inspect.signature(cls).parameters})


@mx.custom_function
def doubled_gradient(x):
    return x * 1


doubled_gradient.vjp(lambda x, cotangent, _: 2 * cotangent)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.mean, self.history = Config.from_dict({}), np.zeros(3), [np.zeros(3)]
        self.linear, self.up = nn.QuantizedLinear(64, 64), nn.Upsample(1.5, "cubic")

    def __call__(self, x):
        if x.ndim != 4:
            log.warning("expected images")
        x = doubled_gradient(abs(mx.fft.fft(self.linear(x))) / 8)
        x = mlxpool.avg_pool2d(x, 1, stream=OTHER_STREAM)
        return max_pool2d(nn.relu(self.up(x) - x.mean()), self.config.size)


def test_what_is_only_near_a_pool_does_not_stop_it(fusing):
    needs_quantized_products()
    model = Awkward()
    steps = [kernel.steps for kernel in assert_same(lambda x: model(x), [X]).kernels]
    assert steps[-2:] == [("resize", "Subtract", "Maximum"), ("max pool",)] and fusing


@pytest.mark.parametrize("made_inside", [False, True])
def test_a_custom_kernel_runs_between_fused_pools(made_inside, kernels):
    def kernel():
        make = mx.fast.cuda_kernel if kernels.name == "cuda" else METAL_KERNEL
        index = "threadIdx.x" if kernels.name == "cuda" else "thread_position_in_grid.x"
        return make("thrice", ["x"], ["y"], f"y[{index}] = 3 * x[{index}];")

    outside = kernel()

    def function(x):
        x = max_pool2d(-x, 2)
        launch = {"grid": (x.size, 1, 1), "threadgroup": (x.size, 1, 1)}
        (y,) = (kernel() if made_inside else outside)(
            inputs=[x], output_shapes=[x.shape], output_dtypes=[x.dtype], **launch
        )
        return max_pool2d(mx.abs(y), 2)

    explanation = mlxpool.explain(fuse(function), X)
    assert [each.steps[0] for each in explanation.kernels] == ["Negative", "Abs"]
    assert [each.step for each in explanation.left_out] == ["CustomKernel"]
    if mx.default_device() == mx.gpu:
        assert_close(fuse(function)(X), function(X))


METAL_KERNEL = mx.fast.metal_kernel


@pytest.mark.usefixtures("rehearsal")
def test_a_custom_function_that_captures_an_array_is_refused():
    scale = mx.array(2.0)
    scaled = mx.custom_function(lambda x: x * scale)
    fused = fuse(lambda x: max_pool2d(scaled(x), 2))
    with pytest.warns(FusionWarning, match="custom function"):
        for scale[...] in (2, 3):
            assert_close(fused(X), max_pool2d(X * scale, 2))


def test_an_imported_model_says_what_to_use_and_still_fuses_its_own_pools(rehearsal):
    proto, x = small_cnn()
    model = mlxpool.onnx.load(proto)
    [wanted], own = model(mx.array(x)), rehearsal[:]
    with pytest.warns(FusionWarning, match="imported ONNX model.*mx.compile") as warned:
        assert_close(fuse(model)(mx.array(x))[0], wanted)
    assert len(warned) == 1 and "Sweep" in own and rehearsal == own * 2


def test_a_cached_property_is_named():
    class Lazy(nn.Module):
        size = functools.cached_property(lambda self: 2)

        def __call__(self, x):
            return max_pool2d(-x, self.size)

    assert "uses `size`" in mlxpool.explain(fuse(Lazy()), X, backend="metal").refusal


def test_a_bound_method_can_be_unfused(rehearsal):
    class Stem:
        @fuse
        def pool(self, x):
            return max_pool2d(-x, 2)

    assert_close(mlxpool.unfuse(Stem().pool)(X), Stem().pool(X))
    assert rehearsal == ["Extreme", "Transformed"]


class Checked(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = list(layers)

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        assert mx.isfinite(x).all().item()
        return x


def partly_fusable():
    def block():
        return nn.Sequential(nn.BatchNorm(64), nn.ReLU(), nn.MaxPool2d(2, 1))

    return nn.Sequential(block(), Checked(block(), nn.Linear(64, 64), nn.AvgPool2d(2)))


def test_children_fuse_where_the_whole_cannot(rehearsal):
    model = partly_fusable().eval()
    wanted = model(X)
    with pytest.warns(FusionWarning, match="Sequential runs unfused.*contents") as warned:
        fuse(model)
        for _ in range(2):
            rehearsal.clear()
            assert_close(model(X), wanted)
            assert rehearsal == ["Transformed", "Transformed", "Average"]
    lines, first = inspect.getsourcelines(Checked)
    line = first + next(i for i, text in enumerate(lines) if "item()" in text)
    assert [(each.filename, each.lineno) for each in warned] == [(__file__, line)]
    mlxpool.unfuse(model)
    rehearsal.clear()
    model(X)
    assert not rehearsal


@pytest.mark.parametrize("name", ["metal", "cuda"])
def test_explain_previews_any_gpu_and_changes_nothing(name):
    model = fuse(partly_fusable())
    explanation = mlxpool.explain(model, X, backend=name)
    assert "contents" in explanation.refusal
    pools = [kernel for kernel in explanation.kernels if "pool" in kernel.steps[-1]]
    assert [kernel.steps[-2:] for kernel in pools] == [("Maximum", "max pool")] * 2 + [
        ("avg pool",)
    ]
    assert {kernel.how.backend for kernel in pools} == {name}
    assert not model.layers[0].layers[0].running_mean.any()
    assert mlxpool.explain(max_pool2d, X, 2, backend=name).backend == name
    with pytest.raises(ValueError, match="backend must be"):
        mlxpool.explain(model, X, backend="gpu")


def test_a_preview_leaves_a_cache_as_it_is():
    class Decoder(nn.Module):
        def __call__(self, x, cache):
            cache.size += 1
            return x

    cache = Config()
    assert "changes `size`" in mlxpool.explain(fuse(Decoder()), X, cache, backend="metal").refusal
    assert cache.size == 2


def test_a_refusal_names_its_line_and_holds_for_its_shapes_alone(rehearsal):
    config = Config()

    def function(x):
        if x.shape[1] < 4:
            config.last_shape = x.shape
        return max_pool2d(-x, 2)

    fused = fuse(function)
    with pytest.warns(FusionWarning, match="changes `last_shape`") as warned:
        fused(X[:, :2])
    assert warned[0].lineno == function.__code__.co_firstlineno + 2
    fused(X)
    assert rehearsal == ["Extreme", "Transformed"]


def test_a_deep_model_fuses(rehearsal):
    layers = [layer for _ in range(60) for layer in (nn.BatchNorm(64), nn.ReLU())]
    fuse(nn.Sequential(*layers, nn.MaxPool2d(2)))(X)
    assert rehearsal.count("Transformed") == 1


@pytest.mark.usefixtures("rehearsal")
def test_float64_is_an_ordinary_refusal():
    doubles = mx.array([1.0], mx.float64)
    assert "float64" in mlxpool.explain(fuse(lambda x, y: x), X, doubles).refusal


def test_without_kernels_there_is_nothing_to_warn_of():
    with backends.using(PLAIN), warnings.catch_warnings():
        warnings.simplefilter("error")
        fuse(partly_fusable())(X)


@pytest.mark.usefixtures("rehearsal")
@pytest.mark.parametrize("place", [(program, "partition"), (classes, "blank")])
def test_our_fault_is_called_ours(place, monkeypatch):
    def broken(*_):
        raise AssertionError("broken")

    config = Config()
    monkeypatch.setitem(broken.__globals__, "__name__", "mlxpool.fusion.broken")
    monkeypatch.setattr(*place, broken)
    fused = fuse(lambda x: max_pool2d(x * 7.25, config.size))
    with pytest.raises(AssertionError, match="broken"):
        fused(X)
    monkeypatch.delenv("MLXPOOL_STRICT")
    with pytest.warns(FusionWarning, match="fault in mlxpool, not in your code") as warned:
        for _ in range(2):
            assert_close(fused(X), max_pool2d(X * 7.25, 2))
    assert len(warned) == 1


def test_an_error_of_one_shape_is_the_callers_alone(rehearsal):
    fused = fuse(lambda x: max_pool2d(-x, 3))
    with pytest.raises(ValueError, match="kernel_size"):
        fused(X[:, :2])
    fused(X)
    assert rehearsal == ["Transformed"]
