"""A replay is proven against its trace, so a wrong rule costs speed and never an answer."""

import copy
import dataclasses
import random

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlxpool
from mlxpool.fusion import gradients
from mlxpool.fusion.graph import replay, tracing
from mlxpool.runtime import backends
from tests.comparing import assert_close
from tests.fusion.conftest import Rehearsing
from tests.fusion.programs import assert_same, outcome, values

pytestmark = pytest.mark.usefixtures("uncompiled")

X = values(random.Random(0), (4, 4, 4), mx.float32)
IDS = mx.array([2, 0, 1])


def assigned(x, index, value):
    x = copy.copy(x)
    x[index] = value
    return x


def whole(x):
    return (x * 4).astype(mx.int32) % 5


def elementwise(name, function):
    arity = function.__nb_signature__[0][0].partition("*")[0].count(": ")
    return lambda x: function(*[x := prepared(name, x), x.swapaxes(1, 2), -x][:arity])


def prepared(name, x):
    if "Bitwise" in name or "Shift" in name:
        return whole(x)
    return x + 1j * x[::-1] if name in ("Conjugate", "Imag", "Real") else x / 8 + 0.5


USES = {
    **{name: elementwise(name, op.function) for name, op in replay.ELEMENTWISE.items()},
    **{name: lambda x, f=f: f(x, (0, -1), keepdims=True) for name, f in replay.REDUCTIONS.items()},
    "Arange": lambda x: x[:, IDS],
    "ArgReduce": lambda x: x.argmin(-2),
    "AsStrided": lambda x: nn.AvgPool1d(2, 1)(x + 1j),
    "AsType": lambda x: (x * 1.001).astype(mx.float16),
    "Broadcast": lambda x: x + x[:1, :, :1],
    "Concatenate": lambda x: mx.concatenate([x, -x], -2),
    "Constant": lambda x: x * 3,
    "Convolution": lambda x: mx.conv1d(x, x[:, :2], 2, 1, 2),
    "Full": lambda x: mx.full(x.shape, x[0]),
    "Gather": lambda x: x[IDS, IDS[::-1]],
    "LogSumExp": lambda x: x.logsumexp(-1),
    "MaskedScatter": lambda x: assigned(x, x > 0, 7),
    "Matmul": lambda x: x @ x.swapaxes(0, 2),
    "Prod": lambda x: x.prod((0, -1)),
    "Reshape": lambda x: x.reshape(2, -1) + mx.arange(32),
    "Round": mx.round,
    "Scan": lambda x: x.cumsum(-2, reverse=True, inclusive=False),
    "Scatter": lambda x: x.at[IDS].add(x[:3]),
    "Slice": lambda x: x[:-1, ::-2, 1:],
    "SliceUpdate": lambda x: assigned(x, (slice(-1), slice(None, None, -2)), x[1:, :2]),
    "Split": lambda x: x.split(2, -2)[1],
    "Transpose": lambda x: x.transpose(1, 2, 0),
    "View": lambda x: x.view(mx.int32) // 2**20,
}


def pooling(use):
    def function(x):
        y = use(x)
        y = (y.real + 2 * y.imag if y.dtype == mx.complex64 else y).astype(mx.float32)
        return mlxpool.avg_pool1d(y.reshape(1, -1, 1) * 2, 1)

    return function


def changed(value):
    if isinstance(value, tuple):
        return [value[::-1], *((each, *value[1:]) for each in changed(value[0]))] if value else []
    if isinstance(value, str):
        return ["0"]
    return (
        [not value] if isinstance(value, bool) else [mx.int16] if value == mx.int32 else [value + 1]
    )


def mistakes(rule, met):
    """Rules that drop or change one argument, operand or type, at whichever node they meet.

    `met` holds the arguments of those nodes, so that no time goes to changes that change nothing.
    """

    def with_arguments(change):
        def mistaken(node, *arrays):
            return rule(dataclasses.replace(node, arguments=change(node.arguments)), *arrays)

        return mistaken

    def altered(position, which):
        def change(arguments):
            others = changed(arguments[position])[which:][:1] if position < len(arguments) else []
            return (*arguments[:position], *others, *arguments[position + len(others) :])

        return change

    changes = [lambda arguments: arguments[:-1]]
    changes += [altered(i, which) for i in range(7) for which in range(2)]
    yield from (with_arguments(f) for f in changes if any(f(each) != each for each in met))
    yield lambda node, *arrays: rule(node, *arrays[::-1])
    yield lambda node, *arrays: rule(
        node, *(-x if x.dtype == mx.float32 else x * 0 for x in arrays)
    )
    yield lambda node, *arrays: rule(dataclasses.replace(node, shape=node.shape[::-1]), *arrays)
    yield lambda node, *arrays: rule(dataclasses.replace(node, dtype=mx.bfloat16), *arrays)


@pytest.mark.filterwarnings("ignore::mlxpool.FusionWarning")
@pytest.mark.parametrize("name", replay._RULES)
def test_a_mistaken_rule_gives_no_wrong_result(name, monkeypatch):
    function, has_gradient = pooling(USES[name]), True
    try:
        wanted = outcome(function, [X])
    except (RuntimeError, ValueError):  # MLX has no derivative for it
        wanted, has_gradient = outcome(function, [X], gradients=False), False

    def refusal():
        gradients.derive.cache_clear()
        with backends.using(Rehearsing()):
            fused = mlxpool.fuse(function)
            for pair in zip(outcome(fused, [X], has_gradient), wanted, strict=True):
                assert_close(*pair)
            return mlxpool.explain(fused, X).refusal

    rule, met, refusals = replay._RULES[name], [], []

    def watched(node, *arrays):
        met.append(node.arguments)
        return rule(node, *arrays)

    monkeypatch.setitem(replay._RULES, name, watched)
    assert not refusal() and met
    for mistaken in mistakes(rule, met):
        monkeypatch.setitem(replay._RULES, name, mistaken)
        refusals.append(refusal())
    assert any("cannot rebuild" in each for each in refusals)


@pytest.mark.usefixtures("rehearsal")
@pytest.mark.parametrize("name", ["Multiply", "Reduce", "Reshape", "Slice", "Convolution"])
def test_an_argument_that_a_later_mlx_adds_is_not_ignored(name, monkeypatch):
    def with_a_new_argument(event, inputs, marks):
        is_the_users = event["name"] == name and not proving
        return results(
            {**event, "arguments": [*event["arguments"], *[1] * is_the_users]}, inputs, marks
        )

    def prove(self):
        proving.append(True)
        return real_proof(self)

    proving, results, real_proof = [], tracing._results, replay.Replay.prove
    monkeypatch.setattr(tracing, "_results", with_a_new_argument)
    monkeypatch.setattr(replay.Replay, "prove", prove)
    fused = mlxpool.fuse(lambda x: (mx.conv1d(x, x)[1:] * 2).reshape(3, 2, 2).sum(1))
    assert "cannot rebuild" in mlxpool.explain(fused, X).refusal


def random_slice(rng):
    ends = [None, *range(-6, 7)]
    return slice(rng.choice(ends), rng.choice(ends), rng.choice([None, 1, 2, -1, -2, 5]))


@pytest.mark.parametrize("seed", range(40))
def test_any_slice(seed, rehearsal):
    rng = random.Random(seed)
    index = tuple(random_slice(rng) if rng.random() < 0.6 else slice(None) for _ in range(3))

    def function(x):
        return x[index].sum(1), assigned(x, index, 3).mean(1), x.at[index].add(x[index]).max(1)

    assert_same(function, [X], gradients=bool(X[index].size))
    assert rehearsal


def test_reversing_one_cell(rehearsal):
    assert_same(lambda x: (x[::-1] * 2).mean(1), [X[:1]])
    assert rehearsal


def test_a_negative_end(rehearsal):
    mean = mlxpool.fuse(lambda t: t[:, :-1].mean(1))
    value, gradient = mx.value_and_grad(lambda t: mean(t).sum())(mx.array([[[1.0], [2], [99]]]))
    assert (value.item(), gradient.flatten().tolist()) == (1.5, [0.5, 0.5, 0]) and rehearsal


@pytest.mark.parametrize("dtype", [mx.int32, mx.uint8, mx.bool_])
def test_a_gradient_passes_through_a_cast_as_in_mlx(dtype, rehearsal):
    def pool(x, cast):
        return mlxpool.avg_pool1d(cast * x * 8, 2)

    def gradient(function):
        return mx.grad(lambda x: function(x, x.astype(dtype)).sum())(mx.abs(X))

    inside = mlxpool.fuse(lambda x, _: pool(x, x.astype(dtype)))
    for fused in (inside, mlxpool.fuse(pool)):
        assert_close(gradient(fused), gradient(pool))
    assert "Transformed" in rehearsal


def masked(x):
    return mx.where(mx.array([[1, 0, 1, 1], [0, 0, 0, 0]])[..., None], x, -mx.inf)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: masked(x).max(1),
        lambda x, s: masked(x * s).max(1),
        lambda x, s: (masked(x) * s).max(1),
        lambda x, s: mx.exp(masked(x) * s).sum(1),
        lambda x, s: mlxpool.max_pool1d(masked(x) * s, 3, 1),
    ],
)
def test_what_is_not_differentiated_makes_no_nan(function, rehearsal):
    x, scale = values(random.Random(1), (2, 4, 8), mx.float32), mx.arange(1.0, 9)

    def derivatives(f):
        first = mx.grad(lambda x: f(x, scale).square().sum())
        return [
            mx.grad(lambda x: first(x).sum())(x),
            mx.jvp(lambda x: f(x, scale), [x], [x])[1][0],
            mx.jvp(first, [x], [x])[1][0],
        ]

    for pair in zip(derivatives(mlxpool.fuse(function)), derivatives(function), strict=True):
        assert_close(*pair)
    assert {"Sweep", "Transformed"} & {*rehearsal}
