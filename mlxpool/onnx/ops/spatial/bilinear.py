"""Runs a bilinear resize as one GPU kernel, in place of a gather and a weighted sum."""

from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from mlxpool.core import limits
from mlxpool.core.problem import Problem
from mlxpool.core.windows.axes import Adaptive
from mlxpool.core.windows.planes import Windows
from mlxpool.ops.resize import Bilinear, table_of
from mlxpool.runtime import backends, dispatch

from ...graph.dtypes import to_mlx

Resize = Callable[[mx.array], mx.array]
Taps = tuple[np.ndarray, np.ndarray]  # cells and weights, both of shape (2, out)


def accelerated(plain: Resize, x: mx.array, first: int, taps: Sequence[Taps]) -> mx.array:
    """`plain(x)`, which resizes axes `first` and `first + 1`."""
    trailing = x.shape[first + 2 :]
    axes = tuple(Adaptive(x.shape[first + i], cells.shape[1]) for i, (cells, _) in enumerate(taps))
    if (
        not backends.choose().has_kernels
        or x.dtype not in (mx.float32, mx.float16, mx.bfloat16)
        or len(trailing) > 1
        or max(axis.out for axis in axes) > limits.MAX_WINDOW
    ):
        return plain(x)
    windows = Windows(axes, x.shape[:first], trailing[0] if trailing else 1, bool(trailing))
    # The entries come column by column, which a kernel would have MLX copy in every call.
    table = to_mlx(np.concatenate([table_of(*each) for each in taps]))
    return dispatch.run(Problem(Bilinear(), windows, x.dtype), (x, table))[0]
