"""Which nodes hold the image size that a model was exported at, and so go wrong at another."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..graph.nodes import Node
from ..running.tracing import Trace

Shape = tuple[int, ...]


def nodes_with_old_size(exported: Trace, resized: Trace) -> list[Node]:
    """Compares a run at the file's sizes with one at new sizes."""
    found = []
    for node in resized.nodes:
        check = _CHECKS.get(node.kind)
        if check is None or not {node.inputs[0], node.outputs[0]} <= exported.values.keys():
            continue
        before, after = (
            [run.values[name].shape for name in (node.inputs[0], node.outputs[0])]
            for run in (exported, resized)
        )
        if before[0] != after[0] and _same_arguments(node, exported, resized):
            found += [node] * check(node, *before, *after)
    return found


def _same_arguments(node: Node, exported: Trace, resized: Trace) -> bool:
    """Arguments that follow the image were computed from its shape, and are not baked in."""
    pairs: list = [(exported.values.get(x), resized.values.get(x)) for x in node.inputs[1:]]
    return all(np.array_equal(old, new) for old, new in pairs if isinstance(old, np.ndarray))


def changed_axes(old: Sequence[int], new: Sequence[int]) -> list[int]:
    return [axis for axis, (a, b) in enumerate(zip(old, new, strict=False)) if a != b]


def _keeps_old_length(node: Node, x: Shape, y: Shape, new_x: Shape, new_y: Shape) -> bool:
    """Taking one cell, such as a class token, is right at any size."""
    least = 1 if node.kind == "Resize" else 2
    axes = changed_axes(x, new_x) if len(x) == len(y) else []
    scaled = node.kind == "Resize" and len(node.inputs) < 4
    return not scaled and any(y[axis] == new_y[axis] >= least for axis in axes)


def _cuts_across_the_image(node: Node, x: Shape, y: Shape, new_x: Shape, new_y: Shape) -> bool:
    """A free size in a Reshape is right only if it takes in every axis that changed."""
    inputs, outputs = changed_axes(x, new_x), changed_axes(y, new_y)
    if not outputs:
        return True
    leading = math.prod(x[: inputs[0]]), math.prod(y[: outputs[0]])
    trailing = math.prod(x[inputs[-1] + 1 :]), math.prod(y[outputs[-1] + 1 :])
    moves_into_batch = outputs[0] == 0 and inputs[0] > 0 and trailing[0] == 1
    return moves_into_batch or any(fixed < kept for fixed, kept in (leading, trailing))


def _was_fitted_to_the_image(node: Node, x: Shape, y: Shape, new_x: Shape, new_y: Shape) -> bool:
    """An adaptive or a global pool is exported as a pool with the window of one size."""
    kernel = node.attributes["kernel_shape"]
    spans_an_axis = any(x[2:][axis] == kernel[axis] for axis in changed_axes(x[2:], new_x[2:]))
    return node.was_adaptive or spans_an_axis


def _samples_the_old_image(node: Node, x: Shape, y: Shape, new_x: Shape, new_y: Shape) -> bool:
    """A grid that had a point for each cell was made from the image's size."""
    return x[2:] == y[2:] == new_y[2:] != new_x[2:]


_CHECKS: dict[str, Callable[[Node, Shape, Shape, Shape, Shape], bool]] = {
    **dict.fromkeys(("Resize", "Slice", "Gather", "Expand"), _keeps_old_length),
    **dict.fromkeys(("MaxUnpool", "torch.max_unpool", "ConvTranspose"), _keeps_old_length),
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _was_fitted_to_the_image),
    **dict.fromkeys(("torch.max_pool", "torch.lp_pool"), _was_fitted_to_the_image),
    "GridSample": _samples_the_old_image,
    "Reshape": _cuts_across_the_image,
}
