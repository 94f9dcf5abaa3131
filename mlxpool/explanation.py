"""Reports how a pooling call would run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from mlxpool.backends import Backend
from mlxpool.backends.base import Explanation
from mlxpool.problem import Problem

_log: ContextVar[list[Explanation] | None] = ContextVar("mlxpool_explanations", default=None)


@contextmanager
def recording() -> Iterator[list[Explanation]]:
    """Yields a list that gains one explanation for each pooling call made inside."""
    log: list[Explanation] = []
    outer = _log.get()
    token = _log.set(log)
    try:
        yield log
    finally:
        _log.reset(token)
        if outer is not None:
            outer.extend(log)


def record(backend: Backend, problem: Problem, name: str) -> None:
    log = _log.get()
    if log is not None:
        log.append(backend.explain(problem, name))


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
