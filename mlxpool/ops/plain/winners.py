"""The rule that picks a maximum's winner among candidates."""

from collections.abc import Callable

import mlx.core as mx

from mlxpool.core.streams import Placed

Step = Callable[[mx.array], mx.array]


def winner(
    on: Placed, best: mx.array, values: mx.array, real: mx.array, places: mx.array, greatest: Step
) -> mx.array:
    """The place of the last NaN, or else of the first value that is `best`; -1 if there is none.

    Only `real` candidates count. `greatest` reduces them, giving 0 for none.
    """
    # As uint32, NaNs rank from 2^31 up with their places, and equal values from there down.
    middle, places = mx.array(2**31, mx.uint32), on.astype(places, mx.uint32)
    of_nans = on.multiply(real, on.add(middle, places))
    of_equals = on.multiply(real, on.subtract(on.subtract(middle, 1), places))
    rank = on.maximum(
        greatest(on.multiply(on.isnan(values), of_nans)),
        greatest(on.multiply(on.equal(values, best), of_equals)),
    )
    distance = on.astype(on.subtract(rank, middle), mx.int32)
    return on.where(rank, on.maximum(distance, on.subtract(-1, distance)), -1)
