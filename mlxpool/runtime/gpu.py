"""The "metal" and "cuda" back ends: plans each job, and launches it. They differ in launcher."""

import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import mlx.core as mx

from mlxpool.core.launch import Launch, Launcher, Plan
from mlxpool.core.problem import Arrays, Problem
from mlxpool.core.streams import Placed, device_index
from mlxpool.runtime import first_use, tuning
from mlxpool.runtime.explanation import Explanation
from mlxpool.runtime.plain import Backend
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.families import Families
from mlxpool.schedules.planner import preferences
from mlxpool.schedules.tables import Table

Prepare = Callable[[Launch, mx.Device], Launcher]
# Raises if the choice's kernels for the problem are unsound. It is given a way to run a plan.
Check = Callable[[Problem, Choice, Plan, Callable[[Plan], Launcher]], None]
# Why no kernel at all can run on the GPU with this index, or None.
Obstacle = Callable[[int], str | None]
Forced = Mapping[Any, Choice]  # by job, or by task

_REMEMBERED_VERDICTS = 4096
_dtype = attrgetter("dtype")


class KernelFailure(RuntimeError):
    """A kernel failed to compile, to launch, or to match the reference."""


class KernelWarning(RuntimeWarning):
    """A kernel failed its first-use check, and a simpler one stands in for it."""


class Selection(NamedTuple):
    """With no choice, plain operations serve: the op has no kernel, or every kernel failed."""

    choice: Choice | None = None
    plan: Plan | None = None
    run: Launcher | None = None
    notes: tuple[str, ...] = ()


def is_strict() -> bool:
    return os.environ.get("MLXPOOL_STRICT", "") not in ("", "0")


def steps_of(problem: Problem) -> list[Problem]:
    """The problems that a GPU is posed, in order, to solve this one."""
    on, steps = Placed(mx.cpu), list[Problem]()

    def note(step: Problem, *_: mx.array) -> Arrays:
        steps.append(step)
        return tuple(on.zeros(*spec) for spec in step.op.results(step))

    problem.op.steps(problem, on, note, *(on.zeros(*spec) for spec in problem.op.operands(problem)))
    return steps


class GpuBackend(Backend):
    has_kernels = True

    def __init__(
        self,
        name: str,
        prepare: Prepare,
        table: Table,
        check: Check | None = None,
        obstacle: Obstacle = lambda gpu: None,
    ) -> None:
        self.name, self.table = name, table
        self._prepare, self._check, self._obstacle = prepare, check, obstacle
        self._forced: Forced = {}
        self._always_strict = False
        self._verdicts: dict[Hashable, str | None] = {}
        self._families = Families(table)
        self.selection = lru_cache(maxsize=1024)(self._select)

    def strict(self, forced: Forced | None = None) -> "GpuBackend":
        """A copy that raises rather than falls back, and runs the given jobs as they are told."""
        copy = GpuBackend(self.name, self._prepare, self.table, self._check, self._obstacle)
        copy._forced, copy._always_strict, copy._verdicts = forced or {}, True, self._verdicts
        return copy

    @property
    def device_name(self) -> str:
        return _device_name(mx.default_device())

    def run(self, problem: Problem, on: Placed, *arrays: mx.array) -> Arrays:
        def launch(step: Problem, *operands: mx.array) -> Arrays:
            run = self.selection(step, on.index).run
            if run is None:
                return Backend.run(self, step, on, *operands)
            if step.dtypes != (*map(_dtype, operands),):
                pairs = zip(operands, step.dtypes, strict=True)
                operands = tuple(on.astype(x, dtype) for x, dtype in pairs)
            return tuple(run(operands, on.stream))

        return problem.op.steps(problem, on, launch, *arrays)

    def explain(self, problem: Problem, device: mx.Device) -> Explanation:
        steps = steps_of(problem)
        if not steps:
            return super().explain(problem, device)
        choice, plan, _, notes = self.selection(steps[0], device_index(device))
        if len(steps) > 1:
            notes = (f"first of {len(steps)} passes", *notes)
        if choice is None or plan is None:
            return Explanation(Backend.name, "plain", notes=notes)
        # MLX shows strides to a Metal kernel, but not to one that NVRTC compiled.
        in_place = self.name == "metal" and plan.launches[0].kernel.view_strides
        views = "reads views in place" if in_place else "MLX copies a strided view first"
        details = (*choice.details(), *notes, views)
        return Explanation(
            self.name, choice.variant, choice.vector_width, choice.threadgroup, details
        )

    def launcher(self, plan: Plan, gpu: int = 0) -> Launcher:
        return plan.launcher(partial(self._prepare, device=_device(gpu)))  # type: ignore[call-arg]

    def _select(self, problem: Problem, gpu: int) -> Selection:
        if obstacle := self._obstacle(gpu):
            if problem.op.job(problem) is None:
                return Selection()
            self._raise_if_strict(obstacle)
            return Selection(notes=(obstacle,))
        failures: dict[str, str] = {}
        unreported = False
        chosen = Selection()
        for choice, plan, notes in self._plans(problem, gpu):
            if choice.variant in failures:
                continue
            failure = None
            if self._check:
                kernels = tuple((launch.kernel, launch.threadgroup) for launch in plan.launches)
                if kernels not in self._verdicts:
                    unreported |= self._judge(self._check, problem, choice, plan, kernels, gpu)
                failure = self._verdicts.get(kernels)
            if failure is None:
                chosen = Selection(choice, plan, self.launcher(plan, gpu), notes)
                break
            self._raise_if_strict(failure)
            failures[choice.variant] = failure
        if unreported:
            stand_in = f"the {chosen.choice.variant} kernel" if chosen.choice else "plain MLX"
            warnings.warn(
                f"{next(iter(failures.values()))}\nUsing {stand_in} instead, which is slower. "
                "Please report this to the mlxpool project, with the output of `mlxpool check`.",
                KernelWarning,
                stacklevel=2,
            )
        return chosen._replace(notes=(*chosen.notes, *failures.values())) if failures else chosen

    def _raise_if_strict(self, failure: str) -> None:
        if self._always_strict or is_strict():
            raise KernelFailure(failure)

    def _plans(self, problem: Problem, gpu: int) -> Iterator[tuple[Choice, Plan, tuple[str, ...]]]:
        name = _name_of(gpu)
        tunings = tuning.saved(name), tuning.built_in(name)
        is_tuned = any(tunings)
        if not (self._forced or is_tuned) and (default := self._families.plan(problem)):
            yield *default, ()
        if (job := problem.op.job(problem)) is None:
            return
        if self._forced and (forced := self._forced.get(job) or self._forced.get(job.task)):
            plan = forced.plan(job)
            if plan is None:
                raise ValueError(f"{forced} cannot run this {job.task} pass")
            yield forced, plan, ()
            return
        saved, built_in = (
            entries.get(job.tuning_class) if entries else None for entries in tunings
        )
        if saved and (plan := saved.plan(job)):
            yield saved, plan, ("tuned",)
        elif saved:
            message = f"Ignoring {saved} in {tuning.path()}: it cannot run this problem"
            warnings.warn(message, tuning.TuningWarning, stacklevel=2)
        if built_in and (plan := built_in.plan(job)):
            yield built_in, plan, ("from the built-in table",)
        if is_tuned and (default := self._families.plan(problem)):
            yield *default, ()
        for choice in preferences(job, self.table):
            if plan := choice.plan(job):
                yield choice, plan, ()

    def _judge(
        self,
        check: Check,
        problem: Problem,
        choice: Choice,
        plan: Plan,
        kernels: Hashable,
        gpu: int,
    ) -> bool:
        """Whether the kernels fail. A failure counts for all their uses, a pass for this one."""
        use = (kernels, choice, first_use.edges(problem))
        if use in self._verdicts:
            return False
        if len(self._verdicts) >= _REMEMBERED_VERDICTS:
            del self._verdicts[next(iter(self._verdicts))]
        try:
            check(problem, choice, plan, partial(self.launcher, gpu=gpu))
        except (RuntimeError, ValueError) as error:
            job = problem.op.job(problem)
            what = f"the {choice.variant} kernel ({job and job.task})"
            self._verdicts[kernels] = f"{what} failed its first-use check: {error}"
            return True
        self._verdicts[use] = None
        return False


class Preview(GpuBackend):
    """Plans as a GPU would, on any machine. It compiles nothing, and its results are zeros."""

    serves_any_stream = True

    def __init__(self, name: str, table: Table) -> None:
        super().__init__(name, lambda launch, device: lambda inputs, stream: [], table)

    def run(self, problem: Problem, on: Placed, *arrays: mx.array) -> Arrays:
        return tuple(on.zeros(*spec) for spec in problem.op.results(problem))


@cache
def _device(index: int) -> mx.Device:
    """Kernels can be planned, and emulated, on a machine with no GPU."""
    device = mx.Device(mx.gpu, index)
    return device if mx.is_available(device) else mx.Device(mx.cpu)


@cache
def _name_of(index: int) -> str:
    return _device_name(_device(index))


def _device_name(device: mx.Device) -> str:
    return str(mx.device_info(device)["device_name"])
