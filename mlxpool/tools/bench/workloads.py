"""The pooling calls that get timed: the named ones in workloads.json, or a user's own."""

import json
import math
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any, Literal, NamedTuple

import mlx.core as mx

import mlxpool
from mlxpool.api.explanation import problem_of
from mlxpool.core.problem import Problem
from mlxpool.tools.jobs import Application

LAYOUTS = ("channels_last", "channels_first")
DTYPES = {"float16": mx.float16, "bfloat16": mx.bfloat16, "float32": mx.float32}
OPS = ("max", "avg", "min", "lp", "indices", "unpool")
ADAPTIVE_OPS = ("max", "avg", "indices")

Direction = Literal["forward", "backward", "train"]  # "train" computes values and gradient
Sizes = tuple[int, ...]
Pool = Callable[..., Any]


class Workload(NamedTuple):
    name: str
    op: str  # one of OPS, or of ADAPTIVE_OPS after "adaptive_"
    shape: Sizes  # batch, channels, then the spatial axes, in either layout
    kernel: Sizes | None = None
    stride: Sizes | None = None
    padding: Sizes | None = None
    dilation: Sizes | None = None
    ceil_mode: bool | None = None
    output_size: Sizes | None = None
    norm_type: float | None = None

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
        options = {name: value for name, value in zip(names, self[3:], strict=True) if value}
        if self.kind == "unpool":
            return {**options, "output_size": self.shape[2:]}
        return {**options, "return_indices": True} if self.kind == "indices" else options

    @property
    def kind(self) -> str:
        return self.op.removeprefix("adaptive_")

    @property
    def function_name(self) -> str:
        stem = "max_unpool" if self.op == "unpool" else f"{self.op.replace('indices', 'max')}_pool"
        return f"{stem}{self.rank}d"

    def function(self, library: Any) -> Pool:
        return getattr(library, self.function_name)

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

    def applied(self, x: mx.array) -> Application:
        """Unpooling takes what a max pool makes of `x`."""
        if self.kind != "unpool":
            return Application(self.pool, [x])
        with mlxpool.use_backend("mlx"):
            pool = self._replace(workload=self.workload._replace(op="indices")).pool
            return Application(self.pool, pool(x))

    def sketched(self) -> Application:
        """With operands that are never evaluated."""
        return self.applied(mx.zeros(self.shape, self.dtype))

    @property
    def problem(self) -> Problem:
        return problem_of(self.pool, *self.sketched().operands)

    @property
    def name(self) -> str:
        return self.workload.name

    @property
    def batch(self) -> int:
        return self.workload.batch

    @property
    def kind(self) -> str:
        return self.workload.kind

    def facts(self) -> dict[str, Any]:
        return {"op": self.workload.op, "options": self.workload.options, "layout": self.layout}

    def least_bytes(self, direction: Direction = "forward") -> int:
        """What any implementation has to read and write."""
        full, cells = math.prod(self.shape) * self.dtype.size, math.prod(self.problem.pooled.shape)
        pooled, indices = cells * self.dtype.size, cells * 4 * (self.kind in ("indices", "unpool"))
        one_pass, finds_winners = full + pooled + indices, self.kind in ("max", "min")
        if direction == "forward":
            return one_pass
        if direction == "backward":
            return one_pass + full * (finds_winners or self.kind == "lp")
        # Winners are found again, or kept as a byte each. Lp's gradient needs the input itself.
        return 2 * one_pass + min(full, 2 * cells) * finds_winners + full * (self.kind == "lp")

    def shrunk_to(self, input_bytes: int) -> "Row":
        fitting = self.batch * input_bytes // (math.prod(self.shape) * self.dtype.size)
        return self._replace(workload=self.workload.with_batch(min(self.batch, fitting)))

    def __str__(self) -> str:
        return f"{self.workload.name}, {self.layout}, {self.dtype_name}"


def _named() -> dict[str, Workload]:
    entries = json.loads(files("mlxpool.tools.bench").joinpath("workloads.json").read_bytes())
    for entry in entries:
        entry.update({key: tuple(value) for key, value in entry.items() if type(value) is list})
    return {entry["name"]: Workload(**entry) for entry in entries}


WORKLOADS = _named()
