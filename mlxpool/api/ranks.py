"""Makes `max_pool1d`, `max_pool2d` and their like from one definition."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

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
