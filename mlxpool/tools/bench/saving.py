"""Decides what tuning keeps of a sweep."""

from mlxpool.runtime import tuning
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.tools.bench.catalogue import AnyCalls, AnyRow
from mlxpool.tools.bench.sweep import Entry, Sweep, fastest, wins_rematch


def best_entry(sweep: Sweep, calls: AnyCalls, seconds: float) -> Entry | None:
    """The default, unless it failed or another choice beats it beyond noise."""
    default, best = sweep.default, fastest([entry for entry in sweep.entries if entry.choice])
    if best and default.timing and best is not default:
        return best if wins_rematch(sweep, calls, best, seconds) else default
    return best


def save_best(sweep: Sweep, gpu: GpuBackend, full: AnyRow) -> list[str]:
    """Returns what was done, in sentences. `full` is the row before its batch was shrunk."""
    best, name = sweep.best, gpu.device_name
    if not (job_class := sweep.job and sweep.job.tuning_class):
        return ["Nothing saved: the tuning file has no entries for this kind of pass."]
    if best is None or best.choice is None:
        return ["Nothing saved: no choice gave the right result."]

    # The default is saved only to replace an earlier winner.
    if best is not sweep.default or job_class in {*tuning.saved(name), *tuning.built_in(name)}:
        path = tuning.save(name, {job_class: best.choice})
        kept = f"{best.label}, threadgroup {best.choice.threadgroup}"
        notes = [f'Saved {kept} for "{job_class}" in {path}.']
    else:
        notes = ["Nothing saved: no choice beats the default beyond noise."]
    jobs = full.sketched().jobs(gpu.table, training=sweep.direction != "forward")
    if job_class not in {job.tuning_class for job in jobs}:
        notes.append(
            f"What was tuned is batch {sweep.row.batch}. Batch {full.batch} is "
            "in another class of size: tune it with --full-batch."
        )
    return notes
