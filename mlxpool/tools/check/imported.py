"""The specimens of the kernels that only an imported ONNX model runs."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx
import numpy as np

from mlxpool.api import pooling
from mlxpool.core.formula.terms import Term
from mlxpool.core.problem import Problem
from mlxpool.core.windows.axes import Adaptive
from mlxpool.core.windows.planes import Windows
from mlxpool.core.windows.rows import Rows
from mlxpool.ops.channelwise import Channelwise
from mlxpool.ops.resize import Bilinear, table_of
from mlxpool.runtime import dispatch
from mlxpool.tools.check.specimen import Specimen, sixteenths

_AXES = (Adaptive(5, 12), Adaptive(7, 4))


def _normal(*shapes: tuple[int, ...]) -> Callable[[np.random.Generator], list[np.ndarray]]:
    return lambda rng: [sixteenths(rng, shape) for shape in shapes]


def _resize(windows: Windows, layout: str) -> Specimen:
    rng = np.random.default_rng(0)
    taps = [
        (rng.integers(0, a.size, (2, a.out)), rng.integers(1, 8, (2, a.out)) / 8) for a in _AXES
    ]

    def resize(x: mx.array) -> mx.array:
        table = mx.array(np.concatenate([table_of(*each) for each in taps]))
        return dispatch.run(Problem(Bilinear(), windows, x.dtype), (x, table))[0]

    def expected(x: np.ndarray) -> np.ndarray:
        for axis, (cells, weights) in enumerate(taps, len(windows.leading)):
            x = np.moveaxis((np.moveaxis(x, axis, -1)[..., cells] * weights).sum(-2), -1, axis)
        return x

    operands = _normal(windows.full_shape)
    return Specimen("resize", "bilinear", resize, operands, expected, None, (), layout)


def _join_bias_relu(left: mx.array, right: mx.array, bias: mx.array) -> mx.array:
    result = Term.maximum(Term.variable(0) + Term.variable(1), 0)
    op = Channelwise((("channel", bias.dtype),), result.formula)
    rows = Rows(left.shape[:-1], (left.shape[-1], right.shape[-1]))
    return dispatch.run(Problem(op, rows, left.dtype), (left, right, bias))[0]


def _unpool_repeats(rng: np.random.Generator) -> list[np.ndarray]:
    """Indices that repeat, and that stray from their windows and planes."""
    return [sixteenths(rng, (2, 3, 4, 4)), rng.integers(0, 2 * 3 * 8 * 8, (2, 3, 4, 4))]


def _unpooled(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    full = np.zeros((2, 3, 8, 8))
    for index, value in zip(indices.flat, x.flat, strict=True):
        full.flat[index] = value
    return full


SPECIMENS = [
    _resize(Windows(_AXES, (2,), 8, True), "channels_last"),
    _resize(Windows(_AXES, (2, 3), 1, False), "channels_first"),
    Specimen(
        "channelwise",
        "join, bias and relu",
        _join_bias_relu,
        _normal((2, 5, 7, 8), (2, 5, 7, 16), (24,)),
        lambda left, right, bias: np.maximum(np.concatenate([left, right], -1) + bias, 0),
        differentiated=(),
    ),
    Specimen(
        "unpool",
        "indices through the whole tensor",
        partial(pooling.max_unpool, 2, kernel_size=2, layout="channels_first", whole_tensor=True),
        _unpool_repeats,
        _unpooled,
        lambda cotangent, x, indices: [cotangent.flat[indices]],
        layout="channels_first",
        exact=True,
    ),
]
