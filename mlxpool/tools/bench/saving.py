"""Decides what tuning keeps of a contest."""

from mlxpool.runtime import tuning
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.tools.bench.contest import Contest
from mlxpool.tools.bench.rows import Row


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
