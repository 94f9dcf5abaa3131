"""Ops that pick cells by their values.

All but TopK have a result whose size depends on those values, so they run on the host.
"""

import mlx.core as mx
import numpy as np

from ...graph.axes import stored_axis
from ...graph.converter import builtin
from ...graph.dtypes import is_floating
from ...graph.values import Tensor, library_of
from .scattering import gather


@builtin("TopK", folds=True, host_inputs=["k"], max_outputs=2)
def top_k(
    x: Tensor, k: np.ndarray | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    """The result is sorted whether or not that is asked for. Of equal cells, the first leads."""
    axis, count = stored_axis(axis, x.ndim), np.asarray(k).item()
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"k={count} does not suit an axis of size {x.shape[axis]}")
    keys = x if not largest else -x if is_floating(x.dtype) else ~x
    library = library_of(x)
    if library is np:
        order: Tensor = np.argsort(keys, axis, kind="stable")
    else:
        order = mx.argsort(mx.stop_gradient(keys), axis)
    indices = order[(*(slice(None),) * axis, slice(count))].astype(library.int64)
    values = library.take_along_axis(x, indices, axis) if indices.size else indices.astype(x.dtype)
    return [values, indices]


@builtin("NonZero", folds=True, host_inputs=["x"])
def non_zero(x: np.ndarray) -> np.ndarray:
    return np.argwhere(x).T.astype(np.int64)


@builtin("Compress", folds=True, host_inputs=["condition"])
def compress(x: Tensor, condition: np.ndarray, *, axis: int | None = None) -> Tensor:
    return gather(x.reshape(-1) if axis is None else x, np.flatnonzero(condition), axis=axis or 0)


@builtin(
    "NonMaxSuppression",
    folds=True,
    host_inputs=[
        "boxes",
        "scores",
        "max_output_boxes_per_class",
        "iou_threshold",
        "score_threshold",
    ],
    choices={"center_point_box": [0, 1]},
)
def non_max_suppression(
    boxes: np.ndarray,
    scores: np.ndarray,
    max_output_boxes_per_class: np.ndarray | None = None,
    iou_threshold: np.ndarray | None = None,
    score_threshold: np.ndarray | None = None,
    *,
    center_point_box: int = 0,
) -> np.ndarray:
    limit = 0 if max_output_boxes_per_class is None else max_output_boxes_per_class.item()
    most_overlap = 0 if iou_threshold is None else iou_threshold.item()
    least_score = -np.inf if score_threshold is None else score_threshold.item()
    corners: Tensor = boxes.astype(np.float32)
    first, second = corners[..., :2], corners[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    lows, highs = np.minimum(first, second), np.maximum(first, second)

    selected = []
    for image, label in np.ndindex(scores.shape[:2]):
        order = np.argsort(-scores[image, label], kind="stable")
        order = order[scores[image, label, order] > least_score]
        kept = _suppress(lows[image, order], highs[image, order], limit, most_overlap)
        selected += [(image, label, box) for box in order[kept]]
    return np.array(selected, np.int64).reshape(-1, 3)


def _suppress(lows: np.ndarray, highs: np.ndarray, limit: int, most_overlap: float) -> list[int]:
    """The boxes, given best first, that overlap no better box that is kept."""
    areas = (highs - lows).prod(axis=1)
    kept: list[int] = []
    left = np.arange(len(lows))
    while left.size and len(kept) < limit:
        best, left = left[0], left[1:]
        kept.append(best)
        sides = np.minimum(highs[best], highs[left]) - np.maximum(lows[best], lows[left])
        shared = np.maximum(sides, 0).prod(axis=1)
        # Two empty boxes give NaN, which is no overlap.
        left = left[~(shared / (areas[best] + areas[left] - shared) > most_overlap)]
    return kept
