"""Gives a pool the elementwise work before it as a load, and that after it as a store."""

from typing import NamedTuple

from mlxpool.core.formula import graph
from mlxpool.core.formula.elementwise import FLOATS
from mlxpool.core.formula.graph import Node
from mlxpool.core.problem import Problem
from mlxpool.core.windows.axes import Sliding
from mlxpool.fusion.graph.lowering import TooLarge
from mlxpool.fusion.graph.views import beneath
from mlxpool.fusion.patterns import transforms
from mlxpool.fusion.patterns.convolved import ConvolvedPool
from mlxpool.fusion.patterns.cutting import Cutting
from mlxpool.fusion.patterns.transforms import Transform
from mlxpool.fusion.patterns.window import Transformed, hosts
from mlxpool.schedules.fused.convolved import Convolved, Filter
from mlxpool.schedules.tables import Table


class Epilogue(NamedTuple):
    """The only readers of a pool's values. All lead to `last`."""

    nodes: frozenset[Node]
    last: Node


def is_host(node: Node) -> bool:
    return (
        node.primitive == "Pool"
        and min(node.size, node.inputs[0].size) > 0
        and hosts(*node.arguments)
    )


def epilogue(cutting: Cutting, pool: Node, absorbed: set[Node]) -> Epilogue:
    """The longest one. It reads no further array for a value that a later kernel could compute."""
    best, inside = Epilogue(frozenset(), pool), {pool}
    node, waiting, reads_more = pool, set[Node](), False
    while node not in cutting.needed and (waiting := waiting | {*cutting.readers[node]}):
        node = min(waiting, key=cutting.position.__getitem__)
        if node.primitive != "Reshape" and not cutting.can_compute(node):
            break
        waiting.remove(node)
        reads_more |= any(x not in inside and beneath(x).size == pool.size for x in node.inputs)
        inside.add(node)
        if not waiting and node.primitive != "Reshape" and not (reads_more and node in absorbed):
            best = Epilogue(frozenset(inside - {pool}), node)
    return best


def load_of(cutting: Cutting, source: Node, problem: Problem) -> tuple[Transform, list[Node]]:
    lowering = cutting.lowering()
    formula = lowering.formula(source)
    load, arrays = Transform.lowered(formula, lowering, problem.windows, source.shape)
    if load.streamed:
        return load, arrays
    if beneath(source) in cutting.inlined and beneath(source) not in cutting.left_to_mlx:
        raise TooLarge(beneath(source))
    return transforms.identity(source.dtype, streams=True), [source]


def fuse_pool(cutting: Cutting, results: list[Node], after: Epilogue, table: Table) -> None:
    """`results` are those of one call that are used. `after` follows its first."""
    pool = results[0]
    (problem,) = pool.arguments
    job = problem.op.job(problem)
    load, (source, *loaded) = load_of(cutting, pool.inputs[0], problem)
    store, stored = transforms.identity(job.target, streams=False), list[Node]()
    if after.nodes:
        lowering, given = cutting.lowering(), {pool: store.formula}
        formula = lowering.formula(after.last, pool.shape, given, after.nodes)
        store, stored = Transform.lowered(formula, lowering, job.windows, pool.shape, not job.twin)
    twin = [stored.pop(0)] if store.streamed else []
    operands = [source, *pool.inputs[1:], *twin, *loaded, *stored]
    op = Transformed(problem.op, load, store)
    fused = problem.replace(op=op)
    if source.primitive == "Convolution":
        others = {beneath(operand) for operand in operands[1:]}
        convolved = _with_convolution(cutting, source, pool, fused, others, table)
        if isinstance(convolved, str):
            cutting.reasons[source] = convolved
        else:
            x, weights = source.inputs
            operands[:1] = graph.transpose(weights, [*range(1, len(weights.shape)), 0]), x
            fused = convolved
    if fused.op is op and load.is_identity and store.is_identity:
        return
    new = cutting.launch(fused, operands)
    old = [after.last if node is pool else node for node in results]
    cutting.replace(old, [new[node.result] for node in results], operands)


def _with_convolution(
    cutting: Cutting, node: Node, pool: Node, fused: Problem, others: set[Node], table: Table
) -> Problem | str:
    """The problem that also convolves, or else why not."""
    assert isinstance(fused.op, Transformed)
    job, (x, weights) = fused.op.job(fused), node.inputs
    strides, before, after, dilations, spreads, groups, flips = node.arguments
    depthwise = 1 < groups == x.shape[-1] == node.shape[-1]
    if flips or {*spreads} != {1} or min(*before, *after) < 0 or (groups > 1 and not depthwise):
        return "only plain and depthwise convolutions fuse"
    windows, rank = job.windows, len(strides)
    is_simple = job.sliding and not (job.backward or job.keyed) and windows.channels_last
    if not is_simple or rank > 2 or len(windows.axes) != rank or node.dtype not in FLOATS:
        return "a convolution fuses only with a sliding pool of the same one or two axes"
    if any(axis.dilation > 1 for axis in windows.axes):
        return "the pool after it is dilated"
    if node in others or not _only_feeds(cutting, node, pool):
        return "its result is also needed elsewhere"
    sizes = x.shape[1:-1], node.shape[1:-1], weights.shape[1:-1]
    axes = tuple(map(Sliding, *sizes, strides, dilations, before, after))
    op = ConvolvedPool(Filter(axes, weights.shape[-1], depthwise), fused.op)
    convolved = fused.replace(op=op)
    if not x.size or not next(Convolved.offers(op.job(convolved), table)).beats_storing(
        op.job(convolved)
    ):
        return "MLX's convolution is faster with this many products for each cell"
    return convolved


def _only_feeds(cutting: Cutting, node: Node, pool: Node) -> bool:
    pending, seen = [node], {pool}
    while pending:
        node = pending.pop()
        readers = {*cutting.readers[node]} - seen
        if node in cutting.results or not readers <= cutting.inlined:
            return False
        seen |= readers
        pending += readers
    return True
