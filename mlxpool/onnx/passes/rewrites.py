"""Rewrites that make a graph cheaper or safer to run, and leave its outputs as they are.

A tensor that keeps its name keeps its value, so that it can be compared with another runtime's.
"""

from dataclasses import replace

from mlxpool.core.windows.rows import MOST_PARTS

from ..graph.nodes import Graph, Node
from ..ops.layers.normalization import DEFAULT_EPSILON

# These pick or rearrange the cells of their first input.
_MOVES = (
    "Cast",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)


def phase_of_empty_bins(graph: Graph) -> None:
    """Exporters write a spectrum's phase as Atan(imaginary / real), which is NaN in an empty bin.

    Such files work only as long as the transform leaves rounding noise in every bin. MLX's gives
    exact zeros where onnxruntime's does not.
    """
    readers, spectra, replacements = graph.sole_readers(), set[str](), dict[Node, list[Node]]()
    for node in graph.nodes:
        if node.kind in ("DFT", "STFT") or (node.kind in _MOVES and node.inputs[0] in spectra):
            spectra.update(node.outputs)
        elif node.kind == "Div" and spectra.issuperset(node.inputs):
            reader = readers.get(node.outputs[0])
            if reader and reader.kind == "Atan":
                replacements[node] = [node.becomes("Slope", node.inputs)]
    graph.substitute(replacements)


def pool_before_relu(graph: Graph) -> None:
    """Move a Relu that feeds only a MaxPool behind it, where there are fewer cells.

    The bias of a Conv that feeds only that Relu moves too. Left behind, it would cost a pass of
    its own over the large tensor, where `mx.compile` would have fused it with the Relu.
    """
    producers, readers = graph.producers(), graph.sole_readers()
    replacements: dict[Node, list[Node]] = {}
    for relu in (node for node in graph.nodes if node.kind == "Relu"):
        pool = readers.get(relu.outputs[0])
        if pool is None or pool.kind != "MaxPool" or not _commutes_with_relu(pool):
            continue
        pooled, plain, biased = (
            graph.fresh_name(f"{relu.name}_{x}") for x in ("max", "raw", "sum")
        )
        nodes = [replace(pool, inputs=relu.inputs, outputs=(pooled,))]
        conv = producers.get(relu.inputs[0]) if relu.inputs[0] in readers else None
        if conv is not None and conv.kind == "Conv" and len(conv.inputs) == 3:
            replacements[conv] = [replace(conv, inputs=conv.inputs[:2], outputs=(plain,))]
            bias = conv.becomes("Bias", [pooled, conv.inputs[2]], [biased])
            nodes = [replace(nodes[0], inputs=(plain,)), bias]
        replacements[relu] = []
        replacements[pool] = [*nodes, replace(relu, inputs=nodes[-1].outputs, outputs=pool.outputs)]
    graph.substitute(replacements)


def _commutes_with_relu(pool: Node) -> bool:
    """Relu changes which cell wins a tie, and would lift a window wholly in padding to 0."""
    attributes = pool.attributes
    pads = attributes.get("pads", ())
    windows_hold_input = max(attributes.get("dilations", ()), default=1) == 1 and all(
        pad < kernel for pad, kernel in zip(pads, 2 * attributes["kernel_shape"], strict=False)
    )
    return len(pool.outputs) == 1 and windows_hold_input


def pool_before_pointwise_conv(graph: Graph) -> None:
    """Average first, where a 1x1 Conv feeds only an AveragePool: the Conv then has fewer cells."""
    readers, replacements = graph.sole_readers(), dict[Node, list[Node]]()
    for conv in (node for node in graph.nodes if node.kind == "Conv"):
        pool, weight = readers.get(conv.outputs[0]), graph.constants.get(conv.inputs[1])
        if pool is None or pool.kind != "AveragePool" or weight is None or weight.ndim < 3:
            continue
        is_pointwise = max(*weight.shape[2:], *conv.attributes.get("strides", [1])) == 1
        shrinks = max(pool.attributes.get("strides", [1])) > 1
        if is_pointwise and shrinks and not (_is_padded(conv) or _is_padded(pool)):
            pooled = graph.fresh_name(f"{conv.name}_pooled")
            first = replace(pool, inputs=conv.inputs[:1], outputs=(pooled,))
            second = replace(conv, inputs=(pooled, *conv.inputs[1:]), outputs=pool.outputs)
            replacements.update({conv: [], pool: [first, second]})
    graph.substitute(replacements)


def _is_padded(node: Node) -> bool:
    return any(node.attributes.get("pads", ())) or "SAME" in node.attributes.get("auto_pad", "")


def activate_after_concat(graph: Graph) -> None:
    """Where each part of a Concat is a Conv and a Relu, apply one bias and one Relu after it."""
    producers, uses = graph.producers(), graph.use_counts()

    def sole_source(name: str, kind: str) -> Node | None:
        node = producers.get(name)
        return node if node and node.kind == kind and uses[name] == 1 else None

    replacements: dict[Node, list[Node]] = {}
    for join in (x for x in graph.nodes if x.kind == "Concat" and x.attributes["axis"] == 1):
        relus = [sole_source(name, "Relu") for name in join.inputs]
        sources = (sole_source(relu.inputs[0], "Conv") for relu in relus if relu)
        convs = [conv for conv in sources if conv and len(conv.inputs) == 3]
        if len(convs) < len(relus):
            continue
        bias, joined, biased = (graph.fresh_name(f"{join.name}_{x}") for x in ("b", "raw", "sum"))
        parts = tuple(graph.fresh_name(f"{conv.name}_unbiased") for conv in convs)
        for conv, part in zip(convs, parts, strict=True):
            replacements[conv] = [replace(conv, inputs=conv.inputs[:2], outputs=(part,))]
        replacements[join] = [
            join.becomes("Concat", [conv.inputs[2] for conv in convs], [bias], axis=0),
            replace(join, inputs=parts, outputs=(joined,)),
            join.becomes("Bias", [joined, bias], [biased]),
            join.becomes("Relu", [biased]),
        ]
    graph.substitute(replacements)


def share_concats(graph: Graph) -> None:
    """Join many parts a few at a time. In a dense block, the next Concat starts the same way."""
    shared: dict[tuple[str, ...], str] = {}
    replacements: dict[Node, list[Node]] = {}
    for join in (x for x in graph.nodes if x.kind == "Concat" and x.attributes["axis"] == 1):
        parts, nodes = join.inputs, []
        while len(parts) > MOST_PARTS:
            first = parts[:MOST_PARTS]
            if first not in shared:
                shared[first] = graph.fresh_name(f"{join.name}_start")
                nodes.append(replace(join, inputs=first, outputs=(shared[first],)))
            parts = (shared[first], *parts[MOST_PARTS:])
        replacements[join] = [*nodes, replace(join, inputs=parts)]
    graph.substitute(replacements)


def spell_out_affines(graph: Graph) -> None:
    """Take the bias out of each Conv, and reduce each batch norm to a gain and an offset."""
    replacements: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.kind in ("Conv", "ConvTranspose") and len(node.inputs) == 3:
            plain = graph.fresh_name(f"{node.name}_unbiased")
            bare = replace(node, inputs=node.inputs[:2], outputs=(plain,))
            replacements[node] = [bare, node.becomes("Bias", [plain, node.inputs[2]])]
        elif node.kind and node.is_fixed_batch_norm:
            vectors = [graph.fresh_name(f"{node.name}_{end}") for end in ("gain", "offset")]
            epsilon = node.attributes.get("epsilon", DEFAULT_EPSILON)
            replacements[node] = [
                node.becomes("GainAndOffset", node.inputs[1:], vectors, epsilon=epsilon),
                node.becomes("Affine", [node.inputs[0], *vectors]),
            ]
    graph.substitute(replacements)
