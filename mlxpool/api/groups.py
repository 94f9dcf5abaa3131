"""Pools by id: the tokens of a group may lie anywhere."""

import math
from functools import lru_cache
from typing import Any, Literal

import mlx.core as mx
from typing_extensions import overload

from mlxpool.api import operands
from mlxpool.api.operands import Integers
from mlxpool.api.sequences import SegmentMode, checked_mode, checked_runs, pool_segments, token_axis
from mlxpool.core import arguments
from mlxpool.core.arguments import Indexed, Layout
from mlxpool.core.errors import BadValue
from mlxpool.core.problem import Problem
from mlxpool.core.streams import StreamOrDevice, resolved
from mlxpool.core.windows.geometry import Shape
from mlxpool.core.windows.runs import Runs
from mlxpool.ops.runs.softmax import GroupSoftmax
from mlxpool.runtime.dispatch import apply

MOST_GROUPS = 2**30


# fmt: off
@overload
def scatter_pool(
    x: mx.array, ids: Integers, size: int, mode: SegmentMode = "mean", *, axis: int | None = None,
    return_indices: Literal[False] = False, layout: Layout | None = None,
    stream: StreamOrDevice = None,
) -> mx.array: ...
@overload
def scatter_pool(
    x: mx.array, ids: Integers, size: int, mode: SegmentMode = "mean", *, axis: int | None = None,
    return_indices: Literal[True], layout: Layout | None = None,
    stream: StreamOrDevice = None,
) -> Indexed: ...
@overload
def scatter_pool(
    x: mx.array, ids: Integers, size: int, mode: SegmentMode = "mean", *, axis: int | None = None,
    return_indices: bool = False, layout: Layout | None = None, stream: StreamOrDevice = None,
) -> mx.array | Indexed: ...
# fmt: on
def scatter_pool(
    x: mx.array,
    ids: Integers,
    size: int,
    mode: SegmentMode = "mean",
    *,
    axis: int | None = None,
    return_indices: bool = False,
    layout: Layout | None = None,
    stream: StreamOrDevice = None,
) -> mx.array | Indexed:
    """One row for each of `size` groups: that of the tokens whose id is its number.

    `ids` has an entry for each token along `axis`, in any order. It may have the leading axes of
    `x` too, as (B, T) does for `axis=1`. An id that is negative, or `size` or more, marks padding.
    `mode`, `return_indices`, `layout` and empty groups are as in `segment_pool`.
    """
    stream = resolved(stream)
    indices = checked_mode(x, mode, return_indices)
    runs, given = _grouped(x, ids, size, axis, layout, stream)
    return pool_segments(runs, x, given, mode, indices, stream)


def scatter_softmax(
    x: mx.array,
    ids: Integers,
    size: int,
    *,
    axis: int | None = None,
    layout: Layout | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """Each token's softmax among those with its id. `ids` is as in `scatter_pool`.

    Padding gets 0, as does a token whose value is -inf, even if its group has no other.
    """
    stream = resolved(stream)
    runs, given = _grouped(operands.floating("x", x), ids, size, axis, layout, stream)
    if not runs.segments:
        return mx.zeros_like(x, stream=stream)
    return apply(Problem(GroupSoftmax(), runs, x.dtype), [x, given], stream)[0]


def _grouped(
    x: mx.array, ids: Integers, size: int, axis: int | None, layout: Layout | None, stream: Any
) -> tuple[Runs, mx.array]:
    dim = token_axis(axis, layout, x.shape, batched=False)
    count = arguments.integer("size", size, 0, MOST_GROUPS)
    given = operands.labels("ids", ids, count, stream)
    runs = _runs(x.shape, given.shape, dim, count)
    return runs, mx.reshape(given, (runs.sizes[0], runs.length), stream=stream)


@lru_cache(maxsize=1024)
def _runs(shape: Shape, ids: Shape, dim: int, size: int) -> Runs:
    allowed = [(*shape[:leading], shape[dim]) for leading in range(dim + 1)]
    if ids not in allowed:
        raise BadValue(
            f"ids must be {' or '.join(map(str, allowed))} for x {shape} with axis={dim}, but has "
            f"shape {ids}; axis is that of the tokens, which is the last of ids"
        )
    rows = math.prod(shape[len(ids) - 1 : dim])
    sizes = (math.prod(ids[:-1]), rows, shape[dim], math.prod(shape[dim + 1 :]))
    return checked_runs(Runs(sizes, shape, (*shape[:dim], size, *shape[dim + 1 :]), "ids", size))
