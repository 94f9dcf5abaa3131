"""Turns a pool of MLX arrays into a call to be timed, having checked what it returns."""

from functools import cached_property
from typing import Literal

import mlx.core as mx

from mlxpool.tools.bench.samples import ends_of, samples_for, whole_batch
from mlxpool.tools.bench.timing import Call
from mlxpool.tools.bench.workloads import Pool, Row

Direction = Literal["forward", "backward", "train"]  # "train" computes values and gradient


class Calls:
    """Holds one row's batch on the device."""

    def __init__(self, row: Row) -> None:
        self._row, self._samples = row, samples_for(row)
        self._x = whole_batch(row, self._samples.x)

    @cached_property
    def _cotangent(self) -> mx.array:
        return whole_batch(self._row, self._samples.cotangent)

    def checked(self, pool: Pool, direction: Direction, peer: bool = False) -> Call:
        """Only a peer's values are checked, since mlx.nn shares a gradient between ties."""
        x = self._x
        if direction == "forward":
            self._samples.check_values(ends_of(self._row, pool(x)), peer)
            return lambda: pool(x)
        cotangent = self._cotangent
        (values,), (gradient,) = mx.vjp(pool, [x], [cotangent])
        self._samples.check_values(ends_of(self._row, values), peer)
        if not peer:
            self._samples.check_gradient(ends_of(self._row, gradient))
        if direction == "backward":
            return lambda: mx.vjp(pool, [x], [cotangent])[1]
        return lambda: mx.vjp(pool, [x], [cotangent])
