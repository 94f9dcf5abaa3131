"""A row's data, and the check of its results against the reference."""

import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import mlx.core as mx
import numpy as np

from mlxpool import reference
from mlxpool.core.dtypes import to_numpy
from mlxpool.runtime import parity
from mlxpool.tools.bench.workloads import Row, Workload

_CHECKED_TAPS = 2**21  # in each sample; the reference takes about a second for ten million


class WrongResult(RuntimeError):
    """A result differs from the reference's."""


class Samples:
    """Three random samples, channels first: a batch's first, its last, and all those between.

    So a batch of any size is built on the device, and every library pools the same values.
    """

    def __init__(self, workload: Workload, dtype_name: str) -> None:
        row = Row(workload, "channels_first", dtype_name)
        windows, rng = row.problem.windows, np.random.default_rng(0)

        def draw(shape: tuple[int, ...]) -> mx.array:
            values = rng.standard_normal((min(workload.batch, 3), *shape[1:]), np.float32)
            return mx.array(np.abs(values) if row.kind == "lp" else values).astype(row.dtype)

        self.x = draw(windows.full_shape)
        self.cotangent = draw(windows.full_shape if row.kind == "unpool" else windows.pooled_shape)
        few = row._replace(workload=workload.with_batch(len(self.x)))
        self.operands = few.applied(self.x).operands
        self._workload = workload
        taps = math.prod(windows.pooled_shape[1:]) * windows.taps
        # An odd step comes to every lane of a vector.
        self._channels = slice(None, None, taps // _CHECKED_TAPS | 1)

    def check_values(self, ends: mx.array, peer: bool = False) -> None:
        """`ends` holds a result's first and last samples, channels first."""
        actual = ends[:, self._channels]
        values = self._results[0]
        if peer:  # it may sum in the input's type, and that should not disqualify it
            _require(parity.mismatch(actual.astype(mx.bfloat16), values), "result")
        elif self._workload.kind in ("avg", "lp"):
            _require(parity.scaled_mismatch(actual, values), "result")
        else:
            _require(parity.mismatch(actual, values, exact=True), "result")

    def check_indices(self, ends: mx.array) -> None:
        _require(parity.mismatch(ends[:, self._channels], self._results[1]), "indices")

    def check_gradient(self, ends: mx.array) -> None:
        _require(parity.scaled_mismatch(ends[:, self._channels], self._gradient), "gradient")

    @cached_property
    def _results(self) -> tuple[np.ndarray, ...]:
        operands = map(self._checked, self.operands)
        results = self._reference(self._workload.function(reference), *operands)
        return results if isinstance(results, tuple) else (results,)

    @cached_property
    def _gradient(self) -> np.ndarray:
        arrays = map(self._checked, (self.operands[0], self.cotangent, *self.operands[1:]))
        return self._reference(reference.vjp, self._workload.function(reference), *arrays)

    def _reference(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments, **self._workload.options, layout="channels_first")

    def _checked(self, samples: mx.array) -> np.ndarray:
        return to_numpy(_first_and_last(samples)[:, self._channels])


def _require(difference: str | None, what: str) -> None:
    if difference:
        raise WrongResult(f"wrong {what}: {difference}")


_last_samples = lru_cache(maxsize=1)(Samples)


def samples_for(row: Row) -> Samples:
    """A workload's two layouts share them, and so share the reference's work."""
    return _last_samples(row.workload, row.dtype_name)


def whole_batch(row: Row, samples: mx.array) -> mx.array:
    """The samples as an evaluated, contiguous batch in the row's layout."""
    batch = mx.moveaxis(samples, 1, -1) if row.channels_last else samples
    if row.workload.batch > len(samples):
        between = mx.broadcast_to(batch[1], (row.workload.batch - 2, *batch.shape[1:]))
        batch = mx.concatenate([batch[:1], between, batch[2:]])
    batch = mx.contiguous(batch)
    mx.eval(batch)
    return batch


def _first_and_last(batch: mx.array) -> mx.array:
    return mx.concatenate([batch[:1], batch[-1:]])


def ends_of(row: Row, result: mx.array) -> mx.array:
    """The first and last samples, channels first."""
    ends = _first_and_last(result)
    return mx.moveaxis(ends, -1, 1) if row.channels_last else ends
