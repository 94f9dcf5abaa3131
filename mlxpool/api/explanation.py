"""Reports how a pooling call would run."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import mlx.core as mx

from mlxpool.core import host
from mlxpool.core.problem import Problem
from mlxpool.runtime import backends, dispatch, sources
from mlxpool.runtime.explanation import Explanation
from mlxpool.runtime.gpu import steps_of
from mlxpool.runtime.plain import Backend
from mlxpool.schedules import tables

_Entry = TypeVar("_Entry")


@contextmanager
def _logging(describe: Callable[[Backend, Problem, mx.Device], _Entry]) -> Iterator[list[_Entry]]:
    log: list[_Entry] = []
    listeners = (*dispatch.listeners.get(), lambda *call: log.append(describe(*call)))
    with backends.setting(dispatch.listeners, listeners):
        yield log


def explanation_of(backend: Backend, problem: Problem, device: mx.Device) -> Explanation:
    if dispatch.is_empty(problem):
        return Explanation(backend.name, "empty" if backend.has_kernels else "plain")
    programs = partial(sources.programs, backend, problem, device)
    return replace(backend.explain(problem, device), _programs=programs)


def recording() -> AbstractContextManager[list[Explanation]]:
    """Yields a list that gains one explanation for each pooling call made inside."""
    return _logging(explanation_of)


def problems_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Problem]:
    """Every problem that a call poses to a GPU, its rules' too. No kernel is compiled for them."""
    return problems_for(tables.APPLE, partial(function, *args, **kwargs))


def problems_for(table: tables.Table, call: Callable[[], Any]) -> list[Problem]:
    """The same for a given kind of GPU, on which it depends what `fuse` fuses."""
    posed: list[Problem] = []
    with backends.using(_Noting(posed, table)):
        call()
    return list(dict.fromkeys(posed))


class _Noting(Backend):
    has_kernels = True
    serves_any_stream = True

    def __init__(self, posed: list[Problem], table: tables.Table) -> None:
        self._posed, self.table = posed, table

    def run(self, problem: Problem, on: Any, *arrays: mx.array) -> tuple[mx.array, ...]:
        self._posed += steps_of(problem)
        return tuple(on.zeros(*spec) for spec in problem.op.results(problem))


def problem_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Problem[Any]:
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
    with recording() as log, backends.setting(host.may_read, False):
        function(*args, **kwargs)
    if not log:
        raise ValueError(f"function {function!r} made no mlxpool call, so there is nothing to show")
    return log[0]
