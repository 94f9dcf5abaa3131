"""Ordinary pools of about 256 MiB, drawn at random."""

import math
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx

import mlxpool

_KINDS = ("max", "max", "avg", "avg", "indices", "lp", "adaptive_avg", "adaptive_max", "unpool")
_SIZES = {
    1: (100, 333, 1500, 3001, 16000),
    2: (7, 13, 14, 19, 28, 37, 56, 75, 112, 150, 227, 512),
    3: (8, 15, 16, 28, 33, 64),
}
_CHANNELS = (1, 3, 4, 10, 21, 32, 48, 64, 80, 96, 255, 256, 512, 768)


class Pool(NamedTuple):
    kind: str
    batch: int
    channels: int
    sizes: tuple[int, ...]
    arguments: tuple[Any, ...]
    layout: str
    dtype: mx.Dtype

    @property
    def shape(self) -> tuple[int, ...]:
        if self.layout == "channels_last":
            return (self.batch, *self.sizes, self.channels)
        return (self.batch, self.channels, *self.sizes)

    def __call__(self, x: mx.array) -> Any:
        """An unpool is preceded by the pool that finds its indices."""
        rank = len(self.sizes)
        stem = "max" if self.kind in ("indices", "dilated", "unpool") else self.kind
        more = {"return_indices": True} if self.kind in ("indices", "unpool") else {}
        y = getattr(mlxpool, f"{stem}_pool{rank}d")(x, *self.arguments, **more, layout=self.layout)
        if self.kind != "unpool":
            return y
        unpool = getattr(mlxpool, f"max_unpool{rank}d")
        return unpool(*y, *self.arguments, output_size=self.sizes, layout=self.layout)


def pools(seed: int, count: int = 140) -> Iterator[Pool]:
    r = random.Random(seed)
    for _ in range(count):
        rank, kind = r.choice([1, 2, 2, 2, 2, 3]), r.choice([*_KINDS, "dilated"])
        sizes = tuple(r.choice(_SIZES[rank]) for _ in range(rank))
        channels = r.choice(_CHANNELS)
        while channels > 1 and channels * math.prod(sizes) > 2**25:
            channels //= 2
        arguments = _arguments(r, kind, sizes)
        dtype = r.choice([mx.float16, mx.float16, mx.bfloat16, mx.float32])
        batch = max(2**28 // dtype.size // (channels * math.prod(sizes)), 1)
        layout = "channels_last" if r.random() < 0.55 else "channels_first"
        yield Pool(kind, batch, channels, sizes, arguments, layout, dtype)


def _arguments(r: random.Random, kind: str, sizes: tuple[int, ...]) -> tuple[Any, ...]:
    least = min(sizes)
    kernel = min(r.choice([2, 2, 3, 3, 3, 4, 5, 7, 9, 15] if len(sizes) < 3 else [2, 3]), least)
    stride = r.choice([1, 2, kernel, kernel])
    if kind.startswith("adaptive"):
        return (r.choice([1, 2, 3, 6, 7, 14, max(least // 2, 1), max(2 * least // 3, 1)]),)
    if kind == "lp":
        return 2, kernel, stride
    if kind == "dilated":
        return 3, r.choice([1, 2]), 1, 2
    if kind == "unpool":
        return 2, 2
    return kernel, stride, r.choice([0, kernel // 2])
