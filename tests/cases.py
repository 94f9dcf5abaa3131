"""A call of a window pool that a test writes out, and its comparison with the reference."""

from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

import mlxpool
from mlxpool import reference
from mlxpool.core.dtypes import dtype_name, to_numpy
from tests.comparing import assert_close

FLOATS = (mx.float32, mx.float16, mx.bfloat16)
INTEGERS = (mx.int8, mx.uint8, mx.int16, mx.uint16, mx.int32, mx.uint32, mx.int64, mx.uint64)


@dataclass
class Case:
    """`shape` is (N, C, *spatial) in either layout."""

    function: str
    shape: tuple
    options: dict = field(default_factory=dict)
    layout: str = "channels_last"
    dtype: mx.Dtype = mx.float32
    values: str = "normal"  # or "ties", or "special": ties with NaN and infinities

    @property
    def is_max(self):
        return "max" in self.function or "min" in self.function

    def input(self, seed=0):
        rng = np.random.default_rng(seed)
        batch, channels, *spatial = self.shape
        shape = (batch, *spatial, channels) if self.layout == "channels_last" else self.shape
        if self.dtype in INTEGERS:
            info = np.iinfo(dtype_name(self.dtype))
            few = np.array([info.min, info.min, info.min + 1, 5, info.max - 1], info.dtype)
            return mx.array(rng.choice(few, shape))
        data = rng.normal(size=shape) if self.values == "normal" else rng.integers(-2, 2, shape)
        if self.values == "special":
            special = rng.choice([np.nan, np.inf, -np.inf, -np.inf, -0.0], shape)
            data = np.where(rng.random(shape) < 0.08, special, data)
        if "lp" in self.function and self.options["norm_type"] != 2:
            data = np.abs(data)
        return mx.array(data.astype(np.float32)).astype(self.dtype)

    def __call__(self, x, library=mlxpool, **more):
        return getattr(library, self.function)(x, **self.options, layout=self.layout, **more)

    def check_values(self, x=None):
        x = self.input() if x is None else x
        result = self(x)
        assert result.dtype == x.dtype
        assert_close(result, self(to_numpy(x), reference), exact=self.is_max)

    def check_indices(self, x=None):
        x = self.input() if x is None else x
        values, indices = self(x, return_indices=True)
        expected = self(to_numpy(x), reference, return_indices=True)
        assert indices.dtype == mx.int32
        assert_close(values, expected[0], exact=True)
        assert_close(indices, expected[1])

    def gradient(self, x, **more):
        """A cotangent, and the gradient that it gives."""
        with mlxpool.use_backend("mlx"):
            shape = self(x).shape
        cotangent = mx.array(np.random.default_rng(1).normal(size=shape)).astype(x.dtype)
        return cotangent, mx.vjp(lambda x: self(x, **more), [x], [cotangent])[1][0]

    def check_gradient(self, x=None, **more):
        x = self.input() if x is None else x
        cotangent, gradient = self.gradient(x, **more)
        expected = reference.vjp(
            getattr(reference, self.function),
            to_numpy(x),
            to_numpy(cotangent),
            **self.options,
            layout=self.layout,
            **more,
        )
        assert gradient.dtype == x.dtype
        assert_close(gradient, expected)
