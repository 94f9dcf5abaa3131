"""The orders under which a pool keeps its best cell. See metal/reducers/orders.metal."""

import math
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.job import Part
from mlxpool.core.problem import Windowed
from mlxpool.core.streams import Placed


class Order(NamedTuple):
    name: str  # also that of MLX's reduction
    struct: str
    best: str  # the names of MLX's elementwise functions
    beats: str
    sign: int  # 1 if higher is better, -1 if lower

    def worst(self, dtype: mx.Dtype) -> float | int:
        if mx.issubdtype(dtype, mx.floating):
            return -self.sign * math.inf
        return mx.iinfo(dtype).min if self.sign > 0 else mx.iinfo(dtype).max

    def part(self, struct: str, *arguments: str) -> Part:
        return Part(f"{struct}<{', '.join([self.struct, *arguments])}>", ("reducers/extreme",))


GREATEST = Order("max", "PoolGreatest", best="maximum", beats="greater", sign=1)
LEAST = Order("min", "PoolLeast", best="minimum", beats="less", sign=-1)


def comparable(on: Placed, x: mx.array) -> mx.array:
    # CPUs emulate float16, so converting once costs less than comparing in it.
    return on.astype(x, mx.float32) if x.dtype == mx.float16 else x


def counter_of(problem: Windowed) -> mx.Dtype:
    """A signed type for taps and counts."""
    return mx.int32 if problem.windows.spanned < 2**30 else mx.int64
