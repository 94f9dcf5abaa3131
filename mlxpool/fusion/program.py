"""A traced graph, cut into kernels for the current back end and ready to run."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlxpool.fusion.cutting import Cutting
from mlxpool.fusion.graph import Node
from mlxpool.fusion.layouts import suit_layouts
from mlxpool.fusion.partition import partition
from mlxpool.fusion.replay import Replay
from mlxpool.fusion.simplify import simplify
from mlxpool.runtime import backends, dispatch
from mlxpool.schedules import tables


class Program(Replay):
    def __init__(
        self, results: Sequence[Node], inputs: Sequence[Any], backward: bool = False
    ) -> None:
        backend = backends.choose()
        self.cutting: Cutting | None = None
        if backend.has_kernels and results:
            table = getattr(backend, "table", tables.APPLE)
            results = simplify(results)
            # A sweep that also stores gradients is worth more than wide loads.
            results = results if backward else suit_layouts(results)
            results, self.cutting = partition(results, table, backward)
        super().__init__(results)
        # Building the lazy graph once shows whether every primitive can be replayed.
        with backends.setting(dispatch.listeners, ()):
            self([mx.zeros(array.shape, array.dtype) for array in inputs])
