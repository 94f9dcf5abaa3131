"""A fused function or module does what it would unfused."""

import abc
import copy
import dataclasses
import pickle
import random
import threading
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlxpool
from mlxpool import fuse, max_pool2d
from mlxpool.runtime import backends
from tests.comparing import assert_close
from tests.fusion.conftest import Rehearsing
from tests.fusion.programs import values

pytestmark = pytest.mark.usefixtures("rehearsal")

X = values(random.Random(0), (2, 6, 6, 4), mx.float32)
GAIN = 1


def refusal(function, *args):
    return mlxpool.explain(function, *args).refusal


def test_a_captured_array_is_an_input():
    scale = mx.array([2.0])
    fused = fuse(lambda x: max_pool2d(x, 2) * scale)
    assert not refusal(fused, X)
    assert_close(fused(X), max_pool2d(X, 2) * 2)
    scale[0] = 3
    assert_close(fused(X), max_pool2d(X, 2) * 3)
    scale = mx.array([4.0])
    assert_close(fused(X), max_pool2d(X, 2) * 4)


def test_captured_python_values_are_watched(monkeypatch):
    settings, sizes = SimpleNamespace(gain=1), {"shift": 1}
    fused = fuse(lambda x, more=0: mx.roll(x, sizes["shift"] * settings.gain * GAIN + more, 1))
    assert_close(fused(X), mx.roll(X, 1, 1))
    settings.gain = 2
    assert_close(fused(X), mx.roll(X, 2, 1))
    sizes["shift"] = 2
    assert_close(fused(X), mx.roll(X, 4, 1))
    monkeypatch.setitem(globals(), "GAIN", 0)
    assert_close(fused(X), X)
    assert_close(fused(X, more=1), mx.roll(X, 1, 1))
    assert not refusal(fused, X)


@pytest.mark.usefixtures("uncompiled")
def test_a_value_that_changes_at_every_call_stops_being_traced():
    fused = fuse(lambda x, gain: max_pool2d(x, 2) * gain)
    with pytest.warns(mlxpool.FusionWarning, match="16 forms") as warned:
        for gain in range(40):
            assert_close(fused(X, gain), max_pool2d(X, 2) * gain)
    assert len(warned) == 1
    assert "16 forms" in refusal(fused, X, 99)


@pytest.mark.usefixtures("uncompiled")
def test_back_ends_do_not_count_as_forms():
    fused = fuse(lambda x: max_pool2d(-x, 2))
    for _ in range(20):
        with backends.using(Rehearsing()):
            assert not refusal(fused, X)


@dataclasses.dataclass
class Settings(abc.ABC):  # noqa: B024
    size: int = 2


def test_a_dataclass_is_watched():
    settings = Settings()
    fused = fuse(lambda x: max_pool2d(x, getattr(settings, "size", 1)))
    for settings.size in (2, 3):
        assert_close(fused(X), max_pool2d(X, settings.size))
    assert not refusal(fused, X)


def test_a_shape_that_may_never_come_again_waits_for_its_trace(rehearsal):
    model = fuse(nn.Sequential(nn.ReLU(), nn.MaxPool1d(2)))

    def ran(length, call=model):
        rehearsal.clear()
        assert call(mx.ones((1, length, 4))).shape == (1, length // 2, 4)
        return rehearsal[0]

    assert [ran(length) for length in range(4, 16)] == ["Transformed"] * 8 + ["Extreme"] * 4
    assert [ran(20) for _ in range(8)] == ["Extreme"] * 7 + ["Transformed"]
    assert ran(2**21) == "Transformed"
    assert ran(30, mx.compile(lambda x: model(x))) == "Transformed"


def test_a_gradient_reaches_a_captured_array():
    def loss(scale, wrap):
        return wrap(lambda x: max_pool2d(x * scale, 2))(X).sum()

    scale = mx.array([1.0, -2.0, 3.0, 0.5])
    assert_close(mx.grad(loss)(scale, fuse), mx.grad(loss)(scale, lambda f: f))


def test_random_numbers_are_drawn_anew_and_in_the_same_order():
    def function(x):
        return max_pool2d(x + mx.random.normal(x.shape), 2)

    def draws(f):
        mx.random.seed(3)
        return [f(X), f(X), mx.random.uniform(shape=(2,))]

    fused = fuse(function)
    assert not refusal(fused, X)
    for pair in zip(draws(fused), draws(function), strict=True):
        assert_close(*pair)


def test_the_functions_own_error_comes_through():
    with pytest.raises(ValueError, match="kernel_size"):
        fuse(lambda x: max_pool2d(x, 0))(X)


@pytest.mark.parametrize("given", [3, nn.Linear, nn.Module()])
def test_only_callables_are_taken(given):
    with pytest.raises(TypeError, match="fuse takes a function"):
        fuse(given)


def test_trees_of_arguments_and_results():
    fused = fuse(lambda given, *, size: {"a": [max_pool2d(-given["x"], size)], "b": (size, None)})
    for _ in range(2):
        result = fused({"x": X}, size=2)
        assert result["b"] == (2, None)
        assert_close(result["a"][0], max_pool2d(-X, 2))


def test_an_argument_changed_in_place():
    def function(x):
        x *= 2
        return max_pool2d(x, 2)

    x = copy.copy(X)
    assert_close(fuse(function)(x), max_pool2d(X * 2, 2))
    assert_close(x, X * 2)


def test_under_compile_and_export(tmp_path):
    fused = fuse(lambda x: max_pool2d(nn.relu(x), 2))
    compiled = mx.compile(lambda x: fused(x))
    for x in (X, -X, X[:1]):
        assert_close(compiled(x), max_pool2d(nn.relu(x), 2))
    path = str(tmp_path / "block.mlxfn")
    with mlxpool.exportable():
        mx.export_function(path, fused, X)
    assert_close(mx.import_function(path)(-X)[0], fused(-X))


def test_an_outer_transform_sees_a_call_after_an_inner_one(rehearsal):
    def block(x):
        return mx.tanh(mx.sin(max_pool2d(x, 2) @ mx.eye(4)))  # mx.compile would join the last two

    def gradient(function):
        def loss(x):
            y = x * 2
            return mx.grad(lambda w: (w * y).sum())(mx.array(1.0)) + function(y).sum()

        return mx.grad(loss)(X)

    expected, fused = gradient(block), fuse(block)
    assert_close(gradient(fused), expected)
    assert not refusal(fused, X)


def test_threads_share_a_function():
    fused, results = fuse(lambda x: max_pool2d(-x, 2)), {}

    def work(size):
        results[size] = np.array(fused(mx.ones((1, size, 4, 1))))

    threads = [threading.Thread(target=work, args=(size,)) for size in (2, 4, 6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {size: y.sum() for size, y in results.items()} == {2: -2, 4: -4, 6: -6}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.norm, self.drop = nn.BatchNorm(8), nn.Dropout(0.25)
        self.pool, self.head = nn.MaxPool2d(2), nn.Linear(8, 3)

    def __call__(self, x):
        x = mlxpool.avg_pool2d(nn.silu(self.first(x)), 2)
        x = self.pool(nn.relu(self.norm(self.second(x))))
        return self.head(self.drop(mlxpool.global_avg_pool(mx.square(x), keepdims=False)))


def trained(wrap, compiled):
    mx.random.seed(0)
    model, optimizer = wrap(Net()), mlx.optimizers.SGD(0.05, momentum=0.5)
    x, labels = mx.random.normal((4, 8, 8, 1)), mx.array([0, 1, 2, 1])
    gradients = nn.value_and_grad(model, lambda x: nn.losses.cross_entropy(model(x), labels).mean())
    state = [model.state, optimizer.state, mx.random.state]

    def step(x):
        optimizer.update(model, gradients(x)[1])

    step = mx.compile(step, state, state) if compiled else step
    for _ in range(20):
        step(x)
        mx.eval(state)
    return model, x


def assert_trains_alike(compiled=False):
    (fused, x), (plain, _) = trained(fuse, compiled), trained(lambda model: model, compiled)
    assert len(mlxpool.explain(fused, x).kernels) >= 3
    weights = [dict(tree_flatten(model.parameters())) for model in (fused, plain)]
    assert weights[0].keys() == weights[1].keys()
    for name in weights[0]:
        assert_close(weights[0][name], weights[1][name], 1e-3)
    assert_close(fused.eval()(x), plain.eval()(x), 1e-3)


@pytest.mark.usefixtures("uncompiled")
def test_training_ends_with_the_same_weights():
    assert_trains_alike()


@pytest.mark.usefixtures("uncompiled")
def test_a_module_follows_its_weights_and_mode():
    model = fuse(nn.Sequential(nn.BatchNorm(4), nn.MaxPool2d(2)))
    twin = nn.Sequential(nn.BatchNorm(4), nn.MaxPool2d(2))
    changes = [nn.Module.train, nn.Module.train, nn.Module.eval, lambda m: m.apply(lambda x: x + 1)]
    for change in changes:
        change(model), change(twin)
        assert_close(model(X), twin(X))
        assert_close(model.layers[0].running_mean, twin.layers[0].running_mean)
        assert not refusal(model, X)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_module_is_fused_and_apart(duplicate):
    model = fuse(nn.Sequential(nn.Linear(4, 4, bias=False), mlxpool.nn.AvgPool2d(2)))
    wanted, other = model(X), duplicate(model)
    other.apply(lambda x: 2 * x)
    assert_close(other(X), 2 * wanted)
    assert_close(model(X), wanted)
    assert not refusal(other, X)


def test_explain_reads_as_text():
    text = str(mlxpool.explain(fuse(lambda x: mx.sort(max_pool2d(nn.relu(x), 2))), X))
    assert text.startswith("kernel 1: Maximum > max pool\n")
    assert "left to MLX: Sort\n" in text
