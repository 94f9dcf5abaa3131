"""Random numbers. They come from MLX's global generator, or from the node's own `seed`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from onnx import TensorProto

from ...graph.converter import attributes_of, builtin
from ...graph.dtypes import MLX_DTYPES, check_types
from ...graph.values import widened

RANDOM_OPS = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)

random = partial(builtin, check=check_types("dtype"))


def _key(seed: float | None) -> mx.array | None:
    return None if seed is None else mx.random.key(int(np.float32(seed).view(np.uint32)))


def _normal(
    shape: Any, dtype: mx.Dtype, *, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> mx.array:
    return mx.random.normal(shape, loc=mean, scale=scale, key=_key(seed)).astype(dtype)


def _uniform(
    shape: Any, dtype: mx.Dtype, *, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> mx.array:
    """Drawn in 16 bits if it is wanted so, since rounding afterwards would reach 1."""
    drawn = dtype if dtype.size == 2 else mx.float32
    return mx.random.uniform(low, high, shape, drawn, key=_key(seed)).astype(dtype)


def _distribution(op_type: str, draw: Callable[..., mx.array]) -> None:
    @random(op_type)
    @attributes_of(draw)
    def of_shape(*, shape: Sequence[int], dtype: int = TensorProto.FLOAT, **given: Any) -> mx.array:
        return draw(shape, MLX_DTYPES[dtype], **given)

    @random(f"{op_type}Like")
    @attributes_of(draw)
    def like(x: mx.array, *, dtype: int | None = None, **given: Any) -> mx.array:
        return draw(x.shape, _type(dtype, x), **given)


_distribution("RandomNormal", _normal)
_distribution("RandomUniform", _uniform)


@random("Bernoulli")
def bernoulli(x: mx.array, *, dtype: int | None = None, seed: float | None = None) -> mx.array:
    return (mx.random.uniform(shape=x.shape, key=_key(seed)) < x).astype(_type(dtype, x))


@random("Multinomial")
def multinomial(
    x: mx.array, *, dtype: int = TensorProto.INT32, sample_size: int = 1, seed: float | None = None
) -> mx.array:
    logits = mx.stop_gradient(widened(x))
    classes = mx.random.categorical(logits, num_samples=sample_size, key=_key(seed))
    return classes.astype(MLX_DTYPES[dtype])


def _type(dtype: int | None, like: mx.array) -> mx.Dtype:
    return like.dtype if dtype is None else MLX_DTYPES[dtype]
