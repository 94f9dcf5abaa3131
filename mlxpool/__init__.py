"""Fast, complete pooling for MLX."""

import importlib
import sys
from types import ModuleType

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
from mlxpool.api.downsampling import (
    blur_pool1d,
    blur_pool2d,
    fractional_max_pool2d,
    fractional_max_pool3d,
)
from mlxpool.api.functional import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    global_avg_pool,
    global_max_pool,
    lp_pool1d,
    lp_pool2d,
    lp_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    max_unpool1d,
    max_unpool2d,
    max_unpool3d,
)
from mlxpool.api.minimum import min_pool1d, min_pool2d, min_pool3d
from mlxpool.api.patching import patch, unpatch
from mlxpool.api.regions import multi_scale_roi_align, roi_align, roi_pool
from mlxpool.api.sequences import gem_pool, masked_pool, segment_pool, stats_pool
from mlxpool.fusion.interface import explain, fuse, unfuse
from mlxpool.fusion.refusals import FusionWarning
from mlxpool.runtime.backends import exportable, use_backend
from mlxpool.runtime.explanation import Explanation
from mlxpool.runtime.gpu import KernelFailure, KernelWarning
from mlxpool.runtime.internals import CompatibilityWarning
from mlxpool.runtime.tuning import TuningWarning

__version__ = "0.1.0"
__all__ = [
    "CompatibilityWarning",
    "Explanation",
    "FusionWarning",
    "KernelFailure",
    "KernelWarning",
    "TuningWarning",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "blur_pool1d",
    "blur_pool2d",
    "explain",
    "exportable",
    "fractional_max_pool2d",
    "fractional_max_pool3d",
    "fuse",
    "gem_pool",
    "global_avg_pool",
    "global_max_pool",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "masked_pool",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
    "min_pool1d",
    "min_pool2d",
    "min_pool3d",
    "multi_scale_roi_align",
    "nn",
    "patch",
    "reference",
    "roi_align",
    "roi_pool",
    "segment_pool",
    "stats_pool",
    "unfuse",
    "unpatch",
    "use_backend",
]

stored.publish(__name__)
stored.publish(nn.__name__)


def __getattr__(name: str) -> ModuleType:
    # Importing onnx takes longer than everything else together, so it waits until it is used.
    if name == "onnx":
        return importlib.import_module("mlxpool.onnx")
    raise AttributeError(f"module 'mlxpool' has no attribute {name!r}")
