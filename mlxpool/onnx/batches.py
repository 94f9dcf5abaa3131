"""Running a graph that was exported at one batch size on another.

The batch is followed through the graph beside a run at the exported size. Where a node has the old
batch in a shape or a constant, that input is adjusted. A node that mixes samples is refused.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import numpy as np

from .execution import Runner, run_node
from .graph import Node
from .image_sizes import changed_axes
from .tracing import Trace
from .values import Value, in_onnx_order, integers, library_of

Adjustment = Callable[[Value], Value]

# By a node's first output, which rewrites leave as it is, and then by the input's name.
Adjustments = dict[str, dict[str, Adjustment]]

# The input that gives the output's shape.
_SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "Resize": 3, "MaxUnpool": 2}
# The default axis of the ops that combine or reorder the cells along one, and keep its length.
_AXIS_DEFAULTS = {"Softmax": -1, "LogSoftmax": -1, "LpNormalization": -1, "TopK": -1}
_AXIS_DEFAULTS.update(dict.fromkeys(("Concat", "Split", "Gather", "GatherElements"), 0))
_ROW_OPS = ("LayerNormalization", "RMSNormalization")
_RECURRENT = ("LSTM", "GRU", "RNN")


@dataclass(frozen=True)
class _Place:
    """The axis that holds the batch. It may hold more: `outer` cells lie around the batch."""

    axis: int
    outer: int = 1


def run_adjusted(
    adjustments: Adjustments, runner: Runner, node: Node, values: Mapping[str, Value]
) -> dict[str, Value]:
    changes = adjustments.get(node.outputs[0], {})
    changed = {name: adjust(values[name]) for name, adjust in changes.items()}
    return runner(node, ChainMap(changed, values) if changed else values)  # type: ignore[arg-type]


class BatchFollower:
    """A runner that works out the `adjustments` as it runs the nodes on the new batch."""

    def __init__(self, exported: Trace, inputs: list[str], old: int, new: int) -> None:
        self.exported, self.old, self.new = exported.values, old, new
        self.places = dict.fromkeys(inputs, _Place(0))
        self.adjustments: Adjustments = {}

    def __call__(self, node: Node, values: Mapping[str, Value]) -> dict[str, Value]:
        batched = [name for name in node.inputs if name in self.places]
        if node.outputs[0] not in self.exported or not hasattr(
            self.exported[node.outputs[0]], "shape"
        ):
            return run_node(node, values)
        place = None
        if batched and self._gathers_in_order(node):
            place = self._reshaped_place(node)
            cells = np.arange(values[batched[0]].shape[0]).reshape(self._scaled(node, place.axis))
            self.adjustments[node.outputs[0]] = {node.inputs[1]: partial(_replaced, cells)}
        elif batched and node.kind:
            self._check_axis(node, values)
            place = self._reshaped_place(node) if node.kind == "Reshape" else None
            if changes := dict(self._changes(node, values, batched[0], place)):
                self.adjustments[node.outputs[0]] = changes
        elif node.kind == "Expand" and (changes := dict(self._expanded(node, values))):
            self.adjustments[node.outputs[0]] = changes
        outputs = run_adjusted(self.adjustments, run_node, node, values)
        for name, y in outputs.items():
            if not isinstance(y, np.ndarray) or y.shape != self.exported[name].shape:
                self._follow(node, name, y.shape, batched, place)
        return outputs

    def _refusal(self, node: Node, reason: str = "mixes the samples of a batch") -> ValueError:
        return ValueError(
            f"{node} {reason}, so the model takes only the batch of {self.old} "
            f"that it was exported with, and not {self.new}"
        )

    def _follow(
        self, node: Node, name: str, shape: tuple[int, ...], batched: list[str], at: _Place | None
    ) -> None:
        before = self.exported[name].shape
        axes = changed_axes(before, shape)
        if len(before) != len(shape):
            raise self._refusal(node, "drops every axis of size 1")
        if not axes and not batched:
            return
        if len(axes) != 1 or shape[axes[0]] * self.old != before[axes[0]] * self.new:
            raise self._refusal(node)
        self.places[name] = at or self._inherited_place(name, axes[0], node, batched)

    def _inherited_place(self, name: str, axis: int, node: Node, batched: list[str]) -> _Place:
        if not batched or node.kind != "Flatten":
            return _Place(axis, self.places[batched[0]].outer if batched else 1)
        return _Place(axis, self._cells_around(batched[0]) // math.prod(self._shape(name)[:axis]))

    def _shape(self, name: str) -> tuple[int, ...]:
        return self.exported[name].shape

    def _scaled(self, node: Node, axis: int) -> list[int]:
        sizes = list(self._shape(node.outputs[0]))
        sizes[axis] = sizes[axis] * self.new // self.old
        return sizes

    def _gathers_in_order(self, node: Node) -> bool:
        """PyTorch writes a change of strides so, which comes to a Reshape."""
        if node.kind != "Gather" or len(shape := self._shape(node.inputs[0])) != 1:
            return False
        cells = self.exported[node.inputs[1]]
        is_table = isinstance(cells, np.ndarray) and cells.ndim > 1
        return is_table and np.array_equal(np.ravel(cells), np.arange(*shape))  # type: ignore

    def _cells_around(self, name: str) -> int:
        place = self.places[name]
        return math.prod(self._shape(name)[: place.axis]) * place.outer

    def _reshaped_place(self, node: Node) -> _Place:
        """A Reshape keeps the cells in order, so as many lie around the batch after it."""
        around, sizes = self._cells_around(node.inputs[0]), self._shape(node.outputs[0])
        fits = [
            _Place(axis, around // math.prod(sizes[:axis]))
            for axis in range(len(sizes))
            if around % math.prod(sizes[:axis]) == 0
            and math.prod(sizes[: axis + 1]) % (around * self.old) == 0
        ]
        if not fits:
            raise self._refusal(node)
        # A batch of 1 fits on either side of a boundary. The last axis holds features, not rows.
        alone = [place for place in fits if sizes[place.axis] == self.old]
        rows = [place for place in fits if place.axis < len(sizes) - 1]
        return alone[0] if alone else (rows or fits)[-1]

    def _check_axis(self, node: Node, values: Mapping[str, Value]) -> None:
        """Refuse the ops that mix samples and yet give a result of the right shape."""
        name = next(name for name in node.inputs if name in self.places)
        if name != node.inputs[0] and node.kind != "Concat":
            return
        ndim, axis = len(self._shape(name)), self.places[name].axis
        if node.kind in _ROW_OPS or (node.kind.endswith("Softmax") and node.opset < 13):
            first = node.attributes.get("axis", -1 if node.kind in _ROW_OPS else 1)
            axes = list(range(first % ndim, ndim))
        elif node.kind in _AXIS_DEFAULTS:
            axes = [node.attributes.get("axis", _AXIS_DEFAULTS[node.kind])]
        elif node.kind == "BatchNormalization" and not node.is_fixed_batch_norm:
            axes = list(range(ndim))
        elif node.kind == "CumSum":
            axes = integers(values[node.inputs[1]])  # type: ignore[arg-type]
        elif node.kind in _RECURRENT:
            axes = [node.attributes.get("layout", 0)]
        elif node.kind == "Slice" and len(node.inputs) == 5 and node.inputs[3]:
            steps = zip(*(integers(values[x]) for x in node.inputs[3:]), strict=True)  # type: ignore
            axes = [axis for axis, step in steps if step != 1]
        else:
            is_layer = node.kind.endswith(("Normalization", "Pool", "Conv", "LRN"))
            axes = list(range(1, ndim)) if is_layer else []
        if axis in (each % ndim for each in axes):
            raise self._refusal(node)

    def _changes(
        self, node: Node, values: Mapping[str, Value], batched: str, place: _Place | None
    ) -> Iterator[tuple[str, Adjustment]]:
        rank, axis = len(self._shape(node.outputs[0])), self.places[batched].axis
        if node.kind in _RECURRENT:
            state_axis = 1 - node.attributes.get("layout", 0)
            for name, own_axis in zip(node.inputs[4:], (0, state_axis, state_axis), strict=False):
                yield from self._repeated(node, name, own_axis, values)
            return
        # Broadcasting lines tensors up by their last axes.
        axis = place.axis if place else axis + rank - len(self._shape(batched))
        if node.kind in _SHAPE_INPUTS:
            for name in filter(None, node.inputs[_SHAPE_INPUTS[node.kind] :][:1]):
                yield from self._new_shape(node, name, axis, values)
        elif node.converter.layout == "broadcast" or node.kind == "MatMul":
            for name in filter(None, node.inputs):
                own_axis = axis - rank + len(self._shape(name))
                is_matrix_axis = node.kind == "MatMul" and axis >= rank - 2
                if own_axis >= 0 and not is_matrix_axis:
                    stretches = self._shape(name)[own_axis] == 1 and node.kind != "Concat"
                    yield from () if stretches else self._repeated(node, name, own_axis, values)

    def _expanded(
        self, node: Node, values: Mapping[str, Value]
    ) -> Iterator[tuple[str, Adjustment]]:
        """A constant of the old batch, such as an initial state, that is expanded to the new."""
        name, shape = node.inputs
        before, after = integers(self.exported[shape]), integers(values[shape])  # type: ignore
        for axis in changed_axes(before, after):
            own_axis = axis - len(after) + values[name].ndim
            if own_axis >= 0 and values[name].shape[own_axis] > 1:
                yield from self._repeated(node, name, own_axis, values)

    def _new_shape(
        self, node: Node, name: str, axis: int, values: Mapping[str, Value]
    ) -> Iterator[tuple[str, Adjustment]]:
        sizes = self._scaled(node, axis)
        named = [sizes[each] for each in node.attributes.get("axes", range(len(sizes)))]
        if np.array_equal(values[name], self.exported[name]) and values[name].size:  # type: ignore
            yield name, partial(_replaced, np.array(named))

    def _repeated(
        self, node: Node, name: str, axis: int, values: Mapping[str, Value]
    ) -> Iterator[tuple[str, Adjustment]]:
        """A tensor with a row for each sample, such as a class token, that does not follow."""
        if not name or name in self.places:
            return
        x = values[name]
        if x.shape[axis] > 1 and not _is_uniform(x, axis):
            raise self._refusal(node, f"reads {name!r}, which differs from sample to sample")
        yield name, partial(_stretched, axis, x.shape[axis] * self.new // self.old)


def _is_uniform(x: Value, axis: int) -> bool:
    return isinstance(x, np.ndarray) and bool((x == np.take(x, [0], axis)).all())


def _replaced(new: Value, old: Value) -> Value:
    return new


def _stretched(axis: int, size: int, value: Value) -> np.ndarray | mx.array:
    first = in_onnx_order(value)[(*(slice(None),) * axis, slice(1))]
    return library_of(first).broadcast_to(
        first, (*first.shape[:axis], size, *first.shape[axis + 1 :])
    )
