"""Layers over whole sequences and planes."""

from functools import partial
from typing import TYPE_CHECKING, Generic, Literal, overload

import mlx.core as mx

from mlxpool.api import operands, sequences
from mlxpool.api.operands import Integers, Weights
from mlxpool.api.sequences import MaskedMode, PaddingSide, SegmentMode
from mlxpool.core import arguments
from mlxpool.core.arguments import Indexed, Layout
from mlxpool.nn.base import Checks, Indices, Layer, Module, layers_of

_TOKEN_CHECKS: Checks = {
    "axis": lambda axis: axis is None or arguments.integer("axis", axis, -64, 64),
    "layout": lambda layout: layout is None or arguments.channels_last(layout),
    "padding_side": partial(arguments.one_of, "padding_side", choices=sequences.PADDING_SIDES),
    "return_indices": partial(arguments.flag, "return_indices"),
    **{
        name: partial(operands.number, name, lowest=0)
        for name in ("correction", "eps", "min_variance")
    },
}


class MaskedPool(Layer):
    """Applies `mlxpool.masked_pool` to a padded batch and its mask or lengths."""

    _function = sequences.masked_pool

    def __init__(
        self,
        mode: MaskedMode = "mean",
        *,
        axis: int | None = None,
        padding_side: PaddingSide = "right",
        layout: Layout | None = None,
    ) -> None:
        super().__init__(**locals())

    def _checks(self) -> Checks:
        return {
            **_TOKEN_CHECKS,
            "mode": partial(arguments.one_of, "mode", choices=sequences.MASKED_MODES),
        }

    def __call__(
        self, x: mx.array, mask: Weights | None = None, *, lengths: Integers | None = None
    ) -> mx.array:
        return self._pool(x, mask, lengths=lengths)


class SegmentPool(Layer, Generic[Indices]):
    """Applies `mlxpool.segment_pool` to packed rows and their offsets."""

    _function = sequences.segment_pool

    def __init__(
        self,
        mode: SegmentMode = "mean",
        *,
        axis: int | None = None,
        return_indices: Indices = False,  # type: ignore[assignment]
        layout: Layout | None = None,
    ) -> None:
        super().__init__(**locals())

    def _checks(self) -> Checks:
        return {
            **_TOKEN_CHECKS,
            "mode": partial(arguments.one_of, "mode", choices=sequences.SEGMENT_MODES),
        }

    @overload
    def __call__(
        self: "SegmentPool[Literal[False]]", x: mx.array, offsets: Integers
    ) -> mx.array: ...
    @overload
    def __call__(self: "SegmentPool[Literal[True]]", x: mx.array, offsets: Integers) -> Indexed: ...
    @overload
    def __call__(
        self: "SegmentPool[bool]", x: mx.array, offsets: Integers
    ) -> mx.array | Indexed: ...
    def __call__(self, x: mx.array, offsets: Integers) -> mx.array | Indexed:
        return self._pool(x, offsets)


class StatsPool(Layer):
    """Applies `mlxpool.stats_pool` to a batch and any lengths or weights."""

    _function = sequences.stats_pool

    def __init__(
        self,
        correction: float = 1,
        *,
        eps: float = 0.0,
        min_variance: float = 0.0,
        axis: int | None = None,
        padding_side: PaddingSide = "right",
        layout: Layout | None = None,
    ) -> None:
        super().__init__(**locals())

    def _checks(self) -> Checks:
        return _TOKEN_CHECKS

    def __call__(
        self, x: mx.array, lengths: Integers | None = None, weights: Weights | None = None
    ) -> mx.array:
        return self._pool(x, lengths, weights)


class GeMPool(Module):
    """Applies `mlxpool.gem_pool`. Its exponent is the parameter `p`, which `freeze()` holds fixed.

    A number gives `p` the shape (1,). An array may have one value for each channel.
    """

    def __init__(
        self,
        p: float | mx.array = 3.0,
        eps: float = 1e-6,
        *,
        keepdims: bool = True,
        layout: Layout = "channels_last",
    ) -> None:
        super().__init__()
        arguments.channels_last(layout)
        self.p = (
            operands.floating("p", p) if isinstance(p, mx.array) else mx.array([sequences.power(p)])
        )
        self.eps = operands.number("eps", eps, sequences.SMALLEST_EPS)
        self.keepdims, self.layout = arguments.flag("keepdims", keepdims), layout

    def __call__(self, x: mx.array) -> mx.array:
        return sequences.gem_pool(x, self.p, self.eps, keepdims=self.keepdims, layout=self.layout)

    def _extra_repr(self) -> str:
        return f"eps={self.eps}, keepdims={self.keepdims}, layout={self.layout!r}"


if not TYPE_CHECKING:
    __all__ = layers_of(__name__)
