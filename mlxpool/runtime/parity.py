"""Compares a result with the reference's."""

import mlx.core as mx
import numpy as np

from mlxpool.core.dtypes import to_numpy

# A few roundings of the type, both relative and absolute, for data of about unit size.
TOLERANCE = {mx.float64: 1e-12, mx.float32: 2e-5, mx.float16: 2e-3, mx.bfloat16: 1.6e-2}
# Scaling further would magnify the spacing of float16's subnormals past the tolerance.
_SMALLEST_SCALED = 2.0**-12


def mismatch(actual: mx.array, expected: np.ndarray, exact: bool = False) -> str | None:
    """What differs, or None. NaN matches NaN; integers always have to match exactly."""
    if actual.shape != expected.shape:
        return f"the shape is {actual.shape}, not {expected.shape}"
    values, tolerance = to_numpy(actual), 0 if exact else TOLERANCE.get(actual.dtype, 0)
    if actual.dtype in TOLERANCE:
        wrong = ~np.isclose(values, expected, tolerance, tolerance, equal_nan=True)
    else:
        wrong = values != expected
    return describe(wrong, values, expected) if wrong.any() else None


def describe(wrong: np.ndarray, values: np.ndarray, expected: np.ndarray) -> str:
    first = tuple(int(i) for i in np.argwhere(wrong)[0])
    return (
        f"{wrong.sum()} of {wrong.size} values are wrong; "
        f"at {first} it is {values[first]}, not {expected[first]}"
    )


def scaled_mismatch(actual: mx.array, expected: np.ndarray) -> str | None:
    """A global average and its gradient are so small that, unscaled, zeros would pass."""
    finite = expected[np.isfinite(expected)].astype(np.float64)
    typical = np.clip(np.sqrt(np.square(finite).sum() / max(finite.size, 1)), _SMALLEST_SCALED, 1)
    scale = 2 ** -int(np.log2(typical))
    difference = mismatch(actual * scale, expected * scale)
    return f"{difference} (both times {scale})" if difference and scale > 1 else difference
