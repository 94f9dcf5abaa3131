"""Runs a function on sizes that note all that is done with them, and so gets a shortcut for it.

A shortcut repeats only the arithmetic. It answers for any sizes with which the function would take
the same branches, and for no others: whatever sees a size's value leaves a condition behind.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from typing import Any

Shortcut = Callable[..., Any]  # from sizes to the function's result, or to None

_ARITHMETIC = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "lshift": "<<",
    "rshift": ">>",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class _Script:
    """The lines of a shortcut. They hold operators, integers and names, and never other text."""

    def __init__(self) -> None:
        self.lines: dict[str, None] = {}
        self.constants: dict[str, Any] = {}
        self._results: dict[str, Symbol] = {}

    def name(self, value: Any) -> str:
        if type(value) is Symbol:
            return value.name
        if type(value) is int:
            return f"({value})"
        try:
            hash(value)  # so it cannot change, and holds no symbol
        except TypeError:
            if is_dataclass(value):
                parts = "".join(f"{key}={self.name(part)}, " for key, part in vars(value).items())
                return f"{self.name(type(value))}({parts})"
            if not isinstance(value, tuple):
                raise
            parts = "".join(f"{self.name(part)}, " for part in value)
            kind = type(value)
            return f"({parts})" if kind is tuple else f"{self.name(kind)}({parts})"
        self.constants[name := f"constant_{id(value)}"] = value
        return name

    def computed(self, expression: str, value: Any) -> "Symbol":
        if (symbol := self._results.get(expression)) is None:
            symbol = self._results[expression] = Symbol(self, f"n{len(self._results)}", value)
            self.lines[f"{symbol.name} = {expression}"] = None
        return symbol

    def decided(self, condition: str, holds: bool) -> bool:
        self.lines[f"if {'not ' * holds}{condition}: return"] = None
        return holds


class Symbol:
    """A number. It is no `int`, or built-in functions would read it unseen.

    It has no hash, which keeps it out of caches. What it cannot follow raises an error.
    """

    __slots__ = "name", "script", "value"
    __hash__ = __array_ufunc__ = None  # type: ignore[assignment]

    def __init__(self, script: _Script, name: str, value: Any) -> None:
        self.script, self.name, self.value = script, name, value

    def _pinned(self) -> Any:
        self.script.decided(f"{self.name} == {self.script.name(self.value)}", True)
        return self.value

    def __index__(self) -> int:
        return operator.index(self._pinned())

    def __float__(self) -> float:
        return float(self._pinned())

    def __repr__(self) -> str:
        return repr(self._pinned())

    def __bool__(self) -> bool:
        return self.script.decided(self.name, bool(self.value))

    def __neg__(self) -> "Symbol":
        return self.script.computed(f"-{self.name}", -self.value)

    def bit_length(self) -> "Symbol":
        return self.script.computed(f"{self.name}.bit_length()", self.value.bit_length())


def _method(name: str, sign: str, reflected: bool = False) -> Callable[[Symbol, Any], Any]:
    operation = getattr(operator, f"__{name}__")
    record = _Script.decided if name in _COMPARISONS else _Script.computed

    def method(self: Symbol, other: Any) -> Any:
        is_symbol = type(other) is Symbol
        if not (is_symbol or type(other) in (int, float, bool)):
            raise TypeError(f"a size met a {type(other).__name__}")
        order = -1 if reflected else 1
        text = f" {sign} ".join([self.name, self.script.name(other)][::order])
        values = [self.value, other.value if is_symbol else other][::order]
        return record(self.script, text, operation(*values))

    return method


for _name, _sign in (_ARITHMETIC | _COMPARISONS).items():
    setattr(Symbol, f"__{_name}__", _method(_name, _sign))
for _name, _sign in _ARITHMETIC.items():
    setattr(Symbol, f"__r{_name}__", _method(_name, _sign, reflected=True))


def shortcut(function: Callable[..., Any], sizes: Sequence[int]) -> Shortcut:
    """`function` must depend on nothing else that changes, and give frozen values."""
    script = _Script()
    symbols = [Symbol(script, f"size{i}", size) for i, size in enumerate(sizes)]
    result = script.name(function(*symbols))
    first = f"def shortcut({', '.join(symbol.name for symbol in symbols)}):"
    exec("\n ".join([first, *script.lines, f"return {result}"]), script.constants)
    return script.constants["shortcut"]
