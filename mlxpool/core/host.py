"""The one place where a pool reads an array, which it does only in a program on the CPU."""

from contextvars import ContextVar

import mlx.core as mx
import numpy as np

from mlxpool.core.streams import Placed

may_read: ContextVar[bool] = ContextVar("mlxpool_may_read", default=True)


def read(on: Placed, x: mx.array) -> np.ndarray | None:
    """None if x might come from a GPU, or stands for other values under mx.compile or mx.vmap."""
    if not (on.is_cpu and mx.default_device().type == mx.cpu and may_read.get()):
        return None
    try:
        mx.eval(x)
    # MLX refuses before it computes anything: by RuntimeError, once a vjp has seen the placeholder.
    except (RuntimeError, ValueError):
        return None
    return np.asarray(x)
