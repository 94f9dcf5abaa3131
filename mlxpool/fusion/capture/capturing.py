"""One traced call of a user's function: its graph, what it depends on, and what it changes."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from mlxpool.api import origins
from mlxpool.core.formula import graph
from mlxpool.core.formula.graph import Node
from mlxpool.core.windows.planes import Windows
from mlxpool.fusion.capture import calls, trees
from mlxpool.fusion.capture.classes import COPYING_NOTES
from mlxpool.fusion.capture.guards import Guard, Ledger, Source
from mlxpool.fusion.capture.mirror import FIRST_LIFTED, KEY, Mirror, Stop
from mlxpool.fusion.capture.stand_ins import Holder, Pending, fetched
from mlxpool.fusion.capture.watching import Watch
from mlxpool.fusion.graph import tracing
from mlxpool.fusion.refusals import Refusal, Unfusable

Input = Callable[[list[Any]], mx.array]  # from the values that the guard found


class Effects(NamedTuple):
    """What to do with the arrays that a traced call computes.

    A position counts through the values that the guard found, and then through those arrays.
    """

    returned: trees.Tree
    stores: tuple[tuple[Callable[[Any, Any, Any], None], int, Any, int], ...]
    overwritten: tuple[tuple[int, int], ...]  # arrays that were changed in place
    indices: tuple[tuple[int, Windows], ...]  # with the windows that they count through
    draws: bool  # if so, the last result is the random key

    def perform(self, found: list[Any], arrays: Sequence[mx.array]) -> Any:
        values = [*found, *arrays]
        for write, owner, key, new in self.stores:
            write(values[owner], key, values[new])
        for old, new in self.overwritten:
            values[old][...] = values[new]
        for position, windows in self.indices:
            origins.note(values[position], windows)
        if self.draws:
            calls.set_random_key(values[-1])
        return trees.build(self.returned, values)


class Captured(NamedTuple):
    """Its inputs are the guard's arrays, then the `others`."""

    results: tuple[Node, ...]
    others: tuple[Input, ...]
    effects: Effects


def capture(roots: Sequence[Any], spared: Collection[int] = ()) -> tuple[Guard, Captured | Refusal]:
    """Of the call `roots[0](*roots[1], **roots[2])`. Both outcomes hold where the guard passes."""
    run = _Run(roots, spared)
    try:
        try:
            nodes = tracing.trace(run.traced)
        except Stop:
            nodes = []
            if run.mirror.fault:
                raise run.mirror.fault from None
        except Unfusable as reason:
            nodes, run.mirror.refusal = [], Refusal(str(reason))
        guard, positions = run.ledger.guard([source for source, _ in run.mirror.arrays])
        return guard, run.mirror.refusal or run.graph(nodes, positions)
    finally:
        run.mirror.close()


class _Run:
    def __init__(self, roots: Sequence[Any], spared: Collection[int]) -> None:
        self.ledger = Ledger(roots)
        self.mirror = Mirror(self.ledger, spared)
        self._watch = Watch(self.mirror)
        self._stores: list[tuple[Holder, Any, int]] = []
        self._leaves: dict[int, tuple[int, Any]] = {}  # what is returned or stored, by identity

    def traced(self) -> list[mx.array]:
        """The new arrays among the leaves, then each input as it is now, then the random key."""
        mirror = self.mirror
        function, args, kwargs = (mirror.copy(root, "an argument") for root in self.ledger.roots)
        with calls.drawing_from(tracing.placeholder(KEY, calls.random_key())):
            with self._watch.watching():
                try:
                    returned = function(*args, **kwargs)
                except Exception as error:
                    self._watch.failed(error, error.__traceback__)
            key = calls.random_key()
        if mirror.refusal:
            raise Stop
        if mirror.decoys and mirror.asks_for_types():
            label, _ = next(iter(mirror.decoys.values()))
            mirror.refuse(f"it may ask for the type of {label}, which fuse cannot copy")
        try:
            self._returned = trees.describe(returned, self._leaf, mirror.original)
        except trees.NotATree as error:
            mirror.refuse(
                f"it returns a {error.args[0].__class__.__name__}", self._watch.last_return
            )
        self._find_stores()
        new = [leaf for _, leaf in self._leaves.values() if id(leaf) not in mirror.sources]
        return [*new, *(array for _, array in mirror.arrays), key]

    def _leaf(self, value: Any) -> int | None:
        if type(value) is not mx.array and id(value) not in self.mirror.sources:
            return None
        return self._leaves.setdefault(id(value), (len(self._leaves), value))[0]

    def _find_stores(self) -> None:
        """Only an array may be stored. Any other change would differ from one call to the next."""
        holders = self.mirror.holders
        copies = Counter(holder.storage for holder in holders)
        for holder in holders:
            for key, old, new in list(holder.changes()):
                was = fetched(old) if issubclass(type(old), Pending) and _is_constant(new) else old
                if _is_constant(new) and trees.constant_key(was) == trees.constant_key(new):
                    continue
                if type(key) is str and key == COPYING_NOTES:
                    continue
                is_growing = key not in holder.before and isinstance(holder.source.value, list)
                leaf = self._leaf(new) if type(new) is mx.array else None
                is_safe = _is_constant(key) and not is_growing and copies[holder.storage] == 1
                if leaf is None or not is_safe or holder.write is None:
                    line = self._watch.line_storing(key) or holder.lines.get(key, holder.line)
                    self.mirror.refuse(f"it changes {holder.label or f'`{key}`'}", line)
                self._stores.append((holder, key, leaf))

    def graph(self, nodes: list[Node], positions: dict[Source, int]) -> Captured | Refusal:
        inputs, sources = self.mirror.arrays, self.mirror.sources
        *after, key = nodes[-len(inputs) - 1 :]
        results = nodes[: -len(inputs) - 1]
        computed = iter(range(len(positions), len(positions) + len(nodes)))
        places = [
            positions[sources[id(leaf)]] if id(leaf) in sources else next(computed)
            for _, leaf in self._leaves.values()
        ]
        overwritten = []
        for position, ((source, _), node) in enumerate(zip(inputs, after, strict=True)):
            if (node.shape, node.dtype) != (source.value.shape, source.value.dtype):
                return Refusal("it changes the shape or type of an array in place")
            if node is not graph.placeholder(position, node):
                overwritten.append((positions[source], next(computed)))
                results.append(node)
        draws = key is not graph.placeholder(KEY, key)
        results += [key] * draws
        # As inputs, the contents of a literal make no new program.
        literals = (node for node in graph.ordered(results) if node.primitive == "Literal")
        others: dict[Node, Input] = {x: partial(_given, x.arguments[0].array) for x in literals}
        for number, (source, convert, like) in enumerate(self.mirror.lifted):
            node = graph.placeholder(FIRST_LIFTED - number, like)
            others[node] = partial(_converted, convert, positions[source])
        if draws:
            others[graph.placeholder(KEY, key)] = lambda found: calls.random_key()
        numbered = {x: graph.placeholder(i, x) for i, x in enumerate(others, len(inputs))}
        results = graph.redirect(results, numbered)
        stores = [
            (x.write, positions[x.source], key, places[leaf]) for x, key, leaf in self._stores
        ]
        noted = (origins.origin(leaf) for _, leaf in self._leaves.values())
        indices = tuple((i, windows) for i, windows in zip(places, noted, strict=True) if windows)
        returned = trees.renumbered(self._returned, places)
        effects = Effects(returned, tuple(stores), tuple(overwritten), indices, draws)
        return Captured(tuple(results), tuple(others.values()), effects)


def _given(array: mx.array, found: list[Any]) -> mx.array:
    return array


def _converted(convert: Callable[[Any], mx.array], position: int, found: list[Any]) -> mx.array:
    return convert(found[position])


def _is_constant(value: Any) -> bool:
    return trees.constant_key(value) is not None
