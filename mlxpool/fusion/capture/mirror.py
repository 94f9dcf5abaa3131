"""Copies the user's objects as a traced function asks for them, with placeholders for arrays."""

import builtins
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, cached_property, partial
from operator import setitem
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NoReturn

import mlx.core as mx
import mlx.nn

from mlxpool.api import origins
from mlxpool.fusion.capture import calls, classes, namespaces, reading, trust
from mlxpool.fusion.capture.guards import MISSING, Ledger, Namespace, Source
from mlxpool.fusion.capture.namespaces import Globals
from mlxpool.fusion.capture.stand_ins import (
    Decoy,
    Holder,
    Integers,
    Pending,
    PendingProperty,
    Substitute,
    SubstituteMethod,
    decoy_for,
)
from mlxpool.fusion.capture.trees import constant_key
from mlxpool.fusion.graph import tracing
from mlxpool.fusion.refusals import LIBRARIES, Line, Refusal, Unfusable, users_line

# The positions of the inputs that no guard finds, while they are traced. They count down.
KEY, FIRST_LIFTED = -1, -2
_LONGEST_CONTAINER = 4096
_CELL = {"cell_contents": CellType.cell_contents}
_COMPILED = type(mx.compile(abs))
_BOUND_IN_C = (BuiltinMethodType, MethodWrapperType, type(mx.array(0).sum))
# What is made again from its fields.
_WRAPPERS: dict[type, tuple[tuple[str, ...], Callable[..., Any]]] = {
    MethodType: (("__func__", "__self__"), MethodType),
    classmethod: (("__func__",), classmethod),
    partial: (("func", "args", "keywords"), lambda f, args, named: partial(f, *args, **named)),
    property: (("fget", "fset", "fdel"), property),
    slice: (("start", "stop", "step"), slice),
    staticmethod: (("__func__",), staticmethod),
}


class Stop(BaseException):
    """Ends a trace. The function may catch it, but the refusal stands."""


class _Opaque(Exception):
    """A value may change, or act, in ways that no guard could see."""


class Mirror:
    def __init__(self, ledger: Ledger, spared: Collection[int]) -> None:
        """`spared` identifies containers whose Python values the function is tried without."""
        self.refusal: Refusal | None = None
        self.fault: BaseException | None = None  # of our own
        self.arrays: list[tuple[Source, mx.array]] = []  # the graph's inputs, and their copies
        self.lifted: list[tuple[Source, Callable[[Any], mx.array], mx.array]] = []
        self.holders: list[Holder] = []
        self.sources: dict[int, Source] = {}  # by the identity of a copy
        self.decoys: dict[int, tuple[str, Decoy]] = {}  # by the identity of the real object
        self._ledger, self._spared = ledger, spared
        self._copies: dict[int, Any] = {}  # by the identity of the real object
        self._namespaces: dict[int, Globals] = {}
        self._closed = False
        self._builtins = self._globals(ledger.hold(vars(builtins)), None)
        modules = self._globals(ledger.hold(sys.modules), None)
        self._import = {"__import__": namespaces.importer(modules, self.refuse)}

    def refuse(self, reason: str, line: Line | None = None, is_error: bool = False) -> NoReturn:
        if self._closed:  # to a tool that goes through all objects, a decoy is just empty
            raise AttributeError(reason)
        self.refusal = self.refusal or Refusal(reason, line or users_line(), is_error)
        raise Stop

    def close(self) -> None:
        """Lets go of the user's objects, since the copies wait for the garbage collector."""
        self._closed = True
        self._ledger.forget_values()

    def copy(self, source: Source, label: str) -> Any:
        try:
            return self._copy(source, label)
        except _Opaque:
            self._refuse_use(label)
        except Unfusable as reason:
            self.refuse(str(reason))
        except Exception as error:  # the function must not take it for an answer, such as "absent"
            self.fault = error
            self.refuse(str(error))

    def original(self, kind: type) -> type | None:
        return self.sources[id(kind)].value if id(kind) in self.sources else None

    def asks_for_types(self) -> bool:
        """A decoy cannot answer these as the real thing would, and cannot refuse them."""
        return "type" in self._builtins or "callable" in self._builtins

    def _refuse_use(self, label: str) -> NoReturn:
        self.refuse(f"it uses {label}, which may change or have effects that fuse cannot see")

    def _part(self, source: Source, label: str) -> Any:
        """For what comes along with another value, and may never be used."""
        try:
            return self._copy(source, label)
        except _Opaque:
            return self._decoy(source, label)

    def _decoy(self, source: Source, label: str) -> Decoy:
        source.varies, decoy = True, decoy_for(type(source.value), partial(self._refuse_use, label))
        return self.decoys.setdefault(id(source.value), (label, decoy))[1]

    def _copy(self, source: Source, label: str) -> Any:
        value = source.value
        if value is isinstance or value is issubclass:
            return partial(self._is_of, value)
        if constant_key(value) or trust.is_pure(value):
            return value
        if stand_in := calls.stand_in(value):
            return self._copies.setdefault(id(value), self._substitute(stand_in, value, label))
        source.varies = not issubclass(type(value), type | mx.custom_function)
        if id(value) not in self._copies:
            self._keep(source, self._make(source, label))
        return self._copies[id(value)]

    def _keep(self, source: Source, copy: Any) -> Any:
        """Comes before a copy is filled, since its contents may lead back to it."""
        self.sources[id(copy)] = source
        return self._copies.setdefault(id(source.value), copy)

    def _make(self, source: Source, label: str) -> Any:
        value, kind = source.value, type(source.value)
        if kind is mx.array:
            return self._array(source)
        if kind is list and id(value) in self._spared:
            self._ledger.read(source, reading.integers)
            decoy = Integers(partial(self._refuse_use, label), lift=partial(self._lift, source))
            return self.decoys.setdefault(id(value), (label, decoy))[1]
        if issubclass(kind, reading.Overlay):
            return self._copy(self._ledger.read(source, reading.fields, ("beneath",))[0], label)
        if kind is cached_property:  # or the refusal would name its lock
            raise _Opaque
        if kind is FunctionType:
            return self._function(source)
        if kind is CellType:
            return self._slots(source, self._keep(source, CellType()), lambda _: _CELL, label)
        if kind is ModuleType:
            (namespace,) = self._ledger.read(source, reading.namespace)
            return namespaces.module_showing(self._globals(namespace, self._builtins), self.refuse)
        if issubclass(kind, type):
            return self._class(source)
        if kind in _WRAPPERS:
            fields = self._ledger.read(source, reading.fields, _WRAPPERS[kind][0])
            return _WRAPPERS[kind][1](*(self._copy(field, label) for field in fields))
        if kind is MappingProxyType:
            return kind(self._copy(self._ledger.read(source, reading.referents)[0], label))
        if kind in _BOUND_IN_C and not isinstance(value.__self__, ModuleType | None):
            owner, name = self._ledger.read(source, reading.fields, ("__self__", "__name__"))
            return getattr(self._copy(owner, label), name.value)
        if kind in (_COMPILED, mx.custom_function) or issubclass(kind, reading.Transparent):
            return self._unwrapped(source, label)
        return self._instance(source, label)

    def _array(self, source: Source) -> mx.array:
        copy = tracing.placeholder(len(self.arrays), source.value)
        self.arrays.append((source, copy))
        if mx.issubdtype(copy.dtype, mx.signedinteger):  # it may be a pool's indices
            (origin,) = self._ledger.read(source, reading.origin)
            if origin.value:
                origins.note(copy, origin.value)
        return copy

    def _lift(self, source: Source, convert: Callable[[Any], mx.array]) -> mx.array:
        copy = tracing.placeholder(FIRST_LIFTED - len(self.lifted), convert(source.value))
        self.lifted.append((source, convert, copy))
        return copy

    def _unwrapped(self, source: Source, label: str) -> Any:
        (inner,) = self._ledger.read(source, reading.wrapped)
        if inner.value is MISSING:
            raise _Opaque
        function = self._copy(inner, label)
        if type(source.value) is mx.custom_function:
            function = calls.recording(source.value, trial=function)
        elif type(source.value) is _COMPILED:
            function = calls.as_if_compiled(function)
        return self._substitute(function, source.value, label)

    def _substitute(self, call: Callable[..., Any], real: Any, label: str) -> Substitute:
        kind = SubstituteMethod if reading.binds(real) else Substitute
        return kind(partial(self._refuse_use, f"an attribute of {label}"), call, real)

    def _function(self, source: Source) -> FunctionType:
        code, scope, defaults, named, attributes, *cells = self._ledger.read(
            source, reading.function_parts
        )
        real, label = source.value, f"a default of `{source.value.__name__}`"
        namespace = self._globals(scope, self._builtins)
        variables = zip(cells, code.value.co_freevars, strict=True)
        closure = tuple(self._copy(cell, f"`{name}`") for cell, name in variables)
        if id(real) in self._copies:  # through its own closure
            return self._copies[id(real)]
        copy = self._keep(source, FunctionType(code.value, namespace, real.__name__, None, closure))
        copy.__qualname__, copy.__module__ = real.__qualname__, real.__module__
        copy.__defaults__, copy.__kwdefaults__ = self.copy(defaults, label), self.copy(named, label)
        label = f"an attribute of `{real.__name__}`"
        if attributes.value:
            copy.__dict__ = self.copy(attributes, label)
        else:
            self._hold(source, real.__dict__, label, partial(vars, copy), setattr)
        return copy

    def _globals(self, source: Source, fallback: Globals | None) -> Globals:
        source.varies, real = True, source.value
        if id(real) in self._namespaces:
            return self._namespaces[id(real)]
        copy = self._namespaces[id(real)] = Globals()
        if fallback is not None:
            copy.update(__name__=real.get("__name__"), __builtins__=self._import)
        names = self._ledger.names(source, reading.itself, listed=False)
        holder = self._hold(source, real, None, lambda: copy, setitem)
        module = str(copy.get("__name__"))
        prefix = f"{module}." if module.partition(".")[0] in LIBRARIES else ""

        def fetch(name: str) -> Any:
            value = self.copy(names.read(name), f"`{prefix}{name}`")
            if value is not MISSING:
                holder.note(name, copy.setdefault(name, value))
            return value

        copy.fetch, copy.builtins = fetch, fallback
        return copy

    def _class(self, source: Source) -> type:
        kind = source.value
        if not classes.can_copy(kind):
            raise _Opaque
        bases = tuple(self._copy(base, "") for base in self._ledger.read(source, reading.bases)[1:])
        copy = self._keep(source, classes.blank(kind, bases))
        members = dict(classes.members_of(kind))
        if type(kind) is type:  # an abstract class needs the answer for itself
            copy.__subclasses__ = Decoy(partial(self._refuse_use, "`__subclasses__`"))
        self._lazily(source, vars, members, partial(vars, copy), partial(setattr, copy), setattr)
        return copy

    def _is_of(self, test: Callable[[Any, Any], bool], value: Any, kinds: Any) -> bool:
        """An abstract class knows what was registered with it only by the originals."""

        def real(kind: Any) -> Any:
            return tuple(map(real, kind)) if type(kind) is tuple else self.original(kind) or kind

        kind = type(value) if test is isinstance else value
        return test(value, kinds) or issubclass(real(kind), real(kinds))

    def _instance(self, source: Source, label: str) -> Any:
        value, kind = source.value, type(source.value)
        layout: Any = classes.layout_of(kind)
        if layout is None or reading.length(layout, value) > _LONGEST_CONTAINER:
            raise _Opaque
        copied = self._copy(self._ledger.hold(kind), label)
        if layout is not kind and copied is kind:  # a library's own subclass
            raise _Opaque
        if layout in (tuple, frozenset):
            copy = self._keep(source, layout.__new__(copied, self._elements(source, layout, label)))
        else:
            copy = self._keep(source, layout.__new__(copied))
            self._fill(source, copy, layout, label)
        if layout in (set, frozenset) and not self._iterates_alike(copy, value):
            del self._copies[id(value)]
            raise _Opaque
        if classes.slots_of(kind):
            self._slots(source, copy, classes.slots_of, label)
        if kind.__dictoffset__ and kind is not OrderedDict:
            self._attributes(source, reading.attributes(copy), label)
        return copy

    def _iterates_alike(self, copy: Iterable[Any], real: Iterable[Any]) -> bool:
        """The order of a set depends on its history, and on the identity of its elements."""
        pairs = zip(copy, real, strict=True)
        return all(ours is self._copies.get(id(theirs), theirs) for ours, theirs in pairs)

    def _attributes(self, source: Source, own: dict[str, Any], label: str) -> None:
        if not classes.fetches_on_demand(type(source.value)):
            (real,) = self._ledger.read(source, reading.fields, ("__dict__",))
            real.varies = True
            self._fill(real, own, dict, label)
        else:
            entries, write = reading.attributes(source.value), reading.set_attribute
            self._lazily(source, reading.attributes, entries, lambda: own, own.__setitem__, write)

    def _fill(self, source: Source, copy: Any, layout: Any, label: str) -> None:
        write: Any = getattr(layout, "__setitem__", None)
        if issubclass(type(source.value), mlx.nn.Module):
            entries = reading.items(source.value)
            self._lazily(
                source,
                reading.items,
                entries,
                partial(reading.items, copy),
                partial(write, copy),
                write,
            )
        elif issubclass(layout, dict):
            _, *flat = self._ledger.read(source, reading.contents, layout)
            for key, item in zip(flat[::2], flat[1::2], strict=True):
                is_spared = id(source.value) in self._spared and id(item.value) not in self._spared
                is_idle = is_spared and type(item.value) in (float, int, list, str)
                stand_in = (self._decoy if is_idle else self._part)(item, label)
                write(copy, self._part(key, label), stand_in)
            self._hold(source, source.value, label, partial(reading.in_order, layout, copy), write)
        elif layout in (list, set):
            layout.__init__(copy, self._elements(source, layout, label))
            self._hold(source, source.value, label, partial(reading.in_order, layout, copy), write)

    def _elements(self, source: Source, layout: type, label: str) -> list[Any]:
        return [
            self._part(x, label) for x in self._ledger.read(source, reading.contents, layout)[1:]
        ]

    def _slots(self, source: Source, copy: Any, of: Callable[[type], Any], label: str) -> Any:
        """`of` gives a class's slots by name."""
        real, own = of(type(source.value)), of(type(copy))
        values = self._ledger.read(source, reading.slots, tuple(real.values()))
        for name, field in zip(real, values, strict=True):
            if field.value is not MISSING:
                own[name].__set__(copy, self._part(field, label))

        def contents() -> dict[str, Any]:
            return dict(zip(own, reading.slots(copy, own.values()), strict=True))

        self._hold(
            source, source.value, label, contents, lambda x, name, y: real[name].__set__(x, y)
        )
        return copy

    def _lazily(
        self,
        source: Source,
        namespace: Namespace,
        entries: Mapping[Any, Any],
        contents: Callable[[], Mapping[Any, Any]],
        put: Callable[[Any, Any], None],
        write: Callable[[Any, Any, Any], None],
    ) -> None:
        """Fills a copied namespace with stand-ins, each of which replaces itself when read."""
        names = self._ledger.names(source, namespace, listed=True)
        pending: dict[Any, Pending] = {}

        @cache
        def fetch(name: Any) -> Any:
            value = self.copy(names.read(name), f"`{name}`")
            if contents().get(name) is pending[name]:
                put(name, value)
            holder.note(name, value)
            return value

        for name, value in entries.items():
            stand_in = PendingProperty if hasattr(type(value), "__set__") else Pending
            refuse = partial(self._refuse_use, f"`{name}`")
            pending[name] = stand_in(refuse, fetch=partial(fetch, name))
            # Code that gets past the stand-ins' hooks could test for these with `is`.
            is_singleton = value is None or type(value) is bool
            put(name, names.read(name).value if is_singleton else pending[name])
        real = namespace(source.value) if namespace is reading.attributes else source.value
        holder = self._hold(source, real, None, contents, write)

    def _hold(self, source: Source, storage: Any, *rest: Any) -> Holder:
        self.holders.append(Holder(source, id(storage), *rest))
        return self.holders[-1]
