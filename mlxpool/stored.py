"""Opens pickles that name what an earlier release kept in a private module."""

import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from mlxpool.fusion.models import fused_module

# For each module that is gone, where its names are now.
_MOVED = {
    "mlxpool.fusion.function": {"_OwnCaches": "types:NoneType"},
    "mlxpool.fusion.modules": {"_blank": f"{__name__}:_blank_fused_module"},
}


def _blank_fused_module(original: type) -> Any:
    return fused_module(dict.__new__, original)


class _MovedModules:
    """`pickle` imports a module before it looks a name up, so each has to be found."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        places = _MOVED[module.__name__]
        vars(module).update({name: pkgutil.resolve_name(now) for name, now in places.items()})


sys.meta_path.append(_MovedModules())
