"""`fuse`, `unfuse`, and the `explain` that also knows their results."""

from collections.abc import Callable
from contextlib import nullcontext
from types import MethodType
from typing import Any, Literal, TypeVar, cast

import mlx.nn

from mlxpool.api import explanation
from mlxpool.core.errors import BadType
from mlxpool.fusion import report
from mlxpool.fusion.fused import Fused
from mlxpool.fusion.models import fuse_module, unfuse_module
from mlxpool.runtime import backends
from mlxpool.runtime.explanation import Explanation

_Function = TypeVar("_Function", bound=Callable[..., Any])


def fuse(function: _Function) -> _Function:
    """Run each pool in `function` in one kernel with the elementwise work around it.

    Results and gradients stay the same, beyond rounding. What cannot be fused runs as it is, with
    one `FusionWarning` that says why.

    Args:
        function: A function or method written with MLX and mlxpool, or an `mlx.nn.Module`.

    Returns:
        A callable with the same arguments. A module is changed in place and returned, so that its
        parameters keep their names.
    """
    if isinstance(function, type) or not callable(function):
        raise BadType(
            f"fuse takes a function or an mlx.nn.Module that has a __call__, but got {function!r}"
        )
    if isinstance(function, mlx.nn.Module):
        fuse_module(function)
        return function
    return function if isinstance(function, Fused) else cast(_Function, Fused(function))


def unfuse(function: _Function) -> _Function:
    """Undo `fuse`. A module is changed in place, with every module in it, and returned."""
    if isinstance(function, mlx.nn.Module):
        unfuse_module(function)
    elif isinstance(function, MethodType):
        return cast(_Function, MethodType(unfuse(function.__func__), function.__self__))
    elif not callable(function):
        raise BadType(f"unfuse takes a function or an mlx.nn.Module, but got {function!r}")
    return cast(_Function, function.__wrapped__) if isinstance(function, Fused) else function


def explain(
    function: Callable[..., Any],
    /,
    *args: Any,
    backend: Literal["metal", "cuda", "mlx"] | None = None,
    **kwargs: Any,
) -> Explanation | report.FusionExplanation:
    """How `function(*args, **kwargs)` runs. Its arguments are not evaluated.

    Of a pooling function or layer: the back end, kernel variant, vector width and threadgroup of
    its first pool. Of what `fuse` returned: every kernel, and why anything stayed out of them.
    With `backend`, "metal" or "cuda", it is how the call would run on such a GPU, on any machine.
    """
    with nullcontext() if backend is None else backends.using(backends.preview(backend)):
        fused = report.describe(function, args, kwargs)
        return fused or explanation.explain(function, *args, **kwargs)
