"""Matrix products."""

import mlx.core as mx
import mlx.nn as nn

from ..converter import builtin

# After `nn.quantize`, a weight is the layer that multiplies by it.
Matrix = mx.array | nn.QuantizedLinear


@builtin("MatMul")
def matmul(a: mx.array, b: Matrix) -> mx.array:
    return a @ b if isinstance(b, mx.array) else b(a)


@builtin("Gemm")
def gemm(
    a: mx.array,
    b: Matrix,
    c: mx.array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> mx.array:
    if transA and a.ndim > 1:
        a = mx.swapaxes(a, -1, -2)
    y = matmul(a, b.T if transB and isinstance(b, mx.array) else b)
    if alpha != 1:
        y = alpha * y
    if c is None or beta == 0:
        return y
    return y + (c if beta == 1 else beta * c)
