"""However Python holds a value, a fused function sees it change, or runs unfused and says so."""

import abc
import array
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import itertools
import os
import random
import sys
import threading
import types
import typing
import warnings
import weakref
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlxpool
from mlxpool import fuse, max_pool2d
from tests.comparing import assert_close
from tests.fusion.programs import values

pytestmark = pytest.mark.usefixtures("uncompiled")

X = values(random.Random(0), (2, 4, 4, 4), mx.float32)
FOLLOWED, UNFUSED = {}, {}


def followed(make):
    """`make` gives a function that reads a gain, and one that sets it. The gain starts as 1."""
    return FOLLOWED.setdefault(make.__name__, make)


def unfused(make):
    return UNFUSED.setdefault(make.__name__, make)


class Plain:
    pass


def by_key(container, key="gain"):
    return lambda: container[key], functools.partial(container.__setitem__, key)


def by_name(owner):
    return lambda: getattr(owner, "gain", 1), functools.partial(setattr, owner, "gain")


for _kind in (dict, collections.OrderedDict, collections.UserDict):
    FOLLOWED[_kind.__name__] = lambda kind=_kind: by_key(kind(gain=1))
FOLLOWED["ChainMap"] = lambda: by_key(collections.ChainMap({}, {"gain": 1}))
FOLLOWED["list"] = lambda: by_key([0, 1], -1)
FOLLOWED["UserList"] = lambda: by_key(collections.UserList([1]), 0)
FOLLOWED["absent attribute"] = lambda: by_name(Plain())
FOLLOWED["absent from a namespace"] = lambda: by_name(types.SimpleNamespace())
FOLLOWED["absent from a module"] = lambda: by_name(types.ModuleType("flags"))
FOLLOWED["absent from a layer"] = lambda: by_name(nn.Module())
FOLLOWED["absent from a class"] = lambda: by_name(type("Flags", (), {}))
FOLLOWED["absent from a function"] = lambda: by_name(lambda: None)
FOLLOWED["empty slot"] = lambda: by_name(type("Slotted", (), {"__slots__": ("gain",)})())
UNFUSED["deque"] = lambda: by_key(collections.deque([1]), 0)
UNFUSED["thread-local"] = lambda: by_name(threading.local())


@followed
def closure():
    gain = 1

    def change(value):
        nonlocal gain
        gain = value

    return lambda: gain, change


@followed
def global_that_hides_a_builtin():
    scope = {"__name__": "notebook"}
    exec("def read(): return len([0])", scope)
    return scope["read"], lambda value: scope.update(len=lambda _: value)


@followed
def global_of_a_method():
    scope = {"GAIN": 1, "__name__": "notebook"}
    exec("class A:\n def f(self): return GAIN\nclass B(A):\n def f(s): return super().f()", scope)
    return scope["B"]().f, functools.partial(scope.__setitem__, "GAIN")


@followed
def reloaded_code():
    def read(gains={}):  # noqa: B006
        return 1

    def change(value):
        read.__code__, read.__defaults__ = (lambda gains: gains[0]).__code__, ([value],)

    return read, change


@followed
def keyword_default():
    def read(*, gain=1):
        return gain

    return read, functools.partial(read.__kwdefaults__.__setitem__, "gain")


@followed
def override_added_to_a_subclass():
    base = type("Base", (), {"gain": lambda self: 1})
    instance = type("Derived", (base,), {})()
    return lambda: instance.gain(), lambda value: setattr(type(instance), "gain", lambda _: value)


@followed
def patched_base_of_a_layer():
    layer = type("Gain", (type("Base", (nn.Identity,), {}),), {})()
    base = type(layer).__base__
    return lambda: layer(1), lambda value: setattr(base, "__call__", lambda self, x: value)


@followed
def changed_class():
    instance = type("One", (), {"gain": 1})()

    def change(value):
        instance.__class__ = type("Other", (), {"gain": value})

    return lambda: instance.gain, change


@followed
def computed_name():
    owner = Plain()
    owner.gain_2 = 1
    return lambda: getattr(owner, f"gain_{1 + 1}"), functools.partial(setattr, owner, "gain_2")


@followed
def every_attribute():
    owner = Plain()
    return lambda: [1, *vars(owner).values()][-1], functools.partial(setattr, owner, "gain")


@followed
def every_parameter():
    layer = nn.Module()
    return lambda: {"gain": 1, **layer}["gain"], functools.partial(layer.__setitem__, "gain")


@followed
def property_and_operator():
    class Gain(abc.ABC):  # noqa: B024
        hidden = 1

        @property
        def shown(self):
            return self[0]

        def __getitem__(self, _):
            return self.hidden

    gain = Gain()
    return lambda: gain.shown, functools.partial(setattr, gain, "hidden")


@followed
def dictionary_with_attributes():
    class Config(dict):
        __getattr__ = dict.__getitem__

    config = Config(gain=1)
    return lambda: config.gain, functools.partial(config.__setitem__, "gain")


@followed
def dataclass_as_a_dictionary():
    config = dataclasses.make_dataclass("Config", ["gain"])(1)
    return lambda: dataclasses.replace(config).gain, functools.partial(setattr, config, "gain")


@followed
def named_tuple():
    class Held(typing.NamedTuple):
        gains: list

    held = Held([1])
    return lambda: held._replace().gains[-1], held.gains.append


@followed
def partial_and_bound_method():
    gains = {}
    return functools.partial(gains.get, "gain", 1), functools.partial(gains.__setitem__, "gain")


@followed
def generator_and_context():
    read, change = closure()

    @contextlib.contextmanager
    def giving():
        yield next(read() for _ in range(1))

    def within():
        with giving() as gain:
            return gain

    return within, change


@followed
def caught_absence():
    gains = {}

    def read():
        try:
            return gains["gain"]
        except KeyError:
            return 1

    return read, functools.partial(gains.__setitem__, "gain")


@followed
def import_inside():
    module = sys.modules["settings_of_a_test"] = types.ModuleType("settings_of_a_test")
    module.gain = 1

    def read():
        from settings_of_a_test import gain

        return gain

    return read, functools.partial(setattr, module, "gain")


@followed
def registered_subclass():
    kind, (read, change) = type("Registered", (), {}), closure()
    collections.abc.Sequence.register(kind)
    instance = kind()
    return lambda: read() if isinstance(instance, collections.abc.Sequence) else 0, change


@unfused
def method_of_an_enumeration():
    read, change = closure()

    class Mode(enum.Enum):
        ON = 1

        def gain(self):
            return read()

    return lambda: Mode.ON.gain(), change


@followed
def own_getattribute():
    class Config:
        gain = None

        def __getattribute__(self, name):
            return super().__getattribute__(name)

    config = Config()
    return lambda: 1 if config.gain is None else config.gain, by_name(config)[1]


@followed
def slot_beneath_a_property():
    read, change = closure()
    base = type("Base", (), {"__slots__": ("gain",)})
    instance = type("Derived", (base,), {"__slots__": (), "gain": property(lambda _: read())})()
    return lambda: instance.gain, change


@followed
def copied_object():
    owner = Plain()
    copy.copy(owner)
    return lambda: getattr(copy.copy(owner), "gain", 1), by_name(owner)[1]


@unfused
def generic_alias():
    read, change = closure()

    class Scale(typing.Generic[typing.AnyStr]):
        def gain(self):
            return read()

    alias = Scale[str]
    return lambda: alias().gain(), change


@unfused
def attribute_of_a_fused_function():
    return by_name(fuse(abs))


@unfused
def context_variable():
    variable = contextvars.ContextVar("gain", default=1)
    return lambda: variable.get(), variable.set


@unfused
def weak_reference():
    owner = Plain()
    reference = weakref.ref(owner)
    return lambda: getattr(reference(), "gain", 1), functools.partial(setattr, owner, "gain")


@unfused
def cleared_cache():
    read, change = closure()
    cached = functools.cache(read)
    return lambda: cached(), lambda value: (change(value), cached.cache_clear())


def gained(read):
    return lambda x: max_pool2d(x * read(), 2)


@pytest.mark.parametrize("form", [float, mx.array], ids=["number", "array"])
@pytest.mark.parametrize("name", FOLLOWED)
def test_a_change_is_followed(name, form, rehearsal):
    read, change = FOLLOWED[name]()
    fused = fuse(gained(read))
    for gain in (1.0, 2.0, -3.0, 2.0):
        if gain != 1:
            change(form(gain))
        rehearsal.clear()
        assert_close(fused(X), max_pool2d(X * gain, 2, stream=mx.cpu))
        assert rehearsal[0] == "Transformed"


@pytest.mark.usefixtures("rehearsal")
@pytest.mark.parametrize("name", UNFUSED)
def test_what_cannot_be_followed_runs_unfused(name):
    assert_unfused_and_right(*UNFUSED[name]())


def assert_unfused_and_right(read, change):
    fused = fuse(gained(read))
    with pytest.warns(mlxpool.FusionWarning, match=Path(__file__).name):
        for gain in (1, 2, 3):
            change(gain)
            assert_close(fused(X), max_pool2d(X * gain, 2))


def test_the_environment_is_followed(rehearsal, monkeypatch):
    fused = fuse(gained(lambda: int(os.getenv("GAIN", "1"))))
    assert fused(mx.ones((1, 2, 2, 1))).item() == 1
    monkeypatch.setenv("GAIN", "2")
    assert fused(mx.ones((1, 2, 2, 1))).item() == 2
    assert rehearsal[-1] == "Transformed"


@pytest.mark.usefixtures("rehearsal")
def test_the_world_outside_is_read_at_every_call(tmp_path):
    path, table, numbers = tmp_path / "gain", np.ones(1), array.array("i", [1])

    def written(gain):
        path.write_text(str(gain))

    for read in (path.read_text, lambda: open(path).read(), lambda: np.loadtxt(path)):  # noqa: SIM115
        assert_unfused_and_right(lambda read=read: float(read()), written)
    assert_unfused_and_right(lambda: mx.array(table), table.fill)
    assert_unfused_and_right(*by_key(numbers, 0))
    counter = itertools.count(1)
    assert_unfused_and_right(lambda: next(counter), lambda gain: None)


@pytest.mark.usefixtures("rehearsal")
@pytest.mark.parametrize("contents", [mx.array.item, float, np.array, lambda x: 2 * bool(x)])
def test_a_caught_error_of_the_trace_counts(contents):
    two = mx.array(2.0)

    def read():
        with contextlib.suppress(BaseException):
            return float(contents(two))
        return 0

    with pytest.warns(mlxpool.FusionWarning, match="needs the contents"):
        assert_close(fuse(gained(read))(X), max_pool2d(X * 2, 2))


@pytest.mark.usefixtures("rehearsal")
def test_a_side_effect_happens_once_for_each_call(capsys):
    log, state = [], Plain()
    state.calls = 0

    def function(x):
        try:
            log.append(x.shape)
            print("called")
            return max_pool2d(-x, 2)
        finally:
            state.calls += 1

    fused = fuse(function)
    with pytest.warns(mlxpool.FusionWarning):
        for _ in range(40):
            fused(X)
    assert len(log) == state.calls == capsys.readouterr().out.count("called") == 40


def test_one_array_as_two_arguments(rehearsal):
    def block(x, y):
        x *= 2
        return max_pool2d(x + y, 2)

    fused = fuse(block)
    for is_same, wanted in ((False, 3), (True, 4), (False, 3)):
        x = mx.ones((1, 2, 2, 1))
        assert fused(x, x if is_same else copy.copy(x)).item() == wanted
        assert x.sum().item() == 8
    assert rehearsal == ["Transformed"] * 3


def test_stored_and_returned_arrays_are_live_and_keep_their_identity(rehearsal):
    @dataclasses.dataclass
    class Output:
        pooled: mx.array
        given: mx.array

    class Hooked(nn.Module):
        def __call__(self, x, features):
            self.last = features["last"] = nn.relu(x)
            return Output(max_pool2d(self.last - 1, 2), x), self.last

    model, features = fuse(Hooked()), {}
    for x in (X, -X, X):
        output, last = model(x, features)
        assert type(output) is Output and output.given is x
        assert last is model.last is features["last"]
        assert_close(last, nn.relu(x))
    assert rehearsal == ["Transformed"] * 3


@pytest.mark.usefixtures("rehearsal")
def test_another_thread_never_sees_a_placeholder(monkeypatch):
    model, seen = nn.Sequential(nn.BatchNorm(4), mlxpool.nn.MaxPool2d(2)), []
    norm, mark = model.layers[0], mlxpool.fusion.graph.tracing.mark
    mx.eval(model.parameters())

    def marking_while_another_reads(*args):
        reader = threading.Thread(
            target=lambda: seen.append(norm.weight.tolist() + norm.running_var.tolist())
        )
        reader.start()
        reader.join()
        return mark(*args)

    monkeypatch.setattr(mlxpool.fusion.graph.tracing, "mark", marking_while_another_reads)
    assert not mlxpool.explain(fuse(model), X).refusal
    assert len(seen) > 5 and all(each == [1] * 8 for each in seen)


def test_lengths_in_a_list_never_stop_fusing(rehearsal):
    def function(x, lengths):
        return mlxpool.stats_pool(nn.relu(x), lengths), x.mean(1)

    fused, x = fuse(function), mx.random.normal((1, 80, 8))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for n in range(2, 80):
            assert_close(fused(x, [n])[0], function(x, [n])[0])
    assert rehearsal.count("Sweep") == 78
    with pytest.raises(ValueError, match="lengths"):
        fused(x, [81])


def test_entries_of_a_batch_that_are_not_read_may_change(rehearsal):
    fused = fuse(lambda batch: mlxpool.stats_pool(-batch["x"], batch["lengths"]))
    for n in range(80):
        batch = {"x": X[0], "lengths": [n % 5] * 4, "path": f"{n}.wav", "step": n}
        assert_close(fused(batch), mlxpool.stats_pool(-X[0], [n % 5] * 4))
    assert not mlxpool.explain(fused, batch).refusal


@pytest.mark.usefixtures("rehearsal")
@pytest.mark.filterwarnings("ignore::mlxpool.FusionWarning")
def test_a_copy_answers_as_the_real_thing_would(monkeypatch):
    held = collections.deque([1])
    order = {3, 11, 19, 4, 27}

    def matched(given=held):
        match given:
            case [_]:
                return 2
        return 3

    monkeypatch.setattr(mx.array, "gain", lambda x: len(held), raising=False)
    for read in (
        matched,
        lambda a=held, b=held: 2 if a is b else 3,
        lambda: len(getattr(nn.relu, "__name__", "")) + isinstance(nn.relu, functools.partial),
        lambda: sum(i * k for i, k in enumerate(order)),
        lambda: len(Plain.__subclasses__()),
        lambda: X.gain(),
    ):
        fused = fuse(gained(read))
        for _ in range(2):
            assert_close(fused(X), gained(read)(X))
            held.append(type("Another", (Plain,), {}))


def test_a_compiled_helper_keeps_its_changes_to_itself(rehearsal):
    @mx.compile
    def gate(x):
        x += 1
        return x

    assert_close(fuse(lambda x: max_pool2d(gate(x) * x, 2))(X), max_pool2d((X + 1) * X, 2))
    assert rehearsal[0] == "Transformed"


def test_a_custom_function_is_followed(rehearsal):
    mx.enable_compile()
    read, change = closure()
    scaled = mx.custom_function(lambda x: x * read())
    fused = fuse(lambda x: max_pool2d(-scaled(x), 2))
    for gain in (1, 2):
        change(gain)
        assert fused(mx.ones((1, 2, 2, 1))).item() == -gain
    assert rehearsal


@pytest.mark.usefixtures("rehearsal")
def test_an_interrupt_comes_through():
    def interrupted(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mlxpool.explain(fuse(interrupted), X)


def test_a_list_that_is_read_is_followed_by_value(rehearsal):
    fused = fuse(lambda x, sizes: max_pool2d(-x, sizes[0]))
    assert [fused(X, [size]).shape[1] for size in (1, 2, 3, 2)] == [4, 2, 1, 2]
    assert rehearsal == ["Transformed"] * 4


def test_indices_keep_their_plane_into_and_out_of_a_fused_function(rehearsal):
    pool = fuse(lambda x: max_pool2d(-x, 2, return_indices=True))
    unpool = fuse(lambda y, indices: -mlxpool.max_unpool2d(y, indices, 2))
    assert unpool(*pool(X)).shape == X.shape and rehearsal[0] == "Transformed"
    with pytest.raises(ValueError, match=r"output_size=\(5, 5\)"):
        unpool(*pool(mx.zeros((2, 5, 5, 4))))


def test_a_python_module_that_gives_way_to_another(rehearsal, uncompiled):
    fused = mlxpool.fuse(lambda x, settings: mlxpool.max_pool2d(x * settings.scale, 2))
    for scale in (2.0, 5.0):
        settings = types.ModuleType("settings")
        settings.scale = scale
        assert fused(mx.ones((1, 2, 2, 1)), settings).item() == scale
    assert rehearsal == ["Transformed"] * 2
