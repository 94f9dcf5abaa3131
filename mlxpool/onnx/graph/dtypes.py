"""Element types, and moving tensors between NumPy and MLX without changing them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import mlx.core as mx
import numpy as np
from onnx import TensorProto, helper

from mlxpool.core.dtypes import dtype_name

_INTEGERS = (mx.int8, mx.int16, mx.int32, mx.int64, mx.uint8, mx.uint16, mx.uint32, mx.uint64)
_DTYPES = (mx.bool_, *_INTEGERS, mx.bfloat16, mx.float16, mx.float32, mx.float64)

MLX_DTYPE_OF = {np.dtype(dtype_name(dtype)): dtype for dtype in _DTYPES}
# By ONNX's number for the type.
NUMPY_DTYPES = {int(helper.np_dtype_to_tensor_dtype(x)): x for x in MLX_DTYPE_OF}
MLX_DTYPES = {code: MLX_DTYPE_OF[dtype] for code, dtype in NUMPY_DTYPES.items()}


def onnx_type_name(code: int) -> str:
    """ONNX's name for an element type, such as ``FLOAT8E5M2``."""
    known = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code) if known else f"number {code}"


def check_types(*names: str) -> Callable[[Mapping[str, Any]], Iterator[str]]:
    """A converter's `check` of the attributes that name an element type."""

    def check(attributes: Mapping[str, Any]) -> Iterator[str]:
        for name in attributes.keys() & names:
            # Where the type may be left out, 0 says so.
            if (code := attributes[name]) not in MLX_DTYPES and (code or name == "to"):
                yield f"type {onnx_type_name(code)} is not supported"

    return check


def is_floating(dtype: mx.Dtype | np.dtype) -> bool:
    """Whether a NumPy or MLX type is floating point, bfloat16 included."""
    return "float" in str(dtype)


def to_mlx(array: np.ndarray) -> mx.array:
    """Copy a NumPy array into a row-contiguous MLX array of the same type."""
    dtype = MLX_DTYPE_OF[array.dtype]
    if dtype == mx.bfloat16:
        array = array.astype(np.float32)
    return mx.array(np.asarray(array, order="C"), dtype=dtype)
