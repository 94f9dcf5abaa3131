"""The way in for every call: picks the back end, and attaches the op's rules."""

import math
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

import mlx.core as mx

from mlxpool.core.autodiff import with_rules
from mlxpool.core.errors import BadType
from mlxpool.core.problem import Arrays, Problem
from mlxpool.core.streams import Placed, StreamOrDevice, resolved
from mlxpool.runtime import backends, internals
from mlxpool.runtime.plain import Backend

Function = Callable[..., Arrays]
# Sees every problem first, those of derivative rules too. Returning None lets it run as usual.
Interceptor = Callable[[Problem, Arrays, Any], Arrays | None]
interceptor: ContextVar[Interceptor | None] = ContextVar("mlxpool_interceptor", default=None)
# Hear of each call that a user makes, with its device.
Listener = Callable[[Backend, Problem, mx.Device], None]
listeners: ContextVar[tuple[Listener, ...]] = ContextVar("mlxpool_listeners", default=())

_default_device_lock = threading.RLock()


def apply(problem: Problem, arrays: Sequence[mx.array], stream: StreamOrDevice = None) -> Arrays:
    """The op's results, lazy and transformable."""
    placed = resolved(stream)
    backend = backends.choose(placed)
    for listener in listeners.get():
        listener(backend, problem, placed.device)
    return _run(backend, placed, problem, *arrays)


def run(problem: Problem, arrays: Sequence[mx.array], stream: StreamOrDevice = None) -> Arrays:
    """`apply` for work that is not a pool, and so stays out of explanations."""
    placed = resolved(stream)
    return _run(backends.choose(placed), placed, problem, *arrays)


def is_empty(problem: Problem) -> bool:
    """Whether there is nothing to compute, so that the results are zeros."""
    op = problem.op
    nothing_in = not math.prod(op.operands(problem)[0].shape)
    return nothing_in or not any(math.prod(spec.shape) for spec in op.results(problem))


def _run(backend: Backend, stream: Any, problem: Problem, *arrays: mx.array) -> Arrays:
    if (intercept := interceptor.get()) and (results := intercept(problem, arrays, stream)):
        return results
    if backends.exporting():
        return _bare(problem, backend, Placed(stream))(*arrays)
    return _function(problem, backend, _Named(stream))(*arrays)


class _Named(str):
    """A stream as a key. Equal streams hash differently, but have the same name."""

    stream: Any

    def __new__(cls, stream: Any) -> "_Named":
        name = super().__new__(cls, repr(stream))
        name.stream = stream
        return name


def _bare(problem: Problem, backend: Backend, on: Placed) -> Function:
    if problem.dtype == mx.float64 and on.stream.device.type != mx.cpu:
        raise BadType("x is float64, which a GPU cannot pool; cast it or pass stream=mx.cpu")
    if is_empty(problem):
        return lambda *_: tuple(on.zeros(*spec) for spec in problem.op.results(problem))
    return partial(backend.run, problem, on)


@lru_cache(maxsize=1024)
def _function(problem: Problem, backend: Backend, named: _Named) -> Function:
    on = Placed(
        named.stream, internals.cpu_puts_in_order.holds, internals.cpu_sums_in_float32.holds
    )
    bare = _bare(problem, backend, on.behind_rules())
    if is_empty(problem):
        return bare
    ruled = with_rules(problem, on, bare, partial(_run, backend, on.stream), backend.has_kernels)
    is_plain_cpu = on.is_cpu and not backend.has_kernels and problem.dtype != mx.float64
    if is_plain_cpu and problem.op.is_cheap_to_compile(problem):
        return internals.replayed(ruled, bare, problem.op.operands(problem))
    if problem.dtype == mx.float64:
        return partial(_in_float64, on, bare, ruled)
    if not backend.has_kernels:
        return ruled
    if (training := problem.op.for_training(problem)) == problem.op:
        return _replayed_if_repeated(problem, ruled, bare, lambda: False)

    def traced(*arrays: mx.array) -> Arrays:
        if internals.differentiating():
            results = _run(backend, on.stream, problem.with_op(training), *arrays)
            return results[: len(problem.op.results(problem))]
        return ruled(*arrays)

    # A program that only trains never compiles the kernels of `bare`.
    return _replayed_if_repeated(problem, traced, bare, internals.differentiating)


def _replayed_if_repeated(
    problem: Problem, function: Function, bare: Function, waits: Callable[[], bool]
) -> Function:
    """Recording a replay costs as much as several calls, and many shapes come only once."""
    calls, replay = 0, None

    def call(*arrays: mx.array) -> Arrays:
        nonlocal calls, replay
        if replay is None:
            if (calls := calls + 1) == 1 or waits():
                return function(*arrays)
            replay = internals.replayed(function, bare, problem.op.operands(problem))
        return replay(*arrays)

    return call


def _in_float64(on: Placed, bare: Function, ruled: Function, *arrays: mx.array) -> Arrays:
    """mx.custom_function adds a step on the default stream, where a GPU would refuse float64."""
    if mx.default_device().type == mx.cpu:
        return ruled(*arrays)
    if not internals.is_traced(arrays):
        return bare(*arrays)
    with _default_device_lock, mx.stream(on.stream):
        return ruled(*arrays)
