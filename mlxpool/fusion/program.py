"""A traced graph, proven, cut into kernels for a back end, and ready to run."""

from collections.abc import Sequence
from functools import partial
from weakref import WeakValueDictionary

import mlx.core as mx

from mlxpool.core.formula.graph import Node
from mlxpool.fusion.graph import tracing
from mlxpool.fusion.graph.replay import Replay
from mlxpool.fusion.graph.simplify import simplify
from mlxpool.fusion.patterns.base import Derive
from mlxpool.fusion.patterns.layouts import suit_layouts
from mlxpool.fusion.patterns.partition import partition
from mlxpool.runtime.internals import compiled_outside_transforms
from mlxpool.runtime.plain import Backend
from mlxpool.schedules import tables


class Program:
    """`compiled` gives None under `mx.compile(shapeless=True)`, which would fix the shapes."""

    def __init__(
        self, results: Sequence[Node], backend: Backend, derive: Derive, backward: bool = False
    ) -> None:
        # The first proof shows that the graph says all that MLX knows, so it may be rewritten.
        results = simplify(Replay(results).prove().results)
        # A sweep that also stores gradients is worth more than wide loads.
        results = results if backward else suit_layouts(results)
        table = getattr(backend, "table", tables.APPLE)
        results, self.cutting = partition(results, table, derive, backward)
        self.replay = Replay(results).prove()
        self.has_pools = any(node.primitive == "Pool" for node in self.replay.nodes)
        self.compiled = compiled_outside_transforms(partial(_unless_shapeless, self.replay))


def _unless_shapeless(replay: Replay, *arrays: mx.array) -> list[mx.array] | None:
    return None if tracing.is_shapeless() else replay(arrays)


_programs: WeakValueDictionary[tuple[tuple[Node, ...], Backend], Program] = WeakValueDictionary()


def program_for(results: tuple[Node, ...], backend: Backend, derive: Derive) -> Program:
    """Calls with one graph share a program, whatever the Python that led to it."""
    if (program := _programs.get((results, backend))) is None:
        program = _programs[results, backend] = Program(results, backend, derive)
    return program
