"""Copies of a module's globals, which fill in name by name, and the module that shows them."""

import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from mlxpool.fusion.capture.guards import MISSING


class Globals(dict[str, Any]):
    """Python asks `__missing__` for a global, unless the namespace is exactly a dict."""

    fetch: Callable[[str], Any]  # copies an entry of the real namespace, or gives MISSING
    builtins: "Globals | None" = None

    def own(self, name: str) -> Any:
        return self[name] if name in self else self.fetch(name)

    def __missing__(self, name: str) -> Any:
        if (value := self.fetch(name)) is not MISSING:
            return value
        if self.builtins is None:
            raise KeyError(name)
        return self.builtins[name]


def module_showing(namespace: Globals, refuse: Callable[[str], NoReturn]) -> ModuleType:
    class Module(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            if name == "__class__":
                return ModuleType
            if (value := namespace.own(name)) is not MISSING:
                return value
            if name == "__dict__" or namespace.own("__getattr__") is not MISSING:
                refuse(f"it reads `{namespace['__name__']}.{name}`")
            raise AttributeError(name)

        def __setattr__(self, name: str, value: Any) -> None:
            namespace[name] = value

        def __delattr__(self, name: str) -> None:
            namespace[name] = MISSING

        def __dir__(self) -> NoReturn:
            refuse(f"it lists the names in `{namespace['__name__']}`")

    return Module(namespace["__name__"])


def importer(modules: Globals, refuse: Callable[[str], NoReturn]) -> Callable[..., Any]:
    """An `__import__` that knows the modules which are loaded already."""

    def load(name: str, scope: Any = None, _: Any = None, names: Any = (), level: int = 0) -> Any:
        if level:
            name = importlib.util.resolve_name("." * level + name, scope["__package__"])
        if modules.own(name) is MISSING:
            refuse(f"it imports `{name}`")
        return modules[name if names else name.partition(".")[0]]

    return load
