"""Checks and times each way of running one kernel of a row, beside a peer."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from mlxpool.core.job import Job
from mlxpool.runtime import backends, tuning
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.runtime.plain import Backend
from mlxpool.schedules import planner
from mlxpool.schedules.choice import Choice
from mlxpool.tools.bench.calls import Calls
from mlxpool.tools.bench.rows import Direction, Row
from mlxpool.tools.bench.timing import Timed, Timing, measure, measure_in_turns
from mlxpool.tools.jobs import dictating

# How Metal and CUDA say that a kernel needs too many registers for so many threads.
_REFUSALS = ("maximum allowed threads per threadgroup", "too many resources requested")
_REMATCH_ROUNDS = 7
_PASSES = {"forward": "forward", "backward": "backward", "train": "forward and backward"}
_TASKS = {"winners": "finding the maxima", "spread": "spreading the gradient"}


@dataclass
class Entry:
    label: str
    backend: Backend | None  # None for the peer
    choice: Choice | None = None
    others: dict[Job, Choice] = field(default_factory=dict)  # the call's other kernels
    saved: bool = False  # whether the tuning file holds this choice
    status: str = "ok"  # or "failed", "refused" or, for the peer, "skipped"
    cause: str | None = None
    timing: Timing | None = None


@dataclass
class Contest:
    """Times the whole of a pass, and varies one job's kernel."""

    row: Row
    direction: Direction
    job: Job | None
    entries: list[Entry]  # the default comes first
    detail: str = ""  # which of the pass's kernels
    notes: list[str] = field(default_factory=list)
    best: Entry | None = None  # set by tuning

    @property
    def task(self) -> str:
        return self.job.task if self.job else "pool" if self.direction == "forward" else "spread"

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [_PASSES[self.direction], self.detail]))

    @property
    def default(self) -> Entry:
        return self.entries[0]

    @property
    def winner(self) -> Entry | None:
        return fastest(self.entries)

    @cached_property
    def least_bytes(self) -> int:
        return self.row.least_bytes(self.direction)


def fastest(entries: list[Entry]) -> Entry | None:
    timed = [(entry.timing, place) for place, entry in enumerate(entries) if entry.timing]
    return entries[min(timed)[1]] if timed else None


def describe(choice: Choice) -> str:
    width = [f"width {choice.vector_width}"] if choice.vector_width > 1 else []
    return ", ".join([choice.variant, *width, *choice.details()])


def plan_contests(
    row: Row, backend: Backend, directions: Sequence[Direction], thorough: bool
) -> list[Contest]:
    """Each kernel is varied with the others at their defaults."""
    if not isinstance(backend, GpuBackend):
        return [
            Contest(row, each, None, [Entry("mlxpool, plain MLX", backend)]) for each in directions
        ]
    application, contests = row.applied(), []
    forward = application.jobs(backend.table)
    for direction in directions:
        jobs = forward if direction == "forward" else application.jobs(backend.table, training=True)
        defaults = {job: planner.variants(job, backend.table)[0] for job in jobs}
        varied = [job for job in jobs if direction == "forward" or job not in forward]
        for job, detail in zip(varied, _details(varied, direction), strict=True):
            entries = _kernel_entries(job, defaults, backend, thorough)
            contests.append(Contest(row, direction, job, entries, detail))
        if not varied:
            only = Entry("mlxpool", backend, None, defaults)
            contests.append(Contest(row, direction, None, [only]))
    return contests


def _details(jobs: list[Job], direction: Direction) -> Iterator[str]:
    counts, seen = Counter(job.task for job in jobs), Counter[str]()
    for job in jobs:
        seen[job.task] += 1
        which = f" ({seen[job.task]} of {counts[job.task]})" * (counts[job.task] > 1)
        alone = direction == "forward" and len(jobs) == 1
        yield "" if alone else _TASKS.get(job.task, f"the {job.task} kernel") + which


def _kernel_entries(
    job: Job, defaults: dict[Job, Choice], gpu: GpuBackend, thorough: bool
) -> list[Entry]:
    choices = planner.candidates(job, gpu.table, thorough)
    saved, built_in = (
        source(gpu.device_name).get(job.tuning_class) for source in (tuning.saved, tuning.built_in)
    )
    choices += [each for each in (saved, built_in) if each and each.plan(job)]
    return [
        Entry(describe(choice), gpu, choice, defaults, choice == saved)
        for choice in dict.fromkeys(choices)
    ]


def run_contest(
    contest: Contest, calls: Calls, seconds: float, advance: Callable[[], None]
) -> None:
    contest.entries.append(Entry(calls.peer_label, None))
    # Other processes disturb a CPU, so its contenders take turns.
    waiting: list[tuple[Entry, Timed]] = []
    for entry in contest.entries:
        with _recording_failure(contest, entry):
            call = _checked_call(contest, calls, entry)
            if backends.on_gpu():
                entry.timing = measure(call, seconds)
            else:
                waiting.append((entry, call))
        advance()
    if waiting:
        timings = measure_in_turns([call for _, call in waiting], seconds)
        for (entry, _), timing in zip(waiting, timings, strict=True):
            entry.timing = timing


@contextmanager
def _recording_failure(contest: Contest, entry: Entry) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        entry.cause = str(error)
        if entry.backend is None:
            entry.status = "skipped"
        elif entry is not contest.default and any(text in entry.cause for text in _REFUSALS):
            entry.status = "refused"
        else:
            entry.status = "failed"


def best_entry(contest: Contest, calls: Calls, seconds: float) -> Entry | None:
    """The default, unless it failed or another choice beats it beyond noise."""
    default, best = contest.default, fastest([entry for entry in contest.entries if entry.choice])
    if not (best and default.timing) or best is default:
        return best
    # The fastest of many noisy timings is partly lucky, so it meets the default once more.
    pair = [_checked_call(contest, calls, entry) for entry in (best, default)]
    theirs, defaults = measure_in_turns(pair, seconds, rounds=_REMATCH_ROUNDS)
    return best if theirs.clearly_beats(defaults) else default


def _checked_call(contest: Contest, calls: Calls, entry: Entry) -> Timed:
    if entry.backend is None:
        return calls.peer(contest.direction)
    varied = {contest.job: entry.choice} if contest.job and entry.choice else {}
    with dictating(entry.backend, varied, entry.others) as backend:
        call = calls.ours(contest.direction)
    if not backend.has_kernels and not backends.on_gpu():
        return call  # a CPU needs no telling, which would count in its time

    def on_backend() -> object:
        with backends.using(backend):
            return call()

    return on_backend
