"""The traces of one function: finds the one that a call passes the guard of, or makes it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import mlx.core as mx

from mlxpool.fusion.capture.calls import random_key
from mlxpool.fusion.capture.capturing import Effects, capture
from mlxpool.fusion.capture.guards import Guard
from mlxpool.fusion.program import Program, program_for
from mlxpool.fusion.refusals import Refusal, Unfusable
from mlxpool.runtime import internals
from mlxpool.runtime.plain import Backend

# Each graph costs kernels, and each form is checked in turn.
_MOST_GRAPHS = _MOST_FORMS = _MOST_REFUSALS = 16
_MOST_SHAPES = 256
_TOO_MANY = Refusal(
    f"the Python values that it reads have taken {_MOST_GRAPHS} forms; "
    "pass a number that changes as an array"
)
_spec, _rank = attrgetter("shape", "dtype"), attrgetter("ndim")


class Traced(NamedTuple):
    program: Program
    literals: tuple[mx.array, ...]
    effects: Effects


class Prepared(NamedTuple):
    """A trace, with what its guard found at this call."""

    traced: Traced
    found: list[Any]
    arrays: Sequence[mx.array]

    def compute(self) -> list[mx.array] | None:
        program, literals, effects = self.traced
        key = (random_key(),) if effects.draws else ()
        return program.compiled(*self.arrays, *literals, *key)


@dataclass
class _Form:
    """The calls that differ only in their arrays."""

    guard: Guard
    refusal: Refusal | None = None
    traces: dict[Hashable, Traced | Refusal] = field(default_factory=dict)
    idle: set[Hashable] = field(default_factory=set)  # the ranks at which it has no pool


class Cache:
    """Threads need no lock: each step replaces one value, and a lost one is only traced again."""

    def __init__(self) -> None:
        self._forms: tuple[_Form, ...] = ()  # the latest first
        self._graphs: dict[Hashable, set[int]] = {}  # by the shapes of the arguments
        self._refusals = 0
        self.given_up: Refusal | None = None  # if so, nothing more is traced

    def find(self, roots: Sequence[Any], backend: Backend) -> Prepared | Refusal | None:
        """None if the call has no pool, so that there is nothing to gain."""
        for form in self._forms:
            if (found := form.guard.check(roots)) is None:
                continue
            if form is not self._forms[0]:
                self._put_first(form)
            arrays = form.guard.arrays(found)
            if known := form.refusal or form.traces.get((backend, *map(_spec, arrays))):
                return Prepared(known, found, arrays) if isinstance(known, Traced) else known
            if (*map(_rank, arrays),) in form.idle:
                return None
        return self.given_up or self.trace(roots, backend, keeping_idle=False)

    def trace(
        self, roots: Sequence[Any], backend: Backend, keeping_idle: bool = True
    ) -> Prepared | Refusal | None:
        if not internals.exports_show_the_graph.holds():
            return Refusal("this release of MLX does not show a function's graph")
        given = (x for x in (*roots[1], *roots[2].values()) if type(x) is mx.array)
        graphs = _kept(self._graphs, (*map(_spec, given),), set())
        if len(graphs) >= _MOST_GRAPHS:
            return _TOO_MANY
        guard, graph = capture(roots)
        if (found := guard.check(roots)) is None:
            return Refusal("another thread changed what it reads while it was traced")
        form = next((form for form in self._forms if form.guard == guard), None) or _Form(guard)
        self._put_first(form)
        arrays = guard.arrays(found)
        key = backend, *map(_spec, arrays)
        if isinstance(graph, Refusal):
            # An error may be one of these shapes alone.
            return _kept(form.traces, key, graph) if graph.is_error else self._refuse(form, graph)
        try:
            traced = Traced(program_for(graph.results, backend), graph.literals, graph.effects)
        except Unfusable as reason:
            return self._refuse(form, Refusal(str(reason)))
        if not traced.program.has_pools and not keeping_idle:
            form.idle.add((*map(_rank, arrays),))
            return None
        graphs.add(hash(graph.results))
        return Prepared(_kept(form.traces, key, traced), found, arrays)

    def _put_first(self, form: _Form) -> None:
        self._forms = (form, *(other for other in self._forms if other is not form))[:_MOST_FORMS]

    def _refuse(self, form: _Form, refusal: Refusal) -> Refusal:
        form.refusal = refusal
        self._refusals += 1
        if self._refusals >= _MOST_REFUSALS:  # as when it counts its calls
            self.given_up = refusal
            self._forms = tuple(form for form in self._forms if not form.refusal)
        return refusal


def _kept(entries: dict[Hashable, Any], key: Hashable, default: Any) -> Any:
    """`setdefault`, where the oldest entry makes room."""
    if len(entries) >= _MOST_SHAPES and key not in entries:
        entries.pop(next(iter(entries)), None)
    return entries.setdefault(key, default)
