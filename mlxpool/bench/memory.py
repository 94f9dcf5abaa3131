"""The size and speed of memory."""

import os
from functools import partial

import mlx.core as mx

from mlxpool.bench.timing import measure


def installed_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def copy_bandwidth(array_bytes: int, seconds: float) -> float:
    """Bytes read and written per second by the fastest of MLX's elementwise passes."""
    times = []
    for dtype in (mx.float32, mx.float16):
        x = mx.ones(array_bytes // dtype.size, dtype)
        mx.eval(x)
        for call in (partial(mx.negative, x), partial(mx.add, x, 1)):
            times.append(measure(call, seconds).median)
    return 2 * array_bytes / min(times)
