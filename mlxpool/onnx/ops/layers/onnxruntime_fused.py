"""What onnxruntime's graph optimiser writes for a convolutional network."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from ...graph.converter import BUILTINS, attributes_of, builtin
from ..windows import AUTO_PADS
from .activation import gelu, swish
from .convolution import conv, convolution
from .matrices import Matrix, gemm

DOMAIN = "com.microsoft."

_ACTIVATIONS = ("Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh")
_GEMM_ACTIVATIONS = (*_ACTIVATIONS, "Elu", "Selu", "Softplus", "Softsign")


def _activated(y: mx.array, activation: str | None, attributes: Mapping[str, Any]) -> mx.array:
    given = {name: x for name, x in attributes.items() if x is not None}
    return y if activation is None else BUILTINS[activation].function(y, **given)


@convolution(f"{DOMAIN}FusedConv", choices={"auto_pad": AUTO_PADS, "activation": _ACTIVATIONS})
@attributes_of(conv)
def fused_conv(
    x: mx.array,
    weight: mx.array,
    bias: mx.array | None = None,
    residual: mx.array | None = None,
    *,
    activation: str | None = None,
    activation_params: Sequence[float] = (),
    **window: Any,
) -> mx.array:
    y = conv(x, weight, bias, **window)
    names = ("min", "max") if activation == "Clip" else ("alpha", "beta")
    attributes = dict(zip(names, activation_params, strict=False))
    return _activated(y if residual is None else y + residual, activation, attributes)


@builtin(f"{DOMAIN}FusedGemm", choices={"activation": _GEMM_ACTIVATIONS})
@attributes_of(gemm)
def fused_gemm(
    a: mx.array,
    b: Matrix,
    c: mx.array | None = None,
    *,
    activation: str | None = None,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **product: Any,
) -> mx.array:
    attributes = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(gemm(a, b, c, **product), activation, attributes)


@builtin(f"{DOMAIN}FusedMatMul", choices={"transBatchA": [0], "transBatchB": [0]})
@attributes_of(gemm)
def fused_matmul(
    a: mx.array, b: mx.array, *, transBatchA: int = 0, transBatchB: int = 0, **product: Any
) -> mx.array:
    return gemm(a, b, **product)


# SiLU is written as a QuickGelu with an `alpha` of 1.
builtin(f"{DOMAIN}QuickGelu", layout="broadcast")(partial(swish, alpha=1.702))
builtin(f"{DOMAIN}Gelu", layout="broadcast")(lambda x: gelu(x))
