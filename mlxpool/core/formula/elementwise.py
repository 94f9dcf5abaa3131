"""MLX's elementwise primitives: how to run each, and how to write it in a kernel."""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.formula.graph import Node

FLOATS = (mx.float16, mx.bfloat16, mx.float32)


Functions = dict[str, Callable[..., mx.array]]


class Elementwise(NamedTuple):
    function: Callable[..., mx.array]
    # An expression over pool_vec operands {0}, {1} and {2}. Without one, MLX runs the primitive.
    text: str | None = None
    exact: bool = True  # whether every implementation gives the same bits


def _mapped(
    name: str, function: Callable[..., mx.array], exact: bool = True
) -> tuple[str, Elementwise]:
    text = f"pool_map<{{result}}, Pool{name}<{{result}}, {{quick}}>>({{operands}})"
    return name, Elementwise(function, text, exact)


COMPARISONS: Functions = {
    "Equal": mx.equal,
    "Greater": mx.greater,
    "GreaterEqual": mx.greater_equal,
    "Less": mx.less,
    "LessEqual": mx.less_equal,
    "NotEqual": mx.not_equal,
}
# Their results jump, so they show a last bit as comparisons do.
STEPS: Functions = {"Ceil": mx.ceil, "Floor": mx.floor, "Round": mx.round, "Sign": mx.sign}
_OTHER_EXACT: Functions = {
    "Abs": mx.abs,
    "LogicalAnd": mx.logical_and,
    "LogicalNot": mx.logical_not,
    "LogicalOr": mx.logical_or,
    "Negative": mx.negative,
}
_INEXACT: Functions = {
    "Cos": mx.cos,
    "Divide": mx.divide,
    "Erf": mx.erf,
    "Exp": mx.exp,
    "Expm1": mx.expm1,
    "Log": mx.log,
    "Log10": mx.log10,
    "Log1p": mx.log1p,
    "Log2": mx.log2,
    "LogAddExp": mx.logaddexp,
    "Power": mx.power,
    "Rsqrt": mx.rsqrt,
    "Sigmoid": mx.sigmoid,
    "Sin": mx.sin,
    "Sqrt": mx.sqrt,
    "Tanh": mx.tanh,
}
_LEFT_TO_MLX: Functions = {
    "ArcCos": mx.arccos,
    "ArcCosh": mx.arccosh,
    "ArcSin": mx.arcsin,
    "ArcSinh": mx.arcsinh,
    "ArcTan": mx.arctan,
    "ArcTan2": mx.arctan2,
    "ArcTanh": mx.arctanh,
    "BitwiseAnd": mx.bitwise_and,
    "BitwiseOr": mx.bitwise_or,
    "BitwiseXor": mx.bitwise_xor,
    "Conjugate": mx.conjugate,
    "Cosh": mx.cosh,
    "ErfInv": mx.erfinv,
    "FloorDivide": mx.floor_divide,
    "Imag": mx.imag,
    "LeftShift": mx.left_shift,
    "Real": mx.real,
    "Remainder": mx.remainder,
    "RightShift": mx.right_shift,
    "Sinh": mx.sinh,
    "Tan": mx.tan,
}

ELEMENTWISE: dict[str, Elementwise] = dict(
    [
        ("Add", Elementwise(mx.add, "pool_add({0}, {1})")),
        ("AsType", Elementwise(mx.astype, "pool_cast<{result}>({0})")),
        # Of two equal values, such as 0 and -0, MLX gives the second and the dialect the first.
        ("Maximum", Elementwise(mx.maximum, "pool_max({1}, {0})")),
        ("Minimum", Elementwise(mx.minimum, "pool_min({1}, {0})")),
        ("Multiply", Elementwise(mx.multiply, "pool_multiply({0}, {1})")),
        ("Select", Elementwise(mx.where, "pool_select({0}, {1}, {2})")),
        ("Square", Elementwise(mx.square, "pool_multiply({0}, {0})")),
        ("StopGradient", Elementwise(mx.stop_gradient, "{0}")),
        ("Subtract", Elementwise(mx.subtract, "pool_subtract({0}, {1})")),
        *(_mapped(*item) for item in {**COMPARISONS, **STEPS, **_OTHER_EXACT}.items()),
        *(_mapped(name, function, False) for name, function in _INEXACT.items()),
        *((name, Elementwise(function)) for name, function in _LEFT_TO_MLX.items()),
    ]
)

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
