"""Pools by id, and softmaxes over groups of tokens."""

from functools import partial

import mlx.core as mx
import numpy as np

from mlxpool.api.sequences import SEGMENT_MODES
from mlxpool.tools.cases.dice import Dice
from mlxpool.tools.cases.record import Case, Record, Workload, call
from mlxpool.tools.cases.values import LAST, Values, laid_out, normal, parts, sixteenths

_IDS = np.array([[3, 0, -1, 3, 5, 0, 3, 1, 4] * 5, [2, 2, 0, 9, 2, 1, 2, 2, 0] * 5], np.int32)


def _logits(noise: mx.array) -> mx.array:
    """A sixth are padding."""
    return mx.where(noise < -1, -mx.inf, sixteenths(noise))


def _grouped(dice: Dice) -> tuple[tuple[int, ...], np.ndarray, int, int]:
    """The shape of x, ids of which some are padding, the number of groups, and the axis."""
    length, size = (
        dice.pick(1, 70, 900, real=(2520, 2**18)),
        dice.pick(1, 9, 600, real=(10, 280, 10**5)),
    )
    batch, channels = dice.pick(1, 3), dice.pick(1, 3, 8, 40, real=(1, 10, 128))
    shape = dice.pick((length,), (batch, length))
    ids = dice.pick(
        dice.rng.integers(-1, size + 1, shape), dice.rng.zipf(1.5, shape) % (size + 2) - 1
    )
    return (
        laid_out(dice.layout, batch, channels, length),
        ids,
        size,
        1 if dice.layout == LAST else 2,
    )


def _draw_pool(dice: Dice) -> Case:
    (shape, ids, size, axis), mode = _grouped(dice), dice.pick(*SEGMENT_MODES)
    indices = mode in ("max", "min") and dice.pick(False, True)
    return call("scatter_pool", Values(shape), ids, size, mode, axis=axis, return_indices=indices)


def _draw_softmax(dice: Dice) -> Case:
    shape, ids, size, axis = _grouped(dice)
    return call("scatter_softmax", Values(shape, _logits), ids, size, axis=axis)


def _draw_weighted(dice: Dice) -> Case:
    shape = dice.shape(1, dice.pick(1, 1, 1, 600))
    batch, _, (length,) = parts(dice.layout, shape)
    logits = Values(dice.pick((batch, length), shape), _logits)
    window = dice.pick((), (), (4,), (128,), (7, 2), (6, 3), (3, 5))
    options = dice.pick({}, {"lengths": dice.rng.integers(0, length + 1, batch)})
    axis = 1 if dice.layout == LAST else 2
    return call("softmax_pool", Values(shape), logits, *window, **options, axis=axis)


def _random_ids(tokens: int) -> tuple[np.ndarray, int]:
    size = max(tokens // 16, 1)
    return np.random.default_rng(0).integers(0, size, tokens).astype(np.int32), size


def _nodes(mode: str, tokens: int, layout: str) -> Case:
    return call("scatter_pool", Values((tokens, 128), normal), *_random_ids(tokens), mode)


def _edges(tokens: int, layout: str) -> Case:
    """Attention over a graph: a logit for each head of each edge."""
    return call("scatter_softmax", Values((tokens, 8), normal), *_random_ids(tokens))


def _compressed(batch: int, layout: str) -> Case:
    shape = (batch, 4096, 512)
    return call("softmax_pool", Values(shape, normal), Values(shape, normal), 128)


def _attended(batch: int, layout: str) -> Case:
    return call("softmax_pool", Values((batch, 512, 768), normal), Values((batch, 512), normal))


def _weighted_by_hand(x: mx.array, logits: mx.array, kernel_size: int | None = None) -> mx.array:
    logits = logits.reshape(*x.shape[:2], -1)
    if kernel_size:
        x, logits = (mx.unflatten(each, 1, (-1, kernel_size)) for each in (x, logits))
    return (mx.softmax(logits, -2, precise=True) * x).sum(-2)


_POOLS = [
    call("scatter_pool", Values((45, 2, 4)), _IDS[0], 5),
    call("scatter_pool", Values((2, 45, 3)), _IDS, 5, "max", axis=1),
]
# So many that the sort takes two passes, each over several blocks.
_MANY = call("scatter_pool", Values((8200, 8)), np.arange(8200, dtype=np.int32) ** 2 % 601, 600)

RECORDS = [
    Record(
        "scatter_pool",
        _POOLS,
        _draw_pool,
        {
            "scatter-mean": Workload(partial(_nodes, "mean"), 2**20),
            "scatter-max": Workload(partial(_nodes, "max"), 2**20),
        },
        grid=lambda: [*_POOLS, _MANY],
    ),
    Record(
        "scatter_softmax",
        [call("scatter_softmax", Values((2, 45, 4), _logits), _IDS, 5, axis=1)],
        _draw_softmax,
        {"scatter-softmax": Workload(_edges, 2**22)},
    ),
    Record(
        "softmax_pool",
        [
            call("softmax_pool", Values((3, 21, 8)), Values((3, 21), _logits)),
            call("softmax_pool", Values((2, 21, 4)), Values((2, 21, 4), _logits), 5, 2),
        ],
        _draw_weighted,
        {
            "softmax-windows": Workload(_compressed, 32, _weighted_by_hand),
            "softmax-pool": Workload(_attended, 341, _weighted_by_hand),
        },
        gradient_reads="input",
    ),
]
