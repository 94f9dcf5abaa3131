"""An ONNX graph as plain Python objects."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from .converter import BUILTINS, Converter


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. An optional input or output that is left out has the name ``""``.

    `was_adaptive` marks a pool whose window the exporter worked out from its input's size.
    """

    converter: Converter
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    opset: int
    was_adaptive: bool = False

    @property
    def op_type(self) -> str:
        return self.converter.op_type

    @property
    def kind(self) -> str:
        """What rewrites match: the op type, or nothing if a user has replaced that op."""
        return self.op_type if self.converter.is_builtin else ""

    @property
    def is_fixed_batch_norm(self) -> bool:
        """Whether this scales and shifts each channel by its stored statistics."""
        trains = self.attributes.get("training_mode") or len(self.outputs) > 1
        is_norm = self.op_type == "BatchNormalization"
        return is_norm and not trains and bool(self.attributes.get("spatial", 1))

    @property
    def label(self) -> str:
        """The op type, or those of the nodes that this one stands for."""
        return printable(
            self.attributes.get("cluster", self.op_type) if self.kind else self.op_type
        )

    @cached_property
    def subgraphs(self) -> dict[str, "Subgraph"]:
        return {name: x for name, x in self.attributes.items() if isinstance(x, Subgraph)}

    @cached_property
    def host_inputs(self) -> list[str]:
        """The inputs that decide a shape or a branch."""
        return [x for slot, x in enumerate(self.inputs) if x and slot in self.converter.host_slots]

    @cached_property
    def operands(self) -> list[str]:
        """The other inputs that are given."""
        slots = self.converter.host_slots
        return [x for slot, x in enumerate(self.inputs) if x and slot not in slots]

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """The inputs that are given, and the outer tensors that the subgraphs use."""
        captured = (name for subgraph in self.subgraphs.values() for name in subgraph.captures())
        return (*filter(None, self.inputs), *captured)

    def attribute(self, name: str) -> Any:
        """Its value, or else the default of the built-in op, which is None if it has none."""
        return self.attributes.get(name, BUILTINS[self.op_type].defaults.get(name))

    def becomes(
        self,
        op_type: str,
        inputs: Iterable[str],
        outputs: Iterable[str] | None = None,
        **attributes: Any,
    ) -> "Node":
        """A node of a built-in op that does this node's work, or part of it, under its name."""
        outputs = self.outputs if outputs is None else tuple(outputs)
        parts = {"inputs": tuple(inputs), "outputs": outputs, "attributes": attributes}
        return replace(self, converter=BUILTINS[op_type], **parts)  # type: ignore[arg-type]

    def __str__(self) -> str:
        return f"{self.label} node {self.name!r}"


@dataclass(frozen=True)
class Subgraph:
    """A branch or a loop body. No tensor of it shares a name with one outside.

    `declared` has the type and shape of its inputs and outputs, as far as they are known.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    declared: tuple["Input", ...]

    def captures(self) -> list[str]:
        own = {*self.inputs, *(name for node in self.nodes for name in node.outputs)}
        used = [*(name for node in self.nodes for name in node.reads), *self.outputs]
        return [name for name in used if name not in own]


@dataclass(frozen=True)
class Input:
    """A graph input as declared: a free size is its name, and an unknown shape is None."""

    name: str
    element_type: int
    shape: tuple[int | str, ...] | None
    optional: bool = False


@dataclass
class Graph:
    """Nodes in running order, with the constants and inputs that they start from.

    `overridable` are the constants that the file also lists as inputs.
    """

    inputs: list[Input]
    outputs: list[str]
    nodes: list[Node]
    constants: dict[str, np.ndarray]
    overridable: list[Input] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    _name_clashes: Counter[str] = field(default_factory=Counter)

    def use_counts(self) -> Counter[str]:
        """How many times each tensor is read. Being a graph output counts as once."""
        return Counter([*self.outputs, *(name for node in self.nodes for name in node.reads)])

    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    def fresh_name(self, wanted: str) -> str:
        """Take `wanted` for a new tensor, with underscores added if it is in use."""
        while (name := wanted + "_" * self._name_clashes[wanted]) in self.names:
            self._name_clashes[wanted] += 1
        self.names.add(name)
        return name

    def substitute(self, replacements: Mapping[Node, Sequence[Node]]) -> None:
        """Put nodes in the place of others, and drop whatever no output then depends on."""
        nodes = [new for node in self.nodes for new in replacements.get(node, [node])]
        self.nodes = needed_for(self.outputs, nodes)

    def drop_unused(self) -> None:
        """Remove the nodes and constants that no output depends on."""
        self.nodes = needed_for(self.outputs, self.nodes)
        uses = self.use_counts()
        self.constants = {name: x for name, x in self.constants.items() if name in uses}


def needed_for(outputs: Iterable[str], nodes: Sequence[Node]) -> list[Node]:
    """Those of `nodes` that the outputs depend on."""
    live, kept = set(outputs), []
    for node in reversed(nodes):
        if live.intersection(node.outputs):
            kept.append(node)
            live.update(node.reads)
    return kept[::-1]


def following(sources: Iterable[str], nodes: Iterable[Node], but: Container[str] = ()) -> set[str]:
    """The tensors that depend on `sources`, but not through the ops that `but` names."""
    found = set(sources)
    for node in nodes:
        results = (name for each in node.subgraphs.values() for name in each.outputs)
        if node.op_type not in but and found.intersection([*node.reads, *results]):
            found.update(node.outputs)
    return found


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Every node, with those of a subgraph before the node that holds it."""
    for node in nodes:
        for subgraph in node.subgraphs.values():
            yield from walk(subgraph.nodes)
        yield node


def printable(text: object) -> str:
    """Text from a file as it can be shown: quoted and escaped if it has control characters."""
    return str(text) if str(text).isprintable() else repr(str(text))
