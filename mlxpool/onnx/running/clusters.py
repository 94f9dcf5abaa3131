"""Running several nodes as one kernel: a pool with its neighbours, or elementwise work alone."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import mlx.core as mx

from mlxpool.core.problem import Problem
from mlxpool.core.windows.rows import Rows
from mlxpool.fusion.capture.trust import Trusted
from mlxpool.fusion.interface import explain, fuse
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
from .execution import run_node
from .formulas import formula_of

_KERNEL_TYPES = (mx.float32, mx.float16, mx.bfloat16)
_SPREADS: tuple[Spread, ...] = ("channel", "sample", "cell")


@dataclass(frozen=True, eq=False)
class Block:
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

    def on_arrays(self, layouts: Sequence[bool], *arrays: mx.array) -> tuple[mx.array, bool]:
        """`one_by_one`, with whether each array is channels-last told apart from it."""
        pairs = zip(arrays, layouts, strict=True)
        y = self.one_by_one(*(ChannelsLast(x) if is_last else x for x, is_last in pairs))
        return stored_arrays([y])[0], isinstance(y, ChannelsLast)


@builtin("Elementwise", internal=True, layout="own")
def elementwise(*inputs: Value, block: Block) -> Value:
    """One kernel, if the channels come last and each operand broadcasts as a layer's would."""
    values = dict(zip(block.inputs, inputs, strict=True))
    largest = max(inputs, key=lambda x: (math.prod(x.shape), x.ndim, isinstance(x, ChannelsLast)))
    parts = block.join.inputs if block.join else [next(k for k in values if values[k] is largest)]
    ndim, dtype = values[parts[0]].ndim, on_device(inputs[0]).dtype
    is_last = any(isinstance(values[name], ChannelsLast) for name in parts)
    if not (is_last or ndim == 2) or dtype not in _KERNEL_TYPES:
        return block.one_by_one(*inputs)
    if any(x.ndim > ndim for x in inputs) or any(values[name].ndim < ndim for name in parts):
        return block.one_by_one(*inputs)

    arrays = {name: _operand(x, ndim, name in block.vectors) for name, x in values.items()}
    arrays.update({name: in_channels_last(on_device(values[name]), ndim) for name in parts})
    rows = Rows(arrays[parts[0]].shape[:-1], tuple(arrays[name].shape[-1] for name in parts))
    joined = block.join.outputs[0] if block.join else parts[0]
    names, formula = formula_of(block, joined)
    spreads = [_spread_of(arrays[name], rows) for name in names]
    if None in spreads or not all(
        arrays[name].shape[:-1] == rows.leading and arrays[name].size for name in parts
    ):
        return block.one_by_one(*inputs)
    op = Channelwise(tuple(spreads), formula)  # type: ignore[arg-type]
    operands = [arrays[name].astype(dtype) for name in parts] + [arrays[name] for name in names]
    [y] = dispatch.run(Problem(op, rows, dtype), operands)
    return ChannelsLast(y) if is_last else y


def _operand(x: Value, ndim: int, is_vector: bool) -> mx.array:
    array = on_device(x) if is_vector else in_channels_last(on_device(x), ndim)
    return array.reshape(-1) if array.shape[-1:] == (array.size,) else array


def _spread_of(x: mx.array, rows: Rows) -> tuple[Spread, mx.Dtype] | None:
    fitting = (spread for spread in _SPREADS if shape_of(spread, rows) == x.shape)
    spread = next(fitting, None)
    return (spread, x.dtype) if spread and x.dtype in _KERNEL_TYPES else None


@builtin("FusedPool", internal=True, layout="own")
def fused_pool(*inputs: Value, block: Block) -> Value:
    y, is_last = _fused(block)(*_arguments(inputs))
    return ChannelsLast(y) if is_last else y


def explain_block(block: Block, inputs: Sequence[Value]) -> Any:
    """The kernels of a block that has a pool, as `mlxpool.explain` reports them."""
    return explain(_fused(block), *_arguments(inputs))


def _arguments(inputs: Sequence[Value]) -> list[Any]:
    layouts = tuple(isinstance(x, ChannelsLast) for x in inputs)
    return [layouts, *stored_arrays(map(on_device, inputs))]


# A fused function holds what it has compiled, and cannot be pickled with its block.
_FUSED: WeakKeyDictionary[Block, Callable[..., tuple[mx.array, bool]]] = WeakKeyDictionary()


def _fused(block: Block) -> Callable[..., tuple[mx.array, bool]]:
    if block not in _FUSED:
        _FUSED[block] = fuse(Trusted(replace(block).on_arrays))
    return _FUSED[block]
