"""A graph while it is being cut into kernels: who reads what, and what has been replaced."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from mlxpool.core.formula import graph
from mlxpool.core.formula.elementwise import COMPARISONS, ELEMENTWISE, STEPS, has_text
from mlxpool.core.formula.graph import Node
from mlxpool.core.problem import Problem
from mlxpool.fusion.graph.lowering import Lowering, stopped
from mlxpool.fusion.graph.views import VIEWS, beneath
from mlxpool.fusion.patterns.base import Derive, FusedOp
from mlxpool.fusion.patterns.sharing import Sharing
from mlxpool.fusion.patterns.transformed import Transformed

_KEEPING_BITS = {*ELEMENTWISE, *VIEWS, "Concatenate", "GlobalPool", "Max", "Min", "Pool", "Slice"}
_QUICK, _MOST_CHEAP_STEPS = ("Divide", "Rsqrt", "Sqrt"), 4


class Cutting:
    """A value that is compared is computed by MLX or by kernels, never by both, so that it has the
    same bits each time. Only a cast, which is exact, may be both.
    """

    def __init__(
        self, results: Sequence[Node], left_to_mlx: Collection[Node], derive: Derive
    ) -> None:
        self.results, self.readers = set(results), graph.readers(results)
        self.position = {node: position for position, node in enumerate(self.readers)}
        self.left_to_mlx, self._derive = left_to_mlx, derive
        self.needed = set(results)  # in memory, whoever reads them
        self.claimed: set[Node] = set()  # by a kernel that computes them after its pool
        self.inlined: set[Node] = set()  # computed anew by each kernel that reads them
        self.replaced: dict[Node, Node] = {}
        self.reasons: dict[Node, str] = {}  # why something stayed out of a kernel
        self._compared = self._find_compared()
        self._waiting: dict[Node, list[Node]] = {}  # results of the kernels that read each array

    def can_compute(self, node: Node) -> bool:
        return has_text(node) and node not in self.left_to_mlx and node not in self.claimed

    def absorbed(self, hosts: Collection[Node]) -> set[Node]:
        """The nodes that need no memory, because only `hosts` read them, at their own size."""
        found: set[Node] = set()
        for node, readers in reversed(self.readers.items()):
            is_view = node.primitive in ("Reshape", "Transpose")
            is_free = (is_view or self.can_compute(node)) and node not in self.needed
            if is_free and all(reader in hosts or reader in found for reader in readers):
                found.add(node)
        return found

    def keep_forks(self, hosts: Collection[Node], before: Iterable[Node]) -> None:
        """Stores what several hosts would each compute from several arrays, on the way to `before`.

        Each kernel along a residual stream would otherwise add up all the branches again.
        """
        absorbed, ends = self.absorbed(hosts), dict[Node, set[Node]]()
        inner = graph.ordered(before, lambda x: [y for y in x.inputs if y in absorbed])
        for node in sorted(absorbed, key=self.position.__getitem__, reverse=True):
            ends[node] = {end for x in self.readers[node] for end in ends.get(x, [x])}
        reads: dict[Node, set[Node]] = {}
        for node in filter(absorbed.__contains__, inner):
            large = (x for x in node.inputs if beneath(x).size == node.size)
            arrays = {array for x in large for array in reads.get(x, [x])}
            if min(len(arrays), len(self.readers[node]), len(ends[node])) > 1:
                self.needed.add(node)
            else:
                reads[node] = arrays

    def inline(self, nodes: Iterable[Node], hosts: Collection[Node]) -> None:
        """Leaves these nodes to be computed within kernels, and cheap work before a broadcast."""
        self.inlined = set(nodes)
        within, spread, cheap = {*self.inlined, *hosts}, set[Node](), self._cheap_work()
        for node, readers in reversed(self.readers.items()):
            if node.primitive == "AsType" and self.can_compute(node):
                self.inlined.update(node for x in readers if x.primitive == "Broadcast")
            is_read = not (within if node.primitive == "Broadcast" else spread).isdisjoint(readers)
            if node in hosts or not is_read or not (node in cheap or node.primitive in VIEWS):
                continue
            outside = (x for x in readers if x not in within)
            if not (node in self.needed or any(self._compares(x, node) for x in outside)):
                within.add(node)
            if node in within or node not in self._compared or node.primitive in VIEWS:
                spread.add(node)
        self.inlined |= spread & cheap

    def _compares(self, reader: Node, node: Node) -> bool:
        return reader in self._compared or node in _compared_inputs(reader)

    def _cheap_work(self) -> set[Node]:
        """A few quick steps on one stored array. As a launch, they would take far longer."""
        found: dict[Node, tuple[Node, int]] = {}  # that array, and the steps so far
        for node in filter(self.can_compute, self.readers):
            sources = (x for x in map(beneath, node.inputs) if x.primitive != "Constant")
            before = [found.get(x, (x, 0)) for x in sources]
            arrays, steps = {x for x, _ in before}, 1 + sum(count for _, count in before)
            is_quick = ELEMENTWISE[node.primitive].exact or node.primitive in _QUICK
            if is_quick and len(arrays) == 1 and steps <= _MOST_CHEAP_STEPS:
                (array,) = arrays
                if not self.can_compute(array):
                    found[node] = array, steps
        return set(found)

    def lowering(self) -> Lowering:
        return Lowering(self.inlined, self._compared)

    def after(self, nodes: Iterable[Node]) -> set[Node]:
        """`nodes` and all that has to wait for them."""
        return set(graph.ordered(nodes, lambda x: [*self.readers[x], *self._waiting.get(x, ())]))

    def launch(self, problem: Problem, operands: Sequence[Node], old: Sequence[Node]) -> list[Node]:
        """The results of a kernel that is to replace `old`."""
        unreached = self._stopped(old, {*map(beneath, operands)})
        operands = [stopped(x) if beneath(x) in unreached else x for x in operands]
        distinct = list(dict.fromkeys(operands))
        if len(distinct) < len(operands) and isinstance(problem.op, Transformed):
            problem = problem.replace(op=Sharing(problem.op, tuple(map(distinct.index, operands))))
            operands = distinct
        if isinstance(problem.op, FusedOp):
            problem = problem.replace(op=replace(problem.op, derive=self._derive))
        return [
            graph.make("Pool", operands, (problem,), *spec, result)
            for result, spec in enumerate(problem.op.results(problem))
        ]

    def _stopped(self, nodes: Sequence[Node], arrays: set[Node]) -> set[Node]:
        """The `arrays` that no gradient of `nodes` reaches.

        A kernel would give them zeros, which turn an infinite slope before it into NaN.
        """

        def followed(node: Node) -> Sequence[Node]:
            is_read = node in arrays and node not in self.inlined
            return () if is_read or node.primitive == "StopGradient" else node.inputs

        return arrays.difference(graph.ordered(nodes, followed))

    def replace(self, old: Sequence[Node], new: Sequence[Node], operands: Sequence[Node]) -> None:
        """`new` are the results of one kernel, in the flat order of `old`."""
        for node, result in zip(old, new, strict=True):
            self.replaced[node] = graph.view("Reshape", result, node.shape)
            self.inlined.discard(node)
        for array in map(beneath, operands):
            self.needed.add(array)
            self._waiting.setdefault(array, []).extend(old)

    def left_over(self) -> list[Node]:
        """The nodes of the uncut graph that still run."""
        new = self.replaced
        running = set(graph.ordered(self.results, lambda x: [new[x]] if x in new else x.inputs))
        return [node for node in self.readers if node in running and node not in new]

    def _find_compared(self) -> set[Node]:
        """The nodes whose last bit can change a result by more than rounding."""
        found: set[Node] = set()
        for node in reversed(self.readers):
            passes_on = node in found and node.primitive in _KEEPING_BITS
            found.update(node.inputs if passes_on else _compared_inputs(node))
        return found


def _compared_inputs(node: Node) -> Sequence[Node]:
    if node.primitive == "Pool":
        (problem,) = node.arguments
        op = problem.op
        follows_keys = len(node.inputs) > 1 and (op.backward or not op.job(problem))
        return node.inputs if follows_keys or len(op.results(problem)) > 1 else node.inputs[1:]
    is_cast = node.primitive == "AsType"
    is_step = node.primitive in (*COMPARISONS, *STEPS, "ArgReduce", "ArgSort", "ArgPartition")
    return node.inputs if is_step or (is_cast and "float" not in str(node.dtype)) else ()
