"""Finding the pools that PyTorch's exporters spell out as several nodes."""

import math
from typing import Any

import numpy as np

from ..graph.nodes import Graph, Node
from ..ops.windows import pad_pairs, per_axis
from .patterns import Match, Op, Replacements, rewrite
from .placement import known_on_host


def recognise_pools(graph: Graph) -> None:
    on_host = known_on_host(graph)
    for recognise in (_lp_pool, _max_pool, _max_unpool, _mean_of_windows, _sum_of_windows):
        recognise(graph, on_host=on_host)


def _window(pool: Node) -> dict[str, Any]:
    rank = len(pool.attribute("kernel_shape"))
    return {
        "kernel_shape": tuple(pool.attribute("kernel_shape")),
        "strides": per_axis(pool.attribute("strides"), rank),
        "pads": tuple(pad_pairs(pool.attribute("pads"), rank)),
        "dilations": per_axis(pool.attribute("dilations"), rank),
        "ceil_mode": pool.attribute("ceil_mode"),
    }


_MEAN = Op("AveragePool", Op("Pow", "x", "p"), name="pool", auto_pad="NOTSET")
_SUM = Op("Mul", Op("Mul", Op("Sign", _MEAN), Op("Relu", Op("Abs", _MEAN))), "cells")


def _is_a_norm(m: Match) -> bool:
    p, root, window = float(m.constant(m.p, 0)), m.constant(m.root, 0), _window(m.pool)
    is_dense = not any(map(any, window["pads"])) and max(window["dilations"]) == 1
    is_sum = is_dense and m.constant(m.cells, 0) == math.prod(window["kernel_shape"])
    return is_sum and 0 < p < math.inf and root == root.dtype.type(1 / p)


@rewrite(Op("Pow", _SUM, "root"), _is_a_norm)
def _lp_pool(m: Match) -> Replacements:
    window = {key: x for key, x in _window(m.pool).items() if key not in ("pads", "dilations")}
    p = float(m.constant(m.p))
    return {m.last: [m.pool.becomes("torch.lp_pool", [m.x], m.last.outputs, p=p, **window)]}


_PLAIN: dict[str, Any] = {"output": 1, "auto_pad": "NOTSET", "storage_order": 0}
_CORNERS = Op("Slice", Op("MaxPool", "x", name="probe", **_PLAIN), ..., name="corner")


def _counts_within_planes(m: Match) -> bool:
    """ONNX's indices less that of each plane's first cell, which a pool of size 1 gives."""
    window, unit = _window(m.pool), _window(m.probe)
    rank = len(window["kernel_shape"])
    bounds = [m.argument(m.corner, *x) for x in enumerate(("starts", "ends", "axes"), start=1)]
    is_corner = bounds == [[0] * rank, [1] * rank, [*range(2, 2 + rank)]]
    is_unit = max(unit["kernel_shape"]) == 1 and not any(map(any, unit["pads"]))
    # With more padding, a window could hold no cell, for which ONNX has its own index.
    pairs = zip(window["pads"], window["kernel_shape"], strict=True)
    holds_cells = all(2 * max(pads) <= kernel for pads, kernel in pairs)
    return is_corner and len(m.corner.inputs) < 5 and is_unit and holds_cells


@rewrite(
    Op("Sub", Op("MaxPool", "x", name="pool", private=True, **_PLAIN), _CORNERS),
    _counts_within_planes,
)
def _max_pool(m: Match) -> Replacements:
    outputs = [m.pool.outputs[0], *m.last.outputs]
    pool = m.pool.becomes("torch.max_pool", [m.x], outputs, **_window(m.pool))
    return {m.pool: [pool], m.last: []}


_ZEROS = Op("Reshape", Op("ConstantOfShape", "shape", name="fill"), [-1]), "zeros"
_POSITIONS = Op("Reshape", Op("Add", "indices", "offsets"), [-1], name="positions")
_VALUES = Op("Reshape", "x", [-1])
# Where the exporter could not prove the values and their positions equally long.
_EXPANDED = Op("Expand", _VALUES, Op("Shape", _POSITIONS, start=0, end=None))
_SCATTERED = _ZEROS, Op("Unsqueeze", _POSITIONS, ...), (_EXPANDED, _VALUES)


def _fills_zeros(m: Match) -> bool:
    if hasattr(m, "fill"):
        return m.offsets in m.on_host and not np.any(m.fill.attribute("value"))
    has_cells = m.constant(m.shape).min(initial=1) > 0
    return m.offsets in m.on_host and has_cells and not m.constant(m.zeros).any()


@rewrite(
    Op("Reshape", Op("ScatterND", *_SCATTERED, name="scatter", reduction="none"), "shape"),
    _fills_zeros,
)
def _max_unpool(m: Match) -> Replacements:
    operands = [m.x, m.indices, m.offsets, m.shape]
    return {m.last: [m.scatter.becomes("torch.max_unpool", operands, m.last.outputs)]}


# An uneven adaptive average gathers its windows. Those of several sizes are masked.
_IMAGE = Op("Transpose", "x", perm=[2, 3, 0, 1])
_GATHERED = Op("GatherND", _IMAGE, "cells", name="gather", batch_dims=0)
_WINDOWS = Op("Transpose", _GATHERED, perm=[4, 5, 0, 1, 2, 3])
_MASKED = Op("Where", "mask", 0, (Op("Where", "other_mask", 0, _WINDOWS), _WINDOWS)), _WINDOWS


def _cell(row: int | str, column: int | str) -> Op:
    return Op("Gather", Op("Gather", "windows", row, axis=3), column, axis=4)


def _spans_each_window(m: Match) -> bool:
    return m.argument(m.last, 1, "axes") == [-3, -1] and m.cells in m.on_host


@rewrite(Op("ReduceMean", _WINDOWS, ..., keepdims=0), _spans_each_window)
def _mean_of_windows(m: Match) -> Replacements:
    operands = [m.x, m.cells, ""]
    return {m.last: [m.gather.becomes("torch.adaptive_avg_pool", operands, m.last.outputs)]}


def _adds_each_cell(m: Match) -> bool:
    """The sum runs over a window's cells in order, so its last term gives their count."""
    rows, columns = (int(m.constant(x, 0)) + 1 for x in (m.row, m.column))
    total = m.last.inputs[0]
    for cell in range(rows * columns - 1, 0, -1):
        total = m.follow(Op("Add", "earlier", _cell(*divmod(cell, columns))), total).earlier
    found = m.follow(_cell(0, 0), total).follow(_MASKED, m.windows)
    cells = m.graph.constants.get(found.cells)
    is_whole = cells is None or cells.shape[1:4:2] == (rows, columns)
    return is_whole and m.on_host.issuperset(_geometry(found))


def _geometry(m: Match) -> list[str]:
    return [m.cells, m.divisor, *(getattr(m, x) for x in ("mask", "other_mask") if hasattr(m, x))]


_LAST_CELL = _cell("row", "column")


@rewrite(Op("Div", (Op("Add", "rest", _LAST_CELL), _LAST_CELL), "divisor"), _adds_each_cell)
def _sum_of_windows(m: Match) -> Replacements:
    m = m.follow(_MASKED, m.windows)
    operands = [m.x, *_geometry(m)]
    return {m.last: [m.gather.becomes("torch.adaptive_avg_pool", operands, m.last.outputs)]}
