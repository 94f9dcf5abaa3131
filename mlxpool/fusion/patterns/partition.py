"""Replaces each pool and its neighbours in a graph by one fused op."""

from collections.abc import Sequence
from typing import Any

from mlxpool.core.formula import graph
from mlxpool.core.formula.graph import Node
from mlxpool.fusion.graph.lowering import TooLarge
from mlxpool.fusion.patterns import find_chains, find_pools, find_sweeps
from mlxpool.fusion.patterns.base import Derive
from mlxpool.fusion.patterns.cutting import Cutting
from mlxpool.schedules.tables import Table

# An array needs a batch, a channel and a spatial axis before its reduction counts as a pool.
_FEWEST_AXES = 3


def partition(
    results: Sequence[Node], table: Table, derive: Derive, backward: bool
) -> tuple[list[Node], Cutting]:
    """In a backward pass, which nothing else compiles, all work of the full size is taken too."""
    left_to_mlx: set[Node] = set()
    while True:
        cutting = Cutting(results, left_to_mlx, derive)
        try:
            _cut(cutting, table, backward)
        except TooLarge as excess:
            assert excess.node not in left_to_mlx
            left_to_mlx.add(excess.node)
        else:
            return graph.redirect(results, cutting.replaced), cutting


def _cut(cutting: Cutting, table: Table, backward: bool) -> None:
    nodes = list(cutting.readers)
    joined = {node: found for node in nodes if (found := find_chains.find(cutting, node, table))}
    linked = {pool for found in joined.values() for pool in found.pools}
    calls: dict[Any, list[Node]] = {}
    for node in nodes:
        if node not in linked and find_pools.is_host(node):
            calls.setdefault(node.call, []).append(node)
    pools = [sorted(results, key=lambda node: node.result) for results in calls.values()]
    reductions = [
        node
        for node in nodes
        if find_sweeps.is_reduction(node) and (backward or len(node.shape) >= _FEWEST_AXES)
    ]
    cutting.needed |= {source for first, *_ in pools for source in find_pools.unloaded(first)}
    hosts = {*joined, *linked, *reductions, *(node for results in pools for node in results)}
    largest = max((node.size for node in nodes), default=0)
    # A reduction's terms that are needed elsewhere are stored by the sweep that computes them.
    terms = {find_sweeps.uncast_term(node) for node in reductions}
    scaled = set() if backward else find_sweeps.scaled_by(cutting, reductions)
    stored = [x for x in nodes if x in terms or x in scaled or (backward and x.size == largest > 1)]
    stored = [node for node in stored if cutting.can_compute(node)]
    cutting.keep_forks({*hosts, *stored}, scaled)

    absorbed, epilogues = cutting.absorbed({*hosts, *stored}), []
    for first, *_ in pools:
        none = find_pools.Epilogue(frozenset(), first)
        epilogues.append(none if first.result else find_pools.epilogue(cutting, first, absorbed))
        cutting.claimed |= epilogues[-1].nodes

    stored = [node for node in stored if node not in cutting.claimed]
    absorbed = cutting.absorbed({*hosts, *stored, *cutting.claimed})
    stored = [node for node in stored if node not in absorbed]
    cutting.inline(absorbed)
    find_sweeps.Sweeps(cutting, [*reductions, *stored], not backward, scaled - terms).fuse()
    for node, found in joined.items():
        find_chains.fuse_chain(cutting, node, found)
    for results, epilogue in zip(pools, epilogues, strict=True):
        find_pools.fuse_pool(cutting, results, epilogue, table)
