"""Decides what `mlxpool bench --save` keeps of a sweep."""

from mlxpool.runtime import tuning
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.tools.bench.calls import Calls
from mlxpool.tools.bench.sweep import Sweep, fastest, jobs_of, wins_rematch
from mlxpool.tools.bench.workloads import Row


def save_winner(
    sweep: Sweep, calls: Calls, gpu: GpuBackend, full: Row, seconds: float
) -> list[str]:
    """Returns what was done, in sentences. `full` is the row before its batch was shrunk."""
    default = sweep.default
    best = fastest([entry for entry in sweep.entries if entry.choice])
    if default.choice is None:
        return ["Nothing saved: a pool that runs axis by axis has no entry of its own."]
    if best is None:
        return ["Nothing saved: no choice gave the right result."]
    if default.timing and best is not default and not wins_rematch(sweep, calls, best, seconds):
        best = default

    job_class = jobs_of(sweep.row)[sweep.task].tuning_class or ""
    # The default is saved only to replace an earlier winner.
    if best.choice and (best is not default or job_class in tuning.saved(gpu.device_name)):
        path = tuning.save(gpu.device_name, {job_class: best.choice})
        kept = f"{best.label}, threadgroup {best.choice.threadgroup}"
        notes = [f'Saved {kept} for "{job_class}" in {path}.']
    else:
        notes = ["Nothing saved: no choice beats the default beyond noise."]
    if job_class != jobs_of(full)[sweep.task].tuning_class:
        notes.append(
            f"What was tuned is batch {sweep.row.workload.batch}. Batch {full.workload.batch} is "
            "in another class of size: tune it with --full-batch."
        )
    return notes
