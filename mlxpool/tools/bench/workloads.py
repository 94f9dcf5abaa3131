"""The pooling calls that get timed: the named ones in workloads.json, or a user's own."""

import json
import math
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

import mlx.core as mx

import mlxpool
from mlxpool.api.explanation import problem_of
from mlxpool.core.problem import Problem

LAYOUTS = ("channels_last", "channels_first")
DTYPES = {"float16": mx.float16, "bfloat16": mx.bfloat16, "float32": mx.float32}

Sizes = tuple[int, ...]
Pool = Callable[..., Any]


class Workload(NamedTuple):
    name: str
    op: str  # "max", "avg", "adaptive_max" or "adaptive_avg"
    shape: Sizes  # batch, channels, then the spatial axes, in either layout
    kernel: Sizes | None = None
    stride: Sizes | None = None
    padding: Sizes | None = None
    dilation: Sizes | None = None
    ceil_mode: bool | None = None
    output_size: Sizes | None = None

    @property
    def batch(self) -> int:
        return self.shape[0]

    @property
    def rank(self) -> int:
        return len(self.shape) - 2

    @property
    def options(self) -> dict[str, Any]:
        """Keyword arguments, as mlxpool, its reference and PyTorch all spell them."""
        names = ("kernel_size", *self._fields[4:])
        return {name: value for name, value in zip(names, self[3:], strict=True) if value}

    def function(self, library: Any) -> Pool:
        return getattr(library, f"{self.op}_pool{self.rank}d")

    def with_batch(self, batch: int) -> "Workload":
        return self._replace(shape=(max(batch, 1), *self.shape[1:]))


class Row(NamedTuple):
    """A workload in one layout and type."""

    workload: Workload
    layout: str
    dtype_name: str

    @property
    def dtype(self) -> mx.Dtype:
        return DTYPES[self.dtype_name]

    @property
    def channels_last(self) -> bool:
        return self.layout == "channels_last"

    @property
    def shape(self) -> Sizes:
        batch, channels, *spatial = self.workload.shape
        return (batch, *spatial, channels) if self.channels_last else self.workload.shape

    @property
    def pool(self) -> Pool:
        return partial(self.workload.function(mlxpool), **self.workload.options, layout=self.layout)

    @property
    def problem(self) -> Problem:
        return problem_of(self.pool, mx.zeros(self.shape, self.dtype))

    @property
    def input_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    @property
    def kind(self) -> str:
        return "max" if "max" in self.workload.op else "avg"

    def least_bytes(self, backward: bool = False) -> int:
        """What any implementation has to read and write. A maximum's gradient rereads the input."""
        passes = 2 if backward and self.kind == "max" else 1
        return passes * self.input_bytes + math.prod(self.problem.pooled.shape) * self.dtype.size

    def shrunk_to(self, input_bytes: int) -> "Row":
        batch = self.workload.batch
        fitting = min(batch, batch * input_bytes // self.input_bytes)
        return self._replace(workload=self.workload.with_batch(fitting))

    def __str__(self) -> str:
        return f"{self.workload.name}, {self.layout}, {self.dtype_name}"


def _named() -> dict[str, Workload]:
    entries = json.loads(files("mlxpool.tools.bench").joinpath("workloads.json").read_bytes())
    for entry in entries:
        entry.update({key: tuple(value) for key, value in entry.items() if type(value) is list})
    return {entry["name"]: Workload(**entry) for entry in entries}


WORKLOADS = _named()
