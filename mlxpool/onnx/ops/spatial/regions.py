"""Pools over boxes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import mlx.core as mx

from mlxpool.api import regions
from mlxpool.core.arguments import layout_name
from mlxpool.core.errors import Declined
from mlxpool.ops.regions.roi_align import AlignedAverage, AlignedMax

from ...graph.converter import builtin

REGION_OPS = ("RoiAlign", "MaxRoiPool")

_HALF_PIXEL_SINCE = 16


def _check(attributes: Mapping[str, Any]) -> Iterator[str]:
    sides = [attributes.get(name, 1) for name in ("output_height", "output_width")]
    try:
        regions.bins(attributes.get("pooled_shape", sides))
        regions.scale(attributes.get("spatial_scale", 1.0))
        regions.samples(attributes.get("sampling_ratio", 0))
    except Declined as error:
        yield str(error)


@builtin(
    "RoiAlign",
    layout="first_input",
    choices={
        "mode": ("avg", "max"),
        "coordinate_transformation_mode": ("half_pixel", "output_half_pixel"),
    },
    check=_check,
)
def roi_align(
    x: mx.array,
    rois: mx.array,
    batch_indices: mx.array,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
    channels_last: bool,
) -> mx.array:
    if rois.shape[1:] != (4,) or batch_indices.shape != rois.shape[:1]:
        raise ValueError(
            f"rois and batch_indices must be (K, 4) and (K,), not {rois.shape} and "
            f"{batch_indices.shape}"
        )
    default = "half_pixel" if opset >= _HALF_PIXEL_SINCE else "output_half_pixel"
    sampling = (
        regions.samples(sampling_ratio),
        (coordinate_transformation_mode or default) == "half_pixel",
    )
    op = AlignedAverage(*sampling) if mode == "avg" else AlignedMax(*sampling, corners=True)
    boxes = mx.concatenate([part.astype(mx.float32) for part in (batch_indices[:, None], rois)], 1)
    size = (output_height, output_width)
    return regions.pool_boxes(op, x, boxes, size, spatial_scale, layout_name(channels_last))


@builtin("MaxRoiPool", layout="first_input", check=_check)
def max_roi_pool(
    x: mx.array,
    rois: mx.array,
    *,
    pooled_shape: Sequence[int],
    spatial_scale: float = 1.0,
    channels_last: bool,
) -> mx.array:
    return regions.roi_pool(x, rois, pooled_shape, spatial_scale, layout=layout_name(channels_last))
