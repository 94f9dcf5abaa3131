"""Finds concatenations of an array's own pools, as in SPP and SPPF."""

from collections.abc import Collection, Sequence

from mlxpool.core.formula import graph
from mlxpool.core.formula.graph import Node
from mlxpool.core.problem import Problem, Windowed
from mlxpool.core.windows.axes import Sliding
from mlxpool.core.windows.planes import Windows
from mlxpool.fusion.graph.simplify import Readers, pool_of
from mlxpool.fusion.patterns.base import Derive
from mlxpool.fusion.patterns.chain import Chain
from mlxpool.fusion.patterns.cutting import Cutting
from mlxpool.fusion.patterns.links import Link
from mlxpool.ops.average import Average
from mlxpool.ops.extreme import Extreme
from mlxpool.schedules.fused.chain import Chained, Margins
from mlxpool.schedules.tables import Table

_MOST_PARTS = 8
_LONGEST_MARGINS = 32  # which the kernel unrolls
# Above this, margins and narrow stores cost more than separate pools and a concatenation.
_MOST_COST = 2.5


def as_chains(results: Sequence[Node], table: Table, derive: Derive) -> list[Node]:
    """Each such concatenation becomes one pool, which may then take a load like any other."""
    readers = graph.readers(results)
    found = {node: _find(node, readers, results, derive) for node in readers}
    near = {node: chain for node, chain in found.items() if chain and _is_near(chain, table)}
    return graph.redirect(results, near)


def too_far(cutting: Cutting, derive: Derive) -> dict[Node, str]:
    """The reason for each that `as_chains` has left."""
    left = (x for x in cutting.readers if _find(x, cutting.readers, cutting.results, derive))
    return dict.fromkeys(left, "its pools reach too far for one threadgroup")


def _margins(node: Node) -> tuple[Margins, Margins] | None:
    """The padding of a pool that keeps its input's size, or None for any other node."""
    problem = pool_of(node, Extreme, Average)
    if problem is None or len(problem.windows.axes) > 2:
        return None
    margins = [(0, 0)]
    for axis in problem.windows.axes:
        if not isinstance(axis, Sliding) or (axis.stride, axis.dilation, axis.out) != (
            1,
            1,
            axis.size,
        ):
            return None
        after = axis.kernel - 1 - axis.before
        is_recounted = isinstance(problem.op, Average) and (
            axis.unclipped_counts or after != axis.after
        )
        if after < 0 or is_recounted:
            return None
        margins.append((axis.before, after))
    return margins[-2], margins[-1]


def _find(node: Node, readers: Readers, results: Collection[Node], derive: Derive) -> Node | None:
    parts = node.inputs
    if node.primitive != "Concatenate" or not len({*parts}) == len(parts) <= _MOST_PARTS:
        return None
    pools = [part for part in parts if _margins(part) and {*readers[part]} <= {node, *parts}]
    sources = {pool.inputs[0] for pool in pools} - {*pools}
    if len(sources) != 1 or {*parts} - sources != {*pools} or {*pools} & {*results}:
        return None
    (source,) = sources
    windows, *others = (_of_single_cells(pool.arguments[0]) for pool in pools)
    if any(other != windows for other in others) or not (windows.channels_last or windows.leading):
        return None
    if node.arguments[0] % len(node.shape) != windows.channel_axis:
        return None
    # A link follows the one that it reads, and any smaller one that it can extend.
    pools.sort(key=lambda pool: (_depth(pool, source), _margins(pool)))
    links = tuple(_link(pool, pools, parts.index(pool)) for pool in pools)
    own_part = parts.index(source) if source in parts else None
    problem = Problem(Chain(links, own_part, derive=derive), windows, node.dtype)
    return graph.make("Pool", [source], (problem,), node.shape, node.dtype)


def _is_near(chain: Node, table: Table) -> bool:
    (problem,) = chain.arguments
    job = problem.op.job(problem)
    is_short = max(map(sum, job.margins)) <= _LONGEST_MARGINS
    return is_short and next(Chained.offers(job, table)).cost(job) <= _MOST_COST


def _of_single_cells(problem: Windowed) -> Windows:
    axes = tuple(Sliding(axis.size, axis.size) for axis in problem.windows.axes)
    return problem.windows._replace(axes=axes)


def _depth(pool: Node, source: Node) -> int:
    return 0 if pool is source else 1 + _depth(pool.inputs[0], source)


def _link(pool: Node, pools: list[Node], part: int) -> Link:
    (read,), margins = pool.inputs, _margins(pool)
    assert margins
    return Link(pool.arguments[0].op, margins, pools.index(read) if read in pools else None, part)
