"""`mlxpool check`, and `mlxpool info`, whose output it starts with."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import mlx.core as mx

from mlxpool.runtime import backends
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.runtime.plain import Backend
from mlxpool.tools import machine
from mlxpool.tools.bench.report import Report
from mlxpool.tools.bench.rows import named_row
from mlxpool.tools.bench.running import MIB, Allowance, Run
from mlxpool.tools.cases.values import LAYOUTS
from mlxpool.tools.check.covering import covering_trials
from mlxpool.tools.check.outcome import Outcome
from mlxpool.tools.check.trials import Trial
from mlxpool.tools.check.verdict import failure_of
from mlxpool.tools.cli.errors import one_line_errors
from mlxpool.tools.cli.progress import progress

# An overlapping maximum, a stride-1 average and a global pool, each timed in both layouts.
TIMED = Allowance(("resnet-stem", "inception-avg", "resnet-head"), 0.05, 128 * MIB, 4 * MIB)


@click.command("info")
@one_line_errors()
def info_command() -> None:
    """Show versions, the device, the back end and the tuning file."""
    click.echo(machine.describe_machine())


@click.command("check")
@click.option(
    "--only",
    "texts",
    multiple=True,
    metavar="TEXT",
    help="Run the cases whose names hold this text. Repeat it to narrow them further.",
)
@click.option("--list", "listing", is_flag=True, help="Print the cases' names and run nothing.")
@click.option(
    "--report",
    "path",
    is_flag=False,
    flag_value="mlxpool-report.json",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also time a few pools, and write all to one file for a bug report. "
    "[default: mlxpool-report.json]",
)
@one_line_errors()
def check_command(texts: Sequence[str], listing: bool, path: Path | None) -> None:
    """Compare every op, kernel variant, type and layout with the NumPy reference.

    Exits with status 1 if any case fails.
    """
    backend = backends.choose()
    table = backend.table if isinstance(backend, GpuBackend) else None
    trials = [each for each in covering_trials(table) if all(text in str(each) for text in texts)]
    if not trials:
        raise click.UsageError(f"no case's name holds {' and '.join(map(repr, texts))}; see --list")
    if listing:
        click.echo("\n".join(map(str, trials)))
        return

    # The file grows stage by stage, so that a kernel that kills the process leaves a report.
    document: dict[str, Any] = {"format": "mlxpool-report", "version": 1}
    if path:
        device = mx.device_info(mx.default_device())
        _add(path, document, machine=machine.facts(), device=device, probes=machine.probes())
    click.echo(machine.describe_machine() + "\n")
    if table is None:
        click.echo("No GPU back end is in use, so this checks the plain MLX path and no kernel.\n")
    outcome = _checked(trials, backend)
    click.echo(outcome.text())
    failed = bool(outcome.failures)
    if path:
        _add(path, document, check=outcome.document())
        timings = _timed(backend)
        timed = timings.document()
        _add(path, document, tuning=timed.pop("tuning"), bench=timed)
        if timings.failures:
            failed = True
            click.echo(f"{timings.failures} of the timed choices failed.")
        click.echo(f"Wrote {path}. Attach it to your bug report.")
    if failed:
        raise click.exceptions.Exit(1)


def _checked(trials: Sequence[Trial], backend: Backend) -> Outcome:
    start, causes = time.perf_counter(), {}
    with progress("Checking", len(trials)) as advance:
        for trial in trials:
            causes[trial] = failure_of(trial, backend)
            advance()
    return Outcome(causes, time.perf_counter() - start)


def _timed(backend: Backend) -> Report:
    dtype = "float16" if backends.on_gpu() else "float32"
    named = [named_row(name, layout, dtype) for name in TIMED.workloads for layout in LAYOUTS]
    rows = {row.shrunk_to(TIMED.budget): row for row in named}
    run = Run(rows, backend, TIMED, ["forward", "train"], choosing=True)
    with progress("Timing", run.steps) as advance:
        return run.report(advance)


def _add(path: Path, document: dict[str, Any], **parts: Any) -> None:
    """The file is meant to be posted, so the user's home folder is left out of it."""
    document.update(parts)
    text, home = json.dumps(document, indent=1, default=str), json.dumps(f"{Path.home()}/")[1:-1]
    try:
        path.write_text(text.replace(home, "~/") + "\n", encoding="utf-8")
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from None
