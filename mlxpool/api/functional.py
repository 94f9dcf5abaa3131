"""The public pooling functions. Names, order and defaults follow `torch.nn.functional`.

Every function takes `layout` ("channels_last" or "channels_first") and `stream`, is lazy, and
accepts an input with or without a batch axis.
"""

from typing import TYPE_CHECKING, cast

import mlx.core as mx

from mlxpool.api import pooling, ranks
from mlxpool.api.ranks import AdaptiveMaxPool, ExtremePool
from mlxpool.core.arguments import Layout
from mlxpool.core.streams import StreamOrDevice

_ALL = 1, 2, 3

max_pool1d, max_pool2d, max_pool3d = cast(
    list[ExtremePool], ranks.each("max_pool", pooling.max_pool, *_ALL)
)
min_pool1d, min_pool2d, min_pool3d = cast(
    list[ExtremePool], ranks.each("min_pool", pooling.min_pool, *_ALL)
)
avg_pool1d, avg_pool2d, avg_pool3d = ranks.each("avg_pool", pooling.avg_pool, *_ALL)
lp_pool1d, lp_pool2d, lp_pool3d = ranks.each("lp_pool", pooling.lp_pool, *_ALL)
median_pool1d, median_pool2d = ranks.each("median_pool", pooling.median_pool, 1, 2)
max_unpool1d, max_unpool2d, max_unpool3d = ranks.each("max_unpool", pooling.max_unpool, *_ALL)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = ranks.each(
    "adaptive_avg_pool", pooling.adaptive_avg_pool, *_ALL
)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = cast(
    list[AdaptiveMaxPool], ranks.each("adaptive_max_pool", pooling.adaptive_max_pool, *_ALL)
)


def global_avg_pool(
    x: mx.array,
    *,
    keepdims: bool = True,
    layout: Layout = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """The mean over all spatial axes of a batch; shape (N, C) unless `keepdims`."""
    return pooling.global_pool(pooling.MEAN, x, keepdims, layout, stream)


def global_max_pool(
    x: mx.array,
    *,
    keepdims: bool = True,
    layout: Layout = "channels_last",
    stream: StreamOrDevice = None,
) -> mx.array:
    """The maximum over all spatial axes of a batch; shape (N, C) unless `keepdims`."""
    return pooling.global_pool(pooling.MAXIMUM, x, keepdims, layout, stream)


if not TYPE_CHECKING:  # which finds the names for itself
    __all__ = [name for name, value in globals().items() if "pool" in name and callable(value)]
