"""Makes a public function, and its gradient, from one that returns both."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np


class Linearized(NamedTuple):
    """A result, and the function from its cotangent to the gradient of the first argument."""

    result: Any
    pullback: Callable[[np.ndarray], Any]


Linearize = Callable[..., Linearized]

FUNCTIONS: dict[str, Callable[..., Any]] = {}
LINEARIZATIONS: dict[str, Linearize] = {}


def public(linearize: Linearize) -> Linearize:
    """Add to the package a function of this name, which returns only the result."""
    _publish(linearize.__name__, linearize, linearize.__doc__)
    return linearize


def public_in_ranks(*ranks: int) -> Callable[[Linearize], Linearize]:
    """The same for each number of spatial axes: `pool(rank, x)` becomes `pool1d(x)` and so on."""

    def publish(linearize: Linearize) -> Linearize:
        for rank in ranks:
            _publish(f"{linearize.__name__}{rank}d", partial(linearize, rank), linearize.__doc__)
        return linearize

    return publish


def _publish(name: str, linearize: Linearize, doc: str | None) -> None:
    def quiet(*args: Any, **kwargs: Any) -> Linearized:
        with np.errstate(all="ignore"):
            result, pullback = linearize(*args, **kwargs)
        return Linearized(result, np.errstate(all="ignore")(pullback))

    def function(*args: Any, **kwargs: Any) -> Any:
        return quiet(*args, **kwargs).result

    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "mlxpool.reference", doc
    vars(function)["__signature__"] = inspect.signature(linearize).replace(return_annotation=Any)
    FUNCTIONS[name], LINEARIZATIONS[name] = function, quiet


def vjp(
    function: Callable[..., Any], x: Any, cotangent: np.ndarray, *args: Any, **kwargs: Any
) -> Any:
    """Return the gradient of `sum(function(x, *args, **kwargs) * cotangent)` with respect to `x`.

    `function` is one of this package's functions. `cotangent` has the shape of its values.
    """
    if function not in FUNCTIONS.values():
        raise ValueError(f"function must be a pooling function of the reference, got {function!r}")
    result, pullback = LINEARIZATIONS[function.__name__](x, *args, **kwargs)
    values = result[0] if isinstance(result, tuple) else result
    if np.shape(cotangent) != values.shape:
        raise ValueError(f"cotangent must have the shape of the result, got {np.shape(cotangent)}")
    return pullback(np.asarray(cotangent, np.float64))


def winners(values: np.ndarray) -> np.ndarray:
    """Return where along axis 0 the last NaN lies, or else the first maximum."""
    nan = np.isnan(values)
    return np.where(nan.any(axis=0), len(values) - 1 - nan[::-1].argmax(axis=0), values.argmax(0))
