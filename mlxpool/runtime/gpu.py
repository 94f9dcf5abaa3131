"""The "metal" and "cuda" back ends: plans each pass, and launches it. They differ in launcher."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import mlx.core as mx

from mlxpool.core.problem import Problem
from mlxpool.runtime import tuning
from mlxpool.runtime.base import Explanation
from mlxpool.runtime.plain import PLAIN, pick
from mlxpool.schedules.defaults import preferences
from mlxpool.schedules.job import Job, Task, job_for
from mlxpool.schedules.launch import Choice, Kernel, Launch, Plan
from mlxpool.schedules.separation import passes
from mlxpool.schedules.tables import Table
from mlxpool.schedules.variants import build

Run = Callable[[Sequence[mx.array]], list[mx.array]]
Identity = tuple[tuple[Kernel, tuple[int, int, int]], ...]  # each kernel with its threadgroup
Check = Callable[[Job, Plan, Callable[[Plan], Run]], None]

_TASKS: dict[str, Task] = {
    "pool": "pool",
    "pool_with_indices": "indices",
    "spread": "spread",
    "unpool": "unpool",
}
_REMEMBERED_VERDICTS = 4096


class KernelFailure(RuntimeError):
    """A kernel failed to compile, to launch, or to match the reference."""


class KernelWarning(RuntimeWarning):
    """A kernel failed its first-use check, and a simpler one stands in for it."""


class Selection(NamedTuple):
    plan: Plan | None  # None: every kernel failed, so plain operations serve
    run: Run | None
    notes: tuple[str, ...]


class GpuBackend:
    def __init__(
        self, name: str, prepare: Callable[[Launch], Run], table: Table, check: Check | None = None
    ) -> None:
        self.name, self.table = name, table
        self._prepare, self._check = prepare, check
        self._forced: Mapping[Task, Choice] = {}
        self._always_strict = False
        self._verdicts: dict[Identity, str | None] = {}
        self.selection = lru_cache(maxsize=1024)(self._select)

    def strict(self, forced: Mapping[Task, Choice] | None = None) -> "GpuBackend":
        """A copy that raises rather than falls back, and runs the given tasks as they are told."""
        copy = GpuBackend(self.name, self._prepare, self.table, self._check)
        copy._forced, copy._always_strict, copy._verdicts = forced or {}, True, self._verdicts
        return copy

    @cached_property
    def device_name(self) -> str:
        return str(mx.device_info(mx.default_device())["device_name"])

    def pool(self, problem: Problem, x: mx.array) -> mx.array:
        for step in self._passes(problem):
            run, x = self.selection(step, "pool").run, x.astype(step.dtype)
            x = run([x])[0] if run else PLAIN.pool(step, x)
        return x.astype(problem.dtype)

    def pool_with_indices(self, problem: Problem, x: mx.array) -> tuple[mx.array, mx.array]:
        run = self.selection(problem, "indices").run
        values, indices = run([x]) if run else PLAIN.pool_with_indices(problem, x)
        return values, indices

    def select(self, problem: Problem, tangent: mx.array, x: mx.array) -> mx.array:
        if problem.reduction.kind == "avg":
            return self.pool(problem, tangent)
        if problem.reduction.split_ties:
            return PLAIN.select(problem, tangent, x)
        return pick(problem, tangent, self.pool_with_indices(problem, x)[1])

    def spread(self, problem: Problem, cotangent: mx.array, x: mx.array) -> mx.array:
        gather = self.selection(problem, "spread").run
        if gather and problem.reduction.kind == "avg":
            return gather([cotangent.astype(problem.dtype)])[0]
        # The winners are found again here, so that inference never pays for them.
        split = problem.reduction.split_ties
        find = gather and self.selection(problem, "ties" if split else "winners").run
        if not gather or not find:
            return PLAIN.spread(problem, cotangent, x)
        if not split:
            return gather([cotangent.astype(problem.dtype), *find([x])])[0]
        maxima, ties = find([x])
        return gather([cotangent.astype(mx.float32) / ties, maxima, x])[0]

    def unpool(self, problem: Problem, values: mx.array, indices: mx.array) -> mx.array:
        run = self.selection(problem, "unpool").run
        return run([values, indices])[0] if run else PLAIN.unpool(problem, values, indices)

    def explain(self, problem: Problem, name: str) -> Explanation:
        if not problem.samples * problem.channels:
            return Explanation(self.name, "empty")
        steps = self._passes(problem) if name == "pool" else [problem]
        plan, _, notes = self.selection(steps[0], _TASKS[name])
        if len(steps) > 1:
            notes = (f"first of {len(steps)} passes", *notes)
        if plan is None:
            return Explanation(PLAIN.name, "plain", notes=notes)
        choice = plan.choice
        details = (*choice.details(), *notes)
        return Explanation(self.name, choice.variant, choice.width, choice.threadgroup, details)

    def _passes(self, problem: Problem) -> list[Problem]:
        return [problem] if "pool" in self._forced else passes(problem)

    def runner(self, plan: Plan) -> Run:
        first, *rest = map(self._prepare, plan.launches)
        return (lambda inputs: rest[0](first(inputs))) if rest else first

    def _select(self, problem: Problem, task: Task) -> Selection:
        job = job_for(problem, task)
        failures: dict[str, str] = {}
        unreported = False
        chosen = Selection(None, None, ())
        for plan, notes in self._plans(job, self._forced.get(task)):
            if plan.choice.variant in failures:
                continue
            identity = tuple((launch.kernel, launch.threadgroup) for launch in plan.launches)
            known = identity in self._verdicts
            failure = self._verdicts[identity] if known else self._judge(job, plan, identity)
            if failure is None:
                chosen = Selection(plan, self.runner(plan), notes)
                break
            if self._always_strict or os.environ.get("MLXPOOL_STRICT", "") not in ("", "0"):
                raise KernelFailure(failure)
            failures[plan.choice.variant] = failure
            unreported |= not known
        if unreported:
            stand_in = f"the {chosen.plan.choice.variant} kernel" if chosen.plan else "plain MLX"
            warnings.warn(
                f"{next(iter(failures.values()))}\nUsing {stand_in} instead, which is slower. "
                "Please report this to the mlxpool project, with the output of `mlxpool check`.",
                KernelWarning,
                stacklevel=2,
            )
        return chosen._replace(notes=(*chosen.notes, *failures.values()))

    def _plans(self, job: Job, forced: Choice | None) -> Iterator[tuple[Plan, tuple[str, ...]]]:
        if forced:
            plan = build(job, forced)
            if plan is None:
                raise ValueError(f"{forced} cannot run this {job.task} pass")
            yield plan, ()
            return
        tuned = tuning.saved(self.device_name)
        choice = tuned.get(tuning.job_class(job)) if tuned else None
        if choice and (plan := build(job, choice)):
            yield plan, ("tuned",)
        elif choice:
            message = f"Ignoring {choice} in {tuning.path()}: it cannot run this problem"
            warnings.warn(message, tuning.TuningWarning, stacklevel=2)
        for choice in preferences(job, self.table):
            if plan := build(job, choice):
                yield plan, ()

    def _judge(self, job: Job, plan: Plan, identity: Identity) -> str | None:
        """Why the plan's kernels cannot be trusted, if they cannot."""
        if self._check is None:
            return None
        verdict = None
        try:
            self._check(job, plan, self.runner)
        except (RuntimeError, ValueError) as error:
            variant = plan.choice.variant
            verdict = f"the {variant} kernel ({job.task}) failed its first-use check: {error}"
        if len(self._verdicts) >= _REMEMBERED_VERDICTS:
            del self._verdicts[next(iter(self._verdicts))]
        self._verdicts[identity] = verdict
        return verdict
