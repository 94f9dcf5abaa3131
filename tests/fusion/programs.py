"""Random programs of elementwise work and pools, and the comparison of their two forms."""

import random
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import mlxpool
from mlxpool.tools.jobs import listed
from tests.comparing import BOTH_ROUNDED, assert_close
from tests.views import VIEWS

UNARY = [
    nn.relu,
    nn.relu6,
    nn.silu,
    nn.gelu,
    nn.leaky_relu,
    nn.hardswish,
    mx.abs,
    mx.negative,
    mx.sigmoid,
    mx.tanh,
    lambda x: x * 0.5 + 1,
    lambda x: mx.square(mx.clip(x, -2, 2)),
    lambda x: mx.clip(x, 0.25, 2) ** 3,
    lambda x: mx.clip(x, 0.25, 4) ** 0.4,
    lambda x: mx.exp(mx.minimum(x, 1)),
    lambda x: mx.log(mx.abs(x) + 1),
    lambda x: mx.rsqrt(mx.abs(x) + 1),
    lambda x: (x.astype(mx.float32) * 1.5).astype(x.dtype),
]
BINARY = [
    mx.add,
    mx.subtract,
    mx.multiply,
    mx.maximum,
    mx.minimum,
    lambda x, y: x / (mx.abs(y) + 1),
    lambda x, y: x * (y > 0),
    lambda x, y: mx.where(y < 0, x, 2 * y),
    lambda x, y: x * mx.stop_gradient(y),
    lambda x, y: x * mx.rsqrt(mx.square(y) + 1),
]


def values(rng, shape, dtype, special=False):
    """Few enough to tie, and too far apart for rounding to reorder them."""
    data = np.random.default_rng(rng.getrandbits(32)).integers(-8, 9, shape) / 4
    for value in (np.nan, np.inf, -np.inf) if special else ():
        data.flat[rng.randrange(data.size)] = value
    return mx.array(data).astype(dtype)


def outcome(function, arrays, gradients=True):
    """The results, then the gradient of each array of floats."""
    results = listed(function(*arrays))
    if not gradients:
        return results
    rng = random.Random(0)
    weights = [values(rng, y.shape, mx.float32) for y in results]

    def loss(*given):
        return sum((y * w).sum() for y, w in zip(listed(function(*given)), weights, strict=True))

    floats = [i for i, x in enumerate(arrays) if mx.issubdtype(x.dtype, mx.floating)]
    return [*results, *listed(mx.grad(loss, floats)(*arrays))]


def assert_same(function, arrays, gradients=True, reference="mlx"):
    """Returns the explanation of the fused function."""
    fused = mlxpool.fuse(function)
    explanation = mlxpool.explain(fused, *arrays)
    assert not explanation.refusal, explanation
    with mlxpool.use_backend(reference):
        wanted = outcome(function, arrays, gradients)
    tolerance = max(BOTH_ROUNDED.get(x.dtype, 0) for x in [*arrays, *wanted])
    for pair in zip(outcome(fused, arrays, gradients), wanted, strict=True):
        assert_close(*pair, tolerance)
    return explanation


class RandomProgram:
    """`function` and its `arrays`. Elementwise work, a pool of some kind, and more work.

    The caller may pass any array as a view, and the function may take a view of that. `views` lists
    each as (kind, whether the function takes it).
    """

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.dtype = rng.choice([mx.float32, mx.float16, mx.float16, mx.bfloat16])
        self.rank, self.last = rng.choice([1, 2, 2, 2, 3]), rng.random() < 0.65
        channels = rng.choice([1, 3, 4, 8, 16, 24])
        spatial = [rng.randint(5, [0, 40, 12, 6][self.rank]) for _ in range(self.rank)]
        shape = (rng.randint(1, 3), *([*spatial, channels] if self.last else [channels, *spatial]))
        self.special = rng.random() < 0.4
        self.arrays = [values(rng, shape, self.dtype, self.special)]
        self.axes = tuple(range(1, self.rank + 1) if self.last else range(2, self.rank + 2))
        self.layout = "channels_last" if self.last else "channels_first"

        before = self._elementwise(shape, rng.randint(0, 3))
        kinds = [self._same, self._global, self._chain, self._pair, self._norm]
        pool = rng.choice([self._sliding] * 3 + kinds)()
        with mlxpool.use_backend("mlx"):
            pooled = pool(self.arrays[0]).shape
        after = self._elementwise(pooled, rng.randint(0, 2))
        also_returned = rng.random() < 0.1

        self.views = []
        inside = [self._viewed(place, True) for place in range(len(self.arrays))]
        for place in range(len(self.arrays)):
            view = self._viewed(place, False)
            self.arrays[place] = view(self.arrays[place])

        def function(*given):
            arrays = [view(x) for view, x in zip(inside, given, strict=True)]
            middle = before(arrays[0], arrays)
            result = after(pool(middle), arrays)
            return (result, middle) if also_returned else result

        self.function = function

    def _viewed(self, place, inside):
        """Replaces an array by a stored one, and returns the function that views it."""
        if self.rng.random() < (0.7 if inside else 0.3):
            return lambda x: x
        # MLX copies most other views for a kernel, which aligns them.
        kind = self.rng.choice([*VIEWS, *["misaligned"] * 4])
        self.views.append((kind, inside))
        self.arrays[place], view = VIEWS[kind](self.rng, self.arrays[place])
        return view

    def _elementwise(self, shape, count):
        rng, steps = self.rng, []
        for _ in range(count):
            if rng.random() < 0.5:
                steps.append((rng.choice(UNARY), []))
                continue
            sizes = [size if rng.random() < 0.6 else 1 for size in shape]
            self.arrays.append(values(rng, sizes[rng.choice([0, 0, 1]) :], self.dtype))
            steps.append((rng.choice(BINARY), [len(self.arrays) - 1]))

        def work(x, arrays):
            for step, others in steps:
                x = step(x, *(arrays[i] for i in others))
            return x

        return work

    def _pool(self, name, *args, **kwargs):
        function, layout = getattr(mlxpool, f"{name}{self.rank}d"), self.layout
        return lambda x: function(x, *args, **kwargs, layout=layout)

    def _sliding(self):
        rng = self.rng
        kernel = rng.choice([2, 3, 3, 4])
        window = kernel, rng.randint(1, 3), rng.randint(0, kernel // 2)
        ceil_mode, lp = rng.random() < 0.3, self._pool("lp_pool", 2, *window[:2])
        return rng.choice(
            [
                self._pool("max_pool", *window, ceil_mode=ceil_mode),
                self._pool("max_pool", *window, ties="split"),
                self._pool("min_pool", 2, 1, 1, 2),
                lambda x: lp(mx.abs(x) + 0.25),
                self._pool("avg_pool", *window, ceil_mode, rng.random() < 0.5),
                self._pool("adaptive_avg_pool", rng.randint(2, 4)),
                self._pool("adaptive_max_pool", rng.randint(2, 4)),
            ]
        )

    def _same(self):
        peak, mean = self._pool("max_pool", 3, 1, 1), self._pool("avg_pool", 3, 1, 1, False, False)
        return self.rng.choice([lambda x: x * (peak(x) == x), lambda x: mean(x) - x])

    def _pair(self):
        rng = self.rng
        kernel = rng.choice([2, 3, 3, 4])
        window = kernel, rng.randint(1, 3), rng.randint(0, kernel // 2)
        peak = self._pool("max_pool", *window, ties=rng.choice(["first", "split"]))
        mean = self._pool("avg_pool", *window, False, rng.random() < 0.5)
        other = rng.choice([mean, self._pool("min_pool", *window), lambda x: peak(-x)])
        if rng.random() < 0.2:
            peak, other = (self._pool(f"adaptive_{name}_pool", kernel) for name in ("max", "avg"))
        join = rng.choice(BINARY[:3])
        return lambda x: join(other(x), peak(x))

    def _norm(self):
        axes = self.rng.choice([self.axes, (0, *self.axes)])

        def normed(x):
            wide = x.astype(mx.float32)
            scale = mx.rsqrt(wide.var(axes, keepdims=True) + 1)
            return x + ((wide - wide.mean(axes, keepdims=True)) * scale).astype(x.dtype)

        return normed

    def _global(self):
        rng, axes = self.rng, self.axes
        pools = [
            partial(mlxpool.global_avg_pool, layout=self.layout),
            partial(mlxpool.global_max_pool, layout=self.layout),
            *(partial(f, axis=axes, keepdims=True) for f in (mx.mean, mx.max, mx.min, mx.var)),
        ]
        chosen = rng.sample(pools, rng.randint(1, 2))
        return lambda x: sum(pool(x) for pool in chosen)

    def _chain(self):
        rng, axis = self.rng, -1 if self.last else 1
        kinds = [
            ("max_pool", {}),
            ("min_pool", {}),
            ("max_pool", {"ties": "split"}),
            ("avg_pool", {}),
        ]
        pools = [
            self._pool(name, rng.randint(2, 7), 1, "same", **options)
            for name, options in rng.choices(kinds, [5, 1, 1, 2], k=2)
        ]
        chained = rng.random() < 0.5

        def joined(x):
            first = pools[0](x)
            return mx.concatenate([x, first, pools[1](first if chained else x)], axis)

        return joined
