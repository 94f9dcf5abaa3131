"""Runs the sweeps of several rows, and gathers their report."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx

from mlxpool.runtime import backends
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.runtime.plain import Backend
from mlxpool.tools.bench import memory
from mlxpool.tools.bench.catalogue import AnyCalls, AnyRow, calls_of
from mlxpool.tools.bench.report import Report
from mlxpool.tools.bench.saving import best_entry, save_best
from mlxpool.tools.bench.sweep import Sweep, plan_sweeps, run_sweep
from mlxpool.tools.bench.workloads import Direction
from mlxpool.tools.machine import device_name

MIB = 2**20


class Effort(NamedTuple):
    workloads: tuple[str, ...]  # unless the user names some
    seconds: float  # for each measurement
    gpu_bytes: int  # the largest input
    cpu_bytes: int

    @property
    def budget(self) -> int:
        return self.gpu_bytes if backends.on_gpu() else self.cpu_bytes


class Run:
    """`rows` maps each row to time to the row as it was asked for.

    With `choosing`, each sweep gets its best entry. `saving` tries more choices, and keeps it.
    """

    def __init__(
        self,
        rows: dict[AnyRow, AnyRow],
        backend: Backend,
        effort: Effort,
        directions: Sequence[Direction],
        choosing: bool = False,
        saving: bool = False,
    ) -> None:
        self._rows, self._backend, self._effort = rows, backend, effort
        self._choosing, self._saving = choosing or saving, saving
        self._planned = {row: plan_sweeps(row, backend, directions, saving) for row in rows}
        self.steps = 1 + sum(len(s.entries) + 1 for each in self._planned.values() for s in each)
        self.saving_error: OSError | None = None

    def report(self, advance: Callable[[], None]) -> Report:
        bandwidth = memory.copy_bandwidth(self._effort.budget, self._effort.seconds)
        report = Report(device_name(), self._backend.name, bandwidth, self._notes())
        advance()
        for row, sweeps in self._planned.items():
            mx.clear_cache()
            calls = calls_of(row)
            for sweep in sweeps:
                run_sweep(sweep, calls, self._effort.seconds, advance)
                if self._choosing:
                    self._tune(sweep, calls)
            report.sweeps += sweeps
            del calls  # before the next row's arrays are made
        return report

    def _tune(self, sweep: Sweep, calls: AnyCalls) -> None:
        sweep.best = best_entry(sweep, calls, self._effort.seconds)
        if self._saving and isinstance(self._backend, GpuBackend):
            try:
                sweep.notes += save_best(sweep, self._backend, self._rows[sweep.row])
            except OSError as error:
                self.saving_error = error
                sweep.notes.append(f"Nothing saved: {error}")

    def _notes(self) -> list[str]:
        notes = []
        if not isinstance(self._backend, GpuBackend):
            why = "MLXPOOL_BACKEND is mlx" if backends.on_gpu() else "There is no GPU"
            notes.append(
                f"{why}, so threadgroups do not apply: this compares plain MLX with mlx.nn."
            )
        if shrunk := [
            f"{row.name} from {full.batch} to {row.batch}"
            for row, full in self._rows.items()
            if row != full
        ]:
            notes.append(
                f"Batches were shrunk to about {self._effort.budget // MIB} MiB of input, to be "
                f"quick and to fit an 8 GB Mac: {', '.join(shrunk)}. --full-batch keeps them."
            )
        return notes
