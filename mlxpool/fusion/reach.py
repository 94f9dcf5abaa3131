"""Finds everything that a function can read besides its arguments.

The walk follows closures, defaults, the globals that the code names, containers, and the
attributes whose names appear in any code that it meets. Whatever it cannot look into might change
unseen, so it stops the function from being fused.
"""

import dis
import functools
import gc
import operator
import sys
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn

from mlxpool.fusion import trees
from mlxpool.fusion.graph import Unfusable
from mlxpool.fusion.holders import ClassNames, Elements, Fields, Holder, Items, Names


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Packages whose functions depend on nothing but their arguments, and the exceptions among them.
_PURE = _words(
    "abc builtins cmath collections contextlib copy dataclasses enum functools itertools math "
    "mlx mlxpool numbers numpy operator types typing _abc _collections _functools _operator"
)
_IMPURE_MODULES = ("numpy.random", "mlx.core.distributed")
_IMPURE_NUMPY = _words("fromfile genfromtxt load loadtxt memmap random save savez")
_IMPURE_FUNCTIONS = _IMPURE_NUMPY | _words(
    "__import__ breakpoint eval exec globals input open print"
)
# Code that uses one of these can read attributes that it does not name.
_REFLECTION = _words("__dict__ __getattribute__ asdict astuple attrgetter getattr setattr vars")
_WRAPPERS = (
    MethodType,
    classmethod,
    functools.cached_property,
    functools.partial,
    functools.partialmethod,
    mx.custom_function,
    operator.itemgetter,
    property,
    slice,
    staticmethod,
    type(mx.compile(abs)),
)
_CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__"})
_MOST_VALUES = 50_000
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # bits of a class's __flags__


class _Uses(NamedTuple):
    globals: frozenset[str]
    imports: frozenset[str]
    names: frozenset[str]


@functools.lru_cache(maxsize=4096)
def _uses(code: CodeType) -> _Uses:
    def operands(*suffixes: str) -> set[str]:
        return {i.argval for i in dis.get_instructions(code) if i.opname.endswith(suffixes)}

    inner = [_uses(value) for value in code.co_consts if isinstance(value, CodeType)]
    texts = {value for value in code.co_consts if isinstance(value, str) and value.isidentifier()}
    return _Uses(
        frozenset(operands("_GLOBAL", "LOAD_NAME")).union(*(uses.globals for uses in inner)),
        frozenset(operands("IMPORT_NAME")).union(*(uses.imports for uses in inner)),
        frozenset([*code.co_names, *texts]).union(*(uses.names for uses in inner)),
    )


def _is_pure(module: str | None) -> bool:
    name = module or ""
    return name.partition(".")[0] in _PURE and not name.startswith(_IMPURE_MODULES)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class _Same:
    """A key that equals only the key of the very same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


class Reach:
    """The holders that `roots` lead to, and a signature of all in them but the arrays' contents."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._names: set[str] = set()
        known = -1
        # Code that is met late can name attributes of objects that were met early.
        while known < len(self._names):
            known = len(self._names)
            self._walk(roots)

    def _walk(self, roots: Sequence[Any]) -> None:
        self.holders: list[tuple[str, Holder]] = []
        self.views: list[Iterable[Any]] = []
        self.arrays: list[mx.array] = []
        self.signature: list[Hashable] = []
        self._pending = deque(("an argument", root) for root in roots)
        seen: dict[int, tuple[int, Any]] = {}
        while self._pending:
            label, value = self._pending.popleft()
            if len(self.signature) > _MOST_VALUES:
                raise Unfusable(f"it can reach more than {_MOST_VALUES:,} Python values")
            if (key := trees.immutable(value)) is not None:
                self.signature.append(key)
            elif id(value) in seen:
                self.signature.append(("seen", seen[id(value)][0]))
            else:
                seen[id(value)] = len(seen), value
                self.signature.append(self._visit(label, value))

    def _visit(self, label: str, value: Any) -> Any:
        if type(value) is mx.array:
            self.arrays.append(value)
            return mx.array
        if isinstance(value, FunctionType):
            return self._visit_function(value)
        if isinstance(value, ModuleType):
            self._visit_module(label, value)
        elif isinstance(value, type):
            self._visit_class(label, value, constructed=True)
        elif isinstance(value, _WRAPPERS):
            self._follow(label, gc.get_referents(value))
            return type(value)
        elif self._visit_object(label, value):
            return type(value)
        return _Same(value)

    def _follow(self, label: str, values: Iterable[Any]) -> None:
        self._pending.extend((label, value) for value in values)

    def _watch(self, label: str, holder: Holder, named: bool = True) -> None:
        contents = holder.read()
        self.holders.append((label, holder))
        self.views += holder.views
        self.signature.append(len(contents))
        for key, value in contents.items():
            self._follow(f"`{key}`" if named else label, (key, value))

    def _visit_function(self, function: FunctionType) -> Hashable:
        code, label = function.__code__, f"`{function.__name__}`"
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._watch(f"`{name}`", Fields(cell, ["cell_contents"]), named=False)
        self._follow(label, [function.__defaults__, function.__kwdefaults__])
        if _is_pure(function.__globals__.get("__name__")):
            self._check_pure(function)
            return code
        uses = _uses(code)
        self._names |= uses.names
        self._watch("a global", Names(function.__globals__, uses.globals))
        self._watch(label, Items(vars(function)))
        for name in sorted(uses.globals - function.__globals__.keys()):
            self._follow(f"`{name}`", [function.__builtins__.get(name)])  # type: ignore[attr-defined]
        for name in sorted(uses.imports):
            if name not in sys.modules:
                raise Unfusable(f"it imports `{name}`")
            self._follow(f"`{name}`", [sys.modules[name]])
        return code

    def _named(self, names: Iterable[str]) -> list[str]:
        if self._names & _REFLECTION:
            return [name for name in names if name in self._names or not _is_special(name)]
        return [name for name in names if name in self._names]

    def _visit_module(self, label: str, module: ModuleType) -> None:
        members = vars(module)
        if _is_pure(module.__name__):
            if module.__name__ == "numpy" and (impure := self._names & _IMPURE_NUMPY):
                raise _unseen(f"`numpy.{min(impure)}`")
        elif module.__name__.partition(".")[0] in {*sys.stdlib_module_names, *_PURE}:
            raise _unseen(f"`{module.__name__}`")
        else:
            self._watch(label, Names(members, self._named(members)))

    def _visit_class(self, label: str, kind: type, constructed: bool) -> None:
        if kind.__module__.partition(".")[0] in sys.stdlib_module_names - _PURE:
            raise _unseen(label)
        bases = [base for base in kind.__mro__ if not _is_pure(base.__module__)]
        members = {name: value for base in bases for name, value in vars(base).items()}
        # Python calls special methods without the code naming them.
        special = {
            name
            for name, value in members.items()
            if _is_special(name) and isinstance(value, (FunctionType, *_WRAPPERS))
        }
        names = {*self._named(members), *special} - (set() if constructed else _CONSTRUCTORS)
        for base in bases:
            self._watch(label, ClassNames(base, names - {"__dict__", "__repr__"}))

    def _visit_object(self, label: str, value: Any) -> bool:
        """Whether it looked inside `value`. If not, `value` never changes."""
        kind = type(value)
        if isinstance(value, dict):
            self._watch(label, Items(value), named=isinstance(value, mlx.nn.Module))
        elif isinstance(value, list | tuple | set | frozenset | deque):
            self._watch(label, Elements(value), named=False)
        elif kind.__module__.partition(".")[0] == "mlxpool":
            self._follow(label, [getattr(value, "__wrapped__", None)])
            return False
        elif self._is_stateless(label, value):
            return False
        elif not _is_python_object(kind):
            raise _unseen(label)
        self._visit_class(label, kind, constructed=False)
        slots = [
            name
            for base in kind.__mro__
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType)
        ]
        if slots:
            self._watch(label, Fields(value, slots))
        if kind.__dictoffset__:
            self._visit_attributes(label, value)
        return True

    def _visit_attributes(self, label: str, value: Any) -> None:
        attributes = vars(value)
        # The walk skips MLX's own code, so it cannot know which attributes that reads.
        if any(base.__module__.startswith("mlx.") for base in type(value).__mro__):
            self._watch(label, Items(attributes))
        else:
            self.holders.append((label, Items(attributes)))
            self.views.append(attributes.keys())
            self._watch(label, Names(attributes, self._named(attributes)))

    def _is_stateless(self, label: str, value: Any) -> bool:
        """Whether `value` is a compiled function or descriptor of a pure package."""
        kind = type(value)
        owner = getattr(value, "__self__", None)
        if callable(value) and owner is not None and not isinstance(owner, ModuleType):
            self._follow(label, [owner])
            return True
        if kind is object or value is mx.random.state or kind.__module__ in ("typing", "_abc"):
            return True
        if not callable(value):
            return _is_pure(kind.__module__) and hasattr(kind, "__get__")
        if _is_python_object(kind) or hasattr(value, "cache_info"):
            return False
        self._check_pure(value)
        return _is_pure(getattr(value, "__module__", None) or kind.__module__)

    def _check_pure(self, function: Any) -> None:
        if (name := getattr(function, "__name__", None)) in _IMPURE_FUNCTIONS:
            raise Unfusable(f"it can call `{name}`")


def _is_python_object(kind: type) -> bool:
    """Whether all the state of an instance is in its attributes."""
    return kind is SimpleNamespace or all(
        base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        and not isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        for base in kind.__mro__[:-1]
    )


def _unseen(label: str) -> Unfusable:
    return Unfusable(f"it can read {label}, which may change between calls unseen")
