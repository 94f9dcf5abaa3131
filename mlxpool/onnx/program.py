"""From a parsed graph to the program that a model runs."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from . import folding, grouping, rewrites
from .execution import find_last_reads
from .free_sizes import FreeSizes, with_free_axes
from .graph import Graph, Input, Node
from .parameters import Parameter, mark_buffers, name_parameters
from .placement import Placement, fixed_tensors, place
from .recognition import recognise_pools
from .weights import MatrixUse, matrix_uses


@dataclass(frozen=True)
class Steps:
    """One way to run a graph. `preparation` reads only parameters and constants."""

    preparation: list[Node]
    nodes: list[Node]
    last_reads: dict[Node, list[str]]

    @classmethod
    def of(cls, graph: Graph) -> "Steps":
        fixed = fixed_tensors(graph)
        preparation = [node for node in graph.nodes if fixed.intersection(node.outputs)]
        nodes = [node for node in graph.nodes if not fixed.intersection(node.outputs)]
        return cls(preparation, nodes, find_last_reads(nodes, graph.outputs))


@dataclass(frozen=True)
class Program:
    """All of a model but its parameters' values.

    Attributes:
        named_inputs: Constants that the file lists as inputs, and that a call may replace.
        plain: For plain MLX operations.
        fused: For a back end with kernels, where a node may be a block of the file's.
        parameters: By tensor name. One that a node produces is a tied weight in another form. It
            has a value of its own only after loading weights that were saved untied.
    """

    inputs: list[Input]
    named_inputs: list[Input]
    outputs: list[str]
    constants: dict[str, np.ndarray]
    plain: Steps
    fused: Steps
    parameters: dict[str, Parameter]
    matrices: dict[str, MatrixUse]
    placement: Placement
    free_sizes: FreeSizes | None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Program":
        # Nothing here changes after loading, so copies of a model share it.
        return self


def build_program(graph: Graph, free_sizes: bool) -> tuple[Program, dict[str, np.ndarray]]:
    """The program of a supported graph, which is consumed, and its parameters' first values."""
    graph.drop_unused()
    uses_in_file = graph.use_counts()
    parameters = _settle_parameters(graph)
    uses = graph.use_counts()
    named_inputs = [x for x in graph.overridable if uses[x.name] == uses_in_file[x.name]]
    inputs = [replace(x, optional=x.optional or x.name not in uses) for x in graph.inputs]
    values = {name: x for name, x in graph.constants.items() if name in parameters}

    if free_sizes:
        inputs = list(map(with_free_axes, inputs))
    else:
        folding.fold_shapes(graph, parameters)
    sizes = FreeSizes.of(graph) if free_sizes else None

    # From here on, rewrites only rearrange work: the parameters keep their names and shapes.
    rewrites.pool_before_relu(graph)
    rewrites.pool_before_pointwise_conv(graph)
    graph.drop_unused()

    program = Program(
        inputs=inputs,
        named_inputs=named_inputs,
        outputs=graph.outputs,
        constants={name: x for name, x in graph.constants.items() if name not in values},
        plain=Steps.of(graph),
        fused=Steps.of(_fused(graph, parameters)),
        parameters=parameters,
        matrices=matrix_uses(graph, (name for name, x in values.items() if x.ndim == 2)),
        placement=place(graph),
        free_sizes=sizes,
    )
    return program, values


def _settle_parameters(graph: Graph) -> dict[str, Parameter]:
    folded = folding.fold(graph)
    recognise_pools(graph)
    # Saved weights may hold each folded form of a tied weight, so those are named first.
    untied = name_parameters(graph, {})
    folding.retie(graph, folded)
    originals = folding.separate_blanks(graph)
    graph.drop_unused()
    parameters = mark_buffers(graph, name_parameters(graph, untied))
    for name in parameters.keys() - untied.keys():
        original = untied.get(originals.get(name, ""))
        copy_of = original.path if original else None
        parameters[name] = replace(parameters[name], copy_of=copy_of, only_if_tied=not original)
    return parameters


def _fused(graph: Graph, parameters: Collection[str]) -> Graph:
    graph = replace(graph)
    rewrites.activate_after_concat(graph)
    rewrites.share_concats(graph)
    rewrites.spell_out_affines(graph)
    grouping.group(graph, parameters)
    return graph
