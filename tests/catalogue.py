"""Seeded random calls of every record, at real sizes, and the plans that they lead to.

Their arrays are lazy, and nothing evaluates them. What is here gets compiled for Metal, sanitized
on CUDA, and tried by the first-use check.
"""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import mlx.core as mx

import mlxpool
from mlxpool.api.explanation import problems_of
from mlxpool.core.errors import Declined
from mlxpool.core.formula.terms import Term
from mlxpool.core.launch import Plan
from mlxpool.core.problem import Problem
from mlxpool.core.windows.rows import Rows
from mlxpool.ops.channelwise import Channelwise
from mlxpool.runtime.miniature import widened
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.planner import variants
from mlxpool.schedules.tables import Table
from mlxpool.tools.cases import ALL_RECORDS
from mlxpool.tools.cases.dice import REAL_CHANNELS as CHANNELS
from mlxpool.tools.cases.dice import REAL_SIZES as SIZES
from mlxpool.tools.cases.dice import Dice
from mlxpool.tools.cases.values import LAST, LAYOUTS, laid_out
from tests.fusion.programs import RandomProgram

FLOATS = (mx.float16, mx.bfloat16, mx.float32)
INTEGERS = (mx.int8, mx.uint8, mx.int16, mx.int32, mx.uint64)
_CALLS_IN_A_ROW = 6
_MOST_ALIKE = 8


def _of_record(record, r):
    """One that cannot draw a call has its workloads, or else its examples."""
    for _ in range(_CALLS_IN_A_ROW):
        dice = Dice(r.getrandbits(32), real=True)
        if record.draw:
            case = record.draw(dice)
        elif record.workloads:
            workload = dice.pick(*record.workloads.values())
            case = workload.make(dice.pick(1, 8, workload.batch), dice.layout)
        else:
            case = dice.pick(*record.examples)
        whole = any("int" in name for name in record.dtypes) and r.random() < 0.25
        function, operands, _ = case.applied(r.choice(INTEGERS if whole else FLOATS))
        yield from posed(function, *operands, gradients=record.differentiable)


def _fused_program(r):
    program = RandomProgram(r.getrandbits(32))
    return posed(mlxpool.fuse(program.function), *program.arrays)


def _fused_convolution(r):
    groups, dtype = r.choice([1, 32]), r.choice(FLOATS)
    pool = r.choice([mlxpool.max_pool2d, mlxpool.avg_pool2d])

    def block(x, weight):
        return pool(mx.maximum(mx.conv2d(x, weight, 1, 1, groups=groups), 0), 2)

    x = mx.zeros((8, *r.choices(SIZES[2][:9], k=2), groups), dtype)
    return posed(mlxpool.fuse(block), x, mx.zeros((32, 3, 3, 1), dtype))


def _fused_pair(r):
    other, size = r.choice([mlxpool.min_pool2d, mlxpool.avg_pool2d]), r.choice([2, 3, 5])
    layout, window = r.choice(LAYOUTS), (size, r.choice([1, 2]), size // 2)

    def block(x):
        return mlxpool.max_pool2d(x, *window, layout=layout) - other(x, *window, layout=layout)

    shape = laid_out(layout, 8, r.choice(CHANNELS), *r.choices(SIZES[2][:9], k=2))
    return posed(mlxpool.fuse(block), mx.zeros(shape, r.choice(FLOATS)), gradients=False)


def _fused_decoder(r):
    layout, dtype = r.choice(LAYOUTS), r.choice(FLOATS)
    (own, other), sizes = r.choices(CHANNELS, k=2), r.choices(SIZES[2][:9], k=2)

    def block(x, skip):
        y = mlxpool.interpolate(mx.abs(x), sizes, mode="linear", layout=layout)
        return mx.concatenate([y, skip], -1 if layout == LAST else 1)

    shapes = laid_out(layout, 8, own, 5, 6), laid_out(layout, 8, other, *sizes)
    return posed(mlxpool.fuse(block), *(mx.zeros(shape, dtype) for shape in shapes))


def _between_convolutions(r):
    dtype, widths = r.choice(FLOATS), tuple(r.choices(CHANNELS, k=r.randint(1, 3)))
    spreads = tuple((spread, dtype) for spread in r.sample(["cell", "sample", "channel"], 2))
    x = Term.variable(0) * Term.variable(1) + Term.variable(2)
    op = Channelwise(spreads, r.choice([x.maximum(0), x.sigmoid(), x.erf()]).formula)
    return [Problem(op, Rows((r.choice([1, 32]), *r.choices(SIZES[2][:8], k=2)), widths), dtype)]


SOURCES = [
    *(partial(_of_record, record) for record in ALL_RECORDS.values()),
    _fused_program,
    _fused_convolution,
    _fused_pair,
    _fused_decoder,
    _between_convolutions,
]


def posed(call: Callable, *arrays: mx.array, gradients: bool = True) -> list[Problem]:
    """The problems of a call and of its gradients that have kernels; none, if it is refused."""

    def total(*given):
        results = call(*given)
        first = results[0] if isinstance(results, tuple | list) else results
        return first.astype(mx.float32).sum()

    floats = [i for i, x in enumerate(arrays) if mx.issubdtype(x.dtype, mx.floating)]
    try:
        problems = problems_of(call, *arrays)
        if floats and gradients:
            problems += problems_of(mx.value_and_grad(total, floats), *arrays)
    except Declined:
        return []
    return [problem for problem in dict.fromkeys(problems) if problem.op.job(problem)]


def random_problems(seed: int) -> Iterator[Problem]:
    """Without end."""
    r = random.Random(seed)
    for source in itertools.cycle(SOURCES):
        yield from source(r)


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
