"""Runs the contests of several rows, and gathers their report."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx

from mlxpool.runtime import backends
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.runtime.plain import Backend
from mlxpool.tools.bench import memory
from mlxpool.tools.bench.calls import Calls
from mlxpool.tools.bench.contest import Contest, best_entry, plan_contests, run_contest
from mlxpool.tools.bench.report import Report
from mlxpool.tools.bench.rows import Direction, Row
from mlxpool.tools.bench.saving import save_best
from mlxpool.tools.machine import device_name

MIB = 2**20


class Allowance(NamedTuple):
    workloads: tuple[str, ...]  # unless the user names some
    seconds: float  # for each measurement
    gpu_bytes: int  # the largest input
    cpu_bytes: int

    @property
    def budget(self) -> int:
        return self.gpu_bytes if backends.on_gpu() else self.cpu_bytes


class Run:
    """`rows` maps each row to time to the row as it was asked for.

    With `choosing`, each contest gets its best entry. `saving` tries more choices, and keeps it.
    """

    def __init__(
        self,
        rows: dict[Row, Row],
        backend: Backend,
        effort: Allowance,
        directions: Sequence[Direction],
        choosing: bool = False,
        saving: bool = False,
    ) -> None:
        self._rows, self._backend, self._effort = rows, backend, effort
        self._choosing, self._saving = choosing or saving, saving
        self._planned = {row: plan_contests(row, backend, directions, saving) for row in rows}
        self.steps = 1 + sum(len(s.entries) + 1 for each in self._planned.values() for s in each)
        self.saving_error: OSError | None = None

    def report(self, advance: Callable[[], None]) -> Report:
        bandwidth = memory.copy_bandwidth(self._effort.budget, self._effort.seconds)
        report = Report(device_name(), self._backend.name, bandwidth, self._notes())
        advance()
        for row, contests in self._planned.items():
            mx.clear_cache()
            calls = Calls(row)
            for contest in contests:
                run_contest(contest, calls, self._effort.seconds, advance)
                if self._choosing:
                    self._tune(contest, calls)
            report.contests += contests
            del calls  # before the next row's arrays are made
        return report

    def _tune(self, contest: Contest, calls: Calls) -> None:
        contest.best = best_entry(contest, calls, self._effort.seconds)
        if self._saving and isinstance(self._backend, GpuBackend):
            try:
                contest.notes += save_best(contest, self._backend, self._rows[contest.row])
            except OSError as error:
                self.saving_error = error
                contest.notes.append(f"Nothing saved: {error}")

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
