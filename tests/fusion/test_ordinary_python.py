"""What is fused can be copied, pickled, bound, collected and unfused like anything else."""

import copy
import functools
import gc
import inspect
import pickle
import sys
import typing
import weakref

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlxpool
from mlxpool import fuse, max_pool2d
from mlxpool.fusion import cache
from mlxpool.fusion.graph import replay
from mlxpool.runtime import backends
from mlxpool.runtime.plain import PLAIN
from tests.comparing import assert_close

pytestmark = pytest.mark.usefixtures("rehearsal", "uncompiled")

X = mx.arange(32.0).reshape(1, 4, 4, 2)
DUPLICATES = [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


def plain(x):
    return max_pool2d(-x, 2)


@fuse
def decorated(x: mx.array):
    """Its own words."""
    return plain(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.held, self.bound = fuse(plain), fuse(self.unfused)

    def unfused(self, x):
        return plain(x)

    @fuse
    def method(self, x):
        return plain(x)

    @classmethod
    @fuse
    def of_the_class(cls, x):
        return plain(x)

    @staticmethod
    @fuse
    def static(x):
        return plain(x)

    def __call__(self, x):
        return self.held(x)


class Forgetful(nn.Module):
    def __getstate__(self):
        return {**vars(self), "handle": None}

    def __call__(self, x):
        return plain(x)


def assert_fuses(function, rehearsal):
    rehearsal.clear()
    result = function(X)
    assert rehearsal == ["Transformed"]
    assert_close(result, plain(X))


@pytest.mark.parametrize("duplicate", DUPLICATES)
def test_copies_are_fused(duplicate, rehearsal):
    block = Block()
    names = [*vars(block)]
    for each in (block, duplicate(block), duplicate(block), duplicate(fuse(Block()))):
        for name in ("held", "bound", "method", "of_the_class", "static", "__call__"):
            assert_fuses(getattr(each, name), rehearsal)
        assert [*vars(each)] == names
    assert duplicate(decorated) is decorated
    assert_fuses(duplicate(block.method), rehearsal)


@pytest.mark.parametrize("duplicate", DUPLICATES)
def test_a_module_keeps_its_own_way_of_pickling(duplicate, rehearsal):
    module = fuse(Forgetful())
    module.handle = sys.stdout
    assert duplicate(module).handle is None
    assert_fuses(duplicate(module), rehearsal)


def test_a_function_keeps_its_name_and_signature():
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Its own words.")
    assert [*inspect.signature(decorated).parameters] == ["x"]
    assert [*inspect.signature(Block().method).parameters] == ["x"]


def test_a_module_keeps_its_class(rehearsal):
    class Base(nn.Module):
        def __init_subclass__(cls, gain=2):
            cls.gain = gain

        def __call__(self, x):
            return plain(x)

    class Model(Base, gain=1):
        pool = fuse(functools.partial(plain))

        def __call__(self, x):
            return super(self.__class__, self).__call__(x * {Model: self.gain}[type(self)])

    model = fuse(Model())
    assert type(model) is Model and [*inspect.signature(model.__call__).parameters] == ["x"]
    assert_fuses(model, rehearsal)
    assert_fuses(model.pool, rehearsal)
    rehearsal.clear()
    Model()(X)
    assert rehearsal == ["Extreme"]


def test_nothing_is_kept_alive():
    taking = fuse(lambda module, x: module(x))
    gc.disable()
    try:
        for call in (taking, lambda module, x: fuse(module)(x)):
            module = nn.Sequential(nn.Linear(2, 2), mlxpool.nn.MaxPool2d(2))
            call(module, X)
            references = weakref.ref(module), weakref.ref(module.layers[0].weight)
            del module
            assert [reference() for reference in references] == [None, None]
        assert not any(isinstance(each, Forgetful) for each in gc.get_objects())
    finally:
        gc.enable()


def test_a_debugger_keeps_its_place():
    def debugger(*_):
        return None

    previous = sys.gettrace()
    sys.settrace(debugger)
    try:
        fuse(plain)(X)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(previous)


def test_unfuse(rehearsal):
    model = fuse(nn.Sequential(fuse(Forgetful())))
    assert mlxpool.unfuse(model) is model
    model(X)
    assert rehearsal == ["Extreme"]
    assert mlxpool.unfuse(fuse(plain)) is plain is mlxpool.unfuse(plain)
    with pytest.raises(TypeError, match="unfuse takes"):
        mlxpool.unfuse(3)


def test_without_kernels_nothing_is_traced(monkeypatch):
    monkeypatch.delattr(cache, "capture")
    with backends.using(PLAIN):
        assert_close(fuse(plain)(X), plain(X))


def test_a_function_with_no_pool_runs_as_it_is(monkeypatch):
    monkeypatch.delattr(replay.Replay, "__call__")
    assert fuse(lambda x: x + 1)(mx.zeros(2)).tolist() == [1, 1]


def test_a_child_may_be_generic(rehearsal):
    class Stem(nn.Module, typing.Generic[typing.TypeVar("T")]):
        def __call__(self, x):
            return mlxpool.max_pool2d(nn.relu(x), 2)

    assert mlxpool.fuse(nn.Sequential(Stem[int]()))(mx.ones((1, 2, 2, 1))).item() == 1
    assert rehearsal == ["Transformed"]
