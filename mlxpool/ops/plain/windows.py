"""What the plain MLX forms of the ops share: whole windows, axis by axis."""

import math

import mlx.core as mx
import numpy as np

from mlxpool.core.streams import Placed
from mlxpool.core.windows.axes import Axis, Sliding
from mlxpool.core.windows.planes import Windows
from mlxpool.ops.plain.folding import Monoid, State, fold, fold_transposed
from mlxpool.ops.plain.reductions import (
    Reduction,
    has_long_rows,
    reduce_axis,
    reduce_planes,
    window_view,
)


def sums(on: Placed) -> Monoid:
    return Monoid(on, lambda a, b: (on.add(a[0], b[0]),), (0,))


def spatial(windows: Windows) -> list[tuple[int, Axis]]:
    """Each axis with its place in the array."""
    return list(enumerate(windows.axes, len(windows.leading)))


def sliding(windows: Windows) -> list[tuple[int, Sliding]]:
    return [(dim, axis) for dim, axis in spatial(windows) if isinstance(axis, Sliding)]


def padded(windows: Windows, on: Placed, x: mx.array, dim: int, axis: Sliding) -> mx.array:
    """The array with what `pad_mode` puts at both ends of one axis."""
    if windows.pad_mode == "constant":
        return on.pad(x, [(axis.before, axis.after) if i == dim else (0, 0) for i in range(x.ndim)])
    last = axis.size - 1
    places = np.r_[-axis.before : 0, axis.size : axis.size + axis.after]
    if windows.pad_mode == "reflect":
        places = np.minimum(abs(places), 2 * last - places)
    edges = [on.cut(x, dim, cell, 1) for cell in np.clip(places, 0, last).tolist()]
    return on.concatenate([*edges[: axis.before], x, *edges[axis.before :]], dim)


def along(windows: Windows, dim: int, values: np.ndarray) -> mx.array:
    """A value for each position on one axis, shaped to broadcast over the array."""
    return mx.array(values.reshape(-1, *[1] * (len(windows.full_shape) - dim - 1)))


def _shrinking_first(axes: list[tuple[int, Axis]], transposed: bool) -> list[tuple[int, Axis]]:
    """Then nothing in between is larger than both the input and the result."""
    return sorted(axes, key=lambda a: a[1].size > a[1].out if transposed else a[1].out > a[1].size)


def folded_copies(windows: Windows) -> float:
    """About how many times the larger of the input and the result a fold of one array allocates."""
    if windows.whole:
        return 1
    doublings = sum(math.log2(min(axis.overlap, axis.out)) for axis in windows.axes)
    kept = math.prod(min(axis.out / axis.size, 1) for axis in windows.axes)
    return (3.5 if windows.adaptive else 1) + 1.4 * doublings * math.sqrt(kept)


def fold_windows(windows: Windows, state: State, monoid: Monoid) -> State:
    """For each window, the combination of its cells. Their order holds within an axis only."""
    for dim, axis in _shrinking_first(spatial(windows)[::-1], transposed=False):
        state = fold(state, monoid, axis, dim)
    return state


def fold_back(windows: Windows, state: State, monoid: Monoid) -> State:
    """For each cell, the combination of the windows that hold it."""
    for dim, axis in _shrinking_first(spatial(windows)[::-1], transposed=True):
        state = fold_transposed(state, monoid, axis, dim)
    return state


def reduce_windows(windows: Windows, x: mx.array, monoid: Monoid, reduction: Reduction) -> mx.array:
    """`fold_windows` of one array, where MLX has the same reduction. bfloat16 may be widened."""
    on = monoid.on
    if windows.whole:
        # Cell by cell, a CPU converts bfloat16 at each step.
        widened = x.dtype == mx.bfloat16 and on.is_cpu and not has_long_rows(windows)
        return reduce_planes(windows, on.astype(x, mx.float32) if widened else x, monoid, reduction)
    # MLX cannot vmap a strided view.
    if on.is_cpu and not on.transformable and (view := window_view(windows)):
        return view.reduce(x, monoid, reduction)
    # Outermost first: the early, large steps then run over long contiguous rows.
    for dim, axis in _shrinking_first(spatial(windows), transposed=False):
        if axis.whole:
            x = reduce_axis(x, dim, on, reduction)
        else:
            (x,) = fold((x,), monoid, axis, dim)
    return x


def never_folds(windows: Windows) -> bool:
    """Whether `reduce_windows` needs only MLX's reductions on a CPU."""
    return windows.whole or window_view(windows) is not None
