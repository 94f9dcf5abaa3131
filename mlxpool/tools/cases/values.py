"""Random arrays, described by their shape and made lazily on the device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx

LAST, FIRST = LAYOUTS = ("channels_last", "channels_first")
_MOST_DRAWN = 2**24  # beyond so many elements, samples repeat
_SCRAMBLE = 0x9E3779B1  # spreads a float's bits over all integers

Sizes = tuple[int, ...]
Form = Callable[[mx.array], mx.array]


def normal(noise: mx.array) -> mx.array:
    return noise


def sixteenths(noise: mx.array) -> mx.array:
    """Exact in every floating type, and coarse enough to tie."""
    return mx.round(noise * 16) / 16


def positive(noise: mx.array) -> mx.array:
    return mx.abs(sixteenths(noise))


def uniform(noise: mx.array) -> mx.array:
    """From 0 up to 1."""
    return mx.abs(noise) * 64 % 1


def two_nans(noise: mx.array) -> mx.array:
    """So few that a large window may hold none."""
    return mx.where((noise == noise.max()) | (noise == noise.min()), mx.nan, sixteenths(noise))


def special(noise: mx.array) -> mx.array:
    """Ties, among NaN, infinities and negative zeros."""
    choices = mx.array([mx.nan, mx.inf, -mx.inf, -mx.inf, -0.0, *[-2.0, -1.0, 0.0, 1.0] * 15])
    return choices[(uniform(noise) * len(choices)).astype(mx.int32)]


@dataclass(frozen=True)
class Values:
    """An operand: what `form` makes of normal noise.

    It takes the type under test and is differentiated, unless it is `fixed`, as a mask is.
    """

    shape: Sizes
    form: Form = sixteenths
    fixed: bool = False

    def made(self, dtype: mx.Dtype, seed: int) -> mx.array:
        (batch, *sample), key = self.shape, mx.random.key(seed)
        drawn = (min(batch, max(_MOST_DRAWN // math.prod(sample), 3)), *sample)
        x = mx.random.normal(drawn, key=key)
        whole = not self.fixed and mx.issubdtype(dtype, mx.integer)
        x = x.view(mx.uint32) * mx.array(_SCRAMBLE, mx.uint32) if whole else self.form(x)
        x = x if self.fixed else x.astype(dtype)
        return mx.contiguous(x if len(x) == batch else x[mx.arange(batch) % len(x)])


def laid_out(layout: str, batch: int, channels: int, *spatial: int) -> Sizes:
    return (batch, *spatial, channels) if layout == LAST else (batch, channels, *spatial)


def parts(layout: str, shape: Sequence[int]) -> tuple[int, int, Sizes]:
    """The batch, the channels and the spatial sizes."""
    batch, *rest = shape
    return (batch, rest[-1], (*rest[:-1],)) if layout == LAST else (batch, rest[0], (*rest[1:],))
