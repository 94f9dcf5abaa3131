"""Gives a pool the elementwise work before it as a load, and that after it as a store."""

from collections.abc import Sequence
from typing import NamedTuple

from mlxpool.core.formula import graph
from mlxpool.core.formula.elementwise import FLOATS
from mlxpool.core.formula.graph import Node
from mlxpool.core.job import Job, WindowJob
from mlxpool.core.problem import Problem
from mlxpool.core.windows.axes import Sliding
from mlxpool.core.windows.geometry import Frame
from mlxpool.fusion.graph.lowering import TooLarge
from mlxpool.fusion.graph.views import beneath
from mlxpool.fusion.patterns import joining, transforms
from mlxpool.fusion.patterns.convolved import ConvolvedPool
from mlxpool.fusion.patterns.cutting import Cutting
from mlxpool.fusion.patterns.transformed import Transformed, hosts
from mlxpool.fusion.patterns.transforms import Transform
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


def _job(pool: Node) -> Job:
    (problem,) = pool.arguments
    return problem.op.job(problem)


def unloaded(pool: Node) -> Sequence[Node]:
    """The operands that have to be in memory. A load serves only the first, if any."""
    return pool.inputs[1:] if _job(pool).frames[0] else pool.inputs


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


def load_of(cutting: Cutting, source: Node, frame: Frame | None) -> tuple[Transform, list[Node]]:
    if frame is None:
        return transforms.identity(source.dtype, streams=True), [source]
    lowering = cutting.lowering()
    load, arrays = Transform.lowered(lowering.formula(source, frame.shape), lowering, frame)
    if load.streamed:
        return load, arrays
    if beneath(source) in cutting.inlined and beneath(source) not in cutting.left_to_mlx:
        raise TooLarge(beneath(source))
    return load_of(cutting, graph.view("Reshape", source, frame.shape), None)


def fuse_pool(cutting: Cutting, results: list[Node], after: Epilogue, table: Table) -> None:
    """`results` are those of one call that are used. `after` follows its first."""
    pool = results[0]
    (problem,), job = pool.arguments, _job(pool)
    before, frame = job.frames
    load, (source, *loaded) = load_of(cutting, pool.inputs[0], before)
    if not load.can_load(job):
        raise TooLarge(beneath(pool.inputs[0]))
    store, stored = transforms.identity(job.target, streams=False), list[Node]()
    if after.nodes and frame:
        lowering, given = cutting.lowering(), {pool: store.formula}
        formula = lowering.formula(after.last, frame.shape, given, after.nodes)
        streams = isinstance(job, WindowJob) and "twin" not in job.streams
        store, stored = Transform.lowered(formula, lowering, frame, streams)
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
    if joining.join(cutting, after.last, fused, operands):
        return
    if fused.op is op and load.is_identity and store.is_identity:
        return
    old = [after.last if node is pool else node for node in results]
    new = cutting.launch(fused, operands, old)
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
    if not (isinstance(job, WindowJob) and node.dtype in FLOATS and _is_simple(job, len(strides))):
        return "a convolution fuses only with a sliding pool of the same one or two axes"
    if any(axis.dilation > 1 for axis in job.axes):
        return "the pool after it is dilated"
    if node in others or not _only_feeds(cutting, node, pool):
        return "its result is also needed elsewhere"
    sizes = x.shape[1:-1], node.shape[1:-1], weights.shape[1:-1]
    axes = tuple(map(Sliding, *sizes, strides, dilations, before, after))
    op = ConvolvedPool(Filter(axes, weights.shape[-1], depthwise), fused.op)
    convolved = Problem(op, job.windows, fused.dtype)
    whole = op.job(convolved)
    if not x.size or not next(Convolved.offers(whole, table)).beats_storing(whole):
        return "MLX's convolution is faster with this many products for each cell"
    return convolved


def _is_simple(job: WindowJob, rank: int) -> bool:
    is_plain = job.sliding and not (job.backward or job.keyed or job.windows.pad_mode)
    return is_plain and job.windows.channels_last and len(job.axes) == rank <= 2


def _only_feeds(cutting: Cutting, node: Node, pool: Node) -> bool:
    *between, _ = graph.ordered([node], lambda x: [y for y in cutting.readers[x] if y is not pool])
    return cutting.inlined.issuperset(between) and cutting.results.isdisjoint([node, *between])
