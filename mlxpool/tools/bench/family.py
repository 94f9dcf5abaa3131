"""The pools over boxes and sequences, and blur and fractional pools, at realistic sizes."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx

import mlxpool
from mlxpool.tools.bench.block import Block

_BOXES_AN_IMAGE = 256


def _operands(
    sample: tuple[int, ...], *others: Callable[[int], mx.array]
) -> Callable[[int, mx.Dtype], list[mx.array]]:
    return lambda batch, dtype: [
        mx.random.normal((batch, *sample), dtype),
        *(draw(batch) for draw in others),
    ]


def _boxes(batch: int) -> mx.array:
    """Of 4 to 24 cells a side, within a map of 50."""
    count = batch * _BOXES_AN_IMAGE
    sides = mx.random.uniform(4, 24, (count, 2))
    corners = mx.random.uniform(shape=(count, 2)) * (50 - sides)
    images = mx.arange(count)[:, None] // _BOXES_AN_IMAGE
    return mx.concatenate([images, corners, corners + sides], 1)


def _pyramid(batch: int, dtype: mx.Dtype) -> list[mx.array]:
    maps = [mx.random.normal((batch, side, side, 256), dtype) for side in (100, 50, 25)]
    return [*maps, _boxes(batch) * mx.array([1, 16, 16, 16, 16])]


def _multi_scale(*arrays: mx.array) -> mx.array:
    return mlxpool.multi_scale_roi_align(arrays[:-1], arrays[-1], 7, [1 / 8, 1 / 16, 1 / 32], 2)


def _mask(batch: int) -> mx.array:
    return mx.arange(512) < mx.random.randint(64, 513, (batch, 1))


def _packed(batch: int, dtype: mx.Dtype) -> list[mx.array]:
    """Segments of 64 rows on average, a few of them far longer."""
    ends = mx.cumsum(mx.exp(1.5 * mx.random.normal((batch,))))
    offsets = mx.pad((ends / ends[-1] * 64 * batch).astype(mx.int32), (1, 0))
    return [mx.random.normal((64 * batch, 256), dtype), offsets]


def _samples(batch: int) -> mx.array:
    return mx.random.uniform(shape=(batch, 256, 2))


def _fractional(x: mx.array, samples: mx.array) -> mx.array:
    return mlxpool.fractional_max_pool2d(x, 2, output_ratio=0.7, _random_samples=samples)


def _masked_by_hand(x: mx.array, mask: mx.array) -> mx.array:
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)


def _stats_by_hand(x: mx.array) -> mx.array:
    return mx.concatenate([x.mean(1), x.std(1, ddof=1)], 1)


def _gem_by_hand(x: mx.array, p: mx.array) -> mx.array:
    return ((mx.maximum(x, 1e-6) ** p).mean((1, 2), keepdims=True) ** (1 / p)).astype(x.dtype)


_MAP = _operands((50, 50, 256), _boxes)

BLOCKS = {
    "roi-align": Block(partial(mlxpool.roi_align, output_size=7, sampling_ratio=2), _MAP, 8),
    "roi-pool": Block(partial(mlxpool.roi_pool, output_size=7), _MAP, 8),
    "multi-scale-roi-align": Block(_multi_scale, _pyramid, 4, differentiated=(0, 1, 2)),
    "masked-pool": Block(mlxpool.masked_pool, _operands((512, 768), _mask), 256, _masked_by_hand),
    "segment-pool": Block(mlxpool.segment_pool, _packed, 8192),
    "stats-pool": Block(mlxpool.stats_pool, _operands((300, 1536)), 256, _stats_by_hand),
    "gem-pool": Block(
        mlxpool.gem_pool, _operands((16, 16, 2048), lambda _: mx.array([2.7])), 256, _gem_by_hand
    ),
    "blur-pool": Block(mlxpool.blur_pool2d, _operands((56, 56, 256)), 128),
    "fractional-pool": Block(_fractional, _operands((56, 56, 256), _samples), 64),
}
