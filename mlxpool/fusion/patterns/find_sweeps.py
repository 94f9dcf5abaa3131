"""Gathers reductions that read the same arrays, and the work around them, into one pass."""

from collections.abc import Collection, Iterable, Sequence

from mlxpool.core.formula import formulas, graph
from mlxpool.core.formula.elementwise import FLOATS
from mlxpool.core.formula.graph import Node
from mlxpool.core.formula.operands import Operand
from mlxpool.core.problem import Problem
from mlxpool.fusion.graph.lowering import Lowering, TooLarge
from mlxpool.fusion.graph.views import beneath, cuts_of, inverse
from mlxpool.fusion.patterns.cutting import Cutting
from mlxpool.fusion.patterns.sweep import TALLIES, Sweep, Tally, tally_name
from mlxpool.schedules.fused.sweep import MOST_WORDS, Domain
from mlxpool.schedules.tables import LARGE_JOB_BYTES

_MOST_MEMBERS, _MOST_FINISHED = 6, 8


def is_reduction(node: Node) -> bool:
    if node.primitive not in (*TALLIES, "GlobalPool") or node.dtype not in FLOATS:
        return False
    return node.inputs[0].size > node.size > 0


def _term(member: Node) -> Node:
    """A member is a reduction, or an elementwise node that is stored."""
    return member.inputs[0] if is_reduction(member) else member


def reduced_axes(reduction: Node) -> tuple[int, ...]:
    shapes = zip(reduction.inputs[0].shape, reduction.shape, strict=True)
    return tuple(axis for axis, (size, kept) in enumerate(shapes) if size != kept)


def _tally(reduction: Node, term: Node) -> Tally:
    if reduction.primitive != "GlobalPool":
        return Tally(reduction.primitive, term)
    pool = reduction.arguments[0]
    return Tally(pool.order.name.capitalize(), term, pool)


def _words(members: Iterable[Node]) -> int:
    return sum(TALLIES[_tally(node, node).kind][1] for node in members if is_reduction(node))


def scaled_by(cutting: Cutting, reductions: Sequence[Node], weights_too: bool) -> set[Node]:
    """The elementwise work that spreads their results over the array again, as a norm layer does.

    Its gradient sums over that array several times, which one sweep does in a single read. Work
    that spreads weights over a large array counts too, since MLX reads that one value at a time.
    """
    small = {reduction: reduction.inputs[0].size for reduction in reductions}  # and that size
    spread: set[Node] = set()
    for node in cutting.readers:
        size = max((small.get(source, 0) for source in node.inputs), default=0)
        if node.size < size:
            small.setdefault(node, size)
        elif node.primitive == "Broadcast":
            is_taken = node.size == size or (weights_too and _spreads_weights(node))
            spread.update([node] if is_taken else [])
        elif node.primitive == "Reshape" or cutting.can_compute(node):
            spread.update([node] if spread.intersection(node.inputs) else [])
    return set(filter(cutting.can_compute, spread))


def _spreads_weights(node: Node) -> bool:
    weights = beneath(node)
    weights = beneath(weights.inputs[0]) if weights.primitive == "AsType" else weights
    is_large = node.nbytes >= LARGE_JOB_BYTES
    return is_large and len(node.shape) >= 3 and weights.primitive == "Input" and weights.size > 1


class Sweeps:
    """With `apart`, results that may be differentiated without each other share no arithmetic.

    A kernel's unused result gets a gradient of zeros, which would turn an infinite slope into NaN.
    """

    def __init__(
        self, cutting: Cutting, members: Sequence[Node], apart: bool, alone: Collection[Node]
    ) -> None:
        self._cutting, self._members, self._apart, self._alone = cutting, members, apart, alone
        self._ends: dict[Node, frozenset[Node]] = {}  # the results whose gradients reach each
        for node, readers in reversed(cutting.readers.items()):
            own = frozenset([node] if apart and node in cutting.results else [])
            followed = (reader for reader in readers if reader.primitive != "StopGradient")
            self._ends[node] = own.union(*(self._ends[reader] for reader in followed))

        self._streamed = {
            node: {node, *(array for array in self._read([node]) if array.size == _term(node).size)}
            for node in members
        }

    def fuse(self) -> None:
        waiting = sorted(self._members, key=lambda node: not is_reduction(node))
        while waiting:
            group = [waiting.pop(0)]
            # One that joins can make way for an earlier one, which reads it.
            while joining := next((node for node in waiting if self._can_join(group, node)), None):
                group.append(joining)
                waiting.remove(joining)
            self._fuse_group(group)

    def _lowered(self, members: Sequence[Node]) -> tuple[Lowering, list[Node]]:
        lowering = self._cutting.lowering()
        stored = [node for node in members if not is_reduction(node)]
        return lowering, [lowering.formula(_term(node), also=stored) for node in members]

    def _read(self, members: Sequence[Node]) -> set[Node]:
        return {beneath(array) for array in self._lowered(members)[0].operands}

    def _can_join(self, group: list[Node], node: Node) -> bool:
        first, joined = group[0], [*group, node]
        if _term(node).shape != _term(first).shape or len(group) == _MOST_MEMBERS:
            return False
        if node in self._alone or first in self._alone:
            return False
        if not any(self._streamed[node] & self._streamed[member] for member in group):
            return False
        if is_reduction(node) and (node.shape != first.shape or _words(joined) > MOST_WORDS):
            return False
        if len({self._ends[each] for each in joined}) > 1 and len({*map(uncast_term, joined)}) > 1:
            return False
        try:
            return not self._read(joined) & self._cutting.after(joined)
        except TooLarge:
            return False

    def _epilogue(self, reductions: list[Node], members: list[Node]) -> set[Node]:
        """The reductions, and what can be computed from them before anything is stored."""
        cutting, inside = self._cutting, set(reductions)
        if len({self._ends[node] for node in reductions}) != 1:
            return inside
        later = cutting.after(members)
        may_go_unused = any(self._ends[node] != self._ends[reductions[0]] for node in members)
        for node in sorted(later, key=cutting.position.__getitem__):
            is_free = cutting.can_compute(node) and node not in self._members
            if not (is_free or node.primitive == "Reshape") or node.size != reductions[0].size:
                continue
            if may_go_unused and not _has_fixed_slope(node):
                continue
            ready = all(source in inside or source not in later for source in node.inputs)
            alike = self._ends[node] == self._ends[reductions[0]]
            if ready and alike and len(self._leaving({*inside, node})) <= _MOST_FINISHED:
                inside.add(node)
        return inside

    def _leaving(self, inside: set[Node]) -> list[Node]:
        """Those that are needed outside, with a reshaped node for its reshapes."""
        cutting = self._cutting
        needed = {
            beneath(node)
            for node in inside
            if node in cutting.needed or not inside.issuperset(cutting.readers[node])
        }
        return sorted(needed, key=cutting.position.__getitem__)

    def _fuse_group(self, members: list[Node]) -> None:
        cutting, shape = self._cutting, _term(members[0]).shape
        reductions = [node for node in members if is_reduction(node)]
        stored = [node for node in members if node not in reductions]
        lowering, terms = self._lowered([*stored, *reductions])
        if not lowering.operands:
            return
        given = {
            node: formulas.variable(tally_name(i), node.dtype) for i, node in enumerate(reductions)
        }
        inside = self._epilogue(reductions, members)
        leaving = self._leaving(inside)
        lowering.allow_more()
        finished = [lowering.formula(node, reductions[0].shape, given, inside) for node in leaving]
        tallies = tuple(map(_tally, reductions, terms[len(stored) :]))

        arrays, axes = list(lowering.operands), reduced_axes(reductions[0]) if reductions else ()
        order = _memory_order(arrays, axes, any(tally.pool for tally in tallies))
        domain = Domain(tuple(shape[a] for a in order), tuple(sorted(map(order.index, axes))))
        given_as = (_operand(graph.transpose(x, order), domain) for x in arrays)
        kinds, operands = zip(*given_as, strict=True)
        op = Sweep(
            kinds,
            tallies,
            tuple(terms[: len(stored)]),
            tuple(finished),
            self._apart,
        )
        old = [*stored, *leaving]
        results = cutting.launch(Problem(op, domain, arrays[0].dtype), operands, old)
        restored = [graph.transpose(result, inverse(order)) for result in results]
        cutting.claimed |= inside
        cutting.replace(old, restored, operands)


def _has_fixed_slope(node: Node) -> bool:
    if node.primitive in ("Multiply", "Divide"):
        return beneath(node.inputs[1]).primitive == "Constant"
    return node.primitive in ("AsType", "Reshape")


def uncast_term(reduction: Node) -> Node:
    term = _term(reduction)
    return term.inputs[0] if term.primitive == "AsType" else term


def _memory_order(arrays: Sequence[Node], axes: Sequence[int], has_pool: bool) -> tuple[int, ...]:
    """The axes as the largest array has them in memory, so that it need not be copied."""
    largest = max(arrays, key=lambda array: array.nbytes)
    given = tuple(range(len(largest.shape)))
    order = inverse(largest.arguments) if largest.primitive == "Transpose" else given
    # A pool's first of equal cells is the first in the order of its own axes.
    places = [order.index(axis) for axis in axes]
    is_broken = has_pool and places != list(range(places[0], places[0] + len(places)))
    return given if is_broken else order


def _operand(array: Node, domain: Domain) -> tuple[Operand, Node]:
    if array.shape == domain.full_shape and (cuts := cuts_of(array)):
        return Operand(array.dtype, cuts=cuts), array.inputs[0]
    return Operand.of(array, domain.full_shape)
