"""Running nodes on placeholders, to learn the shapes without evaluating anything."""

from collections.abc import Callable, Container, Iterable, Mapping
from contextvars import Context
from dataclasses import dataclass, field, replace
from typing import TypeVar

import mlx.core as mx
import numpy as np

from mlxpool.runtime.backends import use_backend

from ..graph.dtypes import MLX_DTYPE_OF, MLX_DTYPES
from ..graph.nodes import Graph, Input, Node
from ..graph.values import Value
from .execution import Body, Runner, run_node, run_nodes

T = TypeVar("T")

Shapes = Mapping[str, tuple[int, ...]]


@dataclass
class Trace:
    """The tensors of one run, and each node that ran, those of subgraphs too.

    A node that fails, or that would wait for tensor data, has no outputs here. Nor has any node
    that depends on it.
    """

    values: dict[str, Value]
    nodes: list[Node] = field(default_factory=list)
    failures: dict[Node, Exception] = field(default_factory=dict)


def placeholders(inputs: Iterable[Input], shapes: Shapes) -> dict[str, Value]:
    given = (x for x in inputs if x.name in shapes)
    return {x.name: mx.zeros(shapes[x.name], MLX_DTYPES[x.element_type]) for x in given}


def constants_of(graph: Graph, varying: Container[str]) -> dict[str, Value]:
    """With placeholders for those whose values may change."""
    zeros = ((name, x) for name, x in graph.constants.items() if name in varying)
    return {**graph.constants, **{k: mx.zeros(x.shape, MLX_DTYPE_OF[x.dtype]) for k, x in zeros}}


def trace(nodes: Iterable[Node], values: Mapping[str, Value], runner: Runner = run_node) -> Trace:
    result, unknown = Trace(dict(values)), set[str]()

    def watch(node: Node, known: Mapping[str, Value]) -> dict[str, Value]:
        waits = any(not isinstance(known.get(name), np.ndarray) for name in node.host_inputs)
        outputs = {}
        given = node.kind.startswith("Optional") or all(x in known for x in node.inputs if x)
        if given and not waits and unknown.isdisjoint(node.reads):
            try:
                outputs = runner(_without_waits(node), known)
                result.nodes.append(node)
            except KeyError:  # a subgraph's output, or whether a loop goes on, is unknown
                pass
            except (ValueError, TypeError) as error:
                result.failures[node] = error
        unknown.update(name for name in node.outputs if name and name not in outputs)
        result.values.update(outputs)
        return outputs

    run_nodes(nodes, dict(values), watch)
    return result


class _BodyWithoutWaits(Body):
    def __call__(self, *inputs: Value) -> list[Value]:
        outputs = super().__call__(*inputs)
        if not isinstance(outputs[0], np.ndarray):
            raise KeyError(self.subgraph.outputs[0])
        return outputs


def _without_waits(node: Node) -> Node:
    """How many trips a loop makes on placeholders says nothing, and it may never stop."""
    if node.kind != "Loop":
        return node
    return replace(node, attributes={"body": _BodyWithoutWaits(**vars(node.attributes["body"]))})


def unobserved(function: Callable[..., T], *arguments: object) -> T:
    """Trace without compiling a kernel, and without showing in `explain`."""

    def plain() -> T:
        with use_backend("mlx"):
            return function(*arguments)

    return Context().run(plain)
