"""The kernels that only an imported ONNX model runs."""

from functools import partial

import mlx.core as mx
import numpy as np

from mlxpool.api import pooling
from mlxpool.core.formula.terms import Term
from mlxpool.core.problem import Problem
from mlxpool.core.windows.rows import Rows
from mlxpool.ops.channelwise import Channelwise
from mlxpool.reference.gradients import Linearized
from mlxpool.runtime import dispatch
from mlxpool.tools.cases.record import Case, Record
from mlxpool.tools.cases.values import FIRST, Values


def _join_bias_relu(left: mx.array, right: mx.array, bias: mx.array) -> mx.array:
    result = Term.maximum(Term.variable(0) + Term.variable(1), 0)
    op = Channelwise((("channel", bias.dtype),), result.formula)
    rows = Rows(left.shape[:-1], (left.shape[-1], right.shape[-1]))
    return dispatch.run(Problem(op, rows, left.dtype), (left, right, bias))[0]


def _unpooled(x: np.ndarray, indices: np.ndarray, layout: str) -> Linearized:
    full = np.zeros((2, 3, 8, 8))
    for index, value in zip(indices.flat, x.flat, strict=True):
        full.flat[index] = value
    return Linearized(full, lambda cotangent: cotangent.flat[indices])


_JOIN = Case(
    _join_bias_relu,
    [Values((2, 5, 7, 8)), Values((2, 5, 7, 16)), Values((24,))],
    label="join, bias and relu",
    reference=lambda left, right, bias: np.maximum(np.concatenate([left, right], -1) + bias, 0),
)
# Its indices repeat, and stray from their windows and planes.
_UNPOOL = Case(
    partial(pooling.whole_tensor_unpool, 2, kernel_size=2),
    [Values((2, 3, 4, 4)), np.random.default_rng(0).integers(0, 2 * 3 * 8 * 8, (2, 3, 4, 4))],
    {"layout": FIRST},
    "indices through the whole tensor",
    _unpooled,
)

RECORDS = [
    Record("channelwise", [_JOIN], differentiable=False),
    Record("onnx_unpool", [_UNPOOL], exact=True),
]
