"""Which planes indices or a grid were made for, for as long as that very array lives.

An `mx.array` takes no attributes, and its values cannot be read without waiting. So a pool notes
its windows here. An array that is made from the indices, even a copy, has no note.
"""

import math
import weakref
from functools import lru_cache

import mlx.core as mx
import numpy as np

from mlxpool.core.arguments import layout_name
from mlxpool.core.errors import BadValue
from mlxpool.core.windows.axes import Axis
from mlxpool.core.windows.planes import Windows

# By identity, since comparing arrays would evaluate them.
_notes: dict[int, tuple[Windows, weakref.ref[mx.array]]] = {}


def note(indices: mx.array, windows: Windows) -> None:
    key, forget = id(indices), _notes.pop
    _notes[key] = windows, weakref.ref(indices, lambda _: forget(key, None))


def origin(indices: mx.array) -> Windows | None:
    return _notes.get(id(indices), (None,))[0]


def check_unpooling(indices: mx.array, windows: Windows, has_output_size: bool) -> None:
    """Raises if the indices are known to mean other cells in the planes of `windows`."""
    pool = origin(indices)
    if pool is None:
        return
    if (len(pool.axes), pool.channels_last) != (len(windows.axes), windows.channels_last):
        raise BadValue(
            f"indices come from a {len(pool.axes)}-D pool with layout "
            f"'{layout_name(pool.channels_last)}', but this unpool is {len(windows.axes)}-D with "
            f"layout '{layout_name(windows.channels_last)}'"
        )
    before, after = (tuple(axis.size for axis in each.axes) for each in (pool, windows))
    if before == after or _keeps_cells(pool.axes, after):
        return
    asked = "output_size is" if has_output_size else "kernel_size, stride and padding give"
    raise BadValue(
        f"indices come from a pool over planes of {before}, but {asked} {after}, where values "
        f"would move or be lost; pass output_size={before}"
    )


def check_sampling(grid: mx.array, shape: tuple[int, ...], channels_last: bool) -> None:
    """Raises if `affine_grid` was given this very shape, and read it in the other layout."""
    made = origin(grid)
    spatial = shape[1:-1] if channels_last else shape[2:]
    if made is not None and made.full_shape == shape and grid.shape[1:-1] != spatial:
        raise BadValue(
            f"affine_grid read the shape of x, {shape}, as '{layout_name(made.channels_last)}', "
            f"and grid_sample reads it as '{layout_name(channels_last)}'; "
            "pass the layout that x has to both"
        )


@lru_cache(maxsize=256)
def _keeps_cells(axes: tuple[Axis, ...], sizes: tuple[int, ...]) -> bool:
    """Whether each cell of a window has the same coordinates and index in planes of `sizes`."""
    for dim, axis in enumerate(axes):
        first, count = axis.cells(np.arange(axis.out))
        last = (first + (count - 1) * axis.dilation)[count > 0].max(initial=0)
        same_step = math.prod(each.size for each in axes[dim + 1 :]) == math.prod(sizes[dim + 1 :])
        if last >= sizes[dim] or (last and not same_step):
            return False
    return True
