"""How tiles of results cover an axis, and which source cells each needs."""

from typing import NamedTuple

from mlxpool.core.job import LARGEST_TILE
from mlxpool.core.windows.axes import Sliding, ceil_div
from mlxpool.schedules.windows.staging import Extent

# Past it a kernel is slow to compile and spills registers.
LONGEST_UNROLLED_ROW = 96


class Tiling(NamedTuple):
    """Tile t covers `tile` target cells, and reads `span` source cells from t * step - shift."""

    tiles: int
    tile: int
    step: int
    span: int
    shift: int
    first: int = 0  # backward: how far into the patch's first window the tile begins
    spacing: int = 1  # between its cells and its patch's; so many tiles interleave

    def extent(self) -> Extent:
        return Extent(
            self.tiles, lambda n: (n - 1) * self.step + self.span, lambda n: n * self.tile
        )


def tiling(axis: Sliding, tile: int, backward: bool) -> Tiling | None:
    if tile > LARGEST_TILE or (tile > 1 and axis.stride > LARGEST_TILE):
        return None
    if not backward:
        span = (tile - 1) * axis.stride + axis.span
        if tile > 1 and span - (axis.span if axis.dilation == 1 else 0) > LONGEST_UNROLLED_ROW:
            return None
        return Tiling(ceil_div(axis.out, tile), tile, tile * axis.stride, span, axis.before)
    if tile % axis.stride:
        return None
    strides, phase = divmod(axis.before, axis.stride)
    back = (axis.span - 1 - phase) // axis.stride
    span = back + (phase + tile - 1) // axis.stride + 1
    first = phase + back * axis.stride
    if span < 1:
        return None
    return Tiling(ceil_div(axis.size, tile), tile, tile // axis.stride, span, back - strides, first)


def interleaving(axis: Sliding, tile: int, backward: bool) -> Tiling | None:
    """Dilated windows of stride 1 share cells only with those a dilation away, so tiles skip."""
    spacing = axis.dilation
    if axis.stride > 1 or tile == 1 or not 1 < spacing <= LARGEST_TILE:
        return tiling(axis, tile, backward)
    if not (dense := tiling(axis._replace(dilation=1), tile, backward)):
        return None
    tiles = spacing * ceil_div(axis.size if backward else axis.out, tile * spacing)
    shift = axis.span - 1 - axis.before if backward else axis.before
    return dense._replace(tiles=tiles, shift=shift, spacing=spacing)
