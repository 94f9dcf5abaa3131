"""Holds results of any magnitude to the tolerances that `parity` sets for values near 1."""

import mlx.core as mx
import numpy as np

from mlxpool import parity

# Scaling further would magnify the spacing of float16's subnormals past the tolerance.
_SMALLEST_SCALED = 2.0**-12


def scaled_mismatch(actual: mx.array, expected: np.ndarray) -> str | None:
    """A global average and its gradient are so small that, unscaled, zeros would pass."""
    typical = np.clip(np.sqrt(np.mean(np.square(expected))), _SMALLEST_SCALED, 1)
    scale = 2 ** -int(np.log2(typical))
    difference = parity.mismatch(actual * scale, expected * scale)
    return f"{difference} (both times {scale})" if difference and scale > 1 else difference
