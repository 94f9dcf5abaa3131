"""Turns a pool of MLX arrays into a call to be timed, having checked what it returns."""

from functools import cached_property

import mlx.core as mx

from mlxpool.tools.bench.mlx_nn import mlx_nn_pool, peer_label
from mlxpool.tools.bench.samples import ends_of, samples_for, whole_batch
from mlxpool.tools.bench.timing import Call
from mlxpool.tools.bench.workloads import Direction, Pool, Row
from mlxpool.tools.jobs import Application


def timed_part(application: Application, direction: Direction, cotangent: mx.array) -> Call:
    """Evaluation is lazy, so a backward pass runs only as much of the forward as it needs."""
    if direction == "backward":
        return lambda: application.trained(cotangent)[1]
    return lambda: application.trained(cotangent)


class Calls:
    """Holds one row's batch on the device."""

    def __init__(self, row: Row) -> None:
        self._row, self._samples, self.peer_label = row, samples_for(row), peer_label(row)
        self._operands = [whole_batch(row, each) for each in self._samples.operands]

    @cached_property
    def _cotangent(self) -> mx.array:
        return whole_batch(self._row, self._samples.cotangent)

    def ours(self, direction: Direction) -> Call:
        return self.checked(self._row.pool, direction)

    def peer(self, direction: Direction) -> Call:
        return self.checked(mlx_nn_pool(self._row, direction != "forward"), direction, peer=True)

    def checked(self, pool: Pool, direction: Direction, peer: bool = False) -> Call:
        """Only a peer's values are checked, since mlx.nn shares a gradient between ties."""
        row, application = self._row, Application(pool, self._operands)
        if direction == "forward":
            values, *indices = application.results()
            self._samples.check_values(ends_of(row, values), peer)
            if indices:
                self._samples.check_indices(ends_of(row, *indices))
            return application.results
        (values,), (gradient,) = application.trained(self._cotangent)
        self._samples.check_values(ends_of(row, values), peer)
        if not peer:
            self._samples.check_gradient(ends_of(row, gradient))
        return timed_part(application, direction, self._cotangent)
