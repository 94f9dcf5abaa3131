"""A window pool as a user of mlx.nn would write it."""

import math

import mlx.core as mx
import mlx.nn as nn

from mlxpool.core.windows.axes import Adaptive, Axis, sliding_axis
from mlxpool.tools.bench.memory import installed_bytes
from mlxpool.tools.bench.rows import Row
from mlxpool.tools.cases.record import Function
from mlxpool.tools.cases.values import LAST, Sizes


class Unsupported(ValueError):
    """A peer cannot run a row."""


def kind_of(row: Row) -> str:
    return str(row.workload.op).removeprefix("adaptive_")


def is_global(row: Row) -> bool:
    return row.problem.windows.adaptive and row.problem.windows.whole


def mlx_nn_pool(row: Row, backward: bool = False) -> Function:
    """A global pool is a plain reduction. Other channels-first rows go between transposes."""
    windows = row.problem.windows
    kind, rank = kind_of(row), len(windows.axes)
    if kind in ("indices", "unpool"):
        raise Unsupported("it has no indices")
    if is_global(row):
        axes = tuple(range(len(windows.leading), len(windows.leading) + rank))
        reduce = mx.max if kind == "max" else mx.mean
        return lambda x: reduce(x, axes, keepdims=True)

    # mlx.nn may copy out every window, and its gradient holds several such copies.
    copied = math.prod(windows.pooled_shape) * windows.taps * row.problem.dtype.size
    needed = copied * (3 if backward else 1)
    if needed > installed_bytes() / 3:
        raise Unsupported(f"its copies of the windows would take {needed / 1e9:.0f} GB")
    kernel, stride, padding = zip(*map(_window, windows.axes), strict=True)
    layer = _layer(row, kernel, stride, padding)
    if row.layout == LAST:
        return layer
    return lambda x: mx.moveaxis(layer(mx.moveaxis(x, 1, -1)), -1, 1)


def _layer(row: Row, *window: Sizes) -> Function:
    name = "Max" if kind_of(row) in ("max", "min") else "Avg"
    layer = getattr(nn, f"{name}Pool{len(window[0])}d")(*window)
    if power := row.case.options.get("norm_type"):
        return lambda x: (layer(x**power) * math.prod(window[0])) ** (1 / power)
    return (lambda x: -layer(-x)) if kind_of(row) == "min" else layer


def peer_label(row: Row) -> str:
    if is_global(row):
        return "mx.mean" if kind_of(row) == "avg" else "mx.max"
    return "mlx.nn" if row.layout == LAST else "mlx.nn, transposed"


def _window(axis: Axis) -> tuple[int, int, int]:
    if isinstance(axis, Adaptive):
        if axis.size % axis.out:
            raise Unsupported("it has no adaptive pooling")
        return axis.span, axis.span, 0
    if axis != sliding_axis(axis.size, axis.kernel, axis.stride, 1, (axis.before,) * 2, False):
        raise Unsupported("it has no dilation or ceil_mode")
    return axis.kernel, axis.stride, axis.before
