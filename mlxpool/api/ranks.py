"""Makes `max_pool1d`, `max_pool2d` and their like from one definition."""

# mypy: disable-error-code="overload-overlap"
# pyright: reportOverlappingOverload=false
import inspect
from collections.abc import Callable
from functools import partial
from typing import Concatenate, Literal, ParamSpec, Protocol, TypeVar

import mlx.core as mx
from typing_extensions import overload

from mlxpool.core.arguments import Indexed, Layout, OutputSize, Padding, Ratio, Size, Ties
from mlxpool.core.streams import StreamOrDevice

_First = TypeVar("_First")
_Rest = ParamSpec("_Rest")
_Result = TypeVar("_Result")

_AXES = {1: "L", 2: "H, W", 3: "D, H, W"}


def given(
    function: Callable[Concatenate[_First, _Rest], _Result], first: _First
) -> Callable[_Rest, _Result]:
    """`partial`, with the other parameters still known to a type checker."""
    return partial(function, first)


def each(
    stem: str, function: Callable[Concatenate[int, _Rest], _Result], *ranks: int
) -> list[Callable[_Rest, _Result]]:
    """`function` takes the rank first. Its docstring may name the `{stem}` and the `{shapes}`."""

    def of_rank(rank: int) -> Callable[_Rest, _Result]:
        def pool(*args: _Rest.args, **kwargs: _Rest.kwargs) -> _Result:
            return function(rank, *args, **kwargs)

        text = getattr(function, "func", function).__doc__ or ""
        shapes = f"(N, {_AXES[rank]}, C) or, channels first, (N, C, {_AXES[rank]})"
        pool.__name__ = pool.__qualname__ = f"{stem}{rank}d"
        pool.__doc__ = text.format(shapes=shapes, stem=stem.removesuffix("_pool"))
        vars(pool)["__signature__"] = inspect.signature(given(function, rank))
        return pool

    return [of_rank(rank) for rank in ranks]


# What a type checker is told of the pools whose result depends on `return_indices`. The first
# overload takes every call that leaves it out. A test compares each with its function.
# fmt: off
class ExtremePool(Protocol):
    @overload
    def __call__(
        self, x: mx.array, kernel_size: Size, stride: Size | None = None, padding: Padding = 0,
        dilation: Size = 1, ceil_mode: bool = False, return_indices: Literal[False] = False, *,
        ties: Ties = "first", layout: Layout = "channels_last", stream: StreamOrDevice = None,
    ) -> mx.array: ...
    @overload
    def __call__(
        self, x: mx.array, kernel_size: Size, stride: Size | None = None, padding: Padding = 0,
        dilation: Size = 1, ceil_mode: bool = False, return_indices: Literal[True] = ..., *,
        ties: Ties = "first", layout: Layout = "channels_last", stream: StreamOrDevice = None,
    ) -> Indexed: ...
    @overload
    def __call__(
        self, x: mx.array, kernel_size: Size, stride: Size | None = None, padding: Padding = 0,
        dilation: Size = 1, ceil_mode: bool = False, return_indices: bool = False, *,
        ties: Ties = "first", layout: Layout = "channels_last", stream: StreamOrDevice = None,
    ) -> mx.array | Indexed: ...


class AdaptiveMaxPool(Protocol):
    @overload
    def __call__(
        self, x: mx.array, output_size: OutputSize, return_indices: Literal[False] = False, *,
        layout: Layout = "channels_last", stream: StreamOrDevice = None,
    ) -> mx.array: ...
    @overload
    def __call__(
        self, x: mx.array, output_size: OutputSize, return_indices: Literal[True] = ..., *,
        layout: Layout = "channels_last", stream: StreamOrDevice = None,
    ) -> Indexed: ...
    @overload
    def __call__(
        self, x: mx.array, output_size: OutputSize, return_indices: bool = False, *,
        layout: Layout = "channels_last", stream: StreamOrDevice = None,
    ) -> mx.array | Indexed: ...


class FractionalMaxPool(Protocol):
    @overload
    def __call__(
        self, x: mx.array, kernel_size: Size, output_size: Size | None = None,
        output_ratio: Ratio | None = None, return_indices: Literal[False] = False,
        _random_samples: mx.array | None = None, *, key: mx.array | None = None,
        layout: Layout = "channels_last", stream: StreamOrDevice = None,
    ) -> mx.array: ...
    @overload
    def __call__(
        self, x: mx.array, kernel_size: Size, output_size: Size | None = None,
        output_ratio: Ratio | None = None, return_indices: Literal[True] = ...,
        _random_samples: mx.array | None = None, *, key: mx.array | None = None,
        layout: Layout = "channels_last", stream: StreamOrDevice = None,
    ) -> Indexed: ...
    @overload
    def __call__(
        self, x: mx.array, kernel_size: Size, output_size: Size | None = None,
        output_ratio: Ratio | None = None, return_indices: bool = False,
        _random_samples: mx.array | None = None, *, key: mx.array | None = None,
        layout: Layout = "channels_last", stream: StreamOrDevice = None,
    ) -> mx.array | Indexed: ...
# fmt: on
