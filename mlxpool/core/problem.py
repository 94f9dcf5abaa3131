"""One pooling call with every argument resolved. Back ends and the planner see only this."""

import math
from typing import Literal, NamedTuple

import mlx.core as mx

from mlxpool.core.windows import Axis


class Reduction(NamedTuple):
    """What becomes of a window's cells. Lp is `(gain * average(x ** power)) ** (1 / power)`."""

    kind: Literal["max", "avg", "lp", "unpool", "blend"]
    split_ties: bool = False
    count_padding: bool = False
    divisor: int | None = None  # None: the number of counted taps, window by window
    power: float = 1.0
    absolute: bool = False
    gain: int = 1


class Problem(NamedTuple):
    """An array of shape `(*leading, *spatial)` or, channels last, `(*leading, *spatial, C)`.

    Channels-first arrays have their channels among the leading axes, so `channels` is 1 and both
    layouts are the same thing to a kernel: samples of (depth, height, width, channels).
    """

    reduction: Reduction
    axes: tuple[Axis, ...]
    leading: tuple[int, ...]
    channels: int
    channels_last: bool
    dtype: mx.Dtype

    def shape(self, spatial: list[int]) -> tuple[int, ...]:
        return (*self.leading, *spatial, *([self.channels] if self.channels_last else []))

    @property
    def full_shape(self) -> tuple[int, ...]:
        return self.shape([axis.size for axis in self.axes])

    @property
    def pooled_shape(self) -> tuple[int, ...]:
        return self.shape([axis.out for axis in self.axes])

    @property
    def samples(self) -> int:
        return math.prod(self.leading)

    @property
    def plane(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def adaptive(self) -> bool:
        return any(axis.adaptive for axis in self.axes)

    @property
    def index_dtype(self) -> mx.Dtype:
        return mx.int32 if self.plane < 2**31 else mx.int64

    @property
    def sum_dtype(self) -> mx.Dtype:
        return mx.float64 if self.dtype == mx.float64 else mx.float32
