"""Records what a function does to its arrays, as a graph.

`mx.export_function` reports each primitive with its arguments and shapes, but only after it has
dropped every stop_gradient. So the edges come from `mx.export_to_dot`, which shows the graph as it
was built, and the two are walked side by side.
"""

import io
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import mlx.core as mx

from mlxpool.core.problem import Arrays, Problem
from mlxpool.core.streams import current_stream
from mlxpool.fusion import graph
from mlxpool.fusion.graph import Node, Unfusable
from mlxpool.fusion.replay import REDUCTIONS
from mlxpool.runtime import backends, dispatch

_DROPPED = ("Copy", "StopGradient")
_RESHAPES = ("ExpandDims", "Flatten", "Reshape", "Squeeze", "Unflatten")
# Families of primitives that MLX tells apart by their first argument.
_FAMILIES = {
    "BitwiseBinary": ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift"),
    "Equal": ("Equal", "NaNEqual"),
    "Log": ("Log2", "Log10", "Log"),
    "Reduce": tuple(REDUCTIONS),
    "Sqrt": ("Sqrt", "Rsqrt"),
}
_MARKER = "mlxpool_marker_"
_metal_kernel: Any = mx.fast.metal_kernel
_tracing = ContextVar("mlxpool_tracing", default=False)


class _Step(NamedTuple):
    """One primitive of the graph as it was built, with the names that the dot file uses."""

    primitive: str
    inputs: list[str]
    outputs: list[str]


def in_trace() -> bool:
    return _tracing.get()


def trace(
    function: Callable[[Sequence[mx.array]], Sequence[mx.array]], like: Sequence[Any]
) -> list[Node]:
    """The graph of `function`'s results, on arrays with the shapes and types of `like`."""
    events: list[dict[str, Any]] = []
    problems: list[Problem] = []
    dot = io.StringIO()

    def mark(problem: Problem, arrays: Sequence[mx.array], stream: Any) -> Arrays:
        if stream != current_stream():
            raise Unfusable("it pools on another stream")
        problems.append(problem)
        return tuple(_marker(len(problems) - 1, problem, arrays))

    def traced(*arrays: mx.array) -> list[mx.array]:
        with backends.setting(dispatch.interceptor, mark), backends.setting(dispatch.listeners, ()):
            results = list(function(arrays))
        # Results may be one array twice, which could have only one name.
        named = {f"result{i}": mx.stop_gradient(array) for i, array in enumerate(results)}
        mx.export_to_dot(dot, **named)
        return results

    token = _tracing.set(True)
    try:
        mx.export_function(events.append, traced, *(mx.zeros(x.shape, x.dtype) for x in like))
    finally:
        _tracing.reset(token)
    return _assemble(_steps(dot.getvalue()), events, problems)


def _marker(number: int, problem: Problem, arrays: Sequence[mx.array]) -> list[mx.array]:
    """A kernel that never runs. It has no derivative, so a body that asks for one fails."""
    results = problem.op.results(problem)
    kernel = _metal_kernel(
        name=f"{_MARKER}{number}",
        input_names=[f"input{i}" for i in range(len(arrays))],
        output_names=[f"output{i}" for i in range(len(results))],
        source="",
    )
    return kernel(
        inputs=list(arrays),
        output_shapes=[shape for shape, _ in results],
        output_dtypes=[dtype for _, dtype in results],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
    )


def _steps(dot: str) -> list[_Step]:
    _, *parts = re.split(r'\{ \d+ \[label ="(.*)", shape=rectangle\]; \}', dot)
    return [
        _Step(name, re.findall(r'"(\w+)" -> \d', edges), re.findall(r'\d -> "(\w+)"', edges))
        for name, edges in zip(parts[::2], parts[1::2], strict=True)
    ]


def _assemble(steps: list[_Step], events: list[dict[str, Any]], pools: list[Problem]) -> list[Node]:
    header = {event["type"]: event for event in events}
    makers = {
        name: event
        for event in events
        if event["type"] == "primitive"
        for name, *_ in event["outputs"]
    }
    results = {f"result{i}": name for i, (name, *_) in enumerate(header["outputs"]["outputs"])}

    exported = dict(results)  # the export's name for each name in the dot file
    for step in reversed(steps):
        name = next(exported[output] for output in step.outputs if output in exported)
        if step.primitive in _DROPPED:
            exported[step.inputs[0]] = name
            continue
        for side, names in (("inputs", step.inputs), ("outputs", step.outputs)):
            exported.update(zip(names, (value[0] for value in makers[name][side]), strict=True))

    sources = {name: _literal(array) for name, array in header["constants"]["constants"]}
    for position, (name, shape, dtype) in enumerate(header["inputs"]["inputs"]):
        sources[name] = graph.make("Input", (), (position,), shape, dtype)
    nodes = {name: sources[known] for name, known in exported.items() if known in sources}
    for step in steps:
        inputs, first = [nodes[name] for name in step.inputs], step.outputs[0]
        if step.primitive == "Copy" or first in results:
            nodes[first] = inputs[0]
        elif step.primitive == "StopGradient":
            nodes[first] = graph.arithmetic("StopGradient", inputs[0])
        else:
            made = _results(makers[exported[first]], inputs, pools)
            nodes.update(zip(step.outputs, made, strict=True))
    return [nodes[name] for name in results]


def _literal(array: mx.array) -> Node:
    if array.ndim == 0 and array.dtype not in (mx.complex64, mx.uint64):
        return graph.constant(array.item(), array.dtype)
    return graph.make("Table", (), (graph.Table(array),), array.shape, array.dtype)


def _results(event: dict[str, Any], inputs: list[Node], pools: list[Problem]) -> list[Node]:
    primitive, arguments = event["name"], _frozen(event["arguments"])
    if primitive in _FAMILIES:
        primitive, arguments = _FAMILIES[primitive][arguments[0]], sum(arguments[1:], ())
    elif primitive in _RESHAPES:
        primitive, arguments = "Reshape", ()
    elif primitive in ("AsType", "Broadcast"):
        arguments = ()
    elif primitive == "Transpose":
        (arguments,) = arguments
    elif primitive == "CustomKernel":
        if not (marker := re.search(rf"{_MARKER}(\d+)", arguments[0])):
            raise Unfusable("it launches a custom kernel")
        primitive, arguments = "Pool", (pools[int(marker[1])],)
    return [
        graph.make(primitive, inputs, arguments, shape, dtype, result)
        for result, (_, shape, dtype) in enumerate(event["outputs"])
    ]


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def is_shapeless() -> bool:
    """Whether `mx.compile(shapeless=True)` is tracing. Only then is a mean's count an operation."""
    dot = io.StringIO()
    mx.export_to_dot(dot, mx.zeros(2).mean())
    return "NumberOfElements" in dot.getvalue()
