"""Rewrites that suit a pool to the way in which its input lies in memory."""

import math
from collections import Counter
from collections.abc import Sequence

from mlxpool.core.formula import graph
from mlxpool.core.formula.elementwise import ELEMENTWISE
from mlxpool.core.formula.graph import Node
from mlxpool.core.problem import Op, Problem
from mlxpool.core.windows.axes import Adaptive
from mlxpool.core.windows.planes import Windows
from mlxpool.fusion.graph.views import beneath, inverse
from mlxpool.fusion.patterns.find_sweeps import is_reduction, reduced_axes
from mlxpool.ops.average import Average, Divisor
from mlxpool.ops.extreme import Extreme
from mlxpool.ops.lp import Lp
from mlxpool.ops.orders import GREATEST, LEAST
from mlxpool.schedules.tables import NARROWEST_WIDE_LOAD

_AS_POOLS: dict[str, Op] = {
    "Sum": Average(Divisor(1)),
    "Max": Extreme(GREATEST, split_ties=True),
    "Min": Extreme(LEAST, split_ties=True),
}


def suit_layouts(results: Sequence[Node]) -> list[Node]:
    nodes = graph.ordered(results)
    reductions = Counter(_main_array(node.inputs[0]) for node in nodes if is_reduction(node))
    changes = {}
    for node in nodes:
        is_alone = is_reduction(node) and reductions[_main_array(node.inputs[0])] == 1
        if new := _narrow_reduction_as_pool(node) if is_alone else _in_memory_order(node):
            changes[node] = new
    return graph.redirect(results, changes)


def _main_array(node: Node) -> Node:
    """The largest of the arrays, or views, that an elementwise result is computed from."""
    while node.primitive in ELEMENTWISE:
        node = max(node.inputs, key=lambda source: beneath(source).size)
    return node


def _narrow_reduction_as_pool(node: Node) -> Node | None:
    """A sweep needs rows of whole vectors. A pool's kernels can stage any, such as 7x7 planes."""
    (source,), axes = node.inputs, reduced_axes(node)
    op = node.arguments[0] if node.primitive == "GlobalPool" else _AS_POOLS.get(node.primitive)
    first, end = axes[0], axes[-1] + 1
    leading, sizes, rest = source.shape[:first], source.shape[first:end], source.shape[end:]
    array = _main_array(source)
    vector = math.gcd(math.prod(rest or sizes), 8) * array.dtype.size
    if op is None or vector >= NARROWEST_WIDE_LOAD or array.primitive == "Transpose":
        return None
    if len(node.shape) < 3 or not leading or len(rest) > 1 or not len(sizes) == len(axes) <= 3:
        return None
    whole = tuple(Adaptive(size, 1) for size in sizes)
    problem = Problem(op, Windows(whole, leading, math.prod(rest), bool(rest)), node.dtype)
    return graph.make("Pool", [source], (problem,), node.shape, node.dtype)


def _in_memory_order(node: Node) -> Node | None:
    """A channels-first pool of a channels-last array runs on that array, and not on a copy."""
    if node.primitive != "Pool" or type(node.arguments[0].op) not in (Average, Extreme, Lp):
        return None
    (problem,), (source,) = node.arguments, node.inputs
    windows, array = problem.windows, _main_array(source)
    order = 0, *range(2, len(source.shape)), 1
    is_moved = array.primitive == "Transpose" and array.arguments == inverse(order)
    if windows.channels_last or len(windows.leading) != 2 or not is_moved:
        return None
    batch, channels = windows.leading
    last = problem.replace(windows=Windows(windows.axes, (batch,), channels, True))
    pooled = graph.make("Pool", [graph.transpose(source, order)], (last,), *last.pooled)
    return graph.transpose(pooled, inverse(order))
