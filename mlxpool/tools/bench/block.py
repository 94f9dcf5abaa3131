"""How a module adds to `mlxpool bench` a call that is not a plain window pool."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx


class Block(NamedTuple):
    """A call at a realistic size. Its kernels are found, varied and timed beside its peer.

    The peer is the same work as it would be written by hand, and runs under `mx.compile`. Where
    none is given, it is `function` on the "mlx" back end. Results are checked against the peer's.
    """

    function: Callable[..., Any]  # from the operands to an array, or a tuple of them
    operands: Callable[[int, mx.Dtype], list[mx.array]]  # random ones, for a batch and a type
    batch: int  # in full; it shrinks to fit the machine
    peer: Callable[..., Any] | None = None
    differentiated: tuple[int, ...] = (0,)  # which operands
