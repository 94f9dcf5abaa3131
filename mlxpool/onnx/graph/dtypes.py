"""Element types, and moving tensors between NumPy and MLX without changing them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import mlx.core as mx
import numpy as np
from onnx import TensorProto, helper

MLX_DTYPES: dict[int, mx.Dtype] = {
    TensorProto.BOOL: mx.bool_,
    TensorProto.INT8: mx.int8,
    TensorProto.INT16: mx.int16,
    TensorProto.INT32: mx.int32,
    TensorProto.INT64: mx.int64,
    TensorProto.UINT8: mx.uint8,
    TensorProto.UINT16: mx.uint16,
    TensorProto.UINT32: mx.uint32,
    TensorProto.UINT64: mx.uint64,
    TensorProto.BFLOAT16: mx.bfloat16,
    TensorProto.FLOAT16: mx.float16,
    TensorProto.FLOAT: mx.float32,
    TensorProto.DOUBLE: mx.float64,
}
NUMPY_DTYPES: dict[int, np.dtype] = {
    code: helper.tensor_dtype_to_np_dtype(code) for code in MLX_DTYPES
}
MLX_DTYPE_OF: dict[np.dtype, mx.Dtype] = {
    NUMPY_DTYPES[code]: dtype for code, dtype in MLX_DTYPES.items()
}


def onnx_type_name(code: int) -> str:
    """ONNX's name for an element type, such as ``FLOAT8E5M2``."""
    known = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code) if known else f"number {code}"


def check_types(*names: str) -> Callable[[Mapping[str, Any]], Iterator[str]]:
    """A converter's `check` of the attributes that name an element type."""

    def check(attributes: Mapping[str, Any]) -> Iterator[str]:
        for code in filter(None, map(attributes.get, names)):
            if code not in MLX_DTYPES:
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
