"""All of a model but its parameters' values, and how it is made from a parsed graph."""

import warnings
from dataclasses import dataclass, fields, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
from mlx.utils import tree_map

from mlxpool import stored

from .graph.converter import fields_only
from .graph.nodes import Graph, Input, Node, Subgraph, walk
from .graph.values import Value
from .passes import clustering, folding, rewrites
from .passes.parameters import Parameter, mark_buffers, name_parameters
from .passes.placement import HostWork, fixed_tensors, place
from .passes.precision import precise_tensors
from .passes.recognition import recognise_pools
from .running.execution import find_last_reads
from .running.tracing import constants_of
from .sizes import free

_REMEMBERED_SHAPES = 64


@dataclass(frozen=True)
class Steps:
    """One way to run a graph. `preparation` reads only parameters and constants."""

    constants: dict[str, np.ndarray]
    preparation: list[Node]
    nodes: list[Node]
    last_reads: dict[Node, list[str]]
    precise: frozenset[str]


@dataclass(frozen=True)
class Blueprint:
    """A model's graph. A pickle holds the fields as plain records, and nothing derived from them.

    Attributes:
        named_inputs: Constants that the file lists as inputs, and that a call may replace.
        nodes: The file's, but for what was folded into constants and parameters.
        parameters: By tensor name. One that a node produces is a tied weight in another form. It
            has a value of its own only after loading weights that were saved untied.
        exported_inputs: With free sizes, the inputs as the file declares them.
        uniform: With free sizes, stand-ins for parameters that are the same for every sample.
    """

    inputs: list[Input]
    named_inputs: list[Input]
    outputs: list[str]
    nodes: list[Node]
    constants: dict[str, np.ndarray]
    parameters: dict[str, Parameter]
    exported_inputs: list[Input] | None
    uniform: dict[str, np.ndarray]

    def graph(self) -> Graph:
        """A new graph of the nodes, in which parameters have their shapes but not their values."""
        made = {name for node in walk(self.nodes) for name in node.outputs}
        blanks = {name: x.blank() for name, x in self.parameters.items() if name not in made}
        constants, inputs = {**self.constants, **blanks}, list(self.inputs)
        inner = (name for x in walk(self.nodes) for y in x.subgraphs.values() for name in y.inputs)
        names = {*made, *constants, *inner, *(x.name for x in inputs)}
        return Graph(inputs, self.outputs, list(self.nodes), constants, self.named_inputs, names)

    @cached_property
    def placement(self) -> HostWork:
        return place(self.graph())

    @cached_property
    def plain(self) -> Steps:
        """For plain MLX operations."""
        graph = self._rewritten
        return self._steps(graph, precise_tensors(graph))

    @cached_property
    def fused(self) -> Steps:
        """For a back end with kernels, where a node may be a cluster of the file's."""
        graph = replace(self._rewritten)
        rewrites.activate_after_concat(graph)
        rewrites.share_concats(graph, joined={})
        rewrites.split_off_biases(graph)
        rewrites.batch_norms_as_affines(graph)
        precise = precise_tensors(graph)
        clustering.gather(graph, self.parameters, precise)
        return self._steps(graph, precise)

    def for_call(self, arguments: dict[str, Value]) -> tuple["Blueprint", free.Mapped | None]:
        """The blueprint for these sizes, and how to run it on each sample if it has to be so."""
        if self.exported_inputs is None:
            return self, None
        key = tuple(
            (name, x.shape, x.tobytes() if isinstance(x, np.ndarray) else None)
            for name, x in arguments.items()
        )
        if (known := self._findings.get(key)) is None:
            if len(self._findings) >= _REMEMBERED_SHAPES:
                self._findings.clear()
            known = self._findings[key] = self._compare(arguments)
        blueprint, found = known
        if found.warning:
            warnings.warn(found.warning, stacklevel=4)
        return blueprint or self, found.mapped

    def _compare(self, arguments: dict[str, Value]) -> tuple["Blueprint | None", free.Finding]:
        graph = replace(self.graph(), inputs=self.exported_inputs or [])
        fixed = {**constants_of(graph, self.parameters), **self.uniform}
        if not (found := free.compare(graph, fixed, arguments)).is_rewritten:
            return None, found
        return replace(self, nodes=graph.nodes, constants=self._constants_of(graph)), found

    @cached_property
    def _findings(self) -> dict[tuple, tuple["Blueprint | None", free.Finding]]:
        return {}

    @cached_property
    def _rewritten(self) -> Graph:
        """These only rearrange work: the parameters keep their names and shapes."""
        graph = self.graph()
        folding.fold_shapes(graph, self.parameters)
        rewrites.phase_of_empty_bins(graph)
        rewrites.pool_before_relu(graph)
        rewrites.pool_before_pointwise_conv(graph)
        graph.drop_unused()
        return graph

    def _steps(self, graph: Graph, precise: frozenset[str]) -> Steps:
        fixed = fixed_tensors(graph)
        preparation = [node for node in graph.nodes if fixed.intersection(node.outputs)]
        nodes = [node for node in graph.nodes if not fixed.intersection(node.outputs)]
        last_reads = find_last_reads(nodes, graph.outputs)
        return Steps(self._constants_of(graph), preparation, nodes, last_reads, precise)

    def _constants_of(self, graph: Graph) -> dict[str, np.ndarray]:
        return {name: x for name, x in graph.constants.items() if name not in self.parameters}

    def __reduce__(self) -> Any:
        return _to_records(self).__reduce__()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Blueprint":
        # Nothing here changes after loading, so copies of a model share it.
        return self


_RECORDED = {kind.__name__: kind for kind in (Blueprint, Input, Node, Parameter, Subgraph)}


def _to_records(value: Any) -> Any:
    if type(value) not in _RECORDED.values():
        return value
    members = tree_map(_to_records, fields_only(value))
    return SimpleNamespace(record_of=type(value).__name__, **members)


def from_records(value: Any) -> Any:
    """The objects that a pickle holds as records."""
    if (kind := _RECORDED.get(getattr(value, "record_of", ""))) is None:
        return value
    return kind(*tree_map(from_records, [getattr(value, each.name) for each in fields(kind)]))


def build_blueprint(graph: Graph, free_sizes: bool) -> tuple[Blueprint, dict[str, np.ndarray]]:
    """The blueprint of a supported graph, which is consumed, and its parameters' first values."""
    graph.drop_unused()
    uses_in_file = graph.use_counts()
    parameters = _settle_parameters(graph)
    uses = graph.use_counts()
    inputs = [replace(x, optional=x.optional or x.name not in uses) for x in graph.inputs]
    values = {name: x for name, x in graph.constants.items() if name in parameters}
    blueprint = Blueprint(
        inputs=list(map(free.with_free_axes, inputs)) if free_sizes else inputs,
        named_inputs=[x for x in graph.overridable if uses[x.name] == uses_in_file[x.name]],
        outputs=graph.outputs,
        nodes=graph.nodes,
        constants={name: x for name, x in graph.constants.items() if name not in values},
        parameters=parameters,
        exported_inputs=graph.inputs if free_sizes else None,
        uniform=free.uniform_among(values) if free_sizes else {},
    )
    return blueprint, values


def _settle_parameters(graph: Graph) -> dict[str, Parameter]:
    folded = folding.fold(graph)
    recognise_pools(graph)
    # Saved weights may hold each folded form of a tied weight, so those are named first.
    untied = name_parameters(graph, {})
    folding.retie(graph, folded)
    originals = folding.separate_blanks(graph)
    graph.drop_unused()
    parameters = mark_buffers(graph, name_parameters(graph, untied))
    return stored.with_untied_forms(parameters, untied, originals)
