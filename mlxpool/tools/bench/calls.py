"""Turns a row into calls to be timed, having checked what they return."""

from functools import cached_property, partial
from typing import Any

import mlx.core as mx

from mlxpool.runtime import backends
from mlxpool.tools.bench.judges import ByPeer, ByReference
from mlxpool.tools.bench.mlx_nn import mlx_nn_pool, peer_label
from mlxpool.tools.bench.rows import Direction, Row
from mlxpool.tools.bench.timing import Timed
from mlxpool.tools.cases.record import Function
from mlxpool.tools.cases.values import Values, normal
from mlxpool.tools.jobs import Application


def _one_pass(application: Application, direction: Direction, cotangent: mx.array) -> Any:
    """Evaluation is lazy, so a backward pass runs only as much of the forward as it needs."""
    if direction == "forward":
        return application.results()
    values, gradients = application.trained(cotangent)
    return gradients if direction == "backward" else (values, gradients)


class Calls:
    """Holds one row's operands on the device."""

    def __init__(self, row: Row) -> None:
        self._row, self.application = row, row.applied()
        self.peer_label = peer_label(row) if row.workload.op else "mx.compile"
        first = self.application.outline()[0]
        self.cotangent = Values(first.shape, normal).made(first.dtype, seed=99)
        mx.eval(self.application.operands)

    @cached_property
    def judge(self) -> ByPeer | ByReference:
        if self._row.record.planewise:
            return ByReference(self._row, self.application, self.cotangent)
        return ByPeer(self.application._replace(function=self._by_hand), self.cotangent)

    def ours(self, direction: Direction) -> Timed:
        return self.checked(self.application.function, direction)

    def peer(self, direction: Direction) -> Timed:
        if self._row.workload.op:
            return self.checked(mlx_nn_pool(self._row, direction != "forward"), direction, True)

        @mx.compile
        def whole(cotangent: mx.array, *operands: mx.array) -> Any:
            application = self.application._replace(function=self._by_hand, operands=operands)
            return _one_pass(application, direction, cotangent)

        return partial(whole, self.cotangent, *self.application.operands)

    def checked(self, function: Function, direction: Direction, peer: bool = False) -> Timed:
        """Only a peer's values are checked, since mlx.nn shares a gradient between ties."""
        application = self.application._replace(function=function)
        if direction == "forward":
            self.judge.results(application.results(), peer)
        else:
            mx.eval(self.cotangent)
            values, gradients = application.trained(self.cotangent)
            self.judge.results(values, peer)
            if not peer:
                self.judge.gradients(gradients)
        return partial(_one_pass, application, direction, self.cotangent)

    def _by_hand(self, *operands: mx.array) -> Any:
        if peer := self._row.workload.peer:
            return self._row.case.bound(peer)(*operands)
        with backends.use_backend("mlx"):
            return self.application.function(*operands)
