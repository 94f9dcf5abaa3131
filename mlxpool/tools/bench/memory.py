"""The size and speed of memory."""

import os
from functools import partial

import mlx.core as mx
import numpy as np

from mlxpool.tools.bench.timing import measure


def installed_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def copy_bandwidth(array_bytes: int, seconds: float) -> float:
    """Bytes read and written per second by the fastest of several elementwise passes."""
    times = []
    for dtype in (mx.float32, mx.float16):
        x = mx.ones(array_bytes // dtype.size, dtype)
        mx.eval(x)
        for call in (partial(mx.negative, x), partial(mx.add, x, 1)):
            times.append(measure(call, seconds).median)
    if mx.default_device() == mx.cpu:  # there MLX's passes fall well short of a plain copy
        source = np.ones(array_bytes, np.uint8)
        copy = partial(np.copyto, np.empty_like(source), source)
        times.append(measure(copy, seconds).median)
    return 2 * array_bytes / min(times)
