"""Rewrites that suit a pool to the way in which its input lies in memory."""

import math
from collections import Counter
from collections.abc import Collection, Sequence

from mlxpool.core.formula import graph
from mlxpool.core.formula.elementwise import ELEMENTWISE
from mlxpool.core.formula.graph import Node, Shape
from mlxpool.core.problem import Op, Problem
from mlxpool.core.windows.axes import Adaptive
from mlxpool.core.windows.planes import Windows
from mlxpool.fusion.graph.views import beneath, inverse
from mlxpool.fusion.patterns.find_sweeps import is_reduction, reduced_axes
from mlxpool.ops.average import Average, Divisor
from mlxpool.schedules.tables import NARROWEST_WIDE_LOAD

# Not the maximum: at ties MLX's own gradient is shared, but its tangent is the first cell's.
_AS_POOLS: dict[str, Op] = {"Sum": Average(Divisor(1))}
_FOLLOWING = {*ELEMENTWISE, "Concatenate", "Pool"}


def suit_layouts(results: Sequence[Node]) -> list[Node]:
    nodes = graph.ordered(results)
    reductions = Counter(_main_array(node.inputs[0]) for node in nodes if is_reduction(node))
    changes = {}
    for node in nodes:
        is_alone = is_reduction(node) and reductions[_main_array(node.inputs[0])] == 1
        if is_alone and (new := _narrow_reduction_as_pool(node)):
            changes[node] = new
    return _in_memory_order(graph.redirect(results, changes))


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


def _in_memory_order(results: Sequence[Node]) -> list[Node]:
    """A pool of a transposed array runs on that array, not on a copy. So does the work after it."""
    readers, new = graph.readers(results), dict[Node, Node]()
    moved: set[Node] = set()  # the transposes that this has put after pools
    lazy: set[Node] = set()  # work that no one stores, which MLX would do in the transposed order
    for old in readers:
        node = new[old] = old.reading(new[source] for source in old.inputs)
        if old not in results and all(x.primitive in _FOLLOWING for x in readers[old]):
            lazy.add(node)
        orders = {_order(x, lazy) for x in node.inputs if beneath(x).size == x.size}
        order = orders.pop() if len(orders) == 1 else None
        if order and node.primitive == "Pool":
            changed = _pooled_in(order, node)
        elif order and node.primitive in _FOLLOWING and moved.intersection(node.inputs):
            changed = _computed_in(order, node)
        else:
            continue
        if changed:
            new[old] = graph.transpose(changed, inverse(order))
            moved.add(new[old])
    return [new[node] for node in results]


def _order(node: Node, lazy: Collection[Node]) -> Shape | None:
    """The axes as the main array of `node` has them in memory, if it is transposed."""
    while node.primitive in ELEMENTWISE and node in lazy:
        node = max(node.inputs, key=lambda source: beneath(source).size)
    return inverse(node.arguments) if node.primitive == "Transpose" else None


def _pooled_in(order: Shape, pool: Node) -> Node | None:
    """Planes are pooled alike whichever of the other axes come before theirs, and which after."""
    (problem,), (source, *others) = pool.arguments, pool.inputs
    windows = problem.windows
    if type(windows) is not Windows or others or not 0 < pool.size <= source.size:
        return None
    if (source.shape, pool.shape) != (windows.full_shape, windows.pooled_shape):
        return None
    spatial, source = windows.frames()[0].spatial, graph.transpose(source, order)
    first = order.index(spatial[0])
    if order[first : first + len(spatial)] != tuple(spatial):
        return None
    leading, rest = source.shape[:first], source.shape[first + len(spatial) :]
    windows = windows._replace(leading=leading, channels=math.prod(rest), channels_last=bool(rest))
    inputs, posed = (
        [graph.view("Reshape", source, windows.full_shape)],
        problem.replace(windows=windows),
    )
    pooled = graph.make("Pool", inputs, (posed,), windows.pooled_shape, pool.dtype, pool.result)
    return graph.view("Reshape", pooled, [pool.shape[axis] for axis in order])


def _computed_in(order: Shape, node: Node) -> Node:
    inputs, arguments = [graph.transpose(x, order) for x in node.inputs], node.arguments
    if node.primitive == "Concatenate":
        arguments = (order.index(arguments[0] % len(order)),)
    shape = [node.shape[axis] for axis in order]
    return graph.make(node.primitive, inputs, arguments, shape, node.dtype)
