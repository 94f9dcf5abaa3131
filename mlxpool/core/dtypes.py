"""MLX's element types as NumPy knows them."""

import mlx.core as mx
import numpy as np


def dtype_name(dtype: mx.Dtype | np.dtype) -> str:
    """The name that NumPy and MLX share for a type, such as ``float32``."""
    return str(dtype).removeprefix("mlx.core.")


def to_numpy(array: mx.array) -> np.ndarray:
    """Evaluate an MLX array and copy it to the host. bfloat16 widens to float32."""
    return np.array(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array)
