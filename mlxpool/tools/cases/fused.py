"""Pools with their neighbours under `fuse`, as networks use them, channels last."""

from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxpool import avg_pool2d, fuse, global_avg_pool, interpolate, max_pool2d
from mlxpool.tools.cases.record import Case, Function, Record, Workload
from mlxpool.tools.cases.values import Sizes, Values, normal


def fused_block(
    function: Function, shape: Sizes, *weights: Sizes, masked: bool = False
) -> Workload:
    """If `masked`, a last operand says which positions of each row are real."""
    (full, *sample), fused = shape, fuse(function)

    def make(batch: int, layout: str) -> Case:
        operands: list[Any] = [Values(each, normal) for each in [(batch, *sample), *weights]]
        if masked:
            lengths = np.random.default_rng(0).integers(sample[0] // 8, sample[0] + 1, (batch, 1))
            operands.append((np.arange(sample[0]) < lengths)[..., None])
        return Case(fused, operands, label="block")

    return Workload(make, full, function)


def _example(label: str, function: Function, *shapes: Sizes) -> Case:
    return Case(fuse(function), list(map(Values, shapes)), label=label)


def _pyramid(x: mx.array, kernel: int = 5, levels: int = 3) -> mx.array:
    parts = [x]
    for _ in range(levels):
        parts.append(max_pool2d(parts[-1], kernel, 1, kernel // 2))
    return mx.concatenate(parts, -1)


BLOCKS = {
    "bn-relu-max": fused_block(
        lambda x, scale, bias: max_pool2d(nn.relu(x * scale + bias), 3, 2, 1),
        (256, 112, 112, 64),
        (1, 1, 1, 64),
        (1, 1, 1, 64),
    ),
    "silu-global": fused_block(lambda x: global_avg_pool(nn.silu(x)), (256, 56, 56, 144)),
    "sppf": fused_block(_pyramid, (512, 20, 20, 256)),
    "peaks": fused_block(lambda x: x * (max_pool2d(x, 3, 1, 1) == x), (64, 128, 128, 80)),
    "poolformer": fused_block(
        lambda x: avg_pool2d(x, 3, 1, 1, count_include_pad=False) - x, (512, 56, 56, 64)
    ),
    "gem": fused_block(
        lambda x: global_avg_pool(mx.maximum(x, 1e-3) ** 3) ** (1 / 3), (256, 16, 16, 2048)
    ),
    "masked-mean": fused_block(
        lambda x, mask: (x * mask).sum(1) / mask.sum(1), (512, 512, 768), masked=True
    ),
    "mean-std": fused_block(lambda x: mx.concatenate([x.mean(1), x.std(1)], -1), (256, 300, 1536)),
    "stem-conv7": fused_block(
        lambda x, weight, bias: max_pool2d(nn.relu(mx.conv2d(x, weight, 2, 3) + bias), 3, 2, 1),
        (128, 224, 224, 3),
        (64, 7, 7, 3),
        (64,),
    ),
    "vgg-conv3": fused_block(
        lambda x, weight, bias: max_pool2d(nn.relu(mx.conv2d(x, weight, 1, 1) + bias), 2),
        (32, 224, 224, 64),
        (64, 3, 3, 64),
        (64,),
    ),
    "mel-conv3": fused_block(
        lambda x, weight: max_pool2d(nn.relu(mx.conv2d(x, weight, 1, 1)), 2),
        (64, 1000, 64, 1),
        (32, 3, 3, 1),
    ),
    "dense-conv1-avg": fused_block(
        lambda x, weight: avg_pool2d(mx.conv2d(x, weight), 2),
        (128, 56, 56, 256),
        (128, 1, 1, 256),
    ),
}

# Whatever is compared is exact in every type, so that ties fall as they do for the judge.
_EXAMPLES = [
    _example(
        "load and store",
        lambda x, bias: max_pool2d(nn.relu(x + bias), 3, 1, 1) - x,
        (2, 9, 10, 8),
        (8,),
    ),
    _example(
        "statistics", lambda x: mx.concatenate([x.mean(1), nn.silu(x).std(1)], -1), (2, 37, 16)
    ),
    _example("long sum", lambda x: nn.relu(x).mean(1), (1, 4096, 8)),
    _example("pyramid", partial(_pyramid, kernel=3, levels=2), (2, 9, 10, 8)),
    _example(
        "two pools of a slice",
        lambda x: max_pool2d(y := x[:, 1:, ::2, 8:], 3, 2, 1) - avg_pool2d(y, 3, 2, 1),
        (2, 9, 10, 24),
    ),
    _example(
        "convolution",
        lambda x, weight: max_pool2d(mx.conv2d(mx.sign(x), weight, 1, 1), 2),
        (2, 10, 12, 1),
        (8, 3, 3, 1),
    ),
    _example(
        "decoder",
        lambda x, skip: mx.concatenate([interpolate(-x, (9, 10), mode="linear"), skip], -1),
        (2, 4, 5, 16),
        (2, 9, 10, 8),
    ),
]

RECORDS = [Record("fuse", _EXAMPLES, workloads=BLOCKS)]
