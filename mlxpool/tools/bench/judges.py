"""Two ways to tell whether the results of a call are right, when it is too large to check whole."""

import math
from collections.abc import Sequence
from functools import cached_property

import mlx.core as mx
import numpy as np

from mlxpool.runtime import parity
from mlxpool.tools.bench.rows import Row
from mlxpool.tools.cases.values import LAST, parts
from mlxpool.tools.check.verdict import exactly, judged, mismatch
from mlxpool.tools.jobs import Application

_CHECKED_TAPS = 2**21  # in each sample; the reference takes about a second for ten million
# The mean error, over the mean magnitude. Rounding moves a few maxima, and their gradients too.
_TOLERANCE = {mx.float32: 0.02, mx.float16: 0.05, mx.bfloat16: 0.15}


class WrongResult(RuntimeError):
    """A result differs from the judge's."""


def _require(what: str, difference: str | None) -> None:
    if difference:
        raise WrongResult(f"wrong {what}: {difference}")


class ByReference:
    """Judges the first and last samples, on evenly spaced channels if they are large."""

    def __init__(self, row: Row, application: Application, cotangent: mx.array) -> None:
        self._row, self._cotangent = row, cotangent
        taps = math.prod(cotangent.shape[1:]) * getattr(row.problem.windows, "taps", 1)
        step = min(taps // _CHECKED_TAPS, parts(row.layout, row.shape)[1]) | 1  # odd, for each lane
        channels = slice(None, None, step)
        self._channels = (..., channels) if row.layout == LAST else (slice(None), channels)
        self._results, self._pullback = judged(row.case, [*map(self._few, application.operands)])

    def _few(self, array: mx.array) -> mx.array:
        return mx.concatenate([array[:1], array[-1:]])[self._channels]

    def results(self, actual: Sequence[mx.array], peer: bool = False) -> None:
        (values, *indices), wanted = map(self._few, actual), self._results[0]
        if peer:  # it may sum in the input's type, and that should not disqualify it
            return _require("result", parity.mismatch(values.astype(mx.bfloat16), wanted))
        _require("result", mismatch(values, wanted, self._row.record.exact))
        for ours, right in zip(indices, self._results[1:], strict=False):
            _require("indices", mismatch(ours, right, exact=True))

    @cached_property
    def _gradient(self) -> np.ndarray:
        return self._pullback(*exactly([self._few(self._cotangent)]))

    def gradients(self, actual: Sequence[mx.array]) -> None:
        _require("gradient", mismatch(self._few(actual[0]), self._gradient, exact=False))


class ByPeer:
    """Goes by the mean difference from the peer, which runs in float32."""

    def __init__(self, peer: Application, cotangent: mx.array) -> None:
        operands = [x.astype(mx.float32) if x.dtype in _TOLERANCE else x for x in peer.operands]
        self._peer, self._cotangent = peer._replace(operands=operands), cotangent.astype(mx.float32)
        self._results = self._peer.results()

    def results(self, actual: Sequence[mx.array], peer: bool = False) -> None:
        self._compare("result", actual, self._results)

    @cached_property
    def _gradients(self) -> list[mx.array]:
        return self._peer.trained(self._cotangent)[1]

    def gradients(self, actual: Sequence[mx.array]) -> None:
        self._compare("gradient", actual, self._gradients)

    def _compare(self, what: str, actual: Sequence[mx.array], wanted: Sequence[mx.array]) -> None:
        for pair in zip(actual, wanted, strict=False):
            # Beyond the range of the result's type, both become its largest number.
            ours, theirs = (mx.nan_to_num(x.astype(pair[0].dtype)).astype(mx.float32) for x in pair)
            error, size = (float(mx.abs(each).mean()) for each in (ours - theirs, theirs))
            if error > _TOLERANCE[actual[0].dtype] * size:
                _require(what, f"values of about {size:.3g} are {error:.3g} off")
