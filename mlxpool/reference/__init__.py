"""The pooling functions on NumPy arrays: the oracle that every back end is tested against.

Signatures are those of `mlxpool`, without `stream`. Floats are computed and returned in float64;
integers keep their type. `vjp` gives gradients. Each window is listed cell by cell and reduced,
with no code shared with the rest of mlxpool, so the two are unlikely to make the same mistake.

Any module here adds a function by marking it `@public` or `@public_in_ranks`.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .gradients import FUNCTIONS, vjp

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

globals().update(FUNCTIONS)
__all__ = ["vjp"]
__all__ += sorted(FUNCTIONS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
