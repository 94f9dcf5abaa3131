"""The traces of one function: finds the one that a call passes the guard of, or makes it."""

from collections import Counter
from collections.abc import Hashable, Sequence, ValuesView
from dataclasses import dataclass, field, is_dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn

from mlxpool.core.errors import Declined
from mlxpool.fusion import gradients
from mlxpool.fusion.capture.capturing import Effects, Input, capture
from mlxpool.fusion.capture.guards import Guard
from mlxpool.fusion.program import Program, program_for
from mlxpool.fusion.refusals import UNFUSED, Refusal, Unfusable
from mlxpool.runtime import internals
from mlxpool.runtime.plain import Backend
from mlxpool.runtime.reliance import RELIANCES

# Each graph costs kernels, and each form is checked in turn.
_MOST_GRAPHS = _MOST_FORMS = _MOST_REFUSALS = 16
_MOST_TRACES = 64  # for one set of shapes
_MOST_SHAPES = 256
# A trace takes as long as a hundred calls at batch 1. So once this many shapes have been traced, a
# new one has to come as often as there have been traces. These bytes count as one more call.
_SHAPES_TRACED_AT_ONCE, _BYTES_OF_A_CALL = 8, 2**21
_TOO_MANY = Refusal(
    f"the Python values that it reads have taken {_MOST_GRAPHS} forms or more; "
    "pass a changing number as an array, and leave out what it does not need"
)
_spec = attrgetter("shape", "dtype")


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
        """None if it is to run as it is: it has no pool, an error to raise, or no fixed shapes."""
        if not self.traced.program.has_pools:
            return None
        try:
            others = [other(self.found) for other in self.traced.others]
        except Declined:
            return None
        return self.traced.program.compiled(*self.arrays, *others)


@dataclass
class _Form:
    """The calls that differ only in their arrays."""

    guard: Guard
    traces: dict[Any, Traced | Refusal] = field(default_factory=dict)


@dataclass
class _Shapes:
    """The calls whose arguments have the same shapes and types."""

    waited: int = 0  # in calls
    # For each trace, the hashes of its graph and of the shapes of all that it reads.
    graphs: list[tuple[int, int]] = field(default_factory=list)

    @property
    def is_exhausted(self) -> bool:
        alike = Counter(shapes for _, shapes in {*self.graphs})
        return len(self.graphs) >= _MOST_TRACES or _MOST_GRAPHS in alike.values()


class Cache:
    """Threads need no lock: each step replaces one value, and a lost one is only traced again."""

    def __init__(self) -> None:
        self._forms: tuple[_Form, ...] = ()  # the latest first
        self._shapes: dict[Hashable, _Shapes] = {}
        self._refusals = self._shapes_traced = 0
        self._spares = True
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

    def find(self, roots: Sequence[Any], backend: Backend) -> Prepared | Refusal:
        for form in self._forms:
            if (found := form.guard.check(roots)) is None:
                continue
            if form is not self._forms[0]:
                self._put_first(form)
            arrays = form.guard.arrays(found)
            if known := form.traces.get((backend, *map(_spec, arrays))):
                return Prepared(known, found, arrays) if isinstance(known, Traced) else known
        return self.given_up or self._trace(roots, backend)

    def _trace(self, roots: Sequence[Any], backend: Backend) -> Prepared | Refusal:
        if not all(each.holds() for each in RELIANCES if each.otherwise == UNFUSED):
            return Refusal("this release of MLX does not show a function's graph")
        if (shapes := self._shapes_of(_arrays(roots[1:]))).is_exhausted:
            return _TOO_MANY
        graphs = shapes.graphs
        # The same shapes again: perhaps only a list of lengths has changed, or an unused entry.
        spared = _changeable(*roots[1:]) if graphs and self._spares else ()
        guard, graph = capture(roots, spared)
        if spared and isinstance(graph, Refusal):
            self._spares = graph.is_error
            guard, graph = capture(roots)
        if (found := guard.check(roots)) is None:
            return Refusal("another thread changed what it reads while it was traced")
        form = next((form for form in self._forms if form.guard == guard), None) or _Form(guard)
        self._put_first(form)
        arrays = guard.arrays(found)
        key = backend, *map(_spec, arrays)
        if isinstance(graph, Refusal):
            return self._refuse(form, key, graph)
        try:
            program = program_for(graph.results, backend, gradients.derive)
        except Unfusable as reason:
            return self._refuse(form, key, Refusal(str(reason)))
        self._shapes_traced += not graphs
        if not any(other[1:] == key[1:] for other in [*form.traces]):  # as for another back end
            graphs.append((hash(graph.results), hash(key[1:])))
        traced = Traced(program, graph.others, graph.effects)
        return Prepared(_kept(form.traces, key, traced), found, arrays)

    def _put_first(self, form: _Form) -> None:
        self._forms = (form, *(other for other in self._forms if other is not form))[:_MOST_FORMS]

    def _refuse(self, form: _Form, key: Hashable, refusal: Refusal) -> Refusal:
        _kept(form.traces, key, refusal)
        self._refusals += not refusal.is_error  # which may be the caller's mistake
        if self._refusals >= _MOST_REFUSALS:  # as when it counts its calls
            self.given_up = refusal
            self._forms = tuple(x for x in self._forms if Traced in map(type, [*x.traces.values()]))
        return refusal


def _arrays(tree: Any, depth: int = 4) -> list[mx.array]:
    """Those in a batch of inputs, however it is packed. A module's are not among them."""
    if type(tree) is mx.array:
        return [tree]
    if not depth or isinstance(tree, mlx.nn.Module):
        return []
    parts = getattr(tree, "__dict__", ()) if is_dataclass(type(tree)) else tree
    parts = parts.values() if isinstance(parts, dict) else parts
    is_container = isinstance(parts, list | tuple | ValuesView)
    return [x for part in parts for x in _arrays(part, depth - 1)] if is_container else []


def _changeable(args: Sequence[Any], kwargs: dict[str, Any]) -> set[int]:
    """The identities of the arguments that are batches in a dictionary, or lists of integers."""
    batches = [x for x in (*args, *kwargs.values()) if type(x) is dict]
    given = [*args, *kwargs.values(), *(x for batch in batches for x in batch.values())]
    return {
        *map(id, batches),
        *(id(x) for x in given if type(x) is list and {*map(type, x)} == {int}),
    }


def _kept(entries: dict[Hashable, Any], key: Hashable, default: Any) -> Any:
    """`setdefault`, where the oldest entry makes room."""
    if len(entries) >= _MOST_SHAPES and key not in entries:
        entries.pop(next(iter(entries)), None)
    return entries.setdefault(key, default)
