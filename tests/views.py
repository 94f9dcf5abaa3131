"""Arrays that lie in memory as users' slices do."""

import mlx.core as mx


def misaligned(x, elements=1):
    padded = mx.concatenate([mx.zeros(elements, x.dtype), x.reshape(-1)])
    return padded[elements:].reshape(x.shape)


# Each of these takes an array, and gives a stored array and a function that views it in that shape.
# Whatever else is stored is NaN, so that a stray read shows.


def _nans(x, axis, count):
    return mx.full((*x.shape[:axis], count, *x.shape[axis + 1 :]), mx.nan, x.dtype)


def _along(axis, cut):
    return lambda stored: stored[(slice(None),) * axis + (cut,)]


def _shifted(rng, x):
    """Row-contiguous, so that MLX hands it to a kernel as it is."""
    flat, shape, skipped = x.reshape(-1), x.shape, rng.choice([1, 1, 2, 3, 4, 6])
    stored = mx.concatenate([_nans(flat, 0, skipped), flat])
    return stored, lambda stored: stored[skipped:].reshape(shape)


def _sliced(rng, x):
    axis, before, after = rng.randrange(x.ndim), rng.randint(0, 3), rng.randint(1, 2)
    stored = mx.concatenate([_nans(x, axis, before), x, _nans(x, axis, after)], axis)
    return stored, _along(axis, slice(before, rng.choice([before + x.shape[axis], -after])))


def _stepped(rng, x):
    axis = rng.randrange(x.ndim)
    pairs = mx.stack([mx.full(x.shape, mx.nan, x.dtype), x], axis + 1)
    return mx.flatten(pairs, axis, axis + 1), _along(axis, slice(1, None, 2))


def _reversed(rng, x):
    cuts = tuple(slice(None, None, rng.choice([1, -1, -1]) if n > 1 else 1) for n in x.shape)
    return mx.contiguous(x[cuts]), lambda stored: stored[cuts]


def _transposed(rng, x):
    order = rng.sample(range(x.ndim), x.ndim)
    back = tuple(order.index(axis) for axis in range(x.ndim))
    return mx.contiguous(x.transpose(order)), lambda stored: stored.transpose(back)


def _broadcast(rng, x):
    """It alone changes the values."""
    first, shape = _along(rng.randrange(x.ndim), slice(1)), x.shape
    return mx.contiguous(first(x)), lambda stored: mx.broadcast_to(stored, shape)


VIEWS = {
    "misaligned": _shifted,
    "sliced": _sliced,
    "stepped": _stepped,
    "reversed": _reversed,
    "transposed": _transposed,
    "broadcast": _broadcast,
}
