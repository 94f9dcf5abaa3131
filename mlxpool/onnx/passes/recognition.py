"""Finding the pools that PyTorch's exporters spell out as several nodes.

Each recogniser starts from the last node of its pattern and works back. It returns the nodes to
put in the place of others; what nothing then reads is dropped.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product

import numpy as np

from ..graph.nodes import Graph, Node
from ..ops.windows import MAX_SPATIAL_AXES, pad_pairs, per_axis
from .placement import known_on_host

Replacements = Mapping[Node, Sequence[Node]]


class _NoMatch(Exception):
    """The nodes are not the pattern."""


def _require(condition: object) -> None:
    if not condition:
        raise _NoMatch


class _Tracer:
    """Follows tensors back to where they come from."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.producers, self.uses = graph, graph.producers(), graph.use_counts()
        self.on_host = known_on_host(graph)
        self.replaceable = {value.name for value in graph.overridable}

    def kind(self, name: str) -> str:
        return self.producers[name].kind if name in self.producers else ""

    def maker(self, name: str, kind: str, **attributes: object) -> Node:
        _require(self.kind(name) == kind)
        node = self.producers[name]
        _require(all(node.attributes.get(key, x) == x for key, x in attributes.items()))
        return node

    def constant(self, name: str) -> np.ndarray:
        _require(name in self.graph.constants and name not in self.replaceable)
        return self.graph.constants[name]

    def number(self, name: str) -> float:
        _require(self.constant(name).ndim == 0)
        return float(self.constant(name))

    def flattened(self, name: str) -> str:
        """The tensor of which this is the flat form."""
        source, shape = self.maker(name, "Reshape").inputs
        _require(self.constant(shape).tolist() == [-1])
        return source

    def list_of(self, node: Node, position: int, attribute: str) -> list[int]:
        """An argument that is an input in newer opsets and an attribute in older ones."""
        if len(node.inputs) > position:
            return self.constant(node.inputs[position]).tolist()
        return node.attributes.get(attribute, [])


def recognise_pools(graph: Graph) -> None:
    tracer, replacements = _Tracer(graph), dict[Node, Sequence[Node]]()
    for node in graph.nodes:
        if recognise := _RECOGNISERS.get(node.kind):
            try:
                replacements.update(recognise(tracer, node))
            except _NoMatch:
                continue
    graph.substitute(replacements)


def _window(pool: Node) -> dict:
    attributes, rank = pool.attributes, len(pool.attributes["kernel_shape"])
    _require(attributes.get("auto_pad", "NOTSET") == "NOTSET" and rank <= MAX_SPATIAL_AXES)
    return {
        "kernel_shape": tuple(attributes["kernel_shape"]),
        "strides": per_axis(attributes.get("strides"), rank),
        "pads": tuple(pad_pairs(attributes.get("pads"), rank)),
        "dilations": per_axis(attributes.get("dilations"), rank),
        "ceil_mode": attributes.get("ceil_mode", 0),
    }


def _lp_pool(tracer: _Tracer, root: Node) -> Replacements:
    """(sign(m) * relu(abs(m)) * cells) ** (1 / p), where m = average_pool(x ** p)."""
    total, cells = tracer.maker(root.inputs[0], "Mul").inputs
    sign, size = tracer.maker(total, "Mul").inputs
    mean = tracer.maker(sign, "Sign").inputs
    _require(tracer.maker(tracer.maker(size, "Relu").inputs[0], "Abs").inputs == mean)
    pool = tracer.maker(mean[0], "AveragePool")
    x, exponent = tracer.maker(pool.inputs[0], "Pow").inputs
    p, window = tracer.number(exponent), _window(pool)
    _require(not any(map(any, window.pop("pads"))) and max(window.pop("dilations")) == 1)
    _require(tracer.number(cells) == math.prod(window["kernel_shape"]) and 0 < p < math.inf)
    _require(tracer.number(root.inputs[1]) == tracer.constant(root.inputs[1]).dtype.type(1 / p))
    return {root: [pool.becomes("torch.lp_pool", [x], root.outputs, p=p, **window)]}


def _max_pool_with_indices(tracer: _Tracer, root: Node) -> Replacements:
    """ONNX's indices less that of each plane's first cell, which a pool of size 1 gives."""
    pool, corner = tracer.maker(root.inputs[0], "MaxPool"), tracer.maker(root.inputs[1], "Slice")
    probe = tracer.maker(corner.inputs[0], "MaxPool", storage_order=0)
    _require(pool.outputs[1:] == root.inputs[:1] and probe.outputs[1:] == corner.inputs[:1])
    _require(probe.inputs == pool.inputs and not pool.attributes.get("storage_order"))
    window, unit = _window(pool), _window(probe)
    rank = len(window["kernel_shape"])
    _require(max(unit["kernel_shape"]) == 1 and not any(map(any, unit["pads"])))
    bounds = [tracer.list_of(corner, *x) for x in enumerate(("starts", "ends", "axes"), start=1)]
    _require(bounds == [[0] * rank, [1] * rank, list(range(2, 2 + rank))])
    _require(len(corner.inputs) < 5 and tracer.uses[root.inputs[0]] == 1)
    # With more padding, a window could hold no cell, for which ONNX has its own index.
    pairs = zip(window["pads"], window["kernel_shape"], strict=True)
    _require(all(2 * max(pads) <= kernel for pads, kernel in pairs))
    outputs = [pool.outputs[0], *root.outputs]
    return {pool: [pool.becomes("torch.max_pool", pool.inputs, outputs, **window)], root: []}


def _max_unpool(tracer: _Tracer, root: Node) -> Replacements:
    """The values scattered into flat zeros, at their indices plus each plane's offset."""
    _require(len(root.inputs) == 2)
    scatter = tracer.maker(root.inputs[0], "ScatterND", reduction="none")
    blank, rows, values = scatter.inputs
    if blank in tracer.graph.constants:
        shape = tracer.constant(root.inputs[1])
        _require(not tracer.constant(blank).any() and shape.min(initial=1) > 0)
    else:
        fill = tracer.maker(tracer.flattened(blank), "ConstantOfShape")
        _require(fill.inputs == root.inputs[1:] and not np.any(fill.attributes.get("value", 0)))
    positions = tracer.maker(rows, "Unsqueeze").inputs[0]
    if tracer.kind(values) == "Expand":  # The exporter could not prove the two equally long.
        values, length = tracer.producers[values].inputs
        _require(tracer.maker(length, "Shape", start=0, end=None).inputs == (positions,))
    indices, offsets = tracer.maker(tracer.flattened(positions), "Add").inputs
    _require(offsets in tracer.on_host)
    operands = [tracer.flattened(values), indices, offsets, root.inputs[1]]
    return {root: [scatter.becomes("torch.max_unpool", operands, root.outputs)]}


def _mean_of_gathered_windows(tracer: _Tracer, root: Node) -> Replacements:
    """Uneven windows that all have one size."""
    _require(tracer.list_of(root, 1, "axes") == [-3, -1] and not root.attributes.get("keepdims", 1))
    return _adaptive_pool(tracer, root, root.inputs[0], "", [])


def _sum_of_gathered_windows(tracer: _Tracer, root: Node) -> Replacements:
    """Windows of several sizes: masked, added up one cell after another, and divided."""
    total, divisor = root.inputs
    terms = []
    while tracer.kind(total) == "Add":
        total, term = tracer.producers[total].inputs
        terms.append(_cell_of(tracer, term))
    terms.append(_cell_of(tracer, total))
    windows, rows, columns = terms[0]
    _require(terms[::-1] == list(product([windows], range(rows + 1), range(columns + 1))))
    masks = []
    while tracer.kind(windows) == "Where":
        mask, fill, windows = tracer.producers[windows].inputs
        _require(tracer.number(fill) == 0)
        masks.append(mask)
    _require(len(masks) <= 2)
    return _adaptive_pool(tracer, root, windows, divisor, masks, (rows + 1, columns + 1))


def _cell_of(tracer: _Tracer, term: str) -> tuple[str, int, int]:
    column = tracer.maker(term, "Gather")
    row = tracer.maker(column.inputs[0], "Gather")
    _require((row.attributes.get("axis"), column.attributes.get("axis")) == (3, 4))
    return row.inputs[0], int(tracer.number(row.inputs[1])), int(tracer.number(column.inputs[1]))


def _adaptive_pool(
    tracer: _Tracer,
    root: Node,
    windows: str,
    divisor: str,
    masks: Sequence[str],
    summed: tuple[int, int] | None = None,
) -> Replacements:
    gathered = tracer.maker(windows, "Transpose")
    gather = tracer.maker(gathered.inputs[0], "GatherND", batch_dims=0)
    image = tracer.maker(gather.inputs[0], "Transpose")
    _require(gathered.attributes.get("perm") == [4, 5, 0, 1, 2, 3])
    _require(image.attributes.get("perm") == [2, 3, 0, 1])
    cells = gather.inputs[1]
    _require(tracer.on_host.issuperset(filter(None, (cells, divisor, *masks))))
    if summed and cells in tracer.graph.constants:
        _require(tracer.graph.constants[cells].shape[1:4:2] == summed)
    operands = [image.inputs[0], cells, divisor, *masks]
    return {root: [gather.becomes("torch.adaptive_avg_pool", operands, root.outputs)]}


_RECOGNISERS: dict[str, Callable[[_Tracer, Node], Replacements]] = {
    "Pow": _lp_pool,
    "Sub": _max_pool_with_indices,
    "Reshape": _max_unpool,
    "ReduceMean": _mean_of_gathered_windows,
    "Div": _sum_of_gathered_windows,
}
