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
from ..ops.layers.onnxruntime_fused import DOMAIN
from ..ops.spatial.pooling import POOLING_OPS
from ..ops.spatial.pytorch_pools import PYTORCH_POOLS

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
class _Call:
    node: Node
    values: Mapping[str, Any]

    def rank(self, slot: int = 0) -> int:
        return len(shape_of(self.values.get(self.name(slot))))

    def name(self, slot: int) -> str:
        return self.node.inputs[slot] if slot < len(self.node.inputs) else ""

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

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
        labels = self.but(axes)
        return Subscripts({0: labels}, [labels if keeps else [x for x in labels if x is not None]])

    def right_aligned(self, labels: Labels, slots: Iterable[int]) -> dict[int, Labels]:
        return {slot: labels[max(len(labels) - self.rank(slot), 0) :] for slot in slots}

    def leading(self, *slots: int) -> Subscripts:
        """A layer: only the first axis is left alone."""
        return Subscripts(dict.fromkeys(slots or [0], (0,)), [[0]], broadcasts=False)


def subscripts_of(node: Node, values: Mapping[str, Value]) -> Subscripts | None:
    """For a node that has run, with these tensors before and after it."""
    rule = _RULES.get(node.kind) or (_elementwise if node.converter.layout == "broadcast" else None)
    return rule and rule(_Call(node, values))


def shape_of(value: Value | TensorSequence | None) -> tuple[int, ...]:
    """A sequence has the shape of its first item."""
    if isinstance(value, TensorSequence):
        value = next(iter(value.items), None)
    return () if value is None else tuple(value.shape)


def _elementwise(call: _Call, axes: Sequence[int] = ()) -> Subscripts:
    slots = range(len(call.node.inputs))
    labels = call.but(axes, max(map(call.rank, slots)))
    return Subscripts(call.right_aligned(labels, slots), [labels], broadcasts=not axes)


def _concat(call: _Call) -> Subscripts:
    return _elementwise(call, [call.attribute("axis")])


def _softmax(call: _Call) -> Subscripts:
    if call.attribute("opset", call.node.opset) >= 13:
        return call.along([call.attribute("axis", -1)])
    return call.along(range(call.attribute("axis", 1) % call.rank(), call.rank()))


def _row_norm(call: _Call) -> Subscripts:
    labels = call.but(range(call.attribute("axis", -1) % call.rank(), call.rank()))
    return Subscripts(call.right_aligned(labels, range(3)), [labels])


def _reduction(call: _Call) -> Subscripts:
    axes = integers(call.argument(1, "axes"))
    everything = not axes and not call.attribute("noop_with_empty_axes")
    return call.dropping(range(call.rank()) if everything else axes, call.attribute("keepdims", 1))


def _slice(call: _Call) -> Subscripts:
    """What is cut from an axis shows in its length, and a reversal does not."""
    starts = call.argument(1, "starts")
    axes, steps = call.argument(3, "axes", range(len(starts))), call.argument(4, "steps")
    return call.along(axis for axis, step in zip(axes, steps, strict=False) if step != 1)


def _pad(call: _Call) -> Subscripts:
    axes, pads = call.argument(3, "axes", range(call.rank())), call.argument(1, "pads")
    return call.along(axes[pads.reshape(2, -1).any(0)])


def _resize(call: _Call) -> Subscripts:
    axes = np.array(call.attribute("axes", range(call.rank())))
    scales = call.argument(
        2 if call.node.kind == "Resize" and call.node.opset >= 11 else 1, "scales"
    )
    if scales.size:
        return call.along(axes[scales != 1])
    is_free = call.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    return call.along([] if is_free else axes)


def _quantization(call: _Call) -> Subscripts:
    if call.attribute("block_size"):
        return call.along(range(call.rank()))
    has_one_scale = max(shape_of(call.values[call.name(1)]), default=1) == 1
    return call.along([] if has_one_scale else [call.attribute("axis", 1)])


def _squeeze(call: _Call) -> Subscripts:
    ones = [axis for axis, size in enumerate(shape_of(call.values[call.name(0)])) if size == 1]
    return call.dropping(call.argument(1, "axes", ones))


def _inserting(call: _Call, axes: Sequence[int]) -> Subscripts:
    labels = call.but(axes, call.rank() + len(axes))
    return Subscripts({0: [x for x in labels if x is not None]}, [labels])


def _transpose(call: _Call) -> Subscripts:
    labels = call.but([])
    order = call.attribute("perm", range(call.rank())[::-1])
    return Subscripts({0: labels}, [[labels[axis] for axis in order]])


def _expand(call: _Call) -> Subscripts:
    labels = call.but([], max(call.rank(), call.argument(1, "shape").size))
    return Subscripts(call.right_aligned(labels, [0]), [labels])


def _gather(call: _Call) -> Subscripts:
    axis, own = call.attribute("axis", 0) % call.rank(), range(call.rank(1))
    x = call.but([axis])
    return Subscripts({0: x, 1: own}, [[*x[:axis], *own, *x[axis + 1 :]]])


def _by_elements(call: _Call) -> Subscripts:
    labels = call.but([call.attribute("axis", 0)])
    return Subscripts(dict.fromkeys(range(3), labels), [labels], broadcasts=False)


def _gather_nd(call: _Call) -> Subscripts:
    shared = call.attribute("batch_dims", 0)
    depth = shared + shape_of(call.values[call.name(1)])[-1]
    x = call.but(range(shared, depth))
    rows = [*x[:shared], *range(shared, call.rank(1) - 1)]
    return Subscripts({0: x, 1: rows}, [[*rows, *x[depth:]]], broadcasts=False)


def _scatter_nd(call: _Call) -> Subscripts:
    *rows, depth = shape_of(call.values[call.name(1)])
    x = call.but(range(depth))
    return Subscripts({0: x, 2: [*(None for _ in rows), *x[depth:]]}, [x], broadcasts=False)


def _product(call: _Call, right: int = 1, addend: int | None = None) -> Subscripts:
    stack = call.but([], max(call.rank(), call.rank(right), 2) - 2)
    inputs, kept = {}, []
    for slot, label, turned in ((0, "row", "transA"), (right, "column", "transB")):
        if (rank := call.rank(slot)) > 1:
            matrix = [label, None][:: -1 if bool(slot) != bool(call.attribute(turned)) else 1]
            inputs[slot] = [*stack[len(stack) - rank + 2 :], *matrix]
            kept.append(label)
    added = call.right_aligned([*stack, *kept], [] if addend is None else [addend])
    return Subscripts({**inputs, **added}, [[*stack, *kept]])


def _einsum(call: _Call) -> Subscripts:
    given, arrow, result = call.attribute("equation").replace(" ", "").partition("->")
    terms = given.split(",")
    if not arrow:
        result = "..." + "".join(
            sorted(x for x, n in Counter(given).items() if n == 1 and x != ",")
        )

    def labels(term: str, rank: int) -> Labels:
        before, _, after = term.partition("...")
        letters = [*before, *range(len(before) + len(after) - rank, 0), *after]
        return [x if letters.count(x) == 1 else None for x in letters]

    inputs = {slot: labels(term, call.rank(slot)) for slot, term in enumerate(terms)}
    return Subscripts(inputs, [labels(result, len(shape_of(call.values[call.node.outputs[0]])))])


def _attention(call: _Call) -> Subscripts:
    return Subscripts(dict.fromkeys(range(4 if call.rank(3) == 4 else 3), (0,)), [[0]])


def _recurrent(call: _Call) -> Subscripts:
    first, second = [0], [None, 0]
    x, y = (first, first) if call.attribute("layout") else (second, [None, *second])
    return Subscripts({0: x, 4: first, 5: x, 6: x}, [y, x], broadcasts=False)


def _split_to_sequence(call: _Call) -> Subscripts:
    keeps = call.name(1) or call.attribute("keepdims", 1)
    return call.dropping([call.attribute("axis", 0)], keeps)


def _dft(call: _Call) -> Subscripts:
    return call.along([-1, *call.argument(2, "axis", -2 if call.node.opset >= 20 else 1)])


def _mixes_all(call: _Call) -> Subscripts:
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
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
_QUANTIZERS = (x + name for x in ("", DOMAIN) for name in ("QuantizeLinear", "DequantizeLinear"))

_RULES: dict[str, Callable[[_Call], Subscripts]] = {
    **dict.fromkeys(_LAYERS, _Call.leading),
    **dict.fromkeys(_UNCHANGED, lambda call: call.along([])),
    **dict.fromkeys((f"Reduce{name}" for name in _REDUCTIONS), _reduction),
    **dict.fromkeys(_QUANTIZERS, _quantization),
    **dict.fromkeys(("Concat", f"{DOMAIN}QLinearConcat"), _concat),
    **dict.fromkeys(("Softmax", "LogSoftmax", f"{DOMAIN}QLinearSoftmax"), _softmax),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _row_norm),
    **dict.fromkeys(("GatherElements", "Scatter", "ScatterElements"), _by_elements),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrent),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("MatMul", "MatMulInteger", f"{DOMAIN}FusedMatMul"), _product),
    **dict.fromkeys(("Gemm", f"{DOMAIN}FusedGemm"), lambda call: _product(call, addend=2)),
    **dict.fromkeys(("GridSample", "MaxUnpool", "torch.max_unpool"), lambda c: c.leading(0, 1)),
    **dict.fromkeys(("RoiAlign", "MaxRoiPool"), lambda call: call.leading(1, 2)),
    **dict.fromkeys(("LpNormalization", "TopK"), lambda c: c.along([c.attribute("axis", -1)])),
    **dict.fromkeys(("DynamicQuantizeLinear", f"{DOMAIN}DynamicQuantizeMatMul"), _mixes_all),
    **dict.fromkeys(
        ("ArgMax", "ArgMin"),
        lambda call: call.dropping([call.attribute("axis", 0)], call.attribute("keepdims", 1)),
    ),
    "Align": lambda call: Subscripts({0: range(call.rank())}, [range(call.rank())]),
    "Attention": _attention,
    "BatchNormalization": lambda c: c.leading() if c.node.is_fixed_batch_norm else _mixes_all(c),
    "Compress": _mixes_all,
    "CumSum": lambda call: call.along(call.argument(1, "axis")),
    "DFT": _dft,
    "Einsum": _einsum,
    "Expand": _expand,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "OneHot": lambda call: _inserting(call, [call.attribute("axis", -1)]),
    "Pad": _pad,
    "QLinearMatMul": lambda call: _product(call, right=3),
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Split": lambda call: call.along([call.attribute("axis", 0)]),
    "SplitToSequence": _split_to_sequence,
    "Squeeze": _squeeze,
    "Tile": lambda call: call.along(np.flatnonzero(call.argument(1, "repeats") != 1)),
    "Transpose": _transpose,
    "Trilu": lambda call: call.along([-2, -1]),
    "Unsqueeze": lambda call: _inserting(call, call.argument(1, "axes")),
    f"{DOMAIN}FusedConv": lambda call: call.leading(0, 3),
    f"{DOMAIN}QGemm": lambda call: _product(call, right=3, addend=6),
}
