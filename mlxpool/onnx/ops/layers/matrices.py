"""Matrix products."""

import math

import mlx.core as mx
import mlx.nn as nn

from ...graph.converter import builtin
from ...graph.dtypes import is_floating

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
    a = a.swapaxes(-1, -2) if transA and a.ndim > 1 else a
    b = b.swapaxes(-1, -2) if transB and isinstance(b, mx.array) and b.ndim > 1 else b
    if isinstance(b, mx.array) and a.ndim == b.ndim == 2 and c is not None and beta != 0:
        return mx.addmm(c, a, b, alpha, beta)
    y = matmul(a, b)
    if alpha != 1:
        y = alpha * y
    if c is None or beta == 0:
        return y
    return y + (c if beta == 1 else beta * c)


@builtin("Einsum")
def einsum(*operands: mx.array, equation: str) -> mx.array:
    equation = equation.replace(" ", "")
    if len(operands) == 1 or is_floating(operands[0].dtype):
        return mx.einsum(equation, *operands)
    raise TypeError(
        f"MLX multiplies only floating-point matrices, and these are {operands[0].dtype}"
    )


@builtin("Attention", choices={"softcap": [0.0], "qk_matmul_output_mode": [0]})
def attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    attn_mask: mx.array | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
) -> mx.array:
    """An encoder's attention: the inputs and outputs of a decoder's cache are refused."""
    packed = q.ndim == 3
    if packed:
        pairs = ((q, q_num_heads), (k, kv_num_heads), (v, kv_num_heads))
        q, k, v = (mx.unflatten(x, -1, (heads or 1, -1)).swapaxes(1, 2) for x, heads in pairs)
    mask = attn_mask
    if mask is not None:
        mask = mx.where(mask, 0, -math.inf).astype(q.dtype) if mask.dtype == mx.bool_ else mask
        missing = [(0, 0)] * (mask.ndim - 1) + [(0, k.shape[2] - mask.shape[-1])]
        mask = mx.pad(mask, missing, constant_values=-math.inf) if mask.shape[-1] > 1 else mask
    if is_causal:
        causal = mx.triu(mx.full((q.shape[2], k.shape[2]), -math.inf, q.dtype), 1)
        mask = causal if mask is None else mask + causal
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    y = mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)
    if attn_mask is not None and mask is not None:
        y = mx.where(mx.isneginf(mask).all(-1, keepdims=True), 0, y)
    return mx.flatten(y.swapaxes(1, 2), 2) if packed else y
