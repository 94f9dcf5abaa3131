"""The specimens of the window pools: each op over each window, in both layouts."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

import mlxpool
from mlxpool import reference
from mlxpool.tools.bench.workloads import LAYOUTS
from mlxpool.tools.check.specimen import FLOATS, Specimen, sixteenths
from mlxpool.tools.jobs import Application

INTEGERS = ("int8", "uint8", "int32")


class Op(NamedTuple):
    stem: str  # of the function's name
    options: dict[str, Any] = {}  # noqa: RUF012
    gradient: bool = False
    dtypes: tuple[str, ...] = FLOATS


OPS = {
    "max": Op("max", dtypes=FLOATS + INTEGERS),
    "max indices": Op("max", {"return_indices": True}, dtypes=FLOATS + INTEGERS),
    "max gradient": Op("max", gradient=True),
    "max indices gradient": Op("max", {"return_indices": True}, gradient=True),
    "max split gradient": Op("max", {"ties": "split"}, gradient=True),
    "min": Op("min", dtypes=(*FLOATS, "int8")),
    "min gradient": Op("min", gradient=True),
    "avg gradient": Op("avg", gradient=True),
    "avg unpadded divisor": Op("avg", {"count_include_pad": False}),
    "lp": Op("lp", {"norm_type": 3}),
    "lp gradient": Op("lp", {"norm_type": 2}, gradient=True),
    "unpool": Op("unpool", gradient=True),
}


class Window(NamedTuple):
    channels: int
    spatial: tuple[int, ...]
    kernel_size: int | None = None
    stride: int | None = None
    padding: int | None = None
    dilation: int | None = None
    ceil_mode: bool | None = None
    output_size: int | None = None  # with no kernel_size either, the pool is global

    @property
    def kind(self) -> str:
        return "sliding" if self.kernel_size else "adaptive" if self.output_size else "global"

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value and name in _OPTIONS}

    def suits(self, op: Op) -> bool:
        if op.stem == "unpool":
            return self.kind == "sliding" and not (self.dilation or self.ceil_mode)
        if op.stem == "lp":
            return self.kind == "sliding" and not (self.dilation or self.padding)
        if "count_include_pad" in op.options:
            return bool(self.padding)
        if op.stem == "min":
            return self.kind == "sliding"
        if "return_indices" in op.options:
            return self.kind != "global"
        return self.kind == "sliding" or not op.options


_OPTIONS = Window._fields[2:]

# Small, yet between them they lead the planner to every variant.
WINDOWS = (
    Window(16, (13, 13), 3, 2),
    Window(8, (12, 32), 2, 2),
    Window(3, (14, 32), 3, 2, padding=1),
    Window(8, (11, 16), 5, 1, padding=2),
    Window(6, (12, 15), 3, 2, ceil_mode=True),
    Window(20, (13, 12), 3, 1, padding=1, dilation=2),
    Window(3, (24, 32), 6, 6),
    Window(8, (96,), 3, 2, padding=1),
    Window(5, (301,), 25, 12),
    Window(8, (12288,), 4096, 4096),
    Window(32, (4096,), 4096, 4096),
    Window(8, (5, 9, 16), 3, 2, padding=1),
    Window(3, (6, 8, 16), 2, 2),
    Window(8, (17, 23), output_size=3),
    Window(4, (50,), output_size=7),
    Window(8, (7, 9, 11), output_size=2),
    Window(32, (64, 96), output_size=2),
    Window(24, (7, 7)),
    Window(32, (64, 64)),
    Window(2, (384, 384)),
)
_BATCH = 2


class Pool(NamedTuple):
    op: Op
    window: Window
    dtype_name: str
    layout: str

    @property
    def shape(self) -> tuple[int, ...]:
        channels, spatial = self.window.channels, self.window.spatial
        if self.layout == "channels_last":
            return (_BATCH, *spatial, channels)
        return (_BATCH, channels, *spatial)

    @property
    def function_name(self) -> str:
        stem, rank = self.op.stem, len(self.window.spatial)
        if stem == "unpool":
            return f"max_unpool{rank}d"
        if self.window.kind == "global":
            return f"global_{stem}_pool"
        return f"{'adaptive_' * (self.window.kind == 'adaptive')}{stem}_pool{rank}d"

    @property
    def options(self) -> dict[str, Any]:
        size = {"output_size": self.window.spatial} if self.op.stem == "unpool" else {}
        return {**self.window.options, **self.op.options, **size, "layout": self.layout}

    def operands_from(self, x: Any, library: Any) -> list[Any]:
        """Unpooling takes what a max pool makes of `x`."""
        if self.op.stem != "unpool":
            return [x]
        max_pool = getattr(library, self.function_name.replace("unpool", "pool"))
        return list(max_pool(x, **self.window.options, layout=self.layout, return_indices=True))

    def draw(self, rng: np.random.Generator) -> list[np.ndarray]:
        if self.dtype_name in INTEGERS:
            ends = np.iinfo(self.dtype_name)
            return [rng.integers(ends.min, ends.max, self.shape, self.dtype_name, endpoint=True)]
        x = sixteenths(rng, self.shape)
        if self.op.stem in ("max", "min") and not self.op.gradient:
            x.flat[rng.integers(x.size, size=2)] = np.nan
        return self.operands_from(np.abs(x) if self.op.stem == "lp" else x, reference)

    def gradients(self, cotangent: np.ndarray, x: np.ndarray, *indices: np.ndarray) -> list[Any]:
        function = getattr(reference, self.function_name)
        return [reference.vjp(function, x, cotangent, *indices, **self.options)]


@dataclass(frozen=True, eq=False, kw_only=True)
class PoolSpecimen(Specimen):
    pool: Pool

    def sketched(self, dtype: mx.Dtype) -> Application:
        with mlxpool.use_backend("mlx"):
            operands = self.pool.operands_from(mx.zeros(self.pool.shape, dtype), mlxpool)
        return Application(self.function, operands, self.differentiated)


def pool_specimens() -> Iterator[PoolSpecimen]:
    for (name, op), window, layout in product(OPS.items(), WINDOWS, LAYOUTS):
        for dtype_name in op.dtypes if window.suits(op) else ():
            pool = Pool(op, window, dtype_name, layout)
            options = [f"{key}={value}" for key, value in window.options.items()]
            yield PoolSpecimen(
                name,
                " ".join([pool.function_name, "x".join(map(str, pool.shape)), *options]),
                partial(getattr(mlxpool, pool.function_name), **pool.options),
                pool.draw,
                partial(getattr(reference, pool.function_name), **pool.options),
                pool.gradients,
                differentiated=(0,) if op.gradient else (),
                layout=layout,
                dtypes=(dtype_name,),
                exact=op.stem in ("max", "min", "unpool"),
                pool=pool,
            )
