"""The matcher of every rewrite. A rewrite is a pattern, a check and a replacement.

A pattern describes a tensor, and is one of these:

- an `Op`: the node that makes the tensor
- a string: any tensor, under that name. The same name means the same tensor.
- a number or a list: a constant with that value
- a tuple of patterns: the first that fits
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..graph.nodes import Graph, Node

# The nodes to put in the place of others. What nothing then reads is dropped.
Replacements = Mapping[Node, Sequence[Node]]


class NoMatch(Exception):
    """The nodes are not the pattern, or fail its check."""


class Op:
    """A node of a built-in op, with patterns for all its inputs, or for those ahead of a `...`.

    Args:
        name: The name of the node in a `Match`.
        output: Which of its outputs the tensor is.
        private: Whether nothing else may read the tensor.
        replaced_too: Whether a user's converter of the op will do.
        **attributes: The values that they must have, if only by default.
    """

    def __init__(
        self,
        kinds: str | tuple[str, ...],
        *inputs: Any,
        name: str = "",
        output: int = 0,
        private: bool = False,
        replaced_too: bool = False,
        **attributes: Any,
    ) -> None:
        self.kinds = (kinds,) if isinstance(kinds, str) else kinds
        self.inputs, self.name, self.output = inputs, name, output
        self.private, self.replaced_too, self.attributes = private, replaced_too, attributes

    def describes(self, node: Node, tensor: str) -> bool:
        return (
            (node.op_type if self.replaced_too else node.kind) in self.kinds
            and node.outputs.index(tensor) == self.output
            and len(node.inputs) >= len(self.inputs) - (... in self.inputs)
            and (... in self.inputs or len(node.inputs) == len(self.inputs))
            and all(node.attribute(name) == x for name, x in self.attributes.items())
        )


class Match:
    """A graph, and the tensors and nodes that a pattern has named in it, as attributes."""

    def __init__(self, **known: Any) -> None:
        vars(self).update(known)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the pattern has named no {name!r}")

    def follow(self, pattern: Any, tensor: str) -> "Match":
        """This match with what `pattern` names in `tensor`. Raises `NoMatch`."""
        if isinstance(pattern, str):
            return self._naming(pattern, tensor)
        if isinstance(pattern, tuple):
            for each in pattern:
                with suppress(NoMatch):
                    return self.follow(each, tensor)
        elif isinstance(pattern, Op):
            node = self.producers.get(tensor)
            is_shared = pattern.private and self.uses[tensor] > 1
            if node and pattern.describes(node, tensor) and not is_shared:
                found = self._naming(pattern.name, node) if pattern.name else self
                for each, source in zip(pattern.inputs, node.inputs, strict=False):
                    found = found.follow(each, source)
                return found
        elif pattern is ... or self.constant(tensor).tolist() == pattern:
            return self
        raise NoMatch

    def _naming(self, name: str, value: str | Node) -> "Match":
        if vars(self).get(name, value) != value:
            raise NoMatch
        return Match(**{**vars(self), name: value})

    def constant(self, tensor: str, ndim: int | None = None) -> np.ndarray:
        """The value of a tensor that no call can replace. Raises `NoMatch`."""
        value = self.graph.constants.get(tensor)
        if value is None or tensor in self.overridable or ndim not in (None, value.ndim):
            raise NoMatch
        return value

    def argument(self, node: Node, slot: int, name: str) -> list[int]:
        """What is a constant input in newer opsets, and an attribute in older ones."""
        is_input = len(node.inputs) > slot
        return self.constant(node.inputs[slot]).tolist() if is_input else node.attribute(name)

    def fresh(self, node: Node, *endings: str) -> Iterator[str]:
        return (self.graph.fresh_name(f"{node.name}_{ending}") for ending in endings)


def rewrite(
    pattern: Op, check: Callable[[Match], object] = lambda match: True
) -> Callable[[Callable[[Match], Replacements]], Callable[..., bool]]:
    """Turn a replacement into a function that rewrites a graph, and says whether it has.

    A `Match` also has the pattern's `last` node, and that function's keyword arguments.
    """

    def decorate(replacement: Callable[[Match], Replacements]) -> Callable[..., bool]:
        def apply(graph: Graph, **given: Any) -> bool:
            if not (lasts := [node for node in graph.nodes if node.op_type in pattern.kinds]):
                return False
            given.update(graph=graph, producers=graph.producers(), uses=graph.use_counts())
            given.update(overridable={x.name for x in graph.overridable})
            replacements: dict[Node, Sequence[Node]] = {}
            for last in lasts:
                with suppress(NoMatch):
                    if check(match := Match(last=last, **given).follow(pattern, last.outputs[0])):
                        replacements.update(replacement(match))
            graph.substitute(replacements)
            return bool(replacements)

        return apply

    return decorate
