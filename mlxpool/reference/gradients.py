"""Pairs a reference function with its gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from . import functions

Arguments = ParamSpec("Arguments")


class Linearized(NamedTuple):
    """A result, and the function from its cotangent to the gradient of the first argument."""

    result: Any
    pullback: Callable[[np.ndarray], Any]


_LINEARIZATIONS: dict[Callable[..., Any], Callable[..., Linearized]] = {}


def differentiable(linearize: Callable[Arguments, Linearized]) -> Callable[Arguments, Any]:
    """Make a function that returns only the result, and that `vjp` can differentiate."""
    quiet = np.errstate(all="ignore")(linearize)

    @functools.wraps(linearize)
    def function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        return quiet(*args, **kwargs).result

    _LINEARIZATIONS[function] = quiet
    return function


def vjp(
    function: Callable[..., Any], x: Any, cotangent: np.ndarray, *args: Any, **kwargs: Any
) -> Any:
    """Return the gradient of `sum(function(x, *args, **kwargs) * cotangent)` with respect to `x`.

    `function` is one of this package's functions. `cotangent` has the shape of its values.
    """
    if function not in _LINEARIZATIONS:
        return functions.vjp(function, x, cotangent, *args, **kwargs)
    result, pullback = _LINEARIZATIONS[function](x, *args, **kwargs)
    values = result[0] if isinstance(result, tuple) else result
    if np.shape(cotangent) != values.shape:
        raise ValueError(f"cotangent must have the shape of the result, got {np.shape(cotangent)}")
    with np.errstate(all="ignore"):
        return pullback(np.asarray(cotangent, np.float64))


def winners(values: np.ndarray) -> np.ndarray:
    """Return where along axis 0 the last NaN lies, or else the first maximum."""
    nan = np.isnan(values)
    return np.where(nan.any(axis=0), len(values) - 1 - nan[::-1].argmax(axis=0), values.argmax(0))
