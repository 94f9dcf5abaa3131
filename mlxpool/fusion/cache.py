"""The traces of one function: finds the one that a call passes the guard of, or makes it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import mlx.core as mx

from mlxpool.core.errors import Declined
from mlxpool.fusion.capture.capturing import Effects, Input, capture
from mlxpool.fusion.capture.guards import Guard
from mlxpool.fusion.program import Program, program_for
from mlxpool.fusion.refusals import Refusal, Unfusable
from mlxpool.runtime import internals
from mlxpool.runtime.plain import Backend

# Each graph costs kernels, and each form is checked in turn.
_MOST_GRAPHS = _MOST_FORMS = _MOST_REFUSALS = 16
_MOST_TRACES = 64  # for one set of shapes
_MOST_SHAPES = 256
# A trace takes as long as a hundred calls at batch 1. So once this many shapes have been traced, a
# new one has to come as often as there have been traces. These bytes count as one more call.
_SHAPES_TRACED_AT_ONCE, _BYTES_OF_A_CALL = 8, 2**21
_TOO_MANY = Refusal(
    f"the Python values that it reads have taken {_MOST_GRAPHS} forms; "
    "pass a number that changes as an array"
)
_spec, _rank = attrgetter("shape", "dtype"), attrgetter("ndim")


class Traced(NamedTuple):
    program: Program
    others: tuple[Input, ...]
    effects: Effects


class Prepared(NamedTuple):
    """A trace, with what its guard found at this call."""

    traced: Traced
    found: list[Any]
    arrays: Sequence[mx.array]

    def compute(self) -> list[mx.array] | None:
        """None if the function must run as it is, to raise its error or keep its shapes free."""
        try:
            others = [other(self.found) for other in self.traced.others]
        except Declined:
            return None
        return self.traced.program.compiled(*self.arrays, *others)


@dataclass
class _Form:
    """The calls that differ only in their arrays."""

    guard: Guard
    refusal: Refusal | None = None
    traces: dict[Hashable, Traced | Refusal] = field(default_factory=dict)
    idle: set[Hashable] = field(default_factory=set)  # the ranks at which it has no pool


@dataclass
class _Shapes:
    """The calls whose arguments have the same shapes and types."""

    waited: int = 0  # in calls
    graphs: list[int] = field(default_factory=list)  # the hash of each trace's


class Cache:
    """Threads need no lock: each step replaces one value, and a lost one is only traced again."""

    def __init__(self) -> None:
        self._forms: tuple[_Form, ...] = ()  # the latest first
        self._shapes: dict[Hashable, _Shapes] = {}
        self._refusals = self._shapes_traced = 0
        self._lifts_lists = True
        self.given_up: Refusal | None = None  # if so, nothing more is traced

    def puts_off(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether the call is better run unfused, since its shapes may never come again."""
        if self._shapes_traced < _SHAPES_TRACED_AT_ONCE:
            return False
        arrays = _arrays((args, kwargs))
        if (shapes := self._shapes_of(arrays)).graphs:
            return False
        shapes.waited += 1 + sum(x.nbytes for x in arrays) // _BYTES_OF_A_CALL
        if shapes.waited >= self._shapes_traced:
            return False
        # mx.compile calls just once for each shape, and keeps what it gets.
        return not (arrays and internals.is_traced(arrays)) or internals.differentiating()

    def _shapes_of(self, arrays: list[mx.array]) -> _Shapes:
        return _kept(self._shapes, (*map(_spec, arrays),), _Shapes())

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
        graphs = self._shapes_of(_arrays(roots[1:])).graphs
        if len({*graphs}) >= _MOST_GRAPHS or len(graphs) >= _MOST_TRACES:
            return _TOO_MANY
        # The same shapes again: it may be a list of lengths that has changed.
        lists = _integer_lists(*roots[1:]) if graphs and self._lifts_lists else ()
        guard, graph = capture(roots, lists)
        if lists and isinstance(graph, Refusal):
            self._lifts_lists = graph.is_error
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
            traced = Traced(program_for(graph.results, backend), graph.others, graph.effects)
        except Unfusable as reason:
            return self._refuse(form, Refusal(str(reason)))
        if not traced.program.has_pools and not keeping_idle:
            form.idle.add((*map(_rank, arrays),))
            return None
        self._shapes_traced += not graphs
        graphs.append(hash(graph.results))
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


def _arrays(tree: Any) -> list[mx.array]:
    if type(tree) in (dict, list, tuple):
        return [
            x for part in (tree.values() if type(tree) is dict else tree) for x in _arrays(part)
        ]
    return [tree] if type(tree) is mx.array else []


def _integer_lists(args: Sequence[Any], kwargs: dict[str, Any]) -> set[int]:
    lists = (x for x in (*args, *kwargs.values()) if type(x) is list)
    return {id(x) for x in lists if {*map(type, x)} == {int}}


def _kept(entries: dict[Hashable, Any], key: Hashable, default: Any) -> Any:
    """`setdefault`, where the oldest entry makes room."""
    if len(entries) >= _MOST_SHAPES and key not in entries:
        entries.pop(next(iter(entries)), None)
    return entries.setdefault(key, default)
