"""How a module adds to `mlxpool check` a call that is not a plain window pool."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlxpool.tools.jobs import Application

FLOATS = ("float32", "float16", "bfloat16")


@dataclass(frozen=True, eq=False)
class Specimen:
    """A small call. The check finds its kernels, and runs it with each variant of them.

    Operands in float64 take the case's type, and all others keep theirs. Where no reference is
    given, `function` itself is the judge, in float32 on the "mlx" back end.
    """

    op: str  # passes are counted under this name
    label: str  # tells it from the op's other specimens
    function: Callable[..., Any]  # from MLX arrays to an array, or a tuple of them
    operands: Callable[[np.random.Generator], Sequence[np.ndarray]]
    reference: Callable[..., Any] | None = None  # the same on NumPy arrays
    # From the first result's cotangent and the operands, a gradient for each one differentiated.
    reference_vjp: Callable[..., Sequence[np.ndarray]] | None = None
    differentiated: tuple[int, ...] = (0,)  # which operands
    layout: str = "channels_last"
    dtypes: tuple[str, ...] = FLOATS
    exact: bool = False  # whether results, though not gradients, must match to the bit

    def applied(self, dtype: mx.Dtype, rng: np.random.Generator) -> Application:
        operands = map(np.asarray, self.operands(rng))
        arrays = [mx.array(x).astype(dtype) if x.dtype == float else mx.array(x) for x in operands]
        return Application(self.function, arrays, self.differentiated)

    def sketched(self, dtype: mx.Dtype) -> Application:
        """With operands whose values do not matter."""
        return self.applied(dtype, np.random.default_rng(0))


def sixteenths(rng: np.random.Generator, shape: Sequence[int]) -> np.ndarray:
    """Normal values that are exact in every floating type, and coarse enough to tie."""
    return np.round(rng.standard_normal(tuple(shape)) * 16) / 16
