"""Along which axes each op keeps cells apart, written as an einsum's subscripts are.

Axes with one label line up between a node's inputs and outputs: a position along them in an output
follows from that position in the inputs, and from no other. None marks an axis that the op works
along. An input that is not listed has only such axes. Of an op that is not here, nothing is known.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..graph.nodes import Node
from ..graph.values import TensorSequence, Value, integers
from ..ops.layers.activation import softmax_axes
from ..ops.layers.onnxruntime_fused import DOMAIN
from ..ops.spatial.pooling import POOLING_OPS
from ..ops.spatial.pytorch_pools import PYTORCH_POOLS
from ..ops.tensors.reduction import REDUCTIONS

Labels = Sequence[Hashable | None]


@dataclass(frozen=True)
class Subscripts:
    """The labels of inputs by position, and of outputs. The last output's go for any after it.

    Attributes:
        broadcasts: Whether an input of length 1 serves every position along a labelled axis.
    """

    inputs: Mapping[int, Labels]
    outputs: Sequence[Labels]
    broadcasts: bool = True


@dataclass(frozen=True)
class _TracedNode:
    node: Node
    values: Mapping[str, Any]

    def rank(self, slot: int = 0) -> int:
        return len(shape_of(self.values.get(self.name(slot))))

    def name(self, slot: int) -> str:
        return self.node.inputs[slot] if slot < len(self.node.inputs) else ""

    def attribute(self, name: str, default: Any = None) -> Any:
        return default if (value := self.node.attribute(name)) is None else value

    @property
    def axis(self) -> int:
        return self.attribute("axis")

    def argument(self, slot: int, name: str, default: Any = ()) -> Any:
        """What is an input in some opsets and an attribute in others, as a flat array."""
        return np.ravel(self.values.get(self.name(slot), self.attribute(name, default)))

    def but(self, axes: Iterable[int], rank: int | None = None) -> list[int | None]:
        """Labels that count from the last axis, as broadcasting does, with None for `axes`."""
        rank = self.rank() if rank is None else rank
        mixed = {int(axis) % max(rank, 1) for axis in axes}
        return [None if axis in mixed else axis - rank for axis in range(rank)]

    def along(self, axes: Iterable[int]) -> Subscripts:
        """An op that works along some axes of its first input, and keeps its rank."""
        labels = self.but(axes)
        return Subscripts({0: labels}, [labels])

    def dropping(self, axes: Iterable[int], keeps: object = False) -> Subscripts:
        labels, keeps = self.but(axes), keeps or self.attribute("keepdims")
        return Subscripts({0: labels}, [labels if keeps else [x for x in labels if x is not None]])

    def right_aligned(self, labels: Labels, slots: Iterable[int]) -> dict[int, Labels]:
        return {slot: labels[max(len(labels) - self.rank(slot), 0) :] for slot in slots}

    def leading(self, *slots: int) -> Subscripts:
        """A layer: only the first axis is left alone."""
        return Subscripts(dict.fromkeys(slots or [0], (0,)), [[0]], broadcasts=False)


def subscripts_of(node: Node, values: Mapping[str, Value]) -> Subscripts | None:
    """For a node that has run, with these tensors before and after it."""
    rule = _RULES.get(node.kind) or (_elementwise if node.converter.layout == "broadcast" else None)
    return rule and rule(_TracedNode(node, values))


def shape_of(value: Value | TensorSequence | None) -> tuple[int, ...]:
    """A sequence has the shape of its first item."""
    if isinstance(value, TensorSequence):
        value = next(iter(value.items), None)
    return () if value is None else tuple(value.shape)


def _elementwise(op: _TracedNode, axes: Sequence[int] = ()) -> Subscripts:
    slots = range(len(op.node.inputs))
    labels = op.but(axes, max(map(op.rank, slots)))
    return Subscripts(op.right_aligned(labels, slots), [labels], broadcasts=not axes)


def _softmax(op: _TracedNode) -> Subscripts:
    opset = op.attribute("opset", op.node.opset)
    return op.along(softmax_axes(op.rank(), op.axis, opset, channels_last=False))


def _row_norm(op: _TracedNode) -> Subscripts:
    labels = op.but(range(op.axis % op.rank(), op.rank()))
    return Subscripts(op.right_aligned(labels, range(3)), [labels])


def _reduction(op: _TracedNode) -> Subscripts:
    axes = integers(op.argument(1, "axes"))
    everything = not axes and not op.attribute("noop_with_empty_axes")
    return op.dropping(range(op.rank()) if everything else axes)


def _slice(op: _TracedNode) -> Subscripts:
    """What is cut from an axis shows in its length, and a reversal does not."""
    starts = op.argument(1, "starts")
    axes, steps = op.argument(3, "axes", range(len(starts))), op.argument(4, "steps")
    return op.along(axis for axis, step in zip(axes, steps, strict=False) if step != 1)


def _pad(op: _TracedNode) -> Subscripts:
    axes, pads = op.argument(3, "axes", range(op.rank())), op.argument(1, "pads")
    return op.along(axes[pads.reshape(2, -1).any(0)])


def _resize(op: _TracedNode) -> Subscripts:
    axes = np.array(op.attribute("axes", range(op.rank())))
    scales = op.argument(2 if op.node.kind == "Resize" and op.node.opset >= 11 else 1, "scales")
    crops = op.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    roi = op.argument(1, "roi") if crops else np.empty(0)
    cropped = axes[(roi.reshape(2, -1) != [[0], [1]]).any(0)] if roi.size else []
    if scales.size:
        return op.along([*axes[scales != 1], *cropped])
    is_free = op.attribute("keep_aspect_ratio_policy") == "stretch"
    return op.along(cropped if is_free else axes)


def _quantization(op: _TracedNode) -> Subscripts:
    if op.attribute("block_size"):
        return op.along(range(op.rank()))
    has_one_scale = max(shape_of(op.values[op.name(1)]), default=1) == 1
    return op.along([] if has_one_scale else [op.axis])


def _squeeze(op: _TracedNode) -> Subscripts:
    ones = [axis for axis, size in enumerate(shape_of(op.values[op.name(0)])) if size == 1]
    return op.dropping(op.argument(1, "axes", ones))


def _inserting(op: _TracedNode, axes: Sequence[int]) -> Subscripts:
    labels = op.but(axes, op.rank() + len(axes))
    return Subscripts({0: [x for x in labels if x is not None]}, [labels])


def _transpose(op: _TracedNode) -> Subscripts:
    labels = op.but([])
    order = op.attribute("perm", range(op.rank())[::-1])
    return Subscripts({0: labels}, [[labels[axis] for axis in order]])


def _expand(op: _TracedNode) -> Subscripts:
    labels = op.but([], max(op.rank(), op.argument(1, "shape").size))
    return Subscripts(op.right_aligned(labels, [0]), [labels])


def _gather(op: _TracedNode) -> Subscripts:
    axis, own = op.axis % op.rank(), range(op.rank(1))
    x = op.but([axis])
    return Subscripts({0: x, 1: own}, [[*x[:axis], *own, *x[axis + 1 :]]])


def _by_elements(op: _TracedNode) -> Subscripts:
    labels = op.but([op.axis])
    return Subscripts(dict.fromkeys(range(3), labels), [labels], broadcasts=False)


def _gather_nd(op: _TracedNode) -> Subscripts:
    shared = op.attribute("batch_dims")
    depth = shared + shape_of(op.values[op.name(1)])[-1]
    x = op.but(range(shared, depth))
    rows = [*x[:shared], *range(shared, op.rank(1) - 1)]
    return Subscripts({0: x, 1: rows}, [[*rows, *x[depth:]]], broadcasts=False)


def _scatter_nd(op: _TracedNode) -> Subscripts:
    *rows, depth = shape_of(op.values[op.name(1)])
    x = op.but(range(depth))
    return Subscripts({0: x, 2: [*(None for _ in rows), *x[depth:]]}, [x], broadcasts=False)


def _product(op: _TracedNode, right: int = 1, addend: int | None = None) -> Subscripts:
    stack = op.but([], max(op.rank(), op.rank(right), 2) - 2)
    inputs, kept = {}, []
    for slot, label, turned in ((0, "row", "transA"), (right, "column", "transB")):
        if (rank := op.rank(slot)) > 1:
            matrix = [label, None][:: -1 if bool(slot) != bool(op.attribute(turned)) else 1]
            inputs[slot] = [*stack[len(stack) - rank + 2 :], *matrix]
            kept.append(label)
    added = op.right_aligned([*stack, *kept], [] if addend is None else [addend])
    return Subscripts({**inputs, **added}, [[*stack, *kept]])


def _einsum(op: _TracedNode) -> Subscripts:
    given, arrow, result = op.attribute("equation").replace(" ", "").partition("->")
    terms = given.split(",")
    if not arrow:
        result = "..." + "".join(
            sorted(x for x, n in Counter(given).items() if n == 1 and x != ",")
        )

    def labels(term: str, rank: int) -> Labels:
        before, _, after = term.partition("...")
        letters = [*before, *range(len(before) + len(after) - rank, 0), *after]
        return [x if letters.count(x) == 1 else None for x in letters]

    inputs = {slot: labels(term, op.rank(slot)) for slot, term in enumerate(terms)}
    return Subscripts(inputs, [labels(result, len(shape_of(op.values[op.node.outputs[0]])))])


def _recurrent(op: _TracedNode) -> Subscripts:
    first, second = [0], [None, 0]
    x, y = (first, first) if op.attribute("layout") else (second, [None, *second])
    return Subscripts({0: x, 4: first, 5: x, 6: x}, [y, x], broadcasts=False)


def _mixes_all(op: _TracedNode) -> Subscripts:
    return Subscripts({}, [[]])


_LAYERS = (
    *POOLING_OPS,
    *PYTORCH_POOLS,
    *("Conv", "ConvInteger", "ConvTranspose", "QLinearConv", "DepthToSpace", "SpaceToDepth"),
    *("GroupNormalization", "InstanceNormalization", "LRN", "Multinomial", "STFT", "Bias"),
    *(f"{DOMAIN}QLinear{name}" for name in ("Conv", "AveragePool", "GlobalAveragePool")),
    f"{DOMAIN}NhwcMaxPool",
)
_UNCHANGED = (
    *("Bernoulli", "CastLike", "Dropout", "Identity", "OptionalGetElement"),
    *("RandomNormalLike", "RandomUniformLike", "SequenceAt"),
)
_QUANTIZERS = (x + name for x in ("", DOMAIN) for name in ("QuantizeLinear", "DequantizeLinear"))

_RULES: dict[str, Callable[[_TracedNode], Subscripts]] = {
    **dict.fromkeys(_LAYERS, _TracedNode.leading),
    **dict.fromkeys(_UNCHANGED, lambda op: op.along([])),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(_QUANTIZERS, _quantization),
    **dict.fromkeys(("Concat", f"{DOMAIN}QLinearConcat"), lambda op: _elementwise(op, [op.axis])),
    **dict.fromkeys(("Softmax", "LogSoftmax", f"{DOMAIN}QLinearSoftmax"), _softmax),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _row_norm),
    **dict.fromkeys(("GatherElements", "Scatter", "ScatterElements"), _by_elements),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrent),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("MatMul", "MatMulInteger", f"{DOMAIN}FusedMatMul"), _product),
    **dict.fromkeys(("Gemm", f"{DOMAIN}FusedGemm"), lambda op: _product(op, addend=2)),
    **dict.fromkeys(("GridSample", "MaxUnpool", "torch.max_unpool"), lambda op: op.leading(0, 1)),
    **dict.fromkeys(("RoiAlign", "MaxRoiPool"), lambda op: op.leading(1, 2)),
    **dict.fromkeys(("LpNormalization", "Split", "TopK"), lambda op: op.along([op.axis])),
    **dict.fromkeys(("DynamicQuantizeLinear", f"{DOMAIN}DynamicQuantizeMatMul"), _mixes_all),
    **dict.fromkeys(("ArgMax", "ArgMin"), lambda op: op.dropping([op.axis])),
    "Align": lambda op: Subscripts({0: range(op.rank())}, [range(op.rank())]),
    "Attention": lambda op: Subscripts(dict.fromkeys(range(3 + (op.rank(3) == 4)), (0,)), [[0]]),
    "BatchNormalization": lambda op: (
        op.leading() if op.node.is_fixed_batch_norm else _mixes_all(op)
    ),
    "Compress": _mixes_all,
    "CumSum": lambda op: op.along(op.argument(1, "axis")),
    "DFT": lambda op: op.along([-1, *op.argument(2, "axis", -2 if op.node.opset >= 20 else 1)]),
    "Einsum": _einsum,
    "Expand": _expand,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "OneHot": lambda op: _inserting(op, [op.axis]),
    "Pad": _pad,
    "QLinearMatMul": lambda op: _product(op, right=3),
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "SplitToSequence": lambda op: op.dropping([op.axis], keeps=op.name(1)),
    "Squeeze": _squeeze,
    "Tile": lambda op: op.along(np.flatnonzero(op.argument(1, "repeats") != 1)),
    "Transpose": _transpose,
    "Trilu": lambda op: op.along([-2, -1]),
    "Unsqueeze": lambda op: _inserting(op, op.argument(1, "axes")),
    f"{DOMAIN}FusedConv": lambda op: op.leading(0, 3),
    f"{DOMAIN}QGemm": lambda op: _product(op, right=3, addend=6),
}
