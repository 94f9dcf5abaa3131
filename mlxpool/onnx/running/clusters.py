"""Running several nodes as one kernel: a pool with its neighbours, or elementwise work alone."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import mlx.core as mx

from mlxpool.core.formula.elementwise import FLOATS
from mlxpool.core.formula.terms import Term
from mlxpool.core.problem import Problem
from mlxpool.core.windows.rows import Rows
from mlxpool.fusion.capture.trust import Trusted
from mlxpool.fusion.interface import fuse
from mlxpool.ops.channelwise import Channelwise, Spread, shape_of
from mlxpool.runtime import dispatch

from ..graph.converter import builtin
from ..graph.dtypes import is_floating
from ..graph.nodes import Node
from ..graph.values import (
    ChannelsLast,
    Value,
    cast_floats,
    in_channels_last,
    on_device,
    stored_arrays,
)
from .execution import run_node, run_nodes

# The ops whose functions also run on terms.
FORMULA_OPS = (
    *("Add", "Affine", "Bias", "Div", "Mul", "Sub", "Sum"),
    *("Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "PRelu", "Relu"),
    *("Erf", "Gelu", "Sigmoid", "Swish", "Tanh"),
)
_SPREADS: tuple[Spread, ...] = ("channel", "sample", "cell")


@dataclass(frozen=True, eq=False)
class Cluster:
    """Nodes of which only the last is read from outside.

    Attributes:
        inputs: The first is an activation, and has the type of every result.
        numbers: The scalar constants that the nodes read, which are not among the inputs.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    numbers: Mapping[str, Any]

    def __str__(self) -> str:
        return "+".join(node.op_type for node in self.nodes)

    @cached_property
    def join(self) -> Node | None:
        return next((node for node in self.nodes if node.kind == "Concat"), None)

    @cached_property
    def vectors(self) -> frozenset[str]:
        """The inputs that run along the channels, where broadcasting would put them last."""
        layers = (node for node in self.nodes if node.kind in ("Bias", "Affine"))
        return frozenset(name for node in layers for name in node.inputs[1:])

    def one_by_one(self, *inputs: Value) -> Value:
        values, dtype = dict(zip(self.inputs, inputs, strict=True)), on_device(inputs[0]).dtype
        for name, x in self.numbers.items():
            values[name] = cast_floats(on_device(x), dtype) if is_floating(x.dtype) else x
        for node in self.nodes:
            [(name, y)] = run_node(node, values).items()
            values[name] = cast_floats(y, dtype)
        return values[name]

    def _on_arrays(self, layouts: Sequence[bool], *arrays: mx.array) -> tuple[mx.array, bool]:
        pairs = zip(arrays, layouts, strict=True)
        y = self.one_by_one(*(ChannelsLast(x) if is_last else x for x, is_last in pairs))
        return stored_arrays([y])[0], isinstance(y, ChannelsLast)

    @cached_property
    def fused(self) -> Callable[..., tuple[mx.array, bool]]:
        """`one_by_one` under `fuse`, on what `as_arrays` gives. A copy saves a reference cycle."""
        return fuse(Trusted(replace(self)._on_arrays))


def as_arrays(inputs: Sequence[Value]) -> list[Any]:
    """Whether each input is channels-last, and then their arrays."""
    layouts = tuple(isinstance(x, ChannelsLast) for x in inputs)
    return [layouts, *stored_arrays(map(on_device, inputs))]


@builtin("Elementwise", internal=True, layout="own")
def elementwise(*inputs: Value, cluster: Cluster) -> Value:
    """One kernel, if the channels come last and each operand broadcasts as a layer's would."""
    values = dict(zip(cluster.inputs, inputs, strict=True))
    largest = max(inputs, key=lambda x: (math.prod(x.shape), x.ndim, isinstance(x, ChannelsLast)))
    parts = (
        cluster.join.inputs if cluster.join else [next(k for k in values if values[k] is largest)]
    )
    ndim, dtype = values[parts[0]].ndim, on_device(inputs[0]).dtype
    is_last = any(isinstance(values[name], ChannelsLast) for name in parts)
    if not (is_last or ndim == 2) or dtype not in FLOATS:
        return cluster.one_by_one(*inputs)
    if any(x.ndim > ndim for x in inputs) or any(values[name].ndim < ndim for name in parts):
        return cluster.one_by_one(*inputs)

    arrays = {name: _operand(x, ndim, name in cluster.vectors) for name, x in values.items()}
    arrays.update({name: in_channels_last(on_device(values[name]), ndim) for name in parts})
    rows = Rows(arrays[parts[0]].shape[:-1], tuple(arrays[name].shape[-1] for name in parts))
    joined = cluster.join.outputs[0] if cluster.join else parts[0]
    names, result = _formula(cluster, joined)
    spreads = [_spread_of(arrays[name], rows) for name in names]
    if None in spreads or not all(
        arrays[name].shape[:-1] == rows.leading and arrays[name].size for name in parts
    ):
        return cluster.one_by_one(*inputs)
    op = Channelwise(tuple(spreads), result.formula)  # type: ignore[arg-type]
    operands = [arrays[name].astype(dtype) for name in parts] + [arrays[name] for name in names]
    [y] = dispatch.run(Problem(op, rows, dtype), operands)
    return ChannelsLast(y) if is_last else y


@lru_cache(maxsize=4096)
def _formula(cluster: Cluster, first: str) -> tuple[list[str], Term]:
    """The names of the operands besides `first`, and the result."""
    nodes = [node for node in cluster.nodes if node is not cluster.join]
    read = {name for node in nodes for name in node.inputs}
    names = [name for name in cluster.inputs if name in read and name != first]
    terms: dict[str, Any] = {name: Term.of(x) for name, x in cluster.numbers.items()}
    terms.update({name: Term.variable(position) for position, name in enumerate([first, *names])})
    run_nodes(nodes, terms)
    return names, terms[cluster.nodes[-1].outputs[0]]


def _operand(x: Value, ndim: int, is_vector: bool) -> mx.array:
    array = on_device(x) if is_vector else in_channels_last(on_device(x), ndim)
    return array.reshape(-1) if array.shape[-1:] == (array.size,) else array


def _spread_of(x: mx.array, rows: Rows) -> tuple[Spread, mx.Dtype] | None:
    fitting = (spread for spread in _SPREADS if shape_of(spread, rows) == x.shape)
    spread = next(fitting, None)
    return (spread, x.dtype) if spread and x.dtype in FLOATS else None


@builtin("FusedPool", internal=True, layout="own")
def fused_pool(*inputs: Value, cluster: Cluster) -> Value:
    y, is_last = cluster.fused(*as_arrays(inputs))
    return ChannelsLast(y) if is_last else y
