"""Seeded random calls of every public pool, at real sizes, and the plans that they lead to.

Their arrays are lazy, and nothing evaluates them. A new pool needs one entry in FAMILIES, and is
then compiled for Metal, sanitized on CUDA, and tried by the first-use check.
"""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

import mlxpool
from mlxpool.api.explanation import problems_of
from mlxpool.core.errors import Declined
from mlxpool.core.formula.terms import Term
from mlxpool.core.launch import Plan
from mlxpool.core.problem import Problem
from mlxpool.core.windows.rows import Rows
from mlxpool.onnx.ops.spatial import bilinear
from mlxpool.ops.channelwise import Channelwise
from mlxpool.runtime.miniature import widened
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.planner import variants
from mlxpool.schedules.tables import Table
from mlxpool.tools.bench.blocks import BLOCKS
from tests.fusion.programs import RandomProgram

FLOATS = (mx.float16, mx.bfloat16, mx.float32)
SIZES = {
    1: (9, 100, 333, 1500, 3001, 16000, 2**20),
    2: (7, 13, 14, 19, 28, 37, 56, 75, 112, 150, 227, 512, 1024),
    3: (4, 8, 15, 16, 28, 33, 64),
}
CHANNELS = (1, 3, 4, 10, 21, 32, 48, 64, 80, 96, 255, 256, 512, 768)
_SHAPES_PER_CALL = 6
_MOST_ELEMENTS = 2**27
_MOST_ALIKE = 8

Family = Callable[[random.Random], Iterable[Problem]]


class Setting(NamedTuple):
    """What one model's layer keeps from call to call."""

    rank: int
    channels: int
    layout: str
    dtype: mx.Dtype

    @property
    def axis(self) -> int:
        """The first spatial one."""
        return 1 if self.layout == "channels_last" else 2

    def function(self, stem: str, *arguments, **options) -> Callable:
        pool = getattr(mlxpool, f"{stem}{self.rank}d")
        return lambda x: pool(x, *arguments, layout=self.layout, **options)

    def zeros(self, batch: int, sizes) -> mx.array:
        last = self.layout == "channels_last"
        shape = (batch, *sizes, self.channels) if last else (batch, self.channels, *sizes)
        return mx.zeros(shape, self.dtype)

    def sizes(self, x: mx.array) -> tuple[int, ...]:
        return x.shape[1:-1] if self.layout == "channels_last" else x.shape[2:]


def _window(r: random.Random, setting: Setting, padded: bool = True) -> dict:
    kernel = r.choice([2, 3] if setting.rank == 3 else [2, 2, 3, 3, 3, 4, 5, 7, 9, 15, 32, 512])
    window = {"kernel_size": kernel, "stride": r.choice([1, 2, kernel, kernel])}
    if kernel > 32:
        window["stride"] = r.choice([kernel, kernel // 2])
    if padded:
        window["padding"] = r.choice([0, 0, kernel // 2, "same"])
        window["dilation"] = r.choice([1, 1, 1, 1, 2])
    return window | {"ceil_mode": r.random() < 0.2}


def _extreme(r, setting):
    options = r.choice([{}, {}, {"return_indices": True}, {"ties": "split"}])
    stem = r.choice(["max_pool", "max_pool", "min_pool"])
    return setting.function(stem, **_window(r, setting), **options)


def _integer(r, setting):
    pool = setting.function("max_pool", **_window(r, setting), return_indices=r.random() < 0.5)
    dtype = r.choice([mx.int8, mx.uint8, mx.int16, mx.int32, mx.uint64])
    return lambda x: pool(mx.stop_gradient(x).astype(dtype))


def _average(r, setting):
    options = r.choice([{}, {}, {"count_include_pad": False}, {"divisor_override": 7}])
    return setting.function("avg_pool", **_window(r, setting), **options)


def _lp(r, setting):
    norm = r.choice([1, 2, 2, 3, 1.5, 16])
    return setting.function("lp_pool", norm, **_window(r, setting, padded=False))


def _adaptive(r, setting):
    stem = r.choice(["adaptive_avg_pool", "adaptive_max_pool"])
    return setting.function(stem, r.choice([1, 2, 3, 6, 7, 14, 40]))


def _global(r, setting):
    pool = r.choice([mlxpool.global_avg_pool, mlxpool.global_max_pool])
    return partial(pool, layout=setting.layout)


def _unpool(r, setting):
    window = r.choice([(2, 2), (2, 2), (3, 2)])
    pool = setting.function("max_pool", *window, return_indices=True)

    def call(x):
        values, indices = pool(x)
        return setting.function("max_unpool", indices, *window, output_size=setting.sizes(x))(
            values
        )

    return call


def _resize(r, setting):
    scale = r.choice([0.5, 2, 3])

    def call(x):
        sizes = setting.sizes(x)
        outs = [max(int(size * scale), 1) for size in sizes]
        taps = [(np.zeros((2, out), np.int32), np.zeros((2, out))) for out in outs]
        return bilinear.accelerated(lambda x: x, x, setting.axis, taps)

    return call


def _blur(r, setting):
    mode = r.choice(["reflect", "reflect", "replicate", "constant"])
    return setting.function("blur_pool", r.choice([2, 3, 3, 5]), r.choice([1, 2, 2]), mode)


def _fractional(r, setting):
    options = {"output_ratio": r.choice([0.5, 0.7]), "return_indices": r.random() < 0.3}
    return setting.function("fractional_max_pool", r.choice([2, 3]), **options)


def _gem(r, setting):
    power = r.choice([3, 2.5, mx.ones(1), mx.ones(setting.channels)])
    return lambda x: mlxpool.gem_pool(x, power, layout=setting.layout)


def _regions(r, setting):
    boxes, bins, ratio = mx.zeros((r.choice([3, 512]), 5)), r.choice([2, 7, 14]), r.choice([0, 2])
    options = {"layout": setting.layout}
    return r.choice(
        [
            lambda x: mlxpool.roi_align(x, boxes, bins, 0.25, ratio, True, **options),
            lambda x: mlxpool.roi_align(x, boxes, bins, 0.25, ratio, mode="max", **options),
            lambda x: mlxpool.roi_pool(x, boxes, bins, 0.25, **options),
            lambda x: mlxpool.multi_scale_roi_align(
                [x, x[:, ::2, ::2] if setting.axis == 1 else x[..., ::2, ::2]],
                *(boxes, bins, [0.125, 0.0625], ratio),
                **options,
            ),
        ]
    )


def _padded(r, setting):
    mode = r.choice(["mean", "sum", "max", "mean_sqrt_len", "weighted_mean", "last"])
    by_lengths, axis = r.random() < 0.5, setting.axis

    def call(x):
        if by_lengths:
            return mlxpool.masked_pool(x, lengths=mx.zeros(len(x), mx.int32), mode=mode, axis=axis)
        return mlxpool.masked_pool(
            x, mx.ones((len(x), x.shape[axis]), mx.bool_), mode=mode, axis=axis
        )

    return call


def _packed(r, setting):
    offsets, mode = (
        mx.zeros(r.choice([2, 9, 999]), mx.int32),
        r.choice(["mean", "sum", "max", "min"]),
    )
    return lambda x: mlxpool.segment_pool(x[0], offsets, mode, axis=setting.axis - 1)


def _statistics(r, setting):
    kind, axis = r.randrange(4), setting.axis

    def call(x):
        lengths = mx.zeros(len(x), mx.int32) if kind == 1 else None
        weights = {2: mx.ones((len(x), x.shape[axis])), 3: mx.stop_gradient(x)}.get(kind)
        return mlxpool.stats_pool(x, lengths, weights, axis=axis)

    return call


def _over_shapes(layer: Callable, ranks: Sequence[int] = (1, 2, 2, 2, 3)) -> Family:
    """One layer of a model, called on several shapes."""

    def family(r):
        layout = r.choice(["channels_last", "channels_first"])
        setting = Setting(r.choice(ranks), r.choice(CHANNELS), layout, r.choice(FLOATS))
        call = layer(r, setting)
        for _ in range(_SHAPES_PER_CALL):
            sizes = [r.choice(SIZES[setting.rank]) for _ in range(setting.rank)]
            if most := _MOST_ELEMENTS // (setting.channels * math.prod(sizes)):
                yield from posed(call, setting.zeros(r.choice([1, min(most, 8), most]), sizes))

    return family


def _fused_program(r):
    program = RandomProgram(r.getrandbits(32))
    return posed(mlxpool.fuse(program.function), *program.arrays)


def _fused_blocks(r):
    for block in r.sample(list(BLOCKS.values()), 4):
        arrays = block.operands(r.choice([1, 8, block.batch]), r.choice(FLOATS))
        yield from posed(mlxpool.fuse(block.function), *arrays)


def _fused_convolution(r):
    groups, dtype = r.choice([1, 32]), r.choice(FLOATS)
    pool = r.choice([mlxpool.max_pool2d, mlxpool.avg_pool2d])

    def block(x, weight):
        return pool(mx.maximum(mx.conv2d(x, weight, 1, 1, groups=groups), 0), 2)

    x = mx.zeros((8, *r.choices(SIZES[2][:9], k=2), groups), dtype)
    return posed(mlxpool.fuse(block), x, mx.zeros((32, 3, 3, 1), dtype))


def _between_convolutions(r):
    dtype, widths = r.choice(FLOATS), tuple(r.choices(CHANNELS, k=r.randint(1, 3)))
    spreads = tuple((spread, dtype) for spread in r.sample(["cell", "sample", "channel"], 2))
    x = Term.variable(0) * Term.variable(1) + Term.variable(2)
    op = Channelwise(spreads, r.choice([x.maximum(0), x.sigmoid(), x.erf()]).formula)
    return [Problem(op, Rows((r.choice([1, 32]), *r.choices(SIZES[2][:8], k=2)), widths), dtype)]


FAMILIES = [
    *map(_over_shapes, [_extreme, _extreme, _integer, _average, _average, _lp, _unpool]),
    *map(_over_shapes, [_adaptive, _adaptive, _global, _gem]),
    *(_over_shapes(layer, [1]) for layer in (_padded, _packed, _statistics)),
    *(_over_shapes(layer, [2]) for layer in (_resize, _regions)),
    _over_shapes(_blur, [1, 2, 2]),
    _over_shapes(_fractional, [2, 2, 3]),
    _fused_program,
    _fused_blocks,
    _fused_convolution,
    _between_convolutions,
]


def posed(call: Callable, *arrays: mx.array) -> list[Problem]:
    """The problems of a call and of its gradients that have kernels; none, if it is refused."""

    def total(*given):
        results = call(*given)
        first = results[0] if isinstance(results, tuple | list) else results
        return first.astype(mx.float32).sum()

    floats = [i for i, x in enumerate(arrays) if mx.issubdtype(x.dtype, mx.floating)]
    try:
        problems = problems_of(call, *arrays)
        problems += problems_of(mx.value_and_grad(total, floats), *arrays)
    except Declined:
        return []
    return [problem for problem in dict.fromkeys(problems) if problem.op.job(problem)]


def random_problems(seed: int) -> Iterator[Problem]:
    """Without end."""
    r = random.Random(seed)
    for family in itertools.cycle(FAMILIES):
        yield from family(r)


class Planned(NamedTuple):
    problem: Problem
    choice: Choice
    plan: Plan

    def __str__(self) -> str:
        return f"{self.problem} by {self.choice}"


def plans(problem: Problem, table: Table) -> Iterator[Planned]:
    """One for each way of running the problem. The first is the default."""
    job = problem.op.job(problem)
    return (Planned(problem, choice, choice.plan(job)) for choice in variants(job, table))


def every_kernel(table: Table, problems: int = 3000) -> list[Planned]:
    """Few plans, which still pair each schedule with every op, type, rank and layout it serves.

    Each schedule also appears once with 64-bit offsets.
    """
    seen, kept, alike = set(), [], Counter()
    for problem in itertools.islice(random_problems(seed=0), problems):
        windows = problem.windows
        geometry = (len(getattr(windows, "axes", ())), getattr(windows, "channels_last", None))
        # Planning is the costly part, so only a few of each kind get that far.
        likeness = (type(problem.op), geometry, getattr(windows, "adaptive", None))
        alike[likeness] += 1
        if alike[likeness] > _MOST_ALIKE and geometry[0]:
            continue
        for planned in plans(problem, table):
            schedule = tuple(
                (each.kernel.entry, each.kernel.files) for each in planned.plan.launches
            )
            kind = (planned.choice.name, planned.plan.launches[0].kernel.entry, schedule[-1][0])
            traits = {
                (planned.choice.name, schedule, type(problem.op)),
                (kind, problem.dtype),
                (kind, geometry),
            }
            if traits - seen:
                seen |= traits
                kept.append(planned)
            elif kind not in seen:
                seen.add(kind)
                kept.append(planned._replace(plan=widened(planned.plan)))
    return kept
