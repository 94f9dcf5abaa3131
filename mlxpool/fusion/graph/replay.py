"""Runs a graph with MLX's own operations, and proves that these build the very same graph.

Only what an array's own methods and operators make needs a rule here, and what a kernel can take.
Any other function of MLX is one "Call" node, which calls it again.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mlx.core as mx

from mlxpool.core.formula import graph
from mlxpool.core.formula.elementwise import ELEMENTWISE
from mlxpool.core.formula.graph import Node
from mlxpool.core.job import Spec
from mlxpool.core.problem import Op, Problem, Run
from mlxpool.core.windows.axes import Adaptive
from mlxpool.core.windows.planes import Windows
from mlxpool.fusion.graph import tracing
from mlxpool.fusion.refusals import Unfusable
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
_arange: Rule = mx.arange
_UPDATES = ("maximum", "minimum", "add", "multiply", None)


def _taking(count: int, function: Rule) -> Rule:
    """Further arguments are left out, so that the proof fails: kernels would not know them."""
    return lambda node, *arrays: function(*arrays, *node.arguments[:count])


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


def _slices(
    counts: Sequence[int], starts: Sequence[int], steps: Sequence[int]
) -> tuple[slice, ...]:
    ends = (start + n * step for n, start, step in zip(counts, starts, steps, strict=True))
    return tuple(map(slice, starts, (None if end < 0 else end for end in ends), steps))


def _updated(x: mx.array, index: Any, update: mx.array, kind: int) -> mx.array:
    if method := _UPDATES[kind]:
        return getattr(x.at[index], method)(update)
    x = copy.copy(x)
    x[index] = update
    return x


def _gather(node: Node, x: mx.array, *indices: mx.array) -> mx.array:
    return x[indices].reshape(node.shape)


def _scatter(node: Node, x: mx.array, *rest: mx.array) -> mx.array:
    *indices, update = rest
    update = update.squeeze([axis - x.ndim for axis in range(len(indices))])
    return _updated(x, tuple(indices), update, node.arguments[0])


def _masked_scatter(node: Node, x: mx.array, mask: mx.array, values: mx.array) -> mx.array:
    return _updated(x.squeeze(0), mask.squeeze(0), values.squeeze(0), -1).reshape(node.shape)


def _convolution(node: Node, x: mx.array, weight: mx.array) -> mx.array:
    stride, before, after, dilation, spread, groups, flips = node.arguments
    return mx.conv_general(x, weight, stride, (before, after), dilation, spread, groups, flips)


def _global_pool(node: Node, x: mx.array) -> mx.array:
    return global_pool(pool, node.arguments[0], x, node.arguments[1:])


def _scan(node: Node, x: mx.array) -> mx.array:
    kind, axis, reverse, inclusive = node.arguments
    return _SCANS[kind](x, axis, reverse=reverse, inclusive=inclusive)


def _arg_reduce(node: Node, x: mx.array) -> mx.array:
    largest, axis = node.arguments
    return (mx.argmax if largest else mx.argmin)(x, axis, keepdims=True)


_RULES: dict[str, Rule] = {
    **{name: _taking(0, op.function) for name, op in ELEMENTWISE.items()},
    **{name: _reducing(function) for name, function in REDUCTIONS.items()},
    "Arange": lambda node: _arange(*node.arguments, dtype=node.dtype),
    "ArgReduce": _arg_reduce,
    "AsStrided": _taking(3, mx.as_strided),
    "AsType": lambda node, x: x.astype(node.dtype),
    "Broadcast": lambda node, x: mx.broadcast_to(x, node.shape),
    "Concatenate": lambda node, *arrays: mx.concatenate(list(arrays), node.arguments[0]),
    "Constant": lambda node: mx.array(graph.value_of(node), node.dtype),
    "Convolution": _convolution,
    "Full": lambda node, x: mx.full(node.shape, x, node.dtype),
    "Gather": _gather,
    "LogSumExp": lambda node, x: mx.logsumexp(x, -1, keepdims=True),
    "MaskedScatter": _masked_scatter,
    "Matmul": _taking(0, mx.matmul),
    "Reshape": lambda node, x: x.reshape(node.shape),
    "Scan": _scan,
    "Scatter": _scatter,
    "Slice": lambda node, x: x[_slices(node.shape, *node.arguments)],
    "SliceUpdate": lambda node, x, update: _updated(
        x, _slices(update.shape, *node.arguments[1:]), update, node.arguments[0]
    ),
    "Split": _taking(2, mx.split),
    "Transpose": lambda node, x: x.transpose(node.arguments),
    "View": _taking(1, mx.view),
}
# These stand for no primitive of MLX, so there is nothing to compare them with.
_OWN: dict[str, Rule] = {
    "Call": lambda node, *arrays: node.arguments[0](*arrays),
    "Deviation": _reducing(deviation),
    "GlobalPool": _global_pool,
    "Pool": lambda node, *arrays: pool(*node.arguments, *arrays),
    "Literal": lambda node, *_: copy.copy(node.arguments[0].array),
}


def run(node: Node, arrays: Sequence[mx.array]) -> Sequence[mx.array]:
    """All the results of `node`'s primitive."""
    results = (_OWN.get(node.primitive) or _RULES[node.primitive])(node, *arrays)
    return (results,) if isinstance(results, mx.array) else results


class Replay:
    """A function from the arrays of a graph's inputs to those of its results."""

    def __init__(self, results: Sequence[Node]) -> None:
        self.results, self.nodes = results, graph.ordered(results)

    def __call__(self, arrays: Sequence[mx.array]) -> list[mx.array]:
        values = self.values(arrays)
        return [values[node] for node in self.results]

    def values(self, arrays: Any, run: Rule = run) -> Mapping[Node, mx.array]:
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

    def prove(self) -> "Replay":
        """Traces the replay, and refuses unless it has each primitive, argument, shape and type."""
        made: list[mx.array] = []
        ours = [node for node in self.nodes if node.primitive == "Input"]

        def replayed() -> list[mx.array]:
            inputs = {
                node.arguments[0]: tracing.placeholder(node.arguments[0], node) for node in ours
            }
            made.extend(self.values(inputs, _run_or_mark).values())
            return made

        for node, traced in zip(self.nodes, tracing.trace(replayed), strict=True):
            if traced is not node:
                raise _unproven(node)
        return self


def _run_or_mark(node: Node, arrays: Sequence[mx.array]) -> Sequence[mx.array]:
    if node.primitive == "Call":
        return tracing.mark("Call", node.arguments, arrays, node.arguments[0].results)
    if node.primitive in _OWN and node.primitive != "Pool":
        return tracing.mark(node.primitive, node.arguments, arrays, [Spec(node.shape, node.dtype)])
    try:
        results = run(node, arrays)
        if (results[node.result].shape, results[node.result].dtype) == (node.shape, node.dtype):
            return results
    except (LookupError, TypeError, ValueError):  # no rule, or arguments that it does not expect
        pass
    raise _unproven(node)


def _unproven(node: Node) -> Unfusable:
    return Unfusable(f"mlxpool cannot rebuild this use of MLX's {node.primitive} primitive")
