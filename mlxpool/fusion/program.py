"""A traced graph, cut into kernels for the current back end and ready to run."""

from collections.abc import Sequence

from mlxpool.fusion.cutting import Cutting
from mlxpool.fusion.graph import Node
from mlxpool.fusion.partition import partition
from mlxpool.fusion.replay import Replay
from mlxpool.fusion.simplify import simplify
from mlxpool.runtime import backends
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.schedules import tables


class Program(Replay):
    def __init__(self, results: Sequence[Node], backward: bool = False) -> None:
        backend = backends.choose()
        self.cutting: Cutting | None = None
        if backend.has_kernels and results:
            table = backend.table if isinstance(backend, GpuBackend) else tables.APPLE
            results, self.cutting = partition(simplify(results), table, backward)
        super().__init__(results)
