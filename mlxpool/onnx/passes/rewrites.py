"""Rewrites that make a graph cheaper or safer to run, and leave its outputs as they are.

A tensor that keeps its name keeps its value, so that it can be compared with another runtime's.
"""

from dataclasses import replace

from mlxpool.core.windows.rows import MOST_PARTS

from ..graph.nodes import Node
from .patterns import Match, Op, Replacements, rewrite

# These pick or rearrange the cells of their first input.
_PICKS = ("Gather", "Slice", "Split")
_MOVES = (*_PICKS, "Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_BIASED = Op("Conv", "x", "weight", "bias", name="conv", private=True)


def _unbiased(conv: Node, output: str) -> Node:
    return replace(conv, inputs=conv.inputs[:2], outputs=(output,))


def _divides_spectra(m: Match) -> bool:
    def source(name: str) -> str:
        while (node := m.producers.get(name)) and node.kind in _MOVES:
            name = node.inputs[0]
        return node.kind if node else ""

    return all(source(name) in ("DFT", "STFT") for name in m.ratio.inputs)


@rewrite(Op("Atan", Op("Div", ..., name="ratio", private=True)), _divides_spectra)
def phase_of_empty_bins(m: Match) -> Replacements:
    """Exporters write a spectrum's phase as Atan(imaginary / real), which is NaN in an empty bin.

    Such files work only as long as the transform leaves rounding noise in every bin. MLX's gives
    exact zeros where onnxruntime's does not.
    """
    return {m.ratio: [m.ratio.becomes("Slope", m.ratio.inputs)]}


def _commutes_with_relu(m: Match) -> bool:
    """Relu changes which cell wins a tie, and would lift a window wholly in padding to 0."""
    given = m.last.attributes
    pairs = zip(given.get("pads", ()), 2 * given["kernel_shape"], strict=False)
    hold_input = max(given.get("dilations", [1])) == 1 and all(pad < size for pad, size in pairs)
    return len(m.last.outputs) == 1 and hold_input


@rewrite(Op("MaxPool", Op("Relu", (_BIASED, "x"), name="relu", private=True)), _commutes_with_relu)
def pool_before_relu(m: Match) -> Replacements:
    """Move a Relu that feeds only a MaxPool behind it, where there are fewer cells.

    The bias of a Conv that feeds only that Relu moves too. Left behind, it would cost a pass of
    its own over the large tensor, where `mx.compile` would have fused it with the Relu.
    """
    pooled, raw, biased = m.fresh(m.relu, "max", "raw", "sum")
    pool = replace(m.last, inputs=m.relu.inputs, outputs=(pooled,))
    relu = replace(m.relu, inputs=(pooled,), outputs=m.last.outputs)
    if not hasattr(m, "conv"):
        return {m.last: [pool, relu]}
    bias = m.conv.becomes("Bias", [pooled, m.bias], [biased])
    moved = [replace(pool, inputs=(raw,)), bias, replace(relu, inputs=(biased,))]
    return {m.conv: [_unbiased(m.conv, raw)], m.last: moved}


def _shrinks_a_pointwise_conv(m: Match) -> bool:
    kernel = m.graph.constants[m.weight].shape[2:] if m.weight in m.graph.constants else ()
    is_pointwise = kernel and max(*kernel, *m.conv.attributes.get("strides", [1])) == 1
    shrinks = max(m.last.attributes.get("strides", [1])) > 1
    return bool(is_pointwise) and shrinks and not (_is_padded(m.conv) or _is_padded(m.last))


def _is_padded(node: Node) -> bool:
    return any(node.attributes.get("pads", ())) or "SAME" in node.attribute("auto_pad")


@rewrite(
    Op("AveragePool", Op("Conv", "x", "weight", ..., name="conv", private=True)),
    _shrinks_a_pointwise_conv,
)
def pool_before_pointwise_conv(m: Match) -> Replacements:
    """Average first, where a 1x1 Conv feeds only an AveragePool: the Conv then has fewer cells."""
    pool = replace(m.last, inputs=(m.x,), outputs=tuple(m.fresh(m.conv, "pooled")))
    conv = replace(m.conv, inputs=(*pool.outputs, *m.conv.inputs[1:]), outputs=m.last.outputs)
    return {m.last: [pool, conv]}


@rewrite(Op("Concat", ..., axis=1))
def activate_after_concat(m: Match) -> Replacements:
    """Where each part of a Concat is a Conv and a Relu, apply one bias and one Relu after it."""
    convs = [m.follow(Op("Relu", _BIASED, private=True), part).conv for part in m.last.inputs]
    join, (bias, joined, biased) = m.last, m.fresh(m.last, "b", "raw", "sum")
    parts = {conv: [_unbiased(conv, *m.fresh(conv, "unbiased"))] for conv in convs}
    activated = [
        join.becomes("Concat", [conv.inputs[2] for conv in convs], [bias], axis=0),
        replace(join, inputs=tuple(x.outputs[0] for [x] in parts.values()), outputs=(joined,)),
        join.becomes("Bias", [joined, bias], [biased]),
        join.becomes("Relu", [biased]),
    ]
    return {**parts, join: activated}


@rewrite(Op("Concat", ..., axis=1), lambda m: len(m.last.inputs) > MOST_PARTS)
def share_concats(m: Match) -> Replacements:
    """Join many parts a few at a time. In a dense block, the next Concat starts the same way."""
    parts, nodes = m.last.inputs, []
    while len(parts) > MOST_PARTS:
        if (first := parts[:MOST_PARTS]) not in m.joined:
            m.joined[first] = tuple(m.fresh(m.last, "start"))
            nodes.append(replace(m.last, inputs=first, outputs=m.joined[first]))
        parts = m.joined[first] + parts[MOST_PARTS:]
    return {m.last: [*nodes, replace(m.last, inputs=parts)]}


@rewrite(Op(("Conv", "ConvTranspose"), "x", "weight", "bias"))
def split_off_biases(m: Match) -> Replacements:
    [raw] = m.fresh(m.last, "unbiased")
    return {m.last: [_unbiased(m.last, raw), m.last.becomes("Bias", [raw, m.bias])]}


@rewrite(Op("BatchNormalization", "x", ...), lambda m: m.last.is_fixed_batch_norm)
def batch_norms_as_affines(m: Match) -> Replacements:
    norm, vectors = m.last, list(m.fresh(m.last, "gain", "offset"))
    epsilon = norm.attribute("epsilon")
    terms = norm.becomes("GainAndOffset", norm.inputs[1:], vectors, epsilon=epsilon)
    return {norm: [terms, norm.becomes("Affine", [m.x, *vectors])]}
