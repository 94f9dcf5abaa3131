"""Min pooling: max pooling's arguments and rules, with the least cell winning."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlxpool.api import pooling
from mlxpool.core.arguments import Padding, Size
from mlxpool.core.streams import StreamOrDevice
from mlxpool.ops.extreme import LEAST


def _min_pool(rank: int) -> Callable[..., Any]:
    def min_pool(
        x: mx.array,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Padding = 0,
        dilation: Size = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        *,
        ties: str = "first",
        layout: str = "channels_last",
        stream: StreamOrDevice = None,
    ) -> Any:
        """The minimum of each window. The arguments are those of `max_pool2d`."""
        window = kernel_size, stride, padding, dilation, ceil_mode
        return pooling.max_pool(rank, x, *window, return_indices, ties, layout, stream, LEAST)

    min_pool.__name__ = min_pool.__qualname__ = f"min_pool{rank}d"
    return min_pool


min_pool1d, min_pool2d, min_pool3d = map(_min_pool, (1, 2, 3))
