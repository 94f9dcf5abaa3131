"""Runs a bilinear resize as one GPU kernel, in place of a gather and a weighted sum."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlxpool.core import limits
from mlxpool.core.problem import Problem, Reduction
from mlxpool.core.windows import Axis
from mlxpool.runtime import backends
from mlxpool.runtime.gpu import GpuBackend

Resize = Callable[[mx.array], mx.array]
Taps = tuple[np.ndarray, np.ndarray]  # cells and weights, both of shape (2, out)


def accelerated(plain: Resize, x: mx.array, first: int, taps: Sequence[Taps]) -> mx.array:
    """`plain(x)`, which resizes axes `first` and `first + 1`. Derivatives come from `plain`."""
    backend, trailing = backends.choose(), x.shape[first + 2 :]
    axes = tuple(Axis(x.shape[first + i], cells.shape[1]) for i, (cells, _) in enumerate(taps))
    if (
        not isinstance(backend, GpuBackend)
        or x.dtype not in (mx.float32, mx.float16, mx.bfloat16)
        or len(trailing) > 1
        or max(axis.out for axis in axes) > limits.MAX_WINDOW
    ):
        return plain(x)
    channels = trailing[0] if trailing else 1
    problem = Problem(Reduction("blend"), axes, x.shape[:first], channels, bool(trailing), x.dtype)
    run = backend.selection(problem, "blend").run
    if run is None:
        return plain(x)
    entries = [np.concatenate([cells, weights.view(np.int32)]).T for cells, weights in taps]
    table = mx.array(np.concatenate(entries).astype(np.int32))
    resize: Any = mx.custom_function(lambda x: run([x, table])[0])
    resize.vjp(lambda x, cotangent, _: mx.vjp(plain, [x], [cotangent])[1][0])
    resize.jvp(lambda _, tangent: plain(tangent))
    resize.vmap(lambda x, axis: (mx.vmap(plain, axis)(x), 0))
    return resize(x)
