"""A block as a row of the benchmark: its sizes, and its checked calls."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import mlx.core as mx

from mlxpool.fusion.interface import unfuse
from mlxpool.runtime import backends
from mlxpool.tools.bench.block import Block
from mlxpool.tools.bench.calls import timed_part
from mlxpool.tools.bench.samples import WrongResult
from mlxpool.tools.bench.timing import Call
from mlxpool.tools.bench.workloads import DTYPES, Direction, Sizes
from mlxpool.tools.jobs import Application

# The mean error, over the mean magnitude. Rounding moves a few maxima, and their gradients too.
_TOLERANCE = {"float32": 0.02, "float16": 0.05, "bfloat16": 0.15}


class BlockRow(NamedTuple):
    name: str
    block: Block
    dtype_name: str
    batch: int

    def sketched(self) -> Application:
        """With operands that are not evaluated yet."""
        operands = self.block.operands(self.batch, DTYPES[self.dtype_name])
        return Application(self.block.function, operands, self.block.differentiated)

    @property
    def shape(self) -> Sizes:
        return self.sketched().operands[0].shape

    def facts(self) -> dict[str, Any]:
        return {"op": "block", "options": {}, "layout": None}

    def least_bytes(self, direction: Direction = "forward") -> int:
        application = self.sketched()
        operands, results = application.operands, application.outline()
        forward = [*operands, *results]
        backward = [results[0], *(operands[place] for place in application.differentiated)]
        moved = {"forward": forward, "backward": backward, "train": forward + backward}
        return sum(array.nbytes for array in moved[direction])

    def shrunk_to(self, input_bytes: int) -> "BlockRow":
        """A block's result may be far larger than its input, so both count."""
        fitting = self.batch * input_bytes // self.least_bytes()
        return self._replace(batch=max(min(self.batch, fitting), 1))

    def __str__(self) -> str:
        return f"{self.name}, {self.dtype_name}"


class BlockCalls:
    """Holds one block's operands on the device. Its peer, in float32, is the judge."""

    peer_label = "mx.compile"

    def __init__(self, row: BlockRow) -> None:
        self._row, self._application = row, row.sketched()
        self._peer = row.block.peer or _on_plain_mlx(unfuse(row.block.function))
        first = self._application.outline()[0]
        self._cotangent = mx.random.normal(first.shape, first.dtype, key=mx.random.key(0))
        mx.eval(self._application.operands)

    def ours(self, direction: Direction) -> Call:
        application = self._application
        if direction == "forward":
            self._compare(application.results(), self._results, "result")
            return application.results
        values, gradients = application.trained(self._cotangent)
        self._compare(values, self._results[:1], "result")
        self._compare(gradients, self._gradients, "gradient")
        return timed_part(application, direction, self._cotangent)

    def peer(self, direction: Direction) -> Call:
        def whole(cotangent: mx.array, *operands: mx.array) -> Any:
            application = self._application._replace(function=self._peer, operands=operands)
            if direction == "forward":
                return application.results()
            return timed_part(application, direction, cotangent)()

        compiled = mx.compile(whole)
        return lambda: compiled(self._cotangent, *self._application.operands)

    @property
    def _judge(self) -> Application:
        operands = [
            each.astype(mx.float32) if mx.issubdtype(each.dtype, mx.floating) else each
            for each in self._application.operands
        ]
        return self._application._replace(function=self._peer, operands=operands)

    @cached_property
    def _results(self) -> list[mx.array]:
        return self._judge.results()

    @cached_property
    def _gradients(self) -> list[mx.array]:
        return self._judge.trained(self._cotangent.astype(mx.float32))[1]

    def _compare(self, actual: Sequence[mx.array], expected: Sequence[mx.array], what: str) -> None:
        for array, wanted in zip(actual, expected, strict=True):
            # Beyond the range of the result's type, both become its largest number.
            ours, theirs = (
                mx.nan_to_num(each.astype(array.dtype)).astype(mx.float32)
                for each in (array, wanted)
            )
            error, size = (float(mx.abs(each).mean()) for each in (ours - theirs, theirs))
            if error > _TOLERANCE[self._row.dtype_name] * size:
                raise WrongResult(f"wrong {what}: values of about {size:.3g} are {error:.3g} off")


def _on_plain_mlx(function: Callable[..., Any]) -> Callable[..., Any]:
    def plain(*operands: mx.array) -> Any:
        with backends.use_backend("mlx"):
            return function(*operands)

    return plain
