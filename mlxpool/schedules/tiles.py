"""Plans for the vector and tiled variants. See metal/tile.metal."""

import math
from collections.abc import Callable
from typing import NamedTuple

from mlxpool.core.windows import Axis, ceil_div
from mlxpool.schedules.boxes import Extent, Staging
from mlxpool.schedules.job import LARGEST_TILE, Job
from mlxpool.schedules.launch import Builder, Choice, Launch

# Bounds on unrolled code: past them a kernel is slow to compile and spills registers.
_LONGEST_UNROLLED_ROW = 96
_MOST_UNROLLED_STEPS = 600
_MOST_CHUNKED_CHANNELS = 4


class Tiling(NamedTuple):
    """Tile t covers `tile` target cells, and reads `span` source cells from t * step - shift."""

    tiles: int
    tile: int
    step: int
    span: int
    shift: int
    first: int = 0  # backward: how far into the patch's first window the tile begins

    def extent(self) -> Extent:
        return Extent(
            self.tiles, lambda n: (n - 1) * self.step + self.span, lambda n: n * self.tile
        )


def tiling(axis: Axis, tile: int, backward: bool) -> Tiling | None:
    if tile > LARGEST_TILE or (tile > 1 and axis.stride > LARGEST_TILE):
        return None
    if not backward:
        if (tile > 1 and axis.dilation > 1) or (tile - 1) * axis.stride > _LONGEST_UNROLLED_ROW:
            return None
        span = (tile - 1) * axis.stride + axis.span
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


def chunk_widths(job: Job, tile_w: int) -> tuple[int, int]:
    """Elements in each load and each store, when a thread's wide accesses run along the row."""
    stride, channels = job.dhw[2].stride, job.problem.channels
    step = tile_w // stride if job.backward else tile_w * stride
    return math.gcd(job.chunk, step * channels), math.gcd(job.chunk, tile_w * channels)


def _rows_divide_into_chunks(job: Job, choice: Choice, across: Tiling) -> bool:
    axis, channels = job.dhw[2], job.problem.channels
    read, write = chunk_widths(job, choice.tile_w)
    return (
        channels <= _MOST_CHUNKED_CHANNELS
        and choice.width == max(read, write)
        and across.span <= _LONGEST_UNROLLED_ROW
        and job.source_size(axis) * channels % read == 0
        and job.target_size(axis) * channels % write == 0
        and job.source_size(axis) * channels < 2**30
    )


def plan_tiles(job: Job, choice: Choice) -> list[Launch] | None:
    if not job.sliding or choice.team > 1 or choice.parts > 1:
        return None
    depth, height, width = job.dhw
    down = tiling(height, choice.tile_h, job.backward)
    across = tiling(width, choice.tile_w, job.backward)
    if down is None or across is None or (len(job.axes) == 1 and choice.tile_h > 1):
        return None
    if job.backward and across.span > _LONGEST_UNROLLED_ROW:
        return None

    channels = job.problem.channels
    chunked = choice.variant == "tiled" and not choice.stage
    if chunked:
        applies = _rows_divide_into_chunks(job, choice, across)
    elif choice.variant == "tiled":
        applies = choice.width == 1 and choice.threadgroup % 32 == 0
    else:
        applies = channels % choice.width == 0 and not choice.stage
    lanes = channels if chunked else choice.width
    if not applies or choice.tile_h * choice.tile_w * lanes > 256:
        return None

    builder = Builder(job, lanes, fixed_channels=choice.variant == "tiled")
    _describe_tile(builder, down, across, lanes, chunked)
    if job.backward:
        policy, tile = ["gradients", "gather"], "tile_backward"
    else:
        policy, tile = ["policies", "direct"], "tile_forward"
    if choice.stage:
        slices = Extent(job.target_size(depth), _depth_cells(job, depth), lambda n: n)
        staging = Staging(
            job, [slices, down.extent(), across.extent()], ["source", "key", "target", "tags"]
        )
        box = staging.best_box(choice.stage, choice.threadgroup)
        if box is None:
            return None
        staging.describe(builder, box)
        files, groups = [policy[0], "views", "staging"], staging.groups(box)
    else:
        tiles = builder.items([job.target_size(depth), down.tiles, across.tiles])
        groups = ceil_div(job.problem.samples * tiles * (channels // lanes), choice.threadgroup)
        files = [*policy, "misaligned", "views"]
        if not job.backward:
            builder.contiguous_strides()
    files += ["tile", tile, "tiles"]
    return [builder.launch("pool_tiles", files, groups, choice.threadgroup, choice.stage)]


def _can_clamp(job: Job) -> bool:
    """Whether the edge cell may stand in for cells beyond it: every window holds a real cell."""
    return (job.task, job.problem.reduction.kind) == ("pool", "max") and all(
        axis.dilation == 1
        and axis.before < axis.kernel
        and (axis.out - 1) * axis.stride < axis.size + axis.before
        for axis in job.axes
    )


def _depth_cells(job: Job, axis: Axis) -> Callable[[int], int]:
    if job.backward:
        return lambda cells: (cells + axis.span - 2) // axis.stride + 1
    return axis.reach


def _describe_tile(
    builder: Builder, down: Tiling, across: Tiling, lanes: int, chunked: bool
) -> None:
    job = builder.job
    _, height, width = job.dhw
    for name, axis, tiles in (("H", height, down), ("W", width, across)):
        values = {
            "TILE": tiles.tile,
            "STEP": tiles.step,
            "SPAN": tiles.span,
            "FIRST": tiles.first,
            "TAPS": axis.kernel,
            "STRIDE": axis.stride,
            "DILATION": axis.dilation,
        }
        builder.define(**{f"{key}_{name}": value for key, value in values.items()})
    builder.field("shift_h", down.shift, fixed=len(job.axes) == 1)
    builder.field("shift_w", across.shift, fixed=chunked)
    read, write = chunk_widths(job, across.tile) if chunked else (lanes, lanes)
    builder.define(CHUNKED=chunked, READ_WIDTH=read, WRITE_WIDTH=write)
    if chunked:
        builder.define(SHIFT_W=across.shift)
    clamped = not chunked and _can_clamp(job)
    # A branch for each row keeps its loads from starting early, which only costly rows can afford.
    shortest = 8 if "tags" in job.outputs or "key" in job.inputs else 16
    long_rows = not chunked and min(down.span, across.span) >= shortest
    builder.define(CLAMPED=clamped, SKIPS_ROWS=long_rows and not clamped)

    if job.backward:
        row_steps = across.tile * ceil_div(width.kernel, width.stride) * lanes
        unrolled = down.span * row_steps <= _MOST_UNROLLED_STEPS
        builder.define(UNROLL_H=down.span if unrolled else 1)
    else:
        row_steps = (across.tile - 1) * width.stride + width.kernel
        rows = (down.tile - 1) * height.stride + height.kernel
        builder.define(
            UNROLL_W=width.kernel if row_steps <= _LONGEST_UNROLLED_ROW else 8,
            UNROLL_H=height.kernel if rows * row_steps <= _MOST_UNROLLED_STEPS // 4 else 1,
        )
