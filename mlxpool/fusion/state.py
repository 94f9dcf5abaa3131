"""What a function captures: checked quickly at each call, and guarded while it is traced."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from operator import is_, itemgetter
from typing import Any, NamedTuple

import mlx.core as mx

from mlxpool.fusion.graph import Unfusable
from mlxpool.fusion.holders import MISSING
from mlxpool.fusion.reach import Reach


class Assignment(NamedTuple):
    """Where a function stored an array, as batch norm does with its running statistics."""

    holder: int  # a position in `Reach.holders`, which equal signatures share
    key: Any


class State:
    """The arrays that `roots` lead to, for as long as nothing else around them changes."""

    def __init__(self, roots: Sequence[Any]) -> None:
        reach = Reach(roots)
        self.signature = tuple(reach.signature)
        self._roots, self._holders = roots, reach.holders
        self._views = reach.views
        held = Counter(map(id, chain.from_iterable(self._views)))
        self._views.append([array for array in reach.arrays if id(array) not in held])

        values = [*chain.from_iterable(self._views)]
        positions = {id(value): position for position, value in enumerate(values)}
        self._count = len(values)
        self._select_arrays = _selector([positions[id(array)] for array in reach.arrays])
        # An array that is held twice is one input, so it has to stay one array.
        free = {id(array) for array in reach.arrays if held[id(array)] < 2}
        self._select_fixed = _selector([i for i, x in enumerate(values) if id(x) not in free])
        self._fixed = self._select_fixed(values)

    def arrays(self, roots: Sequence[Any]) -> list[mx.array] | None:
        """The captured arrays as they are now, or None if anything else has changed."""
        values = [*chain.from_iterable(self._views)]
        unchanged = (
            len(values) == self._count
            and len(roots) == len(self._roots)
            and all(map(is_, roots, self._roots))
            and all(map(is_, self._select_fixed(values), self._fixed))
        )
        if not unchanged:
            return None
        arrays = [*self._select_arrays(values)]
        distinct = {*map(type, arrays)} <= {mx.array} and len({*map(id, arrays)}) == len(arrays)
        return arrays if distinct else None

    def assign(self, place: Assignment, array: mx.array) -> None:
        self._holders[place.holder][1].write(place.key, array)

    @contextmanager
    def undoing_changes(self) -> Iterator[Callable[[], dict[Assignment, mx.array]]]:
        """Yields a function that lists the arrays stored so far, and refuses any other change."""
        before = [holder.read() for _, holder in self._holders]

        def assignments() -> dict[Assignment, mx.array]:
            stored = {}
            for position, (label, holder) in enumerate(self._holders):
                for key, old, new in _changes(before[position], holder.read()):
                    if not type(old) is type(new) is mx.array:
                        raise Unfusable(f"it changes {label}")
                    stored[Assignment(position, key)] = new
            return stored

        try:
            yield assignments
        finally:
            for (_, holder), contents in zip(self._holders, before, strict=True):
                if any(_changes(contents, holder.read())):
                    holder.restore(contents)


def _selector(positions: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _changes(old: dict[Any, Any], new: dict[Any, Any]) -> Iterator[tuple[Any, Any, Any]]:
    for key in {**old, **new}:
        if old.get(key, MISSING) is not new.get(key, MISSING):
            yield key, old.get(key, MISSING), new.get(key, MISSING)


@contextmanager
def standing_in(arrays: Sequence[mx.array], stand_ins: Sequence[mx.array]) -> Iterator[None]:
    """Makes each array read as its stand-in, wherever it is held."""
    saved = [copy.copy(array) for array in arrays]
    try:
        for array, stand_in in zip(arrays, stand_ins, strict=True):
            array[...] = stand_in
        yield
    finally:
        for array, original in zip(arrays, saved, strict=True):
            array[...] = original


def random_key() -> mx.array:
    """The key behind `mx.random`'s functions."""
    return mx.random.state[0]  # type: ignore[index]


def set_random_key(key: mx.array) -> None:
    # The state has no setter. Seeding puts a new array there, which nothing else holds.
    mx.random.seed(0)
    random_key()[...] = key
