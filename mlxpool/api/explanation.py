"""Reports how a pooling call would run."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from mlxpool.core.problem import Problem
from mlxpool.runtime import backends
from mlxpool.runtime.base import Backend, Explanation

_Entry = TypeVar("_Entry")
_Listener = Callable[[Backend, Problem, str], None]
_listeners: ContextVar[tuple[_Listener, ...]] = ContextVar("mlxpool_listeners", default=())


def record(backend: Backend, problem: Problem, name: str) -> None:
    for listener in _listeners.get():
        listener(backend, problem, name)


@contextmanager
def _logging(describe: Callable[[Backend, Problem, str], _Entry]) -> Iterator[list[_Entry]]:
    log: list[_Entry] = []
    token = _listeners.set((*_listeners.get(), lambda *call: log.append(describe(*call))))
    try:
        yield log
    finally:
        _listeners.reset(token)


def recording() -> AbstractContextManager[list[Explanation]]:
    """Yields a list that gains one explanation for each pooling call made inside."""
    return _logging(lambda backend, problem, name: backend.explain(problem, name))


def problem_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Problem:
    """The first problem that a call poses. No kernel is compiled for it."""
    with backends.use_backend("mlx"), _logging(lambda _, problem, __: problem) as log:
        function(*args, **kwargs)
    return log[0]


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The back end, kernel variant, vector width and threadgroup of `function(*args, **kwargs)`.

    `function` is a pooling function or layer. Its arguments are not evaluated. If it pools more
    than once, the first pool is described.
    """
    if not callable(function):
        raise TypeError(f"function must be a pooling function or layer, but got {function!r}")
    with recording() as log:
        function(*args, **kwargs)
    if not log:
        raise ValueError(f"function {function!r} made no mlxpool call, so there is nothing to show")
    return log[0]
