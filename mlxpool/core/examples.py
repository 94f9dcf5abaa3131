"""Data to try a kernel on."""

import math

import mlx.core as mx
import numpy as np

from mlxpool.core.dtypes import dtype_name
from mlxpool.core.job import Spec
from mlxpool.core.streams import Placed

_FEWEST_FOR_SPECIALS = 24
_MOST_SPECIALS = 12
_PEAK = 24


def draw(spec: Spec, on: Placed, rng: np.random.Generator, signed: bool = True) -> mx.array:
    """Values near 1 in size, which are exact in every type and often tie.

    The array's thirds, which in a batch of three are its samples, each expose their own faults. The
    first has both signs and the second is negative. The last also holds NaN and infinities, or the
    ends of an integer type's range.
    """
    size = math.prod(spec.shape)
    # Large values are rare, so that even a large window has only a few cells that can win.
    eighths = np.minimum(4 + rng.geometric(0.4, size), _PEAK - 4)
    third = size // 3 if size >= _FEWEST_FOR_SPECIALS else 0
    if signed:
        signs = rng.choice([-1, 1], size)
        signs[third : 2 * third] = -1
        eighths[third : 2 * third] = _PEAK - eighths[third : 2 * third]
        eighths *= signs
    if third:
        # A loop that starts late or ends early misses a winner in a corner.
        eighths[third - 1], eighths[third] = _PEAK, -3 if signed else _PEAK
    if spec.dtype == mx.bool_:
        return mx.array((eighths % 2 == 1).reshape(spec.shape))
    if mx.issubdtype(spec.dtype, mx.floating):
        values = (eighths / 8).astype(np.float32)
        specials = [np.nan, np.inf, -np.inf if signed else 0]
    else:
        limits = mx.iinfo(spec.dtype)
        values = (eighths if limits.min else eighths + _PEAK).astype(dtype_name(spec.dtype))
        specials = [limits.max, limits.min]
    for special in specials if third else ():
        values[size - 1 - rng.integers(0, third, min(1 + third // 32, _MOST_SPECIALS))] = special
    return on.astype(mx.array(values.reshape(spec.shape)), spec.dtype)
