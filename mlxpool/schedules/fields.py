"""The numbers that a kernel is told: each is compiled in, or passed with the launch."""

from functools import cache, lru_cache
from typing import Any

Named = tuple[tuple[str, Any], ...]


def _field(name: str) -> str:
    return name if name.startswith("b.") else f"p.{name}"


@lru_cache(maxsize=512)
def _as_text(passed: tuple[str, ...], fixed: Named) -> tuple[tuple[str, ...], Named]:
    return (*map(_field, passed),), tuple((_field(name), str(value)) for name, value in fixed)


@cache
def _members_of_divisor(name: str) -> tuple[str, str, str]:
    return f"{name}.value", f"{name}.multiplier", f"{name}.shift"


class Fields:
    """Members of the parameters, such as "h.size", unless they start with "b."."""

    def __init__(self, absent: tuple[str, ...] = ()) -> None:
        self.absent = absent  # fields whose names start so are always fixed
        self._arguments: dict[str, int] = {}
        self._expressions: dict[str, int | str] = {}

    def field(self, name: str, value: int, fixed: bool = False) -> None:
        """A fixed field is compiled in; any other is passed with each launch."""
        if fixed or name.startswith(self.absent):
            self._arguments.pop(name, None)
            self._expressions[name] = int(value)
        else:
            self._expressions.pop(name, None)
            self._arguments[name] = value

    def expression(self, name: str, text: str) -> None:
        """A field that is worked out in the kernel, from those set before it."""
        self._arguments.pop(name, None)
        self._expressions[name] = text

    def divisor(self, name: str, value: int, fixed: bool = False) -> None:
        """Division of numbers below 2**31 by multiplication (Granlund and Montgomery)."""
        shift = (value - 1).bit_length()
        multiplier = 0 if value == 1 << shift else ((1 << shift) - value << 32) // value + 1
        names = _members_of_divisor(name)
        self.field(names[0], value, fixed)
        self.field(names[1], multiplier - (multiplier >> 31 << 32), fixed)
        self.field(names[2], shift, fixed)

    def as_text(self) -> tuple[tuple[str, ...], Named]:
        """A kernel's `arguments` and `constants`."""
        return _as_text((*self._arguments,), (*self._expressions.items(),))
