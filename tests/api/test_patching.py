"""A patched model computes with mlxpool and behaves as it did before."""

import copy
import pickle

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from numpy.testing import assert_allclose, assert_array_equal

from mlxpool import patch, unpatch
from mlxpool.api import functional, pooling

LAYER_NAMES = [f"{kind}Pool{rank}d" for kind in ("Max", "Avg") for rank in (1, 2, 3)]


@pytest.fixture(autouse=True)
def restore_mlx_nn():
    yield
    unpatch()


@pytest.fixture
def served(monkeypatch):
    """The names of the mlxpool functions that have returned a result, in order."""
    names = []

    def record(name, function):
        def recorded(*args, **kwargs):
            result = function(*args, **kwargs)
            names.append(name)
            return result

        return recorded

    for name in (layer.lower().replace("pool", "_pool") for layer in LAYER_NAMES):
        monkeypatch.setattr(functional, name, record(name, getattr(functional, name)))
    return names


@pytest.fixture(params=["model", "classes"])
def reroute(request):
    """Each form of `patch`, as a function of the model."""
    return patch if request.param == "model" else lambda model: patch()


def image(*shape):
    """Return small whole numbers, so that ties are common."""
    values = np.random.default_rng(0).integers(-2, 3, shape or (2, 8, 8, 3))
    return mx.array(values.astype(np.float32))


def value_and_gradient(layer, x):
    weights = mx.random.normal(layer(x).shape, key=mx.random.key(0))
    (value,), (gradient,) = mx.vjp(layer, [x], [weights])
    return np.array(value), np.array(gradient)


class Halve(nn.MaxPool2d):
    def __init__(self):
        super().__init__(2)
        self.gain = mx.ones(3)


class Negated(nn.MaxPool2d):
    def __call__(self, x):
        return -super().__call__(-x)


class Nested(nn.Module):
    """Holds a pooling layer in every way that a module can."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 1)
        self.shared = nn.MaxPool2d(3, 1, 1)
        self._hidden = nn.AvgPool2d(3, 1, 1)
        self.listed = [self.shared, [nn.MaxPool2d(3, 1, 1)]]
        self.named = {"pool": nn.AvgPool2d(3, 1, 1)}
        self.paired = (nn.MaxPool2d(3, 1, 1), 1)
        self.tail = nn.Sequential(nn.ReLU(), Halve())

    def __call__(self, x):
        x = self.conv(x)
        pools = self.shared, self._hidden, self.listed[0], self.listed[1][0], self.named["pool"]
        for pool in (*pools, self.paired[0]):
            x = x + pool(x)
        return self.tail(x)


@pytest.mark.parametrize("name", LAYER_NAMES)
@pytest.mark.parametrize("window", [(2,), (3, 2, 1), (2, 3, 2)], ids=str)
def test_values_and_gradients_are_kept(name, window, reroute, served):
    rank = int(name[-2])
    x = image(2, *(7, 6, 5)[:rank], 3)
    x[(0,) + (1,) * rank + (0,)] = float("nan")
    layer = getattr(nn, name)(*window)
    expected = value_and_gradient(layer, x)
    assert not served
    reroute(layer)
    for after, before in zip(value_and_gradient(layer, x), expected, strict=True):
        assert_allclose(after, before, atol=1e-5)
    assert set(served) == {name.lower().replace("pool", "_pool")}


def test_every_held_layer_is_reached_and_the_model_is_otherwise_unchanged(reroute, served):
    model, x = Nested(), image()
    step = nn.value_and_grad(model, lambda: model(x).mean())
    loss, gradients = step()
    description, parameters = repr(model), tree_flatten(model.parameters())

    reroute(model)
    patched_loss, patched_gradients = step()
    assert len(served) == 7
    assert patched_loss.item() == pytest.approx(loss.item(), rel=1e-5)
    for (_, after), (_, before) in zip(
        tree_flatten(patched_gradients), tree_flatten(gradients), strict=True
    ):
        assert_allclose(after, before, rtol=1e-4, atol=1e-5)
    mark = ", patched by mlxpool"
    assert repr(model).replace(mark, "") == description
    assert repr(model).count(mark) == 6
    assert [key for key, _ in tree_flatten(model.parameters())] == [key for key, _ in parameters]
    assert model.listed[0] is model.shared
    assert isinstance(model.shared, nn.MaxPool2d)


def test_saved_weights_load_either_way(tmp_path):
    path = str(tmp_path / "weights.safetensors")
    for saved, loaded in ((patch(Nested()), Nested()), (Nested(), patch(Nested()))):
        saved.save_weights(path)
        loaded.load_weights(path, strict=True)
        assert_allclose(loaded(image()), saved(image()), rtol=1e-5, atol=1e-5)


def test_only_the_class_form_reaches_layers_built_in_the_forward_pass(served):
    class Inline(nn.Module):
        def __call__(self, x):
            return nn.AvgPool2d(2)(x)

    model = patch(Inline())
    model(image())
    assert not served
    patch()
    model(image())
    assert served == ["avg_pool2d"]


def test_a_subclass_with_its_own_call_is_left_alone(reroute, served):
    layer = Negated(2)
    expected = layer(image())
    reroute(layer)
    assert type(layer) is Negated
    assert_array_equal(layer(image()), expected)
    assert not served


@pytest.mark.parametrize(
    "attribute, value",
    [
        ("_pooling_function", mx.min),
        ("_padding_value", 9.0),
        ("_padding", [(1, 0), (0, 2)]),
        ("_padding", [(0, 1), (0, 1)]),
    ],
)
def test_a_layer_altered_after_construction_keeps_its_meaning(attribute, value, reroute):
    layer = nn.MaxPool2d(3, 2, 1)
    setattr(layer, attribute, value)
    expected = layer(image())
    reroute(layer)
    assert_array_equal(layer(image()), expected)


def test_patching_twice_needs_one_unpatch(served):
    layer = nn.MaxPool2d(2)
    original_call = nn.MaxPool2d.__call__
    assert patch(patch(layer)) is layer
    assert patch() is None
    patch()
    assert unpatch(layer) is layer
    unpatch()
    assert type(layer) is nn.MaxPool2d
    assert nn.MaxPool2d.__call__ is original_call
    unpatch(layer)(image())
    assert not served


def test_the_two_forms_are_independent(served):
    patch()
    patched, plain = patch(nn.MaxPool2d(2)), nn.AvgPool2d(2)
    unpatch()
    patched(plain(image()))
    assert served == ["max_pool2d"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_stays_patched(clone, served):
    model = patch(Nested())
    twin = clone(model)
    result = twin(image())
    assert len(served) == 7
    assert_array_equal(result, model(image()))
    assert twin.listed[0] is twin.shared is not model.shared
    assert type(unpatch(twin).tail.layers[1]) is Halve
    assert_allclose(twin(image()), result, rtol=1e-5, atol=1e-5)


def test_a_model_that_refers_to_itself_is_patched(served):
    model = nn.Sequential(nn.MaxPool2d(2))
    model._owner = model
    patch(model)(image())
    assert served == ["max_pool2d"]


def test_a_patched_model_compiles(reroute, served):
    model = nn.Sequential(nn.MaxPool2d(2))
    expected = model(image())
    reroute(model)
    compiled = mx.compile(lambda x: model(x), inputs=model.state)
    assert_array_equal(compiled(image()), expected)
    assert served == ["max_pool2d"]


@pytest.mark.parametrize("layer_class", [nn.MaxPool2d, nn.AvgPool2d])
@pytest.mark.parametrize(
    "shape, dtype",
    [
        ((2, 6, 6, 3), mx.float16),
        ((2, 6, 6, 3), mx.uint8),
        ((2, 6, 6, 3), mx.int32),
        ((2, 6, 6, 3), mx.bool_),
        ((2, 6, 6, 3), mx.complex64),
        ((2, 1, 6, 3), mx.float32),  # The window is larger than the input.
        ((0, 6, 6, 3), mx.float32),
        ((2, 6, 6, 0), mx.float32),
    ],
    ids=str,
)
def test_what_mlx_nn_accepts_keeps_working(layer_class, shape, dtype, reroute):
    layer, x = layer_class(2), mx.abs(image(*shape)).astype(dtype)
    expected = layer(x)
    reroute(layer)
    actual = layer(x)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert_array_equal(actual, expected)


def test_an_integer_average_runs_in_mlxpool(served):
    result = patch(nn.AvgPool1d(2))(mx.array([[[127], [126]]], mx.int8))
    assert (result.dtype, result.item(), served) == (mx.float32, 126.5, ["avg_pool1d"])


def test_padding_loses_to_negative_integers():
    x = mx.array([[[-128], [-5]]], mx.int8)
    assert patch(nn.MaxPool1d(2, padding=1))(x).tolist() == [[[-128], [-5]]]


def test_what_mlx_nn_refuses_is_still_refused():
    with pytest.raises(ValueError, match="spatial dimensions"):
        patch(nn.MaxPool2d(2))(image(8, 8, 3))


@pytest.mark.parametrize("function", [patch, unpatch])
def test_the_model_must_be_a_module(function):
    with pytest.raises(TypeError, match="model"):
        function(nn.MaxPool2d)


@pytest.mark.parametrize("fault", [ValueError, TypeError])
def test_a_fault_inside_mlxpool_is_not_taken_for_a_refusal(monkeypatch, fault):
    def broken(*_):
        raise fault("a planner's fault")

    monkeypatch.setattr(pooling, "apply", broken)
    with pytest.raises(fault, match="planner's fault"):
        patch(nn.MaxPool2d(2))(image(1, 8, 8, 3))
