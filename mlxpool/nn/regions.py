"""Layers over boxes. Constructors follow `torchvision.ops`."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import mlx.core as mx

from mlxpool.api import operands, regions
from mlxpool.api.regions import AlignMode, Boxes
from mlxpool.core import arguments
from mlxpool.core.arguments import Layout, Size
from mlxpool.core.errors import BadType, BadValue
from mlxpool.nn.base import Checks, Layer, layers_of


def _names(featmap_names: Any) -> None:
    if not isinstance(featmap_names, (list, tuple)) or not featmap_names:
        raise BadType(f"featmap_names must be a list of keys, but got {featmap_names!r}")


class _RegionLayer(Layer):
    def _checks(self) -> Checks:
        return {
            **super()._checks(),
            "output_size": regions.bins,
            "spatial_scale": regions.scale,
            "sampling_ratio": regions.samples,
            "aligned": partial(arguments.flag, "aligned"),
            "mode": partial(arguments.one_of, "mode", choices=regions.ALIGN_MODES),
            "featmap_names": _names,
            "canonical_scale": partial(regions.canonical, canonical_level=0),
            "canonical_level": partial(regions.canonical, 1),
        }


class RoIAlign(_RegionLayer):
    """Applies `mlxpool.roi_align` to a feature map and its boxes."""

    _function = regions.roi_align

    def __init__(
        self,
        output_size: Size,
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = False,
        *,
        mode: AlignMode = "avg",
        layout: Layout = "channels_last",
    ) -> None:
        super().__init__(**locals())

    def __call__(self, x: mx.array, boxes: Boxes) -> mx.array:
        return self._pool(x, boxes)


class RoIPool(_RegionLayer):
    """Applies `mlxpool.roi_pool` to a feature map and its boxes."""

    _function = regions.roi_pool

    def __init__(
        self, output_size: Size, spatial_scale: float = 1.0, *, layout: Layout = "channels_last"
    ) -> None:
        super().__init__(**locals())

    def __call__(self, x: mx.array, boxes: Boxes) -> mx.array:
        return self._pool(x, boxes)


class MultiScaleRoIAlign(_RegionLayer):
    """Applies `mlxpool.multi_scale_roi_align` to the named maps of a feature pyramid.

    It is called with a dict of maps, fine to coarse, the boxes in pixels, and each image's (height,
    width). A map's scale is the power of two nearest to its height over the greatest image's.
    """

    def __init__(
        self,
        featmap_names: Sequence[str],
        output_size: Size,
        sampling_ratio: int,
        *,
        canonical_scale: float = 224,
        canonical_level: int = 4,
        aligned: bool = False,
        layout: Layout = "channels_last",
    ) -> None:
        super().__init__(**locals())

    def __call__(
        self, x: Mapping[str, mx.array], boxes: Boxes, image_shapes: Sequence[Sequence[int]]
    ) -> mx.array:
        options = self._options()
        names = options.pop("featmap_names")
        if not isinstance(x, Mapping):
            raise BadType(f"x must be a dict of feature maps, but is a {type(x).__name__}")
        features = [operands.array(f"x[{name!r}]", x[name]) for name in x if name in names]
        if not features:
            raise BadValue(f"x has none of featmap_names {names}; its keys are {list(x)}")
        if not isinstance(image_shapes, (list, tuple)) or not image_shapes:
            raise BadValue(f"image_shapes must list each (height, width), but got {image_shapes!r}")
        height = max(arguments.sizes("image_shapes", shape, 2)[0] for shape in image_shapes)
        dim = 1 if arguments.channels_last(options["layout"]) else 2
        # A map of the wrong rank gets its error from the function.
        rows = [max(each.shape[dim], 1) if each.ndim == 4 else 1 for each in features]
        scales = [2.0 ** round(math.log2(count / height)) for count in rows]
        return regions.multi_scale_roi_align(features, boxes, spatial_scales=scales, **options)


if not TYPE_CHECKING:
    __all__ = layers_of(__name__)
