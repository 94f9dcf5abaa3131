"""What stands in a copy for a value that is not copied yet, or cannot be, and what was changed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, NoReturn

import mlx.core as mx

from mlxpool.api.operands import Later
from mlxpool.fusion.capture.guards import MISSING, Source
from mlxpool.fusion.refusals import Line, users_line

_own = object.__getattribute__
_NAMES = ("__doc__", "__isabstractmethod__", "__module__", "__name__", "__qualname__")
_UNARY = "abs bool bytes complex contains delattr delitem dir enter eq float format ge getitem gt"
_MORE = "hash index int invert iter le len lt ne neg next pos repr setattr setitem str"
_BINARY = "add and floordiv lshift matmul mod mul or pow rshift sub truediv xor"


class Decoy:
    """Any use of it ends the trace, by `refuse`."""

    __slots__ = ("refuse",)

    def __init__(self, refuse: Callable[[], NoReturn], **own: Any) -> None:
        for name, value in {"refuse": refuse, **own}.items():
            object.__setattr__(self, name, value)

    def __getattribute__(self, *args: Any, **kwargs: Any) -> Any:
        _own(self, "refuse")()

    __call__ = __getattribute__


for _name in f"{_UNARY} {_MORE} {_BINARY} {' '.join('r' + x for x in _BINARY.split())}".split():
    setattr(Decoy, f"__{_name}__", Decoy.__getattribute__)


# A `match` statement goes by these marks, and only then looks at a value.
@Sequence.register
class SequenceDecoy(Decoy):
    __slots__ = ()


@Mapping.register
class MappingDecoy(Decoy):
    __slots__ = ()


def decoy_for(kind: type, refuse: Callable[[], NoReturn]) -> Decoy:
    sequence = SequenceDecoy if issubclass(kind, Sequence) else Decoy
    return (MappingDecoy if issubclass(kind, Mapping) else sequence)(refuse)


class Substitute(Decoy):
    """Calls another function than the real one, and answers to the real one's name and class."""

    __slots__ = ("call", "names")

    def __init__(self, refuse: Callable[[], NoReturn], call: Callable[..., Any], real: Any) -> None:
        names = {name: getattr(real, name, MISSING) for name in _NAMES}
        Decoy.__init__(self, refuse, call=call, names={**names, "__class__": type(real)})

    def __getattribute__(self, name: str) -> Any:
        if name not in _own(self, "names"):
            _own(self, "refuse")()
        if (value := _own(self, "names")[name]) is MISSING:
            raise AttributeError(name)
        return value

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _own(self, "call")(*args, **kwargs)

    def __bool__(self) -> bool:
        return True

    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__


class SubstituteMethod(Substitute):
    __slots__ = ()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)


class Pending(Decoy):
    """An attribute that `fetch` copies when it is first read. In a class, it does so by itself."""

    __slots__ = ("fetch",)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        member = fetched(self)
        bind = getattr(type(member), "__get__", None)
        return bind(member, instance, owner) if bind else member

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Python calls a class's `__get__` without binding it first.
        return fetched(self)(*args, **kwargs)


class PendingProperty(Pending):
    """For a member that takes precedence over an instance's own attributes."""

    __slots__ = ()

    def __set__(self, instance: Any, value: Any) -> None:
        fetched(self).__set__(instance, value)

    def __delete__(self, instance: Any) -> None:
        fetched(self).__delete__(instance)


class Integers(SequenceDecoy, Later):
    """A list whose values the trace does without, as long as it only hands them to a pool."""

    def converted(self, convert: Callable[[Any], mx.array]) -> mx.array:
        return _own(self, "lift")(convert)


def fetched(value: Any) -> Any:
    return _own(value, "fetch")() if issubclass(type(value), Pending) else value


@dataclass
class Holder:
    """A copy that the function can change: a container, a namespace or a closure's cell."""

    source: Source
    storage: int  # the identity of the real one, which an object and a dictionary may share
    label: str | None  # None where the keys are Python's names
    contents: Callable[[], Mapping[Any, Any]]
    write: Callable[[Any, Any, Any], None]  # to the real object, at a key
    before: dict[Any, Any] = field(init=False)
    line: Line | None = field(default_factory=users_line)
    lines: dict[Any, Line | None] = field(default_factory=dict)  # where each key was first read

    def __post_init__(self) -> None:
        self.before = dict(self.contents())

    def note(self, key: Any, copy: Any) -> None:
        self.before[key], self.lines[key] = copy, users_line()

    def changes(self) -> Iterator[tuple[Any, Any, Any]]:
        """Each key whose value is another now, with the old and the new one."""
        before, now = self.before, self.contents()
        if self.label and [*now][: len(before)] != [*before]:  # taken out, or put in another order
            yield None, None, MISSING
        for key in {**before, **now}:
            if before.get(key, MISSING) is not now.get(key, MISSING):
                yield key, before.get(key, MISSING), now.get(key, MISSING)
