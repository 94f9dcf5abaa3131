"""A function's work as a graph of values. Equal expressions are one object."""

import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

import mlx.core as mx

Shape = tuple[int, ...]

_SEVERAL_RESULTS = ("Call", "Pool", "Split")


@dataclass(frozen=True, eq=False)
class Node:
    """One result of one primitive. Make it with `make`, so that identity is equality.

    Primitives have MLX's names, and these are our own: "Input" (its position), "Constant" (a
    scalar's text), "Literal" (any other array made in the body), "Pool" (a `Problem`), "Call" (a
    function of its inputs), "Deviation" (the axes of a sum of squared distances from the mean) and
    "GlobalPool" (an op, then axes).
    """

    primitive: str
    inputs: tuple["Node", ...] = field(repr=False)
    arguments: tuple[Any, ...]
    shape: Shape
    dtype: mx.Dtype
    result: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    @property
    def call(self) -> tuple[Any, ...]:
        """What the results of one primitive have in common."""
        single = self.primitive not in _SEVERAL_RESULTS
        return (self,) if single else (self.primitive, self.inputs, self.arguments)

    def reading(self, inputs: Iterable["Node"]) -> "Node":
        if self.primitive in ("Broadcast", "Reshape") and not self.arguments:
            return view(self.primitive, next(iter(inputs)), self.shape)
        return make(self.primitive, inputs, self.arguments, self.shape, self.dtype, self.result)


@dataclass(frozen=True, eq=False)
class LiteralArray:
    """Holds an array as a node's argument, where `==` must not compare elements."""

    array: mx.array


_nodes: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()
_making = threading.RLock()


def make(
    primitive: str,
    inputs: Iterable[Node],
    arguments: tuple[Any, ...],
    shape: Sequence[int],
    dtype: mx.Dtype,
    result: int = 0,
) -> Node:
    fields = primitive, tuple(inputs), arguments, tuple(shape), dtype, result
    with _making:
        return _nodes.setdefault(fields, Node(*fields))


def placeholder(position: int, like: Node | mx.array) -> Node:
    return make("Input", (), (position,), like.shape, like.dtype)


def constant(value: Any, dtype: mx.Dtype) -> Node:
    # As text, -0.0 differs from 0.0 and NaN equals itself.
    return make("Constant", (), (repr(mx.array(value, dtype).item()),), (), dtype)


def value_of(node: Node) -> Any:
    """The Python number that a "Constant" holds."""
    (text,) = node.arguments
    if node.dtype == mx.bool_:
        return text == "True"
    return int(text) if mx.issubdtype(node.dtype, mx.integer) else float(text)


def view(primitive: str, source: Node, shape: Sequence[int]) -> Node:
    """A "Broadcast" or a "Reshape"."""
    if primitive == source.primitive:
        (source,) = source.inputs
    if source.shape == tuple(shape):
        return source
    return make(primitive, [source], (), shape, source.dtype)


def unshaped(node: Node) -> Node:
    """What a reshape reads, or any other node itself."""
    return node.inputs[0] if node.primitive == "Reshape" else node


def transpose(source: Node, axes: Sequence[int]) -> Node:
    if source.primitive == "Transpose":
        source, axes = source.inputs[0], [source.arguments[axis] for axis in axes]
    if list(axes) == sorted(axes):
        return source
    shape = [source.shape[axis] for axis in axes]
    return make("Transpose", [source], tuple(axes), shape, source.dtype)


def cast(source: Node, dtype: mx.Dtype) -> Node:
    return source if source.dtype == dtype else make("AsType", [source], (), source.shape, dtype)


def arithmetic(primitive: str, first: Node, *others: Node | float) -> Node:
    """An elementwise primitive whose result has the shape and type of its first operand."""
    rest = [x if isinstance(x, Node) else constant(x, first.dtype) for x in others]
    inputs = [first, *(view("Broadcast", x, first.shape) for x in rest)]
    return make(primitive, inputs, (), first.shape, first.dtype)


def reduction(primitive: str, source: Node, axes: Sequence[int]) -> Node:
    shape = [1 if axis in axes else size for axis, size in enumerate(source.shape)]
    return make(primitive, [source], tuple(axes), shape, source.dtype)


def ordered(
    results: Iterable[Node], sources: Callable[[Node], Sequence[Node]] = attrgetter("inputs")
) -> list[Node]:
    """`results` and all that they depend on. A node's `sources` precede it."""
    order, seen = list[Node](), set[Node]()
    pending = [(node, False) for node in reversed(list(results))]
    while pending:
        node, ready = pending.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending += [(node, True), *((source, False) for source in reversed(sources(node)))]
    return order


def rewrite(results: Sequence[Node], rule: Callable[[Node], Node]) -> list[Node]:
    """Replaces every node by `rule(node)`, after its inputs have been replaced."""
    new: dict[Node, Node] = {}
    for node in ordered(results):
        new[node] = rule(node.reading(new[source] for source in node.inputs))
    return [new[node] for node in results]


def redirect(results: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """Replaces nodes by others, which may themselves read nodes that are replaced."""
    new: dict[Node, Node] = {}
    for node in ordered(results, lambda x: [replacements[x]] if x in replacements else x.inputs):
        if node in replacements:
            new[node] = new[replacements[node]]
        else:
            new[node] = node.reading(new[source] for source in node.inputs)
    return [new[node] for node in results]


def readers(results: Iterable[Node]) -> dict[Node, list[Node]]:
    """For every node, in order, those that have it as an input."""
    found: dict[Node, list[Node]] = {node: [] for node in ordered(results)}
    for node in found:
        for source in dict.fromkeys(node.inputs):
            found[source].append(node)
    return found
