"""MLX's elementwise primitives: how to run each, and how to write it in a kernel."""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.formula.graph import Node

FLOATS = (mx.float16, mx.bfloat16, mx.float32)


class Elementwise(NamedTuple):
    function: Callable[..., mx.array]
    # An expression over pool_vec operands {0}, {1} and {2}. Without one, MLX runs the primitive.
    text: str | None = None
    exact: bool = True  # whether every implementation gives the same bits


# The text of a step that goes lane by lane, through a struct of metal/transforms/elementwise.metal.
MAPPED = "pool_map<{result}, Pool{name}<{result}, {quick}>>({operands})"

COMPARISONS = ("Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual")
# Their results jump, so they show a last bit as comparisons do.
STEPS = ("Ceil", "Floor", "Round", "Sign")
# With the argument "loose", these take their cheapest float32 form, and need not round as MLX does.
LOOSE = ("Add", "Maximum", "Minimum", "Multiply", "Sigmoid", "Subtract")
_OTHER_EXACT = ("Abs", "LogicalAnd", "LogicalNot", "LogicalOr", "Negative")
_INEXACT = (
    *("Exp", "Expm1", "Log", "Log10", "Log1p", "Log2", "LogAddExp"),
    *("Cos", "Erf", "Sigmoid", "Sin", "Tanh"),
    *("Divide", "Power", "Rsqrt", "Sqrt"),
)
_LEFT_TO_MLX = (
    *("ArcCos", "ArcCosh", "ArcSin", "ArcSinh", "ArcTan", "ArcTan2", "ArcTanh"),
    *("BitwiseAnd", "BitwiseOr", "BitwiseXor", "FloorDivide", "LeftShift", "RightShift"),
    *("Conjugate", "Cosh", "ErfInv", "Imag", "Real", "Remainder", "Sinh", "Tan"),
)
_TEXTS: dict[str, str | None] = {
    "Add": "pool_add({0}, {1})",
    "AsType": "pool_cast<{result}>({0})",
    # Of two equal values, such as 0 and -0, MLX gives the second and the dialect the first.
    "Maximum": "pool_max({1}, {0})",
    "Minimum": "pool_min({1}, {0})",
    "Multiply": "pool_multiply({0}, {1})",
    "Select": "pool_select({0}, {1}, {2})",
    "Square": "pool_multiply({0}, {0})",
    "StopGradient": "{0}",
    "Subtract": "pool_subtract({0}, {1})",
    **dict.fromkeys((*COMPARISONS, *STEPS, *_OTHER_EXACT, *_INEXACT), MAPPED),
    **dict.fromkeys(_LEFT_TO_MLX),
}
# A primitive has the name of its function, but for case and underscores.
_FUNCTIONS = {name.replace("_", ""): x for name, x in vars(mx).items()} | {"select": mx.where}

ELEMENTWISE = {
    name: Elementwise(_FUNCTIONS[name.lower()], text, name not in _INEXACT)
    for name, text in _TEXTS.items()
}

# A cast to bool is not among them: MLX passes a gradient through it.
_ON_BOOLEANS = {*COMPARISONS, "LogicalAnd", "LogicalNot", "LogicalOr", "StopGradient"}


def has_text(node: Node) -> bool:
    """Whether a kernel can compute `node`. Kernels compute in floats, and only cast integers."""
    if node.primitive not in ELEMENTWISE or ELEMENTWISE[node.primitive].text is None:
        return False
    read = {source.dtype for source in node.inputs}
    if node.primitive == "AsType":
        read = {dtype for dtype in read if not mx.issubdtype(dtype, mx.integer)}
    gives_booleans = node.dtype == mx.bool_ and node.primitive in _ON_BOOLEANS
    return (
        node.size > 0 and (node.dtype in FLOATS or gives_booleans) and read <= {*FLOATS, mx.bool_}
    )
