"""Matrix products."""

import mlx.core as mx

from ..converter import builtin


@builtin("MatMul")
def matmul(a: mx.array, b: mx.array) -> mx.array:
    return a @ b


@builtin("Gemm")
def gemm(
    a: mx.array,
    b: mx.array,
    c: mx.array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> mx.array:
    if transA and a.ndim > 1:
        a = mx.swapaxes(a, -1, -2)
    y = a @ (b.T if transB else b)
    if alpha != 1:
        y = alpha * y
    if c is None or beta == 0:
        return y
    return y + (c if beta == 1 else beta * c)
