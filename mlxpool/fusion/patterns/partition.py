"""Replaces each pool and its neighbours in a graph by one fused op."""

from collections.abc import Sequence
from typing import Any

from mlxpool.core.formula import graph
from mlxpool.core.formula.graph import Node
from mlxpool.fusion.graph.lowering import TooLarge, for_mlx
from mlxpool.fusion.graph.views import VIEWS
from mlxpool.fusion.patterns import find_chains, find_pools, find_sweeps
from mlxpool.fusion.patterns.base import Derive
from mlxpool.fusion.patterns.cutting import Cutting
from mlxpool.fusion.patterns.sharing import pass_on
from mlxpool.schedules.tables import Table

# An array needs a batch, a channel and a spatial axis before its reduction counts as a pool.
_FEWEST_AXES = 3


def partition(
    results: Sequence[Node], table: Table, derive: Derive, backward: bool
) -> tuple[list[Node], Cutting]:
    """In a backward pass, which nothing else compiles, all work of the full size is taken too."""
    results, left_to_mlx = find_chains.as_chains(results, table, derive), set[Node]()
    while True:
        cutting = Cutting(results, left_to_mlx, derive)
        try:
            _cut(cutting, table, backward)
        except TooLarge as excess:
            assert excess.node not in left_to_mlx
            left_to_mlx.add(excess.node)
        else:
            cutting.reasons |= find_chains.too_far(cutting, derive)
            cut = graph.rewrite(graph.redirect(results, cutting.replaced), for_mlx)
            return cut if backward else pass_on(cut), cutting


def _cut(cutting: Cutting, table: Table, backward: bool) -> None:
    nodes = list(cutting.readers)
    calls: dict[Any, list[Node]] = {}
    for node in nodes:
        if find_pools.is_host(node):
            calls.setdefault(node.call, []).append(node)
    pools = [sorted(results, key=lambda node: node.result) for results in calls.values()]
    reductions = [
        node
        for node in nodes
        if find_sweeps.is_reduction(node) and (backward or len(node.shape) >= _FEWEST_AXES)
    ]
    cutting.needed |= {source for first, *_ in pools for source in find_pools.unloaded(first)}
    hosts = {*reductions, *(node for results in pools for node in results)}
    full = {max((node.size for node in nodes), default=0), *(x.inputs[0].size for x in reductions)}
    full = {*full, *(x.size for x, *_ in pools if x.arguments[0].op.backward)} - {1}
    # A reduction's terms that are needed elsewhere are stored by the sweep that computes them.
    terms = {find_sweeps.uncast_term(node) for node in reductions}
    scaled = set() if backward else find_sweeps.scaled_by(cutting, reductions, bool(hosts))
    stored = [x for x in nodes if x in terms or x in scaled or (backward and x.size in full)]
    stored = [node for node in stored if cutting.can_compute(node) and not _is_copy(node, cutting)]
    cutting.keep_forks({*hosts, *stored}, scaled)

    absorbed = cutting.absorbed({*hosts, *stored})
    epilogues = find_pools.epilogues(cutting, [first for first, *_ in pools], absorbed)

    stored = [node for node in stored if node not in cutting.claimed]
    absorbed = cutting.absorbed({*hosts, *stored, *cutting.claimed})
    stored = [node for node in stored if node not in absorbed]
    cutting.inline(absorbed, {*hosts, *stored, *cutting.claimed})
    find_sweeps.Sweeps(cutting, [*reductions, *stored], not backward, scaled - terms).fuse()
    for results in pools:
        if results[0] in epilogues:
            find_pools.fuse_pool(cutting, results, epilogues[results[0]], table)


def _is_copy(node: Node, cutting: Cutting) -> bool:
    """MLX stops the gradient of a stored array for nothing."""
    while node.primitive in ("StopGradient", *VIEWS):
        (node,) = node.inputs
    return not cutting.can_compute(node)
