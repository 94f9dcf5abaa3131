"""Runs a graph with MLX's own operations."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from mlxpool.core.axes import Adaptive
from mlxpool.core.problem import Op, Problem, Run
from mlxpool.core.windows import Windows
from mlxpool.fusion import graph
from mlxpool.fusion.elementwise import ELEMENTWISE
from mlxpool.fusion.graph import Node, Unfusable
from mlxpool.runtime.dispatch import apply

# A rule takes a node and its input arrays, and gives the primitive's result or results.
Rule = Callable[..., Any]

REDUCTIONS: dict[str, Rule] = {
    "And": mx.all,
    "Or": mx.any,
    "Sum": mx.sum,
    "Prod": mx.prod,
    "Min": mx.min,
    "Max": mx.max,
}
# In the order of MLX's enumerations.
_SCANS = (mx.cummax, mx.cummin, mx.cumsum, mx.cumprod, mx.logcumsumexp)
_UPDATES = ("maximum", "minimum", "add", "multiply", None)


def _with_arguments(function: Rule) -> Rule:
    return lambda node, *arrays: function(*arrays, *node.arguments)


def _reducing(function: Rule) -> Rule:
    return lambda node, x: function(x, node.arguments, keepdims=True)


def deviation(x: mx.array, axes: Sequence[int], keepdims: bool = True) -> mx.array:
    return mx.sum(mx.square(x - mx.mean(x, axes, keepdims=True)), axes, keepdims=keepdims)


def global_pool(run: Run, op: Op, x: mx.array, axes: Sequence[int]) -> mx.array:
    """Over adjacent axes, which it keeps."""
    outer, inner = x.shape[: axes[0]], x.shape[axes[-1] + 1 :]
    cells = math.prod(x.shape[axis] for axis in axes)
    windows = Windows((Adaptive(cells, 1),), (math.prod(outer),), math.prod(inner), True)
    (pooled,) = run(Problem(op, windows, x.dtype), x.reshape(windows.full_shape))
    return pooled.reshape(*outer, *[1] * len(axes), *inner)


def pool(problem: Problem, *arrays: mx.array) -> tuple[mx.array, ...]:
    return tuple(apply(problem, arrays))


def _slices(starts: Sequence[int], ends: Sequence[int], steps: Sequence[int]) -> tuple[slice, ...]:
    # A backward slice that includes the first element ends at -1.
    bounds = zip(starts, ends, steps, strict=True)
    return tuple(slice(start, None if end < 0 else end, step) for start, end, step in bounds)


def _updated(x: mx.array, index: Any, update: mx.array, kind: int) -> mx.array:
    if method := _UPDATES[kind]:
        return getattr(x.at[index], method)(update)
    x = copy.copy(x)
    x[index] = update
    return x


def _indexed_axes_first(x: mx.array, axes: Sequence[int], sizes: Sequence[int]) -> list[int]:
    if list(sizes) != [1 if axis in axes else size for axis, size in enumerate(x.shape)]:
        raise Unfusable("it indexes with arrays and partial slices at once")
    return [*axes, *(axis for axis in range(x.ndim) if axis not in axes)]


def _gather(node: Node, x: mx.array, *indices: mx.array) -> mx.array:
    return x.transpose(_indexed_axes_first(x, *node.arguments))[indices].reshape(node.shape)


def _scatter(node: Node, x: mx.array, *rest: mx.array) -> mx.array:
    (kind, axes), indices, update = node.arguments, rest[:-1], rest[-1]
    order = _indexed_axes_first(x, axes, update.shape[-x.ndim :])
    update = update.squeeze([axis - x.ndim for axis in axes])
    result = _updated(x.transpose(order), indices, update, kind)
    return result.transpose([order.index(axis) for axis in range(x.ndim)])


def _put_along_axis(node: Node, x: mx.array, indices: mx.array, values: mx.array) -> mx.array:
    assigns, axis = node.arguments
    if not assigns:
        raise Unfusable("it adds along an axis by index")
    return mx.put_along_axis(x, indices, values, axis)


def _pad(node: Node, x: mx.array, value: mx.array) -> mx.array:
    widths = {axis % x.ndim: (low, high) for axis, low, high in zip(*node.arguments, strict=True)}
    return mx.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.ndim)], constant_values=value)


def _convolution(node: Node, x: mx.array, weight: mx.array) -> mx.array:
    stride, before, after, *rest = node.arguments
    return mx.conv_general(x, weight, stride, (before, after), *rest)


def _random_bits(node: Node, key: mx.array) -> mx.array:
    # Splitting a key is the only way to raw bits, and it gives them in pairs of words.
    if node.dtype != mx.uint32 or node.size % 2 or key.ndim != 1:
        raise Unfusable("it draws an odd count of random numbers")
    return mx.random.split(key, node.size // 2).reshape(node.shape)


def _scan(node: Node, x: mx.array) -> mx.array:
    kind, axis, reverse, inclusive = node.arguments
    return _SCANS[kind](x, axis, reverse=reverse, inclusive=inclusive)


def _arg_reduce(node: Node, x: mx.array) -> mx.array:
    largest, axis = node.arguments
    return (mx.argmax if largest else mx.argmin)(x, axis, keepdims=True)


def _fourier(node: Node, x: mx.array) -> mx.array:
    axes, inverse, real = node.arguments
    if real and inverse:
        return mx.fft.irfftn(x, tuple(node.shape[axis] for axis in axes), axes)
    return (mx.fft.rfftn if real else mx.fft.ifftn if inverse else mx.fft.fftn)(x, axes=axes)


def _normalization(function: Rule) -> Rule:
    # An absent weight or bias arrives as a scalar.
    return lambda node, x, *affine: function(
        x, *(array if array.ndim else None for array in affine), *node.arguments
    )


def _rope(node: Node, x: mx.array, offset: mx.array, freqs: mx.array | None = None) -> mx.array:
    dims, traditional, base, scale, forward = node.arguments
    if not forward:
        raise Unfusable("it differentiates RoPE")
    base = base if freqs is None else None
    return mx.fast.rope(
        x, dims, traditional=traditional, base=base, scale=scale, offset=offset, freqs=freqs
    )


def _attention(node: Node, q: mx.array, k: mx.array, v: mx.array, *rest: mx.array) -> mx.array:
    scale, causal, has_sinks, *_ = node.arguments
    sinks = rest[-1] if has_sinks else None
    mask = rest[0] if len(rest) > has_sinks else "causal" if causal else None
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask, sinks=sinks)


_RULES: dict[str, Rule] = {
    **{name: _with_arguments(op.function) for name, op in ELEMENTWISE.items()},
    **{name: _reducing(function) for name, function in REDUCTIONS.items()},
    "AddMM": lambda node, a, b, c: mx.addmm(c, a, b, *node.arguments),
    "Arange": lambda node: _with_arguments(partial(mx.arange, dtype=node.dtype))(node),
    "ArgPartition": _with_arguments(mx.argpartition),
    "ArgReduce": _arg_reduce,
    "ArgSort": _with_arguments(mx.argsort),
    "AsStrided": _with_arguments(mx.as_strided),
    "AsType": lambda node, x: x.astype(node.dtype),
    "Broadcast": lambda node, x: mx.broadcast_to(x, node.shape),
    "Concatenate": lambda node, *arrays: mx.concatenate(list(arrays), *node.arguments),
    "Constant": lambda node: mx.array(graph.value_of(node), node.dtype),
    "Convolution": _convolution,
    "Deviation": _reducing(deviation),
    "DivMod": _with_arguments(mx.divmod),
    "DynamicSlice": _with_arguments(mx.slice),
    "DynamicSliceUpdate": _with_arguments(mx.slice_update),
    "FFT": _fourier,
    "Full": lambda node, x: mx.full(node.shape, x, node.dtype),
    "Gather": _gather,
    "GatherAxis": _with_arguments(mx.take_along_axis),
    "GlobalPool": lambda node, x: global_pool(pool, node.arguments[0], x, node.arguments[1:]),
    "Hadamard": _with_arguments(mx.hadamard_transform),
    "LayerNorm": _normalization(mx.fast.layer_norm),
    "LogSumExp": lambda node, x: mx.logsumexp(x, -1, keepdims=True),
    "Matmul": _with_arguments(mx.matmul),
    "Pad": _pad,
    "Partition": _with_arguments(mx.partition),
    "Pool": lambda node, *arrays: pool(*node.arguments, *arrays),
    "RMSNorm": _normalization(mx.fast.rms_norm),
    "RandomBits": _random_bits,
    "Reshape": lambda node, x: x.reshape(node.shape),
    "RoPE": _rope,
    "ScaledDotProductAttention": _attention,
    "Scan": _scan,
    "Scatter": _scatter,
    "ScatterAxis": _put_along_axis,
    "Slice": lambda node, x: x[_slices(*node.arguments)],
    "SliceUpdate": lambda node, x, update: _updated(
        x, _slices(*node.arguments[1:]), update, node.arguments[0]
    ),
    "Softmax": lambda node, x: mx.softmax(x, -1, precise=node.arguments[0]),
    "Sort": _with_arguments(mx.sort),
    "Split": _with_arguments(mx.split),
    "Table": lambda node: copy.copy(node.arguments[0].array),
    "Transpose": lambda node, x: x.transpose(node.arguments),
    "View": _with_arguments(mx.view),
}


def run(node: Node, arrays: Sequence[mx.array]) -> Sequence[mx.array]:
    """All the results of `node`'s primitive."""
    if node.primitive not in _RULES:
        raise Unfusable(f"it uses MLX's {node.primitive} primitive")
    results = _RULES[node.primitive](node, *arrays)
    return (results,) if isinstance(results, mx.array) else results


class Replay:
    """A function from the arrays of a graph's inputs to those of its results."""

    def __init__(self, results: Sequence[Node]) -> None:
        self.results, self.nodes = results, graph.ordered(results)

    def __call__(self, arrays: Sequence[mx.array]) -> list[mx.array]:
        values = self.values(arrays)
        return [values[node] for node in self.results]

    def values(self, arrays: Sequence[mx.array]) -> Mapping[Node, mx.array]:
        values: dict[Node, mx.array] = {}
        calls: dict[Any, Sequence[mx.array]] = {}
        for node in self.nodes:
            if node.primitive == "Input":
                values[node] = arrays[node.arguments[0]]
                continue
            if (call := node.call) not in calls:
                calls[call] = run(node, [values[source] for source in node.inputs])
            values[node] = calls[call][node.result]
        return values
