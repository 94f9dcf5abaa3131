"""The reads that a trace made of the user's objects, and their repetition at a later call.

A guard holds paths, constants and code, but no instance. So it keeps no model alive, and any
objects that read alike pass it.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from operator import is_, itemgetter
from typing import Any, NamedTuple

from mlxpool.fusion.capture.trees import constant_key

MISSING = object()
# Takes an object and the read's own argument. It runs none of the user's code.
Reader = Callable[[Any, Any], Iterable[Any]]
Namespace = Callable[[Any], Mapping[Any, Any]]


@dataclass(eq=False, slots=True)
class Source:
    """One value that was read. Later calls must find the same, or with `varies`, the same type."""

    value: Any
    varies: bool = False


@dataclass(eq=False)
class Names:
    """The entries of a namespace that have been read so far, absent ones included."""

    owner: Source
    namespace: Namespace
    keys: tuple[Any, ...] | None  # all of them, where the function can list them
    found: dict[Any, Source] = field(default_factory=dict)
    has_same_keys: Source = field(default_factory=lambda: Source(True))

    def read(self, name: Any) -> Source:
        if name not in self.found:
            (value,) = _entries(self.owner.value, (self.namespace, (name,), None))
            self.found[name] = Source(value)
        return self.found[name]

    def finished(self) -> "_Read":
        listed = [] if self.keys is None else [self.has_same_keys]
        argument = self.namespace, tuple(self.found), self.keys
        return _Read(self.owner, _entries, argument, [*self.found.values(), *listed])


def _entries(owner: Any, argument: tuple[Namespace, Sequence[Any], Any]) -> Iterable[Any]:
    namespace, names, keys = argument
    entries = namespace(owner)
    values = map(entries.get, names, repeat(MISSING))
    return values if keys is None else (*values, tuple(entries) == keys)


class _Read(NamedTuple):
    owner: Source
    reader: Reader
    argument: Hashable
    found: list[Source]

    def finished(self) -> "_Read":
        return self


class Ledger:
    """Collects the reads of one trace."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.roots = [Source(root) for root in roots]
        self.held: dict[int, Source] = {}
        self.reads: list[_Read | Names] = []

    def hold(self, value: Any) -> Source:
        """For a class or a namespace that lives as long as the code that uses it."""
        return self.held.setdefault(id(value), Source(value))

    def read(self, owner: Source, reader: Reader, argument: Hashable = None) -> list[Source]:
        found = [Source(value) for value in reader(owner.value, argument)]
        self.reads.append(_Read(owner, reader, argument, found))
        return found

    def names(self, owner: Source, namespace: Namespace, listed: bool) -> Names:
        names = Names(owner, namespace, tuple(namespace(owner.value)) if listed else None)
        self.reads.append(names)
        return names

    def guard(self, arrays: Sequence[Source]) -> tuple["Guard", dict[Source, int]]:
        """With each source's position among the values that the guard finds."""
        reads, sources = [read.finished() for read in self.reads], self._sources()
        positions = {source: position for position, source in enumerate(sources)}
        steps = [
            (positions[read.owner], type(read.owner.value), read.reader, read.argument)
            for read in reads
            if read.found
        ]
        held = [source.value for source in self.held.values()]
        return Guard(held, steps, sources, [positions[array] for array in arrays]), positions

    def forget_values(self) -> None:
        for source in self._sources():
            source.value = None

    def _sources(self) -> list[Source]:
        found = (source for read in self.reads for source in read.finished().found)
        return [*self.roots, *self.held.values(), *found]


class Guard:
    def __init__(
        self,
        held: list[Any],
        steps: list[tuple[int, type, Reader, Hashable]],
        sources: Sequence[Source],
        arrays: list[int],
    ) -> None:
        self._held, self._steps, self.arrays = held, steps, _selector(arrays)
        values = [source.value for source in sources]
        self._types = [*map(type, values)]
        fixed = [i for i, source in enumerate(sources) if not source.varies]
        self._select_fixed = _selector(fixed)
        self._fixed = self._select_fixed(values)
        self._keys = [*map(_key, self._fixed)]
        # Two paths to one object must lead to one object again, and others to distinct ones.
        firsts: dict[int, int] = {}
        pairs = [(firsts.setdefault(id(x.value), i), i) for i, x in enumerate(sources) if x.varies]
        twins = [pair for pair in pairs if pair[0] != pair[1]]
        self._distinct, self._count = _selector([*firsts.values()]), len(firsts)
        self._twins = [_selector([pair[side] for pair in twins]) for side in range(2)]
        self._signature = steps, self._types, fixed, self._keys, twins, arrays

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Guard) and self._signature == other._signature

    def check(self, roots: Sequence[Any]) -> list[Any] | None:
        """Every value that the trace would read now, or None if it could tell a difference."""
        values = [*roots, *self._held]
        try:
            for owner, kind, reader, argument in self._steps:
                if type(value := values[owner]) is not kind:
                    return None
                values += reader(value, argument)
        except IndexError:  # a container has shrunk
            return None
        if [*map(type, values)] != self._types:
            return None
        fixed, (first, second) = self._select_fixed(values), self._twins
        alike = (
            (all(map(is_, fixed, self._fixed)) or self._equals(fixed))
            and all(map(is_, first(values), second(values)))
            and len({*map(id, self._distinct(values))}) == self._count
        )
        return values if alike else None

    def _equals(self, fixed: Sequence[Any]) -> bool:
        triples = zip(fixed, self._fixed, self._keys, strict=True)
        return all(now is then or _key(now) == key for now, then, key in triples)


def _key(value: Any) -> Any:
    return constant_key(value) or id(value)


def _selector(positions: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
