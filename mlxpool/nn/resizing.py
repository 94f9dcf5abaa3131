"""The layer of `interpolate`."""

from functools import partial

from typing_extensions import Never

from mlxpool.api import resizing
from mlxpool.api.resizing import ResizeMode, Scale
from mlxpool.core.arguments import Layout, Size, flag, one_of, optional_flag
from mlxpool.core.errors import BadType
from mlxpool.nn.base import Checks, UnaryLayer

__all__ = ["Upsample"]


class Upsample(UnaryLayer):
    """`torch.nn.Upsample`, with `antialias` too. See `mlxpool.interpolate`.

    Arguments go by keyword: PyTorch's first is a size, and that of `mlx.nn.Upsample` is a scale.
    """

    _function = resizing.interpolate

    def __init__(
        self,
        *by_position: Never,
        size: Size | None = None,
        scale_factor: Scale | None = None,
        mode: ResizeMode = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
        antialias: bool = False,
        layout: Layout = "channels_last",
    ) -> None:
        if by_position:
            given: tuple[object, ...] = by_position
            first = next((each for each in given if each is not None), 2)
            raise BadType(
                "Upsample takes its arguments by keyword, because the first is a size in PyTorch "
                f"and a scale in MLX: write size={first!r} or scale_factor={first!r}"
            )
        resizing.request(size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
        super().__init__(**locals())

    def _checks(self) -> Checks:
        optional = ("align_corners", "recompute_scale_factor")
        return {
            **super()._checks(),
            **{name: partial(optional_flag, name) for name in optional},
            "size": resizing.sizes,
            "scale_factor": resizing.scales,
            "mode": partial(one_of, "mode", choices=tuple(resizing.MODES)),
            "antialias": partial(flag, "antialias"),
        }
