"""Finds concatenations of an array's own pools, as in SPP and SPPF."""

from dataclasses import replace
from typing import NamedTuple

from mlxpool.core.formula.graph import Node
from mlxpool.core.problem import Problem, Windowed
from mlxpool.core.windows.axes import Sliding
from mlxpool.core.windows.planes import Windows
from mlxpool.fusion.graph.simplify import pool_of
from mlxpool.fusion.patterns import transforms
from mlxpool.fusion.patterns.chain import Chain, Link
from mlxpool.fusion.patterns.cutting import Cutting
from mlxpool.fusion.patterns.find_pools import load_of
from mlxpool.ops.average import Average
from mlxpool.ops.extreme import Extreme
from mlxpool.schedules.fused.chain import Chained, Margins
from mlxpool.schedules.tables import Table

_MOST_PARTS = 8
_LONGEST_MARGINS = 32  # which the kernel unrolls
# Above this, margins and narrow stores cost more than separate pools and a concatenation.
_MOST_COST = 2.5


class Found(NamedTuple):
    source: Node
    pools: list[Node]
    problem: Windowed  # with no load yet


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


def find(cutting: Cutting, node: Node, table: Table) -> Found | None:
    parts = node.inputs
    if node.primitive != "Concatenate" or not len({*parts}) == len(parts) <= _MOST_PARTS:
        return None
    pools = [
        part for part in parts if _margins(part) and {*cutting.readers[part]} <= {node, *parts}
    ]
    sources = {pool.inputs[0] for pool in pools} - {*pools}
    if len(sources) != 1 or {*parts} - sources != {*pools} or cutting.results & {*pools}:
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
    op = Chain(transforms.identity(node.dtype, streams=True), links, own_part)
    problem = Problem(op, windows, node.dtype)
    job = op.job(problem)
    is_long = max(map(sum, job.margins)) > _LONGEST_MARGINS
    if is_long or next(Chained.offers(job, table)).cost(job) > _MOST_COST:
        cutting.reasons[node] = "its pools reach too far for one threadgroup"
        return None
    return Found(source, pools, problem)


def _of_single_cells(problem: Windowed) -> Windows:
    axes = tuple(Sliding(axis.size, axis.size) for axis in problem.windows.axes)
    return problem.windows._replace(axes=axes)


def _depth(pool: Node, source: Node) -> int:
    return 0 if pool is source else 1 + _depth(pool.inputs[0], source)


def _link(pool: Node, pools: list[Node], part: int) -> Link:
    (read,), margins = pool.inputs, _margins(pool)
    assert margins
    return Link(pool.arguments[0].op, margins, pools.index(read) if read in pools else None, part)


def fuse_chain(cutting: Cutting, joined: Node, found: Found) -> None:
    assert isinstance(found.problem.op, Chain)
    load, operands = load_of(cutting, found.source, found.problem.windows.frames()[0])
    problem = found.problem.replace(op=replace(found.problem.op, load=load))
    cutting.replace([joined], cutting.launch(problem, operands, [joined]), operands)
