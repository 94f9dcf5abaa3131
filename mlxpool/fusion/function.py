"""The callable that `fuse` returns, and its caches."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any

import mlx.core as mx

from mlxpool.fusion import tracing, trees
from mlxpool.fusion.calls import Call, Effects, trace_call
from mlxpool.fusion.graph import Unfusable
from mlxpool.fusion.program import Program
from mlxpool.fusion.state import State
from mlxpool.runtime import backends, internals
from mlxpool.runtime.gpu import KernelFailure

# Each Python value that differs between calls costs a trace, and often a kernel.
_MOST_VARIANTS = 16
_MOST_SHAPES = 256
_MOST_BACKENDS = 4
_OWN_CACHES = "_mlxpool_fused"

# A trace puts placeholders into the captured arrays, which no other call may read meanwhile.
_lock = threading.RLock()


class Traced:
    """A call's program and effects, or else why it runs unfused."""

    def __init__(self, call: Call) -> None:
        self.program: Program | None = None
        self.refusal = ""
        try:
            if not internals.exports_show_the_graph.holds():
                raise Unfusable("this release of MLX does not show a function's graph")
            results, self.effects = trace_call(call)
            self.program = Program(results, call.inputs())
        except Unfusable as reason:
            self.refusal = str(reason)
        except KernelFailure:  # raised only on request, by MLXPOOL_STRICT
            raise
        except Exception as error:  # if the fault is the function's own, running it raises again
            self.refusal = f"tracing it raised {type(error).__name__}: {error}"


class _Variant:
    """The calls that differ only in their arrays."""

    def __init__(self) -> None:
        self._traces: dict[Hashable, Traced] = {}
        self._pending: list[Call] = []
        # This finds the shapes' program and replays it without entering Python. It calls `_run`
        # only for new shapes, and for a transform's arrays.
        self._compiled = mx.compile(self._run)

    def traced(self, call: Call) -> Traced:
        shapes = tuple([(array.shape, array.dtype) for array in call.inputs()])
        key = shapes, repr(mx.default_device())
        return _recent(self._traces, key, lambda: Traced(call), _MOST_SHAPES)

    def run(self, call: Call, inputs: Sequence[mx.array]) -> tuple[list[mx.array], Effects | None]:
        self._pending.append(call)
        try:
            arrays, traced = self._compiled(*inputs)
        finally:
            self._pending.pop()
        return arrays, traced.effects if traced else None

    def _run(self, *inputs: mx.array) -> tuple[list[mx.array], Traced | None]:
        if tracing.is_shapeless():
            return [], None
        traced = self.traced(self._pending[-1])
        return (traced.program(inputs), traced) if traced.program else ([], None)


class Fused:
    """Calls `function`, with each pool and its neighbours in one kernel."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._state: State | None = None
        # By the state's signature, then the arguments' structure, then the back end.
        self._variants: dict[Hashable, dict[Hashable, dict[Hashable, _Variant]]] = {}
        self._current: dict[Hashable, dict[Hashable, _Variant]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not tracing.in_trace():
            with _lock:
                try:
                    call, variant = self._resolve(args, kwargs)
                except Unfusable:
                    pass
                else:
                    inputs = call.inputs()
                    arrays, effects = variant.run(call, inputs)
                    if effects:
                        return effects.perform(call, inputs, arrays)
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        if instance is None:
            return self
        if tracing.in_trace() or not hasattr(instance, "__dict__"):
            return MethodType(self, instance)
        # With caches of their own, instances neither evict each other nor outlive their last use.
        caches = vars(instance).setdefault(_OWN_CACHES, _OwnCaches())
        return MethodType(caches.of(self), instance)

    def traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
        with _lock:
            call, variant = self._resolve(args, kwargs)
            return variant.traced(call)

    def _resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, _Variant]:
        arguments = trees.flatten_call(args, kwargs)
        roots = [self.__wrapped__, *arguments.objects]
        state = self._state
        if state is None or (captured := state.arrays(roots)) is None:
            self._state = None
            state = State(roots)
            captured = state.arrays(roots) or []
            self._current = _entry(self._variants, state.signature, dict)
            self._state = state
        variants = _entry(self._current, arguments.structure, dict)
        variant = _recent(
            variants, (backends.choose(), backends.exporting()), _Variant, _MOST_BACKENDS
        )
        return Call(self.__wrapped__, arguments, state, captured), variant


class _OwnCaches:
    """An instance's own `Fused` for each fused method. A copy of the instance starts afresh."""

    def __init__(self) -> None:
        self._methods: dict[Fused, Fused] = {}

    def of(self, method: Fused) -> Fused:
        if method not in self._methods:
            self._methods[method] = Fused(method.__wrapped__)
        return self._methods[method]

    def __reduce__(self) -> tuple[Any, ...]:
        return _OwnCaches, ()


def _entry(cache: dict[Hashable, Any], key: Hashable, make: Callable[[], Any]) -> Any:
    if (entry := cache.get(key)) is None:
        if len(cache) == _MOST_VARIANTS:
            raise Unfusable(f"the Python values that it reads have taken {_MOST_VARIANTS} forms")
        entry = cache[key] = make()
    return entry


def _recent(cache: dict[Hashable, Any], key: Hashable, make: Callable[[], Any], most: int) -> Any:
    """Like `_entry`, but the oldest entry makes room."""
    if (entry := cache.get(key)) is None:
        if len(cache) == most:
            del cache[next(iter(cache))]
        entry = cache[key] = make()
    return entry
