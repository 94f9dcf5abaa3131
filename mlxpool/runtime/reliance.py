"""How mlxpool relies on what MLX does not document.

Each reliance has a quick probe beside it, which runs once, when the feature is first needed. If a
later MLX fails it, the feature takes a plain path, with one warning.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

MLX_VERSION: str = vars(mx)["__version__"]


class CompatibilityWarning(RuntimeWarning):
    """This MLX or GPU lacks something that mlxpool relies on, so a slower path gives the result."""


@dataclass
class Reliance:
    what: str
    otherwise: str
    probe: Callable[..., bool]
    causes: dict[tuple[Any, ...], str | None] = field(default_factory=dict)

    def failure(self, *where: Any) -> str | None:
        """Why it cannot be relied on, or None. A probe may take the index of a GPU."""
        if where not in self.causes:
            try:
                cause = None if self.probe(*where) else "a trial gave the wrong result"
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
            if cause:
                cause = f"mlxpool relies on {self.what}, which fails here ({cause.strip()})"
            self.causes[where] = cause
            if cause:
                message = f"{cause}. With MLX {MLX_VERSION}, {self.otherwise}."
                warnings.warn(message, CompatibilityWarning, stacklevel=2)
        return self.causes[where]

    def holds(self, *where: Any) -> bool:
        return self.failure(*where) is None


RELIANCES: list[Reliance] = []


def relies_on(what: str, otherwise: str) -> Callable[[Callable[..., bool]], Reliance]:
    def register(probe: Callable[..., bool]) -> Reliance:
        RELIANCES.append(Reliance(what, otherwise, probe))
        return RELIANCES[-1]

    return register
