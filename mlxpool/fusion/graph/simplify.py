"""Rewrites a graph into fewer forms, with the same values and gradients beyond rounding."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import mlx.core as mx

from mlxpool.core.formula import graph
from mlxpool.core.formula.elementwise import ELEMENTWISE, FLOATS
from mlxpool.core.formula.graph import Node
from mlxpool.core.problem import Windowed
from mlxpool.core.windows.axes import Sliding
from mlxpool.fusion.graph import replay
from mlxpool.fusion.graph.views import VIEWS, Layout, NeedsCopy, View, beneath, cuts_of
from mlxpool.ops.average import Average, AverageGradient
from mlxpool.ops.extreme import Extreme
from mlxpool.ops.orders import GREATEST, LEAST

_LOGICAL = {"BitwiseAnd": "LogicalAnd", "BitwiseOr": "LogicalOr", "BitwiseXor": "NotEqual"}
_EXACT_COUNTS = 2**24  # in float32

Readers = Mapping[Node, Sequence[Node]]


def simplify(results: Sequence[Node]) -> list[Node]:
    results = graph.rewrite(results, _tidied)
    for rule in (_pooled_before_convolving, _pooled_before_negating, _global_pool_as_reduction):
        readers = graph.readers(results)
        shared = {*results, *(node for node in readers if len(readers[node]) > 1)}
        changes = {node: new for node in readers if (new := rule(node, readers, shared))}
        results = graph.redirect(results, changes)
    return with_deviations(results)


def with_deviations(results: Sequence[Node]) -> list[Node]:
    return graph.rewrite(results, _deviation)


def _tidied(node: Node) -> Node:
    primitive, inputs = node.primitive, node.inputs
    if primitive == "Full" and beneath(inputs[0]).primitive == "Constant":
        return graph.cast(inputs[0], node.dtype)
    if primitive in ("Broadcast", "Reshape") and node.size == inputs[0].size:
        return graph.view("Reshape", inputs[0], node.shape)
    if primitive in _LOGICAL and node.dtype == mx.bool_:
        return graph.make(_LOGICAL[primitive], inputs, (), node.shape, node.dtype)
    is_exact = primitive in ELEMENTWISE and ELEMENTWISE[primitive].exact and node.dtype in FLOATS
    if is_exact and all(beneath(source).primitive == "Constant" for source in inputs):
        return _folded(node)
    # Kernels sum floats only, so a count is made as one, and often used as one.
    counts = primitive == "Sum" and inputs[0].dtype == mx.bool_
    if counts and 0 < inputs[0].size <= node.size * _EXACT_COUNTS:
        total = graph.reduction("Sum", graph.cast(inputs[0], mx.float32), node.arguments)
        return graph.cast(total, node.dtype)
    if primitive == "AsType" and node.dtype in FLOATS and (count := _count(inputs[0])):
        return graph.cast(count, node.dtype)
    return node


def _folded(node: Node) -> Node:
    scalar = graph.make(node.primitive, map(beneath, node.inputs), (), (), node.dtype)
    with mx.stream(mx.cpu):
        (value,) = replay.Replay([scalar])([])
        return graph.view("Broadcast", graph.constant(value.item(), node.dtype), node.shape)


def _count(node: Node) -> Node | None:
    """The float that the integer `node` was cast from, if that counts booleans."""
    whole = node.inputs[0] if node.primitive == "Reshape" else node
    if whole.primitive != "AsType" or whole.dtype != mx.int32:
        return None
    (total,) = whole.inputs
    terms = total.inputs[0] if total.primitive == "Sum" else total
    counts = terms.primitive == "AsType" and terms.inputs[0].dtype == mx.bool_
    return graph.view("Reshape", total, node.shape) if counts else None


def pool_of(node: Node, *kinds: type) -> Windowed | None:
    """The problem of a pool of floats whose op is one of `kinds`."""
    if node.primitive != "Pool" or node.dtype not in FLOATS or not node.size:
        return None
    (problem,) = node.arguments
    return problem if type(problem.op) in kinds else None


def _pooled_before_convolving(node: Node, readers: Readers, shared: set[Node]) -> Node | None:
    """A true mean commutes with a 1x1 convolution, and with the bias after it."""
    problem = pool_of(node, Average)
    if problem is None or not _is_true_mean(problem):
        return None
    windows, (source,) = problem.windows, node.inputs
    convolution, bias = source.inputs if source.primitive == "Add" else (source, None)
    if convolution.primitive != "Convolution" or shared & {source, convolution}:
        return None
    x, weight = convolution.inputs
    strides, before, after, _, input_dilation, *_ = convolution.arguments
    pointwise = {*weight.shape[1:-1], *strides, *input_dilation} == {1} and {*before, *after} == {0}
    if not (pointwise and windows.channels_last and len(windows.leading) == 1):
        return None
    # Pooling first writes and reads one array, and spares doing so for the convolution's output.
    pooled_shape = (*node.shape[:-1], x.shape[-1])
    if node.size >= source.size or math.prod(pooled_shape) > source.size:
        return None
    if bias and not _varies_by_channel_only(bias):
        return None
    first = problem.replace(windows=windows._replace(channels=x.shape[-1]))
    pooled = graph.make("Pool", [x], (first,), pooled_shape, x.dtype)
    result = graph.make("Convolution", [pooled, weight], convolution.arguments, node.shape, x.dtype)
    if bias is None:
        return result
    return graph.arithmetic("Add", result, graph.view("Reshape", beneath(bias), node.shape[-1:]))


def _pooled_before_negating(node: Node, readers: Readers, shared: set[Node]) -> Node | None:
    """A maximum of `-x` is a minimum of `x`, which may share a kernel with another pool of `x`."""
    problem = pool_of(node, Extreme)
    if problem is None or node.inputs[0].primitive != "Negative":
        return None
    (x,), op = node.inputs[0].inputs, problem.op
    assert isinstance(op, Extreme)
    others = (pool_of(reader, Average, Extreme) for reader in readers[x])
    if not any(other and other.windows == problem.windows for other in others):
        return None
    opposite = replace(op, order=LEAST if op.order == GREATEST else GREATEST)
    pooled = graph.make("Pool", [x], (problem.replace(op=opposite),), node.shape, node.dtype)
    return graph.arithmetic("Negative", pooled)


def _is_true_mean(problem: Windowed) -> bool:
    assert isinstance(problem.op, Average | AverageGradient)
    windows, divisor = problem.windows, problem.op.divisor
    unpadded = all(
        axis.before == axis.after == 0 and (axis.out - 1) * axis.stride + axis.span <= axis.size
        for axis in windows.axes
        if isinstance(axis, Sliding)
    )
    return unpadded and (
        divisor.fixed is None or (not windows.adaptive and divisor.fixed == windows.taps)
    )


def _layout(node: Node) -> Layout | None:
    views = []
    while node.primitive in VIEWS:
        views.append(View.of(node))
        (node,) = node.inputs
    try:
        return Layout.dense(node.shape).through(tuple(reversed(views)))
    except NeedsCopy:
        return None


def _varies_by_channel_only(node: Node) -> bool:
    layout = _layout(node)
    return layout is not None and layout.strides == (*[0] * (len(node.shape) - 1), 1)


def _global_pool_as_reduction(node: Node, readers: Readers, shared: set[Node]) -> Node | None:
    """A pool with nothing before or beside it keeps its own kernels, which know more layouts."""
    problem = pool_of(node, Average, AverageGradient, Extreme)
    if problem is None or not problem.windows.whole or problem.windows.plane == 1:
        return None
    op, windows, (source,) = problem.op, problem.windows, node.inputs
    if not isinstance(op, Extreme) and not _is_true_mean(problem):
        return None
    if isinstance(op, AverageGradient):
        share = graph.arithmetic("Divide", graph.cast(source, mx.float32), windows.plane)
        return graph.view("Broadcast", graph.cast(share, node.dtype), node.shape)
    others = [other for other in readers[source] if other is not node]
    beside = any(other.size < source.size or other.primitive == "Subtract" for other in others)
    if not (beside or beneath(source).primitive in ELEMENTWISE or cuts_of(source)):
        return None
    axes = windows.frames()[0].spatial
    if isinstance(op, Extreme):
        return graph.make("GlobalPool", [source], (op, *axes), node.shape, node.dtype)
    total = graph.reduction("Sum", graph.cast(source, mx.float32), axes)
    return graph.cast(graph.arithmetic("Divide", total, windows.plane), node.dtype)


def _deviation(node: Node) -> Node:
    """A sum of squared distances from the mean needs only one pass."""
    if node.primitive != "Sum" or node.dtype not in FLOATS or not node.inputs[0].size:
        return node
    difference = _squared(_uncast(node.inputs[0]))
    if difference is None or difference.primitive != "Subtract":
        return node
    x, centre = difference.inputs
    if _layout(centre) != Layout.dense(node.shape).through((View("Broadcast", x.shape),)):
        return node
    mean = _uncast(beneath(centre))
    if mean.primitive not in ("Multiply", "Divide"):
        return node
    total, factor = mean.inputs
    if total.primitive == "Reshape":
        (total,) = total.inputs
    count = x.size // node.size
    wanted = graph.constant(1 / count if mean.primitive == "Multiply" else count, mean.dtype)
    if (
        total.primitive != "Sum"
        or total.arguments != node.arguments
        or beneath(factor) is not wanted
    ):
        return node
    if x not in (total.inputs[0], _uncast(total.inputs[0])):
        return node
    # Its gradient takes the mean in its own type, in which the sum may overflow.
    if node.dtype == mx.float16 != total.dtype:
        return node
    return graph.reduction("Deviation", graph.cast(x, node.dtype), node.arguments)


def _uncast(node: Node) -> Node:
    between_floats = node.primitive == "AsType" and {node.dtype, node.inputs[0].dtype} <= {*FLOATS}
    return node.inputs[0] if between_floats else node


def _squared(node: Node) -> Node | None:
    if node.primitive == "Power":
        is_square = beneath(node.inputs[1]) is graph.constant(2, node.dtype)
    else:
        is_square = node.primitive in ("Square", "Multiply") and node.inputs[0] is node.inputs[-1]
    return node.inputs[0] if is_square else None
