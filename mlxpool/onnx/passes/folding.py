"""Computing at load what follows from constants alone, while tied weights stay one tensor."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..graph.dtypes import is_floating
from ..graph.nodes import Graph, Node, Subgraph, needed_for
from ..running.execution import run_node
from ..running.tracing import constants_of, placeholders, trace, unobserved
from .budget import Budget
from .patterns import Match, Op, Replacements, rewrite

_CONVOLUTIONS_AND_PRODUCTS = ("Conv", "ConvTranspose", "Gemm")


def fold(graph: Graph) -> list[Node]:
    """Turn what nodes compute from constants into constants. Returns those nodes, in order.

    What the budget does not allow stays a node, and is computed in each call.
    """
    folded: list[Node] = []
    budget = Budget(graph)
    graph.nodes = _fold_constants(graph.nodes, graph.constants, folded, budget)
    while _fold_batch_norm(graph, folded=folded, budget=budget):
        pass  # The Conv may now feed another.
    graph.substitute({})
    return folded


def fold_shapes(graph: Graph, parameters: Collection[str]) -> None:
    """Where the file fixes the shape of every input, work out once what follows from shapes."""
    shapes: dict[str, Any] = {x.name: x.shape for x in graph.inputs}
    fixed = all(x is not None and all(isinstance(n, int) for n in x) for x in shapes.values())
    if not fixed or not any(node.kind == "Shape" for node in graph.nodes):
        return
    values = constants_of(graph, {*parameters, *(x.name for x in graph.overridable)})
    inputs = placeholders((x for x in graph.inputs if not x.optional), shapes)
    # Whether an optional input is given, and what a user's op returns, may change between calls.
    steady = (x for x in graph.nodes if x.kind and not x.kind.startswith("Optional"))
    run = unobserved(trace, steady, {**values, **inputs})
    remaining = []
    for node in graph.nodes:
        outputs = {name: run.values.get(name) for name in node.outputs}
        if all(isinstance(y, np.ndarray) for y in outputs.values()):
            graph.constants.update(outputs)  # type: ignore[arg-type]
        else:
            remaining.append(node)
    graph.nodes = remaining


def retie(graph: Graph, folded: Sequence[Node]) -> None:
    """Put back the folded nodes that would leave two copies of one weight to train apart."""
    tied = _weights_in_several_forms(graph, folded)
    restored = []
    for node in needed_for(graph.use_counts(), folded):
        if tied.intersection(_float_operands(node, graph)):
            restored.append(node)
            tied.update(node.outputs)
    for name in (name for node in restored for name in node.outputs):
        del graph.constants[name]
    graph.nodes = restored + graph.nodes


def separate_blanks(graph: Graph) -> dict[str, str]:
    """Give each layer its own copy of a blank vector. Returns each copy's original.

    Exporters store equal tensors once, so the zeros and ones of untrained layers look tied.
    """
    uses = defaultdict(list)
    for node in graph.nodes:
        if node.op_type in _CONVOLUTIONS_AND_PRODUCTS or node.op_type.endswith("Normalization"):
            # A layer that runs twice is known by its weight.
            layer = node.inputs[1:2] if node.op_type in _CONVOLUTIONS_AND_PRODUCTS else node
            for index, name in enumerate(node.inputs):
                if name in graph.constants and _is_blank(graph.constants[name]):
                    uses[name].append((index, layer, node))
    inputs: dict[Node, list[str]] = {}
    originals = {}
    for name, readers in uses.items():
        # The last position is a statistic if any is, and a statistic has always held the name.
        readers.sort(key=lambda reader: -reader[0])
        copies = {readers[0][:2]: name}
        for index, layer, node in readers:
            if (index, layer) not in copies:
                copy = copies[index, layer] = graph.fresh_name(f"{name}_{len(copies)}")
                graph.constants[copy], originals[copy] = graph.constants[name], name
            inputs.setdefault(node, list(node.inputs))[index] = copies[index, layer]
    graph.substitute({node: [replace(node, inputs=tuple(new))] for node, new in inputs.items()})
    return originals


def _fold_constants(
    nodes: Sequence[Node], constants: dict[str, np.ndarray], folded: list[Node], budget: Budget
) -> list[Node]:
    """The nodes that remain."""
    remaining = []
    for node in nodes:
        is_constant = node.converter.folds and all(name in constants for name in node.reads)
        if is_constant and budget.allows(node, constants):
            outputs = run_node(node, constants)
            constants.update({name: np.asarray(value) for name, value in outputs.items()})
            folded.append(node)
            continue
        subgraphs = {
            name: _fold_branch(x, constants, folded, budget) for name, x in node.subgraphs.items()
        }
        remaining.append(replace(node, attributes={**node.attributes, **subgraphs}))
    return remaining


def _fold_branch(
    branch: Subgraph, constants: dict[str, np.ndarray], folded: list[Node], budget: Budget
) -> Subgraph:
    remaining: list[Node] = []
    for node in branch.nodes:
        try:
            remaining += _fold_constants([node], constants, folded, budget)
        except ValueError:  # A branch that is never taken need not make sense.
            remaining.append(node)
    return replace(branch, nodes=tuple(remaining))


def _has_constant_weights(m: Match) -> bool:
    weights = *m.conv.inputs[1:], *m.last.inputs[1:]
    return m.last.is_fixed_batch_norm and all(name in m.graph.constants for name in weights)


_CONV = Op("Conv", "x", "weight", ..., name="conv", private=True, replaced_too=True)


@rewrite(Op("BatchNormalization", _CONV, ..., replaced_too=True), _has_constant_weights)
def _fold_batch_norm(m: Match) -> Replacements:
    """Merge it into the weights of the Conv that feeds only it."""
    norm, operands = m.last, [m.weight, *m.last.inputs[1:], *m.conv.inputs[2:]]
    names = [m.graph.fresh_name(f"{name}_folded") for name in (m.weight, norm.inputs[2])]
    epsilon = norm.attribute("epsilon")
    merge = norm.becomes("FoldedBatchNormalization", operands, names, epsilon=epsilon)
    if _fold_constants([merge], m.graph.constants, m.folded, m.budget):
        return {}
    return {norm: [replace(m.conv, inputs=(m.x, *names), outputs=norm.outputs)]}


def _weights_in_several_forms(graph: Graph, folded: Sequence[Node]) -> set[str]:
    """The file's weights that reach the remaining nodes through more than one constant."""
    makers = {name: node for node in folded if node.inputs for name in node.outputs}
    # Two of the forms that each tensor ends in are enough. A node's outputs count as one.
    forms: dict[str, list[Node | str]] = defaultdict(list)
    forms.update({name: [makers.get(name, name)] for name in graph.use_counts()})
    for node in reversed(folded):
        ends = [end for name in node.outputs for end in forms[name] if _is_float(name, graph)]
        for name in _float_operands(node, graph):
            forms[name] = list(dict.fromkeys(forms[name] + ends))[:2]
    return {
        name
        for name, ends in forms.items()
        if len(ends) > 1
        and (name not in makers or makers[name].op_type.endswith("DequantizeLinear"))
        and graph.constants[name].ndim > 0
        and not _is_blank(graph.constants[name])
    }


def _float_operands(node: Node, graph: Graph) -> list[str]:
    """What a gradient could flow back to."""
    if node.op_type.endswith("DequantizeLinear") or not _is_float(node.outputs[0], graph):
        return []
    operands = node.inputs[:1] if node.op_type == "CastLike" else node.operands
    return [name for name in operands if _is_float(name, graph)]


def _is_float(name: str, graph: Graph) -> bool:
    return name in graph.constants and is_floating(graph.constants[name].dtype)


def _is_blank(value: np.ndarray) -> bool:
    """A float vector that holds one number throughout, as an untrained bias or gain does."""
    if not is_floating(value.dtype) or not value.size or value.size not in value.shape:
        return False
    first = value.flat[0]
    return bool((value == first).all()) and (value.size > 1 or first in (0, 1))
