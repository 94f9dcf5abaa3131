"""Plans for the variants whose threads share nothing: direct, gather and bands."""

import math

from mlxpool.core.windows import Axis, ceil_div, three_axes
from mlxpool.schedules.job import Job
from mlxpool.schedules.launch import AXIS_NAMES, Builder, Choice, Launch


def plan_direct(job: Job, choice: Choice) -> list[Launch] | None:
    if choice != Choice("direct", choice.threadgroup):
        return None
    if not job.has_windows:
        return _plan_indexed(job, choice)
    if job.backward:
        return _plan_runs(job, choice, lanes=1)
    problem = job.problem
    builder = Builder(job, axes=problem.axes if job.sliding else _unmerged_axes(job))
    builder.items([axis.out for axis in three_axes(problem.axes)])
    builder.contiguous_strides(problem.leading[-1] if len(problem.leading) > 1 else None)
    if len(problem.leading) <= 2:
        samples = ["outer", "inner"][: len(problem.leading)]
        names = [*samples, *AXIS_NAMES[-len(problem.axes) :], "channel"]
        builder.view_strides = {f"stride_{names[i]}": i for i in range(len(problem.full_shape))}
    groups = ceil_div(math.prod(job.target_shape), choice.threadgroup)
    return [builder.launch("pool_direct", ["policies", "direct"], groups, choice.threadgroup)]


def _unmerged_axes(job: Job) -> list[Axis]:
    """A view's axes cannot be merged, but a global window's size need not be compiled in."""
    return [Axis(axis.size, axis.out) for axis in job.problem.axes]


def plan_gather(job: Job, choice: Choice) -> list[Launch] | None:
    only_its_fields = Choice("gather", choice.threadgroup, choice.width, tile_w=choice.tile_w)
    if job.task != "spread" or choice != only_its_fields:
        return None
    return _plan_runs(job, choice, lanes=math.gcd(choice.width, job.problem.channels))


def _plan_runs(job: Job, choice: Choice, lanes: int) -> list[Launch]:
    builder = Builder(job, lanes)
    builder.items([axis.size for axis in job.dhw])
    builder.define(RUN=choice.width // lanes, TURNS=choice.tile_w)
    groups = ceil_div(
        math.prod(job.target_shape), choice.width * choice.tile_w * choice.threadgroup
    )
    files = ["gradients", "gather", "misaligned", "gather_runs"]
    return [builder.launch("pool_gather_runs", files, groups, choice.threadgroup)]


def plan_bands(job: Job, choice: Choice) -> list[Launch] | None:
    depth, height, width = job.dhw
    problem = job.problem
    if (
        (job.task, problem.reduction.kind) != ("spread", "avg")
        or choice != Choice("bands", choice.threadgroup, choice.width)
        or not height.adaptive
        or height.out > height.size
        or problem.channels % choice.width
    ):
        return None
    builder = Builder(job, choice.width)
    bands = builder.items([depth.size, height.out, width.size])
    groups = ceil_div(problem.samples * bands * problem.channels, choice.width * choice.threadgroup)
    files = ["gradients", "gather", "misaligned", "bands"]
    return [builder.launch("pool_bands", files, groups, choice.threadgroup)]


def _plan_indexed(job: Job, choice: Choice) -> list[Launch]:
    builder = Builder(job)
    builder.items([axis.out for axis in job.dhw])
    groups = ceil_div(math.prod(job.problem.pooled_shape), choice.threadgroup)
    zero = 0 if job.task == "unpool" else None
    return [builder.launch(f"pool_{job.task}", [job.task], groups, choice.threadgroup, 0, zero)]
