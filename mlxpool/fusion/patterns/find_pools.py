"""Gives a pool the elementwise work before it as a load, and that after it as a store."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlxpool.core.formula import formulas, graph
from mlxpool.core.formula.elementwise import FLOATS
from mlxpool.core.formula.graph import Node
from mlxpool.core.job import Job, WindowJob
from mlxpool.core.problem import Problem
from mlxpool.core.windows.axes import Sliding
from mlxpool.fusion.graph import transforms
from mlxpool.fusion.graph.lowering import TooLarge
from mlxpool.fusion.graph.simplify import pool_of
from mlxpool.fusion.graph.transforms import Transform
from mlxpool.fusion.graph.views import beneath
from mlxpool.fusion.patterns import joining
from mlxpool.fusion.patterns.convolved import ConvolvedPool
from mlxpool.fusion.patterns.cutting import Cutting
from mlxpool.fusion.patterns.paired import Paired
from mlxpool.fusion.patterns.transformed import Transformed, hosts
from mlxpool.ops.average import Average
from mlxpool.ops.extreme import Extreme
from mlxpool.schedules.fused.convolved import Convolved, Filter
from mlxpool.schedules.tables import Table

_DENSE = 16  # windows that hold each cell


class Epilogue(NamedTuple):
    """The only readers of a pool's values. All lead to `last`."""

    nodes: frozenset[Node]
    last: Node
    partner: Node | None = None  # a second pool, whose values they read too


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
    job = _job(pool)
    # A gradient's load would be worked out again for each of the many cells that a window holds.
    is_dense = isinstance(job, WindowJob) and job.windows.overlaps_in_several_axes(_DENSE)
    is_dear = is_dense and job.backward and not job.reducer.uniform
    return pool.inputs[1:] if job.frames[0] and not is_dear else pool.inputs


def epilogues(cutting: Cutting, pools: Sequence[Node], absorbed: set[Node]) -> dict[Node, Epilogue]:
    """Claims one for each pool, but for a pool that becomes another's partner."""
    found, partners = dict[Node, Epilogue](), set[Node]()
    for pool in pools:
        for other in _alike(cutting, pool):
            paired = _epilogue(cutting, pool, absorbed, other)
            if paired.nodes:
                found[pool] = paired
                partners.add(other)
                cutting.claimed |= paired.nodes
    for pool in pools:
        if pool not in found and pool not in partners:
            found[pool] = _epilogue(cutting, pool, absorbed)
            cutting.claimed |= found[pool].nodes
    return found


def _alike(cutting: Cutting, pool: Node) -> Iterator[Node]:
    """The pools that could be its partner."""
    first = pool_of(pool, Extreme)
    for other in cutting.readers[pool.inputs[0]] if first and not first.windows.pad_mode else ():
        second = pool_of(other, Average, Extreme)
        if first and second and second.windows == first.windows and other is not pool:
            yield from [other] if is_host(other) and other not in cutting.needed else []


def _epilogue(
    cutting: Cutting, pool: Node, absorbed: set[Node], partner: Node | None = None
) -> Epilogue:
    """The longest one. It reads no further array for a value that a later kernel could compute."""
    pools = {pool, partner or pool}
    best, inside = Epilogue(frozenset(), pool), {*pools}
    if pool.result or not _job(pool).frames[1]:
        return best
    node, waiting, reads_more = pool, {*cutting.readers[partner or pool]}, False
    while node not in cutting.needed and (waiting := waiting | {*cutting.readers[node]}):
        node = min(waiting, key=cutting.position.__getitem__)
        if node.primitive != "Reshape" and not cutting.can_compute(node):
            break
        waiting.remove(node)
        reads_more |= any(x not in inside and beneath(x).size == pool.size for x in node.inputs)
        inside.add(node)
        if not waiting and node.primitive != "Reshape" and not (reads_more and node in absorbed):
            best = Epilogue(frozenset(inside - pools), node, partner)
    return best


def _load_of(cutting: Cutting, source: Node, job: Job) -> tuple[Transform, list[Node]]:
    identity, frame = transforms.identity(source.dtype, streams=True), job.frames[0]
    if frame is None:
        return identity, [source]
    lowering = cutting.lowering()
    load, arrays = Transform.lowered(lowering.formula(source, frame.shape), lowering, job, frame)
    load, arrays = load.with_source(arrays)
    if load.streamed:
        return load, arrays
    if beneath(source) in cutting.inlined and beneath(source) not in cutting.left_to_mlx:
        raise TooLarge(beneath(source))
    return identity, [graph.view("Reshape", source, frame.shape)]


def fuse_pool(cutting: Cutting, results: list[Node], after: Epilogue, table: Table) -> None:
    """`results` are those of one call that are used. `after` follows its first."""
    pool = results[0]
    (problem,), job = pool.arguments, _job(pool)
    frame = job.frames[1]
    load, (source, *loaded) = _load_of(cutting, pool.inputs[0], job)
    if not load.can_load(job):
        raise TooLarge(beneath(pool.inputs[0]))
    store, stored = transforms.identity(job.target, streams=False), list[Node]()
    if after.nodes and frame:
        lowering, given = cutting.lowering(), {pool: store.formula}
        if after.partner:
            given[after.partner] = formulas.variable(transforms.RESULTS[1], pool.dtype)
        formula = lowering.formula(after.last, frame.shape, given, after.nodes)
        streams = isinstance(job, WindowJob) and "twin" not in job.streams
        store, stored = Transform.lowered(formula, lowering, job, frame, streams)
    twin = [stored.pop(0)] if store.streamed else []
    operands = [source, *pool.inputs[1:], *twin, *loaded, *stored]
    op = Transformed(problem.op, load, store)
    if after.partner:
        op = Paired(problem.op, load, store, after.partner.arguments[0].op)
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
