"""The places where Python keeps values: containers, namespaces and closure cells."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from itertools import repeat
from typing import Any, Protocol

MISSING = object()


class Holder(Protocol):
    # Iterating over these gives the present contents, without a call into Python for each.
    views: Sequence[Iterable[Any]]

    def read(self) -> dict[Any, Any]: ...
    def write(self, key: Any, value: Any) -> None: ...
    def restore(self, contents: dict[Any, Any]) -> None: ...


class Items:
    """A whole dictionary."""

    def __init__(self, items: dict[Any, Any]) -> None:
        self._items = items
        self.views: Sequence[Iterable[Any]] = dict.keys(items), dict.values(items)

    def read(self) -> dict[Any, Any]:
        return dict(dict.items(self._items))

    def write(self, key: Any, value: Any) -> None:
        self._items[key] = value

    def restore(self, contents: dict[Any, Any]) -> None:
        self._items.clear()
        for key, value in contents.items():
            self.write(key, value)


class Elements:
    """A list, tuple, set or deque."""

    def __init__(self, elements: Any) -> None:
        self._elements = elements
        # The end mark shows an element that moved from one list to the next.
        self.views: Sequence[Iterable[Any]] = elements, (MISSING,)

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self._elements))

    def write(self, key: Any, value: Any) -> None:
        self._elements[key] = value

    def restore(self, contents: dict[Any, Any]) -> None:
        self._elements.clear()
        refill = self._elements.update if isinstance(self._elements, set) else self._elements.extend
        refill(contents.values())


class Names:
    """Some names of a namespace, which may be unbound."""

    def __init__(self, namespace: Mapping[str, Any], names: Iterable[str]) -> None:
        self._namespace, self._names = namespace, sorted(names)
        self.views: Sequence[Iterable[Any]] = (self,)

    def __iter__(self) -> Iterator[Any]:
        return map(self._namespace.get, self._names, repeat(MISSING))

    def read(self) -> dict[Any, Any]:
        return dict(zip(self._names, self, strict=True))

    def write(self, key: Any, value: Any) -> None:
        assert isinstance(self._namespace, MutableMapping)
        if value is MISSING:
            del self._namespace[key]
        else:
            self._namespace[key] = value

    def restore(self, contents: dict[Any, Any]) -> None:
        for name, value in self.read().items():
            if value is not contents[name]:
                self.write(name, contents[name])


class ClassNames(Names):
    """Names of a class, whose namespace is read-only."""

    def __init__(self, owner: type, names: Iterable[str]) -> None:
        super().__init__(vars(owner), names)
        self._owner: Any = owner

    def write(self, key: Any, value: Any) -> None:
        if value is MISSING:
            delattr(self._owner, key)
        else:
            setattr(self._owner, key, value)


class Fields(ClassNames):
    """Attributes that live in no dictionary: slots, or the contents of a closure cell."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        Names.__init__(self, {}, names)
        self._owner = owner

    def __iter__(self) -> Iterator[Any]:
        for name in self._names:
            try:
                yield getattr(self._owner, name)
            except (AttributeError, ValueError):  # an empty cell raises ValueError
                yield MISSING
