"""Shrinks a problem to one that is cheap to run, yet plans to the very same kernels."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from mlxpool.core.launch import Kernel, Plan
from mlxpool.core.problem import Problem
from mlxpool.core.windows.axes import Adaptive, Axis, Sliding, ceil_div, sliding_axis
from mlxpool.core.windows.planes import Windows
from mlxpool.schedules.choice import Choice

# Enough to give every thread of a team some cells, and to need several threadgroups.
_WANTED_ELEMENTS = 2**13
# A few kernels exist only for vast arrays, such as those with 64-bit indices.
MOST_ELEMENTS = 2**21
# The fewest cells to leave along depth, height and width: odd, and more than one tile.
_FEWEST_CELLS = (5, 11, 19)
_FEWEST_WINDOWS = 3


def miniature(problem: Problem, choice: Choice, plan: Plan) -> tuple[Problem, Plan]:
    """A small problem and its plan. If none has these kernels, others of the schedule stand in."""
    small, small_plan = _shrunk(problem, choice, plan, lambda kernel: kernel)
    if elements(small) > MOST_ELEMENTS:
        small, small_plan = _shrunk(small, choice, small_plan, lambda kernel: kernel.entry)
    return small, small_plan


def elements(problem: Problem) -> int:
    """The elements of the problem's largest array."""
    specs = (*problem.op.operands(problem), *problem.op.results(problem))
    return max(math.prod(spec.shape) for spec in specs)


def _shrunk(
    problem: Problem, choice: Choice, plan: Plan, kept: Callable[[Kernel], object]
) -> tuple[Problem, Plan]:
    """Takes the first offer of each step that changes nothing of what is `kept` of the kernels."""
    wanted = [kept(launch.kernel) for launch in plan.launches]
    wide = any(launch.kernel.wide_index for launch in plan.launches)
    for step in _steps(problem):
        for windows in step(problem.windows):
            offer = problem.replace(windows=windows)
            other = _plan(offer, choice, wide)
            if other and [kept(launch.kernel) for launch in other.launches] == wanted:
                problem, plan = offer, other
                break
    return problem, plan


def _plan(problem: Problem, choice: Choice, wide: bool) -> Plan | None:
    job = problem.op.job(problem)
    plan = choice.plan(job) if job else None
    return widened(plan) if plan and wide else plan


def widened(plan: Plan) -> Plan:
    """The plan with 64-bit offsets, as a huge array's kernels have."""
    launches = (
        launch._replace(kernel=launch.kernel._replace(wide_index=True)) for launch in plan.launches
    )
    return plan._replace(launches=tuple(launches))


def _steps(problem: Problem) -> list[Callable[..., Iterator[object]]]:
    """`Windows` shrink in several steps, since any of their sizes may be compiled in."""
    if not isinstance(problem.windows, Windows):
        return [type(problem.windows).smaller]
    axes = [partial(_shorter, dim) for dim in range(len(problem.windows.axes))]
    # An axis that had to stay long leaves the others more to give up, hence a second round.
    refill = partial(_samples, problem.windows.samples)
    return [partial(_samples, 1), Windows.smaller, *axes, *axes, refill, _one_sample]


def _excess(windows: Windows) -> float:
    return max(map(math.prod, (windows.full_shape, windows.pooled_shape))) / _WANTED_ELEMENTS


def _samples(most: int, windows: Windows) -> Iterator[Windows]:
    """In threes, since `draw` gives each third its own kind of values."""
    if windows.leading:
        inner = [min(size, 2) for size in windows.leading[1:]]
        fitting = min(most, int(windows.samples / _excess(windows)))
        outer = 3 * max(fitting // (3 * math.prod(inner)), 1)
        yield windows._replace(leading=(outer, *inner))
        # A kernel that gives each thread several samples needs more.
        while (outer := 2 * outer) * math.prod(inner) < windows.samples:
            yield windows._replace(leading=(outer, *inner))


def _one_sample(windows: Windows) -> Iterator[Windows]:
    """The last resort, for a plane that had to stay large."""
    if _excess(windows) > 32:
        yield windows._replace(leading=(1,) * len(windows.leading))


def _shorter(dim: int, windows: Windows) -> Iterator[Windows]:
    axis, excess = windows.axes[dim], _excess(windows)
    extent = max(axis.size, axis.out)
    cells = max(int(extent / excess), _FEWEST_CELLS[dim - len(windows.axes)])
    while cells < extent:
        for other in _of_about(cells, axis):
            if max(other.size, other.out) <= min(2 * cells, extent - 1) and windows.can_pad(other):
                yield windows._replace(axes=(*windows.axes[:dim], other, *windows.axes[dim + 1 :]))
        cells *= 2


def _of_about(cells: int, axis: Axis) -> Iterator[Axis]:
    """Axes like this one of about so many cells, the most alike first."""
    if isinstance(axis, Adaptive):
        extent = max(axis.size, axis.out)
        yield Adaptive(*(max(ceil_div(n * cells, extent), min(n, 2)) for n in axis[:2]))
    elif axis.whole:
        yield Sliding(cells, 1, cells, cells)
        yield from _overhanging(cells, axis)
    else:
        yield from _with_fewer_windows(cells, axis)
        yield from _with_narrower_windows(cells, axis)
        yield from _overhanging(cells, axis)


def _with_fewer_windows(cells: int, axis: Sliding) -> Iterator[Sliding]:
    spare = min((axis.size - cells) // axis.stride, axis.out - _FEWEST_WINDOWS)
    # Dropping eight at a time keeps rows divisible by the same vectors.
    for dropped in (spare, spare // 8 * 8):
        if dropped > 0:
            yield axis._replace(size=axis.size - dropped * axis.stride, out=axis.out - dropped)


def _with_narrower_windows(cells: int, axis: Sliding) -> Iterator[Sliding]:
    """For kernels that take their window at run time."""
    dilation = min(axis.dilation, 2)
    kernel = min(axis.kernel, max(cells // (2 * dilation), 2))
    reach = (kernel - 1) * dilation
    before = min(axis.before, reach // 2)
    after = reach - before if axis.out == axis.size else min(axis.after, reach // 2)
    yield sliding_axis(cells, kernel, min(axis.stride, kernel), dilation, (before, after), False)


def _overhanging(cells: int, axis: Sliding) -> Iterator[Sliding]:
    """For a window, stride or padding that is compiled in, and far too large."""
    size = cells + (axis.size - cells) % 8
    paddings = []
    if axis.span > size:
        # Most of the window hangs over the array. It ends near the middle, where the next starts.
        before = axis.span - size // 2
        following = axis.stride if axis.stride <= min(axis.span, _WANTED_ELEMENTS) else 0
        paddings.append((before, max(following + axis.span - before - size, 0)))
    # Whole strides of padding go, which leaves each cell at the same tap.
    spare = max(axis.before - axis.span, 0) // axis.stride * axis.stride
    if (before := axis.before - spare) <= max(size, axis.span):
        paddings.append((before, max(min(axis.after, axis.span), axis.span - before - size)))
    for padding in [*paddings, (axis.span - 1, 0)]:
        yield sliding_axis(size, axis.kernel, axis.stride, axis.dilation, padding, False)
