"""Fast, complete pooling for MLX."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING

try:
    import mlx.core  # noqa: F401
except ImportError as error:
    if sys.platform != "linux":
        raise
    raise ImportError(
        "MLX has no back end here. Install one with an extra: pip install 'mlxpool[cpu]', "
        f"'mlxpool[cuda12]' or 'mlxpool[cuda13]'. ({error})"
    ) from None

from mlxpool import nn, reference, stored
from mlxpool.api import functional
from mlxpool.api.downsampling import (
    blur_pool1d,
    blur_pool2d,
    fractional_max_pool2d,
    fractional_max_pool3d,
)
from mlxpool.api.functional import *  # noqa: F403
from mlxpool.api.groups import scatter_pool, scatter_softmax
from mlxpool.api.patching import patch, unpatch
from mlxpool.api.points import affine_grid, deformable_attention, grid_sample
from mlxpool.api.regions import multi_scale_roi_align, roi_align, roi_pool
from mlxpool.api.resizing import interpolate
from mlxpool.api.sequences import gem_pool, masked_pool, segment_pool, softmax_pool, stats_pool
from mlxpool.fusion.interface import explain, fuse, unfuse
from mlxpool.fusion.refusals import FusionWarning
from mlxpool.runtime.backends import exportable, use_backend
from mlxpool.runtime.explanation import Explanation
from mlxpool.runtime.gpu import KernelFailure, KernelWarning
from mlxpool.runtime.reliance import CompatibilityWarning
from mlxpool.runtime.tuning import TuningWarning

__version__ = "0.2.0"
__all__ = [
    "CompatibilityWarning",
    "Explanation",
    "FusionWarning",
    "KernelFailure",
    "KernelWarning",
    "TuningWarning",
    "affine_grid",
    "blur_pool1d",
    "blur_pool2d",
    "deformable_attention",
    "explain",
    "exportable",
    "fractional_max_pool2d",
    "fractional_max_pool3d",
    "fuse",
    "gem_pool",
    "grid_sample",
    "interpolate",
    "masked_pool",
    "multi_scale_roi_align",
    "nn",
    "patch",
    "reference",
    "roi_align",
    "roi_pool",
    "scatter_pool",
    "scatter_softmax",
    "segment_pool",
    "softmax_pool",
    "stats_pool",
    "unfuse",
    "unpatch",
    "use_backend",
]
if not TYPE_CHECKING:
    __all__ += functional.__all__

stored.publish(__name__)
stored.publish(nn.__name__)

if TYPE_CHECKING:
    from mlxpool import onnx as onnx
else:

    def __getattr__(name: str) -> ModuleType:
        # Importing onnx takes longer than everything else together, so it waits until it is used.
        if name == "onnx":
            return importlib.import_module("mlxpool.onnx")
        raise AttributeError(f"module 'mlxpool' has no attribute {name!r}")
