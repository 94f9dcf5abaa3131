"""Small fused functions that reach every kernel of `fuse`."""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn

from mlxpool.api.functional import max_pool2d
from mlxpool.fusion.interface import fuse
from mlxpool.tools.check.specimen import Specimen, sixteenths


def _specimen(label: str, function: Callable[..., mx.array], *shapes: tuple[int, ...]) -> Specimen:
    return Specimen("fuse", label, fuse(function), lambda rng: [sixteenths(rng, s) for s in shapes])


def _pyramid(x: mx.array) -> mx.array:
    first = max_pool2d(x, 3, 1, 1)
    return mx.concatenate([x, first, max_pool2d(first, 3, 1, 1)], -1)


# Whatever is compared is exact in every type, so that ties fall as they do for the judge.
SPECIMENS = [
    _specimen(
        "load and store",
        lambda x, bias: max_pool2d(nn.relu(x + bias), 3, 1, 1) - x,
        (2, 9, 10, 8),
        (8,),
    ),
    _specimen(
        "statistics", lambda x: mx.concatenate([x.mean(1), nn.silu(x).std(1)], -1), (2, 37, 16)
    ),
    _specimen("long sum", lambda x: nn.relu(x).mean(1), (1, 4096, 8)),
    _specimen("pyramid", _pyramid, (2, 9, 10, 8)),
    _specimen(
        "convolution",
        lambda x, weight: max_pool2d(mx.conv2d(mx.sign(x), weight, 1, 1), 2),
        (2, 10, 12, 1),
        (8, 3, 3, 1),
    ),
]
