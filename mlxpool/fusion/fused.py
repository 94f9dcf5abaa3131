"""The callable that `fuse` returns."""

import functools
import pkgutil
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from types import MethodType
from typing import Any

from mlxpool.fusion.cache import Cache, Prepared
from mlxpool.fusion.capture.reading import Transparent, binds
from mlxpool.fusion.graph import tracing
from mlxpool.fusion.refusals import FusionWarning, Line, Refusal, users_line
from mlxpool.runtime import backends
from mlxpool.runtime.gpu import KernelFailure, is_strict
from mlxpool.runtime.plain import Backend

# Why the function around the current one runs unfused. One cause is reported once.
_outer_refusal: ContextVar[Refusal | None] = ContextVar("mlxpool_refusal", default=None)


class Fused(Transparent):
    """Calls a function with each pool and its neighbours in one kernel."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._cache = Cache()
        self._reported: set[Refusal] = set()
        # As a method: each instance's own traces, by its identity, for as long as it lives.
        self._owned: dict[int, tuple[Fused, weakref.ref[Any]]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        backend = backends.choose()
        if not backend.has_kernels or tracing.in_trace():
            return self.__wrapped__(*args, **kwargs)
        if self._cache.puts_off(args, kwargs):
            return self._put_off(args, kwargs)
        try:
            plan = self._cache.find((self.__wrapped__, args, kwargs), backend)
            arrays = plan.compute() if isinstance(plan, Prepared) else None
        except Exception as error:
            plan, arrays = self._own_fault(error), None
        if isinstance(plan, Refusal):
            return self._refused(plan, args, kwargs)
        if arrays is None:
            return self.__wrapped__(*args, **kwargs)
        return plan.traced.effects.perform(plan.found, arrays)

    def plan(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], backend: Backend
    ) -> Prepared | Refusal:
        """What a call would do."""
        try:
            roots = self.__wrapped__, args, kwargs
            return self._cache.find(roots, backend)
        except Exception as error:
            return self._own_fault(error)

    def _own_fault(self, error: Exception) -> Refusal:
        if is_strict() or isinstance(error, KernelFailure | Warning):
            raise error
        self._cache = Cache()
        self._cache.given_up = Refusal(
            f"of a fault in mlxpool, not in your code: {type(error).__name__}: {error}. "
            "Please report it; MLXPOOL_STRICT=1 shows the traceback"
        )
        return self._cache.given_up

    def _put_off(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def _refused(self, refusal: Refusal, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_news = refusal not in self._reported and refusal != _outer_refusal.get()
        # An error of the function's own comes first, and makes the warning needless.
        if is_news and not refusal.is_error:
            self._report(refusal)
        with backends.setting(_outer_refusal, refusal):
            result = self.__wrapped__(*args, **kwargs)
        if is_news and refusal.is_error:
            self._report(refusal)
        return result

    def _report(self, refusal: Refusal) -> None:
        self._reported.add(refusal)
        line = refusal.line or users_line() or Line("<unknown>", 0)
        name = getattr(self, "__qualname__", type(self.__wrapped__).__name__)
        message = f"{name} runs unfused, because {refusal._replace(line=line)}"
        warnings.warn_explicit(message, FusionWarning, *line)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        if instance is None or not binds(self):
            return self
        if (entry := self._owned.get(key := id(instance))) is None:
            own = object.__new__(type(self))
            vars(own).update(vars(self), _cache=Cache(), _owned={})
            forget = functools.partial(self._owned.pop, key)
            try:
                entry = self._owned[key] = own, weakref.ref(instance, forget)
            except TypeError:  # it has slots, and none for weak references
                return MethodType(self, instance)
        return MethodType(entry[0], instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name where it took its function's place, and otherwise as a call of `fuse`."""
        with suppress(AttributeError, ImportError, KeyError, ValueError):
            if pkgutil.resolve_name(f"{self.__module__}:{vars(self)['__qualname__']}") is self:
                return vars(self)["__qualname__"]
        return pkgutil.resolve_name("mlxpool:fuse"), (self.__wrapped__,)
