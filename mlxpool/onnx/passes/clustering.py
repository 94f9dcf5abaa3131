"""Gathering the nodes that a GPU can run as one kernel into clusters."""

from collections import Counter
from collections.abc import Collection, Sequence

from mlxpool.core.windows.rows import MOST_PARTS

from ..graph.nodes import Graph, Node
from ..ops.tensors.reduction import GLOBAL_POOLS
from ..running.clusters import FORMULA_OPS, Cluster
from .placement import fixed_tensors, known_on_host

# With at most three inputs each, they leave a kernel within the buffers that Metal binds.
_MOST_NODES = 10
_POOLS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")


def gather(graph: Graph, parameters: Collection[str], precise: Collection[str]) -> None:
    """Each cluster grows back from its last node, over nodes that nothing else reads."""
    gatherer, replacements = _Gatherer(graph, parameters, precise), dict[Node, Sequence[Node]]()
    for last in reversed(graph.nodes):
        if last not in replacements and gatherer.role(last):
            members = gatherer.grown_from(last)
            replacements.update(dict.fromkeys(members, ()))
            replacements[last] = [gatherer.node_for(members)]
    graph.substitute(replacements)


class _Gatherer:
    def __init__(self, graph: Graph, parameters: Collection[str], precise: Collection[str]) -> None:
        self.precise = precise
        self.graph, self.producers, self.uses = graph, graph.producers(), graph.use_counts()
        self.order = {node: index for index, node in enumerate(graph.nodes)}
        self.fixed = fixed_tensors(graph)
        self.not_activations = self.fixed | known_on_host(graph)
        varying = {*parameters, *(value.name for value in graph.overridable)}
        self.numbers = {k: x for k, x in graph.constants.items() if not x.ndim and k not in varying}

    def role(self, node: Node) -> str | None:
        if len(node.outputs) > 1 or self.not_activations.issuperset(node.reads):
            return None
        if node.kind == "Concat":
            is_join = node.attributes["axis"] == 1 and len(node.inputs) <= MOST_PARTS
            return "join" if is_join and self.not_activations.isdisjoint(node.inputs) else None
        if node.kind in _POOLS or self._is_global_pool(node):
            return "pool"
        fits = node.kind in FORMULA_OPS and len(node.inputs) <= 3
        return "elementwise" if fits and not any(map(self._is_a_matrix, node.inputs)) else None

    def _is_global_pool(self, node: Node) -> bool:
        if node.kind not in GLOBAL_POOLS:
            return False
        axes = self.graph.constants.get(node.inputs[-1], node.attributes.get("axes", ()))
        return sorted(axes) in ([2, 3], [-2, -1])

    def _is_a_matrix(self, name: str) -> bool:
        """Such a constant seldom broadcasts as a kernel's operand has to."""
        shape = self.graph.constants[name].shape if name in self.graph.constants else ()
        return len(shape) > 1 and shape[0] > 1 and max(shape[1:]) > 1

    def grown_from(self, last: Node) -> list[Node]:
        members, reads = [last], Counter(last.inputs)
        while len(members) < _MOST_NODES:
            makers = (self.producers.get(x) for x in reads if reads[x] == self.uses[x])
            new = next((x for x in makers if x and self._may_take(members, x)), None)
            if new is None:
                break
            members.append(new)
            reads.update(new.inputs)
        return sorted(members, key=self.order.__getitem__)

    def _may_take(self, members: Sequence[Node], node: Node) -> bool:
        role, roles = self.role(node), {self.role(member) for member in members}
        if node in members or role is None:
            return False
        # A cluster computes in one type.
        if (node.outputs[0] in self.precise) != (members[0].outputs[0] in self.precise):
            return False
        is_part = any(x.kind == "Concat" and node.outputs[0] in x.inputs for x in members)
        if "join" in roles and role == "pool":
            # A pyramid: max pools of stride 1, joined to their own input.
            keeps_size = node.kind == "MaxPool" and max(node.attributes.get("strides", [1])) == 1
            return is_part and keeps_size
        return not is_part and (role == "elementwise" or roles == {"elementwise"})

    def node_for(self, members: Sequence[Node]) -> Node:
        last, has_pool = members[-1], "pool" in map(self.role, members)
        if has_pool and len(members) == 1:
            return last
        own = {"", *(node.outputs[0] for node in members)}
        read = dict.fromkeys(name for node in members for name in node.inputs if name not in own)
        # A reduction's axes are as fixed as a scalar is.
        axes = (node.inputs[-1] for node in members if self._is_global_pool(node))
        numbers = {name: self.numbers[name] for name in read if name in self.numbers}
        numbers.update({x: self.graph.constants[x] for x in axes if x in self.graph.constants})
        inputs = sorted(
            (x for x in read if x not in numbers), key=self.not_activations.__contains__
        )
        cluster = Cluster(tuple(members), tuple(inputs), numbers)
        return last.becomes("FusedPool" if has_pool else "Elementwise", inputs, cluster=cluster)
