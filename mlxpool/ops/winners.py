"""The rule that picks a maximum's winner, along one axis of an array."""

import mlx.core as mx

from mlxpool.core.streams import Placed


def winner(on: Placed, values: mx.array, dim: int, among: mx.array | None = None) -> mx.array:
    """The place of the last NaN, or else of the first maximum; -1 if `among` selects nothing."""
    values, size = on.stop_gradient(values), values.shape[dim]
    among = mx.array(True) if among is None else among
    places = on.reshape(on.arange(size), (-1, *[1] * (values.ndim - dim - 1)))
    last_nan = on.max(on.where(on.logical_and(among, on.isnan(values)), places, -1), dim)
    best = on.max(on.where(among, values, float("-inf")), dim, keepdims=True)
    first = on.min(on.where(on.logical_and(among, on.equal(values, best)), places, size), dim)
    return on.stop_gradient(on.where(on.less(first, size), first, last_nan))
