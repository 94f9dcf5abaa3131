"""The way in for every call: picks the back end, and attaches the op's rules."""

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

_places: dict[str, Placed] = {}
_default_device_lock = threading.RLock()


def apply(problem: Problem, arrays: Sequence[mx.array], stream: StreamOrDevice = None) -> Arrays:
    """The op's results, lazy and transformable."""
    on = _placed(stream)
    backend = backends.choose(on.stream)
    for listener in listeners.get():
        listener(backend, problem, on.stream.device)
    return _run(backend, on, False, problem, *arrays)


def run(problem: Problem, arrays: Sequence[mx.array], stream: StreamOrDevice = None) -> Arrays:
    """`apply` for work that is not a pool, and so stays out of explanations."""
    on = _placed(stream)
    return _run(backends.choose(on.stream), on, False, problem, *arrays)


def is_empty(problem: Problem) -> bool:
    """Whether there is nothing to compute, so that the results are zeros."""
    return 0 in problem.operands[0].shape or all(0 in spec.shape for spec in problem.results)


def _placed(stream: StreamOrDevice) -> Placed:
    """One for each stream. Equal streams hash differently, but have the same name."""
    placed = resolved(stream)
    if (on := _places.get(name := repr(placed))) is None:
        facts = internals.cpu_puts_in_order.holds, internals.cpu_sums_in_float32.holds
        on = _places[name] = Placed(placed, *facts)
    return on


def _run(
    backend: Backend, on: Placed, is_in_rule: bool, problem: Problem, *arrays: mx.array
) -> Arrays:
    if (intercept := interceptor.get()) and (results := intercept(problem, arrays, on.stream)):
        return results
    if backends.exporting():
        return _bare(problem, backend, Placed(on.stream))(*arrays)
    function = _function(problem, backend, on)
    return (function.transformable if is_in_rule else function.quickest)(*arrays)


def _bare(problem: Problem, backend: Backend, on: Placed) -> Function:
    if problem.dtype == mx.float64 and not on.is_cpu:
        raise BadType("x is float64, which a GPU cannot pool; cast it or pass stream=mx.cpu")
    if is_empty(problem):
        return lambda *_: tuple(on.zeros(*spec) for spec in problem.results)
    return partial(backend.run, problem, on)


class _Function:
    """A problem on one back end and stream. Either of its two ways in serves any call."""

    def __init__(self, problem: Problem, backend: Backend, on: Placed) -> None:
        self._problem, self._run = problem, partial(_run, backend, on, True)
        self._bare = bare = _bare(problem, backend, on.behind_rules)
        self._has_run = False
        if is_empty(problem):
            self.quickest = self.transformable = bare
            return
        self._ruled = ruled = with_rules(problem, on, bare, self._run, backend.has_kernels)
        self.quickest = self.transformable = ruled
        if problem.dtype == mx.float64:
            self.quickest = self.transformable = partial(_in_float64, on, bare, ruled)
        elif backend.has_kernels:
            training = problem.op.for_training(problem)
            self._training = None if training == problem.op else training
            self.quickest = self._before_replay
            self.transformable = self._minding_gradients if self._training else ruled
        elif on.is_cpu and problem.op.is_cheap_to_compile(problem):
            self.quickest = internals.replayed(ruled, bare, problem.operands)

    def _in_training(self, arrays: Arrays) -> Arrays | None:
        if not (self._training and internals.differentiating()):
            return None
        results = self._run(self._problem.with_op(self._training), *arrays)
        return results[: len(self._problem.results)]

    def _minding_gradients(self, *arrays: mx.array) -> Arrays:
        return self._in_training(arrays) or self._ruled(*arrays)

    def _before_replay(self, *arrays: mx.array) -> Arrays:
        """Recording a replay costs as much as several calls, and many shapes come only once."""
        # A program that only trains never compiles the kernels that a replay would hold.
        if results := self._in_training(arrays):
            return results
        if not self._has_run:
            self._has_run = True
            return self._ruled(*arrays)
        self.quickest = internals.replayed(self.transformable, self._bare, self._problem.operands)
        return self.quickest(*arrays)


_function = lru_cache(maxsize=1024)(_Function)


def _in_float64(on: Placed, bare: Function, ruled: Function, *arrays: mx.array) -> Arrays:
    """mx.custom_function adds a step on the default stream, where a GPU would refuse float64."""
    if mx.default_device().type == mx.cpu:
        return ruled(*arrays)
    if not internals.is_traced(arrays):
        return bare(*arrays)
    with _default_device_lock, mx.stream(on.stream):
        return ruled(*arrays)
