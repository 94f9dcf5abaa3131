"""The pooling functions on NumPy arrays: the oracle that every back end is tested against.

Signatures are those of `mlxpool`, without `stream`. Floats are computed and returned in float64;
integers keep their type. `vjp` gives gradients. Each window is listed cell by cell and reduced,
with no code shared with the rest of mlxpool, so the two are unlikely to make the same mistake.
"""

from .downsampling import blur_pool1d, blur_pool2d, fractional_max_pool2d, fractional_max_pool3d
from .functions import (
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
    min_pool1d,
    min_pool2d,
    min_pool3d,
)
from .gradients import vjp
from .regions import multi_scale_roi_align, roi_align, roi_pool
from .sequences import gem_pool, masked_pool, segment_pool, stats_pool

__all__ = [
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
    "fractional_max_pool2d",
    "fractional_max_pool3d",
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
    "roi_align",
    "roi_pool",
    "segment_pool",
    "stats_pool",
    "vjp",
]
