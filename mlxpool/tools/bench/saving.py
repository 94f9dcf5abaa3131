"""Decides what tuning keeps of a contest."""

from mlxpool.runtime import tuning
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.tools.bench.calls import Calls
from mlxpool.tools.bench.contest import Contest, Entry, fastest, wins_rematch
from mlxpool.tools.bench.rows import Row


def best_entry(contest: Contest, calls: Calls, seconds: float) -> Entry | None:
    """The default, unless it failed or another choice beats it beyond noise."""
    default, best = contest.default, fastest([entry for entry in contest.entries if entry.choice])
    if best and default.timing and best is not default:
        return best if wins_rematch(contest, calls, best, seconds) else default
    return best


def save_best(contest: Contest, gpu: GpuBackend, full: Row) -> list[str]:
    """Returns what was done, in sentences. `full` is the row before its batch was shrunk."""
    best, name = contest.best, gpu.device_name
    if contest.job is None:
        return ["Nothing saved: this pass has no kernel of its own."]
    job_class = contest.job.tuning_class
    if best is None or best.choice is None:
        return ["Nothing saved: no choice gave the right result."]

    # The default is saved only to replace an earlier winner.
    if best is not contest.default or job_class in {*tuning.saved(name), *tuning.built_in(name)}:
        path = tuning.save(name, {job_class: best.choice})
        kept = f"{best.label}, threadgroup {best.choice.threadgroup}"
        notes = [f'Saved {kept} for "{job_class}" in {path}.']
    else:
        notes = ["Nothing saved: no choice beats the default beyond noise."]
    jobs = full.applied().jobs(gpu.table, training=contest.direction != "forward")
    if job_class not in {job.tuning_class for job in jobs}:
        notes.append(
            f"What was tuned is batch {contest.row.batch}. Batch {full.batch} is "
            "in another class of size: tune it with --full-batch."
        )
    return notes
