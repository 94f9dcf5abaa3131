"""Records what a function does to its arrays, as a graph.

`mx.export_function` reports each primitive with its arguments and shapes, but only after it has
dropped every stop_gradient. So the edges come from `mx.export_to_dot`, which shows the graph as it
was built, and the two are walked side by side.
"""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from mlxpool.core.formula import graph
from mlxpool.core.formula.graph import Node
from mlxpool.core.job import Spec
from mlxpool.core.problem import Arrays, Problem
from mlxpool.fusion.refusals import UNFUSED, Unfusable
from mlxpool.runtime import backends, dispatch
from mlxpool.runtime.reliance import relies_on

_DROPPED = ("Copy", "StopGradient")
# How many of a primitive's arguments say no more than its result's shape and type.
_IMPLIED = {
    **dict.fromkeys(("AsType", "Broadcast", "ExpandDims", "Reshape", "Squeeze"), 1),
    **dict.fromkeys(("Flatten", "Unflatten"), 2),
}
# Primitives whose first argument is their kind, in the order of MLX's enumerations.
_KINDS = {
    "BitwiseBinary": ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift"),
    "Equal": ("Equal", "NaNEqual"),
    "Log": ("Log2", "Log10", "Log"),
    "Reduce": ("And", "Or", "Sum", "Prod", "Min", "Max"),
    "Sqrt": ("Sqrt", "Rsqrt"),
}
_MARKER = "mlxpool_marker_"
_PRIMITIVE = re.compile(r'\{ \d+ \[label ="(.*)", shape=rectangle\]; \}')
_metal_kernel: Any = mx.fast.metal_kernel


@dataclass
class _Recording:
    # Every marker reads the first of these placeholders, so that MLX refuses to evaluate it.
    anchors: tuple[mx.array, mx.array]
    marks: list[tuple[str, tuple[Any, ...]]] = field(default_factory=list)


_recording: ContextVar[_Recording] = ContextVar("mlxpool_recording")


class _Step(NamedTuple):
    """One primitive of the graph as it was built, with the names that the dot file uses."""

    primitive: str
    inputs: list[str]
    outputs: list[str]


class Aside(NamedTuple):
    """What was built beside the graph, only to be looked at."""

    primitives: set[str]  # without the markers
    pools: tuple[Problem, ...]
    reads_graph: bool


@relies_on("the form in which MLX exports a graph", UNFUSED)
def exports_show_the_graph() -> bool:
    """Traces a member of each enumeration, a pair of results, and what an export drops."""

    def steps(arrays: Sequence[mx.array]) -> list[mx.array]:
        x = mx.rsqrt(mx.log10(mx.min(mx.stop_gradient(arrays[0]), 1, keepdims=True)))
        bits = mx.equal(x, x).astype(mx.int32)
        return [*mx.split(mx.left_shift(bits, bits), 2)]

    nodes = graph.ordered(trace_on(steps, [Spec((2, 3), mx.float32)]))
    names = " ".join(node.primitive + "*" * bool(node.arguments) for node in nodes)
    expected = "Input* StopGradient Min* Log10 Rsqrt Equal AsType LeftShift Split* Split*"
    return names == expected and _shows_shapeless()


def in_trace() -> bool:
    return _recording.get(None) is not None


def trace(function: Callable[[], Sequence[mx.array]]) -> list[Node]:
    """The graph of the arrays that `function` computes from its placeholders."""
    events: list[dict[str, Any]] = []
    marks: list[tuple[str, tuple[Any, ...]]] = []
    dot = io.StringIO()

    def traced(anchor: mx.array, other: mx.array) -> mx.array:
        with (
            backends.setting(_recording, _Recording((anchor, other), marks)),
            backends.setting(dispatch.interceptor, _mark_pool),
            backends.setting(dispatch.listeners, ()),
        ):
            results = list(function())
            (whole,) = mark("Results", (), results, [Spec((), mx.bool_)])
        mx.export_to_dot(dot, whole)
        return whole

    try:
        mx.export_function(events.append, traced, mx.zeros(8), mx.zeros(8))
    except ValueError as error:
        if hidden := re.search(r"Unable to get state for primitive (\w+)", str(error)):
            raise Unfusable(f"MLX does not show its {hidden[1]} primitive") from None
        raise
    return list(_assemble(_steps(dot.getvalue()), events, marks).inputs)


def trace_on(
    function: Callable[[Sequence[mx.array]], Sequence[mx.array]], like: Sequence[Any]
) -> list[Node]:
    """With placeholders of the shapes and types of `like`."""
    return trace(lambda: function([placeholder(*each) for each in enumerate(like)]))


def placeholder(position: int, like: Any) -> mx.array:
    return mark("Input", (position,), [], [Spec(like.shape, like.dtype)])[0]


def mark(
    primitive: str, arguments: tuple[Any, ...], arrays: Sequence[mx.array], results: Sequence[Spec]
) -> list[mx.array]:
    """A node of our own, as a kernel that never runs. A body that asks for its derivative fails."""
    if mx.float64 in (*(x.dtype for x in arrays), *(spec.dtype for spec in results)):
        raise Unfusable("it uses float64, which a GPU lacks")
    recording = _recording.get()
    recording.marks.append((primitive, arguments))
    kernel = _metal_kernel(
        name=f"{_MARKER}{len(recording.marks) - 1}_",
        input_names=[f"input{i}" for i in range(len(arrays) + 1)],
        output_names=[f"output{i}" for i in range(len(results))],
        source="",
    )
    return kernel(
        inputs=[recording.anchors[0], *arrays],
        output_shapes=[shape for shape, _ in results],
        output_dtypes=[dtype for _, dtype in results],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
    )


def _mark_pool(problem: Problem, arrays: Sequence[mx.array], stream: Any) -> Arrays:
    return tuple(mark("Pool", (problem,), arrays, problem.op.results(problem)))


@contextmanager
def trying() -> Iterator[Callable[[Sequence[mx.array]], Aside]]:
    """Markers made inside are no part of the graph. Yields a function that looks at results."""
    outer = _recording.get()
    inner = _Recording((outer.anchors[1], outer.anchors[1]))

    def look(results: Sequence[mx.array]) -> Aside:
        dot = io.StringIO()
        mx.export_to_dot(dot, *results, graph_anchor=outer.anchors[0])
        text = dot.getvalue()
        pools = tuple(arguments[0] for primitive, arguments in inner.marks if primitive == "Pool")
        reads_graph = outer.anchors[0] is not outer.anchors[1] and '"graph_anchor" ->' in text
        return Aside({*_PRIMITIVE.findall(text)} - {"CustomKernel"}, pools, reads_graph)

    with backends.setting(_recording, inner):
        yield look


def _steps(dot: str) -> list[_Step]:
    _, *parts = _PRIMITIVE.split(dot)
    return [
        _Step(name, re.findall(r'"(\w+)" -> \d', edges), re.findall(r'\d -> "(\w+)"', edges))
        for name, edges in zip(parts[::2], parts[1::2], strict=True)
    ]


def _assemble(steps: list[_Step], events: list[dict[str, Any]], marks: list[Any]) -> Node:
    header = {event["type"]: event for event in events}
    makers = {
        name: event
        for event in events
        if event["type"] == "primitive"
        for name, *_ in event["outputs"]
    }
    (last,), ((whole, *_),) = steps[-1].outputs, header["outputs"]["outputs"]

    exported = {last: whole}  # the export's name for each name in the dot file
    for step in reversed(steps):
        name = next(exported[output] for output in step.outputs if output in exported)
        if step.primitive in _DROPPED:
            exported[step.inputs[0]] = name
            continue
        for side, names in (("inputs", step.inputs), ("outputs", step.outputs)):
            exported.update(zip(names, (value[0] for value in makers[name][side]), strict=True))

    sources = {name: _literal(array) for name, array in header["constants"]["constants"]}
    anchor, *_ = header["inputs"]["inputs"][0]
    sources[anchor] = graph.constant(0, mx.bool_)  # which no node keeps
    nodes = {name: sources[known] for name, known in exported.items() if known in sources}
    for step in steps:
        if not nodes.keys() >= {*step.inputs}:
            raise Unfusable("it keeps an array from within a custom function")
        inputs, first = [nodes[name] for name in step.inputs], step.outputs[0]
        if step.primitive == "Copy":
            nodes[first] = inputs[0]
        elif step.primitive == "StopGradient":
            nodes[first] = graph.arithmetic("StopGradient", inputs[0])
        else:
            made = _results(makers[exported[first]], inputs, marks)
            nodes.update(zip(step.outputs, made, strict=True))
    return nodes[last]


def _literal(array: mx.array) -> Node:
    if array.ndim == 0 and array.dtype not in (mx.complex64, mx.uint64):
        return graph.constant(array.item(), array.dtype)
    return graph.make("Literal", (), (graph.LiteralArray(array),), array.shape, array.dtype)


def _results(event: dict[str, Any], inputs: list[Node], marks: list[Any]) -> list[Node]:
    """Brings MLX's spellings of one thing to one form. An argument that is not known stays."""
    primitive, arguments = event["name"], _frozen(event["arguments"])
    _, shape, dtype = event["outputs"][0]
    if primitive in _KINDS:
        primitive, arguments = _KINDS[primitive][arguments[0]], arguments[1:]
    if primitive in ("Transpose", *_KINDS["Reduce"]):
        arguments = (*arguments[0], *arguments[1:])
    if len(arguments) == _IMPLIED.get(primitive):
        if primitive == "AsType":
            return [_cast(inputs[0], dtype)]
        return [graph.view(primitive if primitive == "Broadcast" else "Reshape", inputs[0], shape)]
    if primitive == "Abs" and dtype == mx.complex64:  # which no function of MLX leaves complex
        return [graph.cast(graph.make(primitive, inputs, arguments, shape, mx.float32), dtype)]
    if primitive == "Slice":
        arguments = _sliced(shape, *arguments)
        if shape == inputs[0].shape and arguments[1:] == ((1,) * len(shape),):
            return inputs  # an axis of one cell, reversed
    elif primitive == "SliceUpdate":
        arguments = (arguments[0], *_sliced(inputs[1].shape, *arguments[1:]))
    elif primitive == "CustomKernel":
        if not (marker := re.search(rf"{_MARKER}(\d+)_", arguments[0])):
            raise Unfusable("it launches a custom kernel from a library")
        (primitive, arguments), inputs = marks[int(marker[1])], inputs[1:]
    return [
        graph.make(primitive, inputs, arguments, shape, dtype, result)
        for result, (_, shape, dtype) in enumerate(event["outputs"])
    ]


def _cast(source: Node, dtype: mx.Dtype) -> Node:
    is_magnitude = source.primitive == "AsType" and source.inputs[0].primitive == "Abs"
    if is_magnitude and source.dtype == mx.complex64 and source.inputs[0].dtype == dtype:
        return source.inputs[0]
    return graph.cast(source, dtype)


def _sliced(counts: Sequence[int], starts: Any, _: Any, steps: Any, *more: Any) -> tuple[Any, ...]:
    """An end may be negative or beyond the axis, and says no more than the count."""
    if not all(counts):
        return (0,) * len(counts), (1,) * len(counts), *more
    return starts, tuple(s if n > 1 else 1 for s, n in zip(steps, counts, strict=True)), *more


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def is_shapeless() -> bool:
    """Whether `mx.compile(shapeless=True)` is tracing. Only then is one cell really summed."""
    dot = io.StringIO()
    mx.export_to_dot(dot, mx.sum(mx.array([0.0]), keepdims=True, stream=mx.cpu))
    return "Sum" in dot.getvalue()


def _shows_shapeless() -> bool:
    answers = list[bool]()

    def ask(x: mx.array) -> mx.array:
        answers.append(is_shapeless())
        return x

    # MLX goes by a thread's outermost trace, and this one may be within another.
    with ThreadPoolExecutor(1) as fresh:
        fresh.submit(mx.export_function, lambda _: None, ask, mx.array(0), shapeless=True).result()
    return answers == [True]
