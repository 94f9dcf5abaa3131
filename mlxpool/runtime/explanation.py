"""How one pooling call runs."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Explanation:
    """How one pooling call runs. The kernel fields are None where no kernel is involved."""

    backend: str
    variant: str
    vector_width: int | None = None
    threadgroup: int | None = None
    notes: tuple[str, ...] = ()
    _programs: Callable[[str], list[str]] | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        parts = [f"{self.backend} back end", f"variant {self.variant}"]
        if self.threadgroup is not None:
            parts += [f"vector width {self.vector_width}", f"threadgroup {self.threadgroup}"]
        return ", ".join([*parts, *self.notes])

    def source(self, backend: str) -> str:
        """The text of each kernel that the call would compile on "metal" or "cuda".

        It needs no such GPU.
        """
        if backend not in ("metal", "cuda"):
            raise ValueError(f"backend must be 'metal' or 'cuda', but got {backend!r}")
        programs = self._programs(backend) if self._programs else []
        return "\n".join(
            f"// Kernel {number} of {len(programs)}\n{text}"
            for number, text in enumerate(programs, 1)
        )

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Explanation, (
            self.backend,
            self.variant,
            self.vector_width,
            self.threadgroup,
            self.notes,
        )
