"""`mlxpool bench`."""

import json
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import mlx.core as mx

from mlxpool.runtime import backends
from mlxpool.runtime.backends import Backend
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.tools.bench import memory
from mlxpool.tools.bench.calls import Calls
from mlxpool.tools.bench.report import Report
from mlxpool.tools.bench.saving import save_winner
from mlxpool.tools.bench.sweep import plan_sweeps, run_sweep
from mlxpool.tools.bench.workloads import DTYPES, LAYOUTS, WORKLOADS, Row, Sizes
from mlxpool.tools.cli.bench_options import flag, named_workloads, own_workload, sizes
from mlxpool.tools.cli.errors import one_line_errors
from mlxpool.tools.cli.info import device_name
from mlxpool.tools.cli.progress import progress

_MIB = 2**20


class Effort(NamedTuple):
    workloads: tuple[str, ...]  # unless the user names some
    seconds: float  # for each measurement
    gpu_bytes: int  # the largest input
    cpu_bytes: int


USUAL = Effort(("alexnet-1", "alexnet-2", "alexnet-3"), 0.25, 256 * _MIB, 16 * _MIB)
QUICK = Effort(("alexnet-1",), 0.05, 128 * _MIB, 4 * _MIB)


def _sizes_option(name: str, text: str) -> Callable[[Any], Any]:
    return click.option(name, metavar="SIZES", callback=sizes, help=text)


@click.command(
    "bench",
    epilog="\b\n"
    + textwrap.fill(f"Workloads: all, {', '.join(WORKLOADS)}", 76, break_on_hyphens=False),
)
@click.argument("names", metavar="[WORKLOAD]...", nargs=-1)
@click.option("--layout", type=click.Choice(LAYOUTS), default=LAYOUTS[0], show_default=True)
@click.option(
    "--dtype", type=click.Choice(list(DTYPES)), help="[default: float16; with no GPU, float32]"
)
@_sizes_option("--shape", "Time an array of your own shape, in the layout's order: 8,56,56,64.")
@click.option("--op", type=click.Choice(["max", "avg"]), help="With --shape. [default: max]")
@_sizes_option("--kernel", "With --shape: one size, or one for each axis.")
@_sizes_option("--stride", "With --kernel. [default: the kernel]")
@_sizes_option("--padding", "With --kernel.")
@_sizes_option("--dilation", "With --kernel.")
@click.option("--ceil-mode", is_flag=True, help="With --kernel.")
@_sizes_option("--output-size", "With --shape: pool adaptively. 1 is a global pool.")
@click.option("--backward", is_flag=True, help="Also time the gradient's kernels.")
@click.option("--full-batch", is_flag=True, help="Do not shrink a named workload's batch.")
@click.option("--quick", is_flag=True, help="Smaller batches and shorter timing.")
@click.option("--save", is_flag=True, help="Try more choices, and keep the best for later calls.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also draw a chart in this .png, .svg or .pdf file.",
)
@one_line_errors()
def bench_command(
    names: Sequence[str],
    layout: str,
    dtype: str | None,
    shape: Sizes | None,
    backward: bool,
    full_batch: bool,
    quick: bool,
    save: bool,
    as_json: bool,
    plot: Path | None,
    **window: Any,
) -> None:
    """Check and time threadgroup sizes and kernel variants, beside mlx.nn.

    Runs AlexNet's three pools, unless given workloads or a --shape. Exits with status 1 if any
    choice fails.
    """
    effort, backend = QUICK if quick else USUAL, backends.choose()
    window = {name: value for name, value in window.items() if value}
    if shape and names:
        raise click.UsageError("give either workloads or --shape, not both")
    if window and not shape:
        raise click.UsageError(f"{flag(next(iter(window)))} needs --shape")
    if save and not isinstance(backend, GpuBackend):
        raise click.ClickException("--save tunes GPU kernels, and no GPU back end is in use")
    draw = _plotter(plot) if plot else None

    if shape:
        workloads = [own_workload(shape, layout, window)]
    else:
        workloads = named_workloads(names or effort.workloads)
    dtype = dtype or ("float16" if backends.on_gpu() else "float32")
    budget = effort.gpu_bytes if backends.on_gpu() else effort.cpu_bytes
    # Each row to time, with the row as it was asked for.
    rows = {
        row if shape or full_batch else row.shrunk_to(budget): row
        for row in (Row(workload, layout, dtype) for workload in workloads)
    }
    for row in rows:
        if (needed := row.least_bytes(backward)) > memory.installed_bytes() / 2:
            raise click.ClickException(
                f"{row} needs {needed / 1e9:,.1f} GB, which is over half of this machine's memory"
            )

    report = _run(rows, backend, effort.seconds, budget, backward, save)
    click.echo(json.dumps(report.document(), indent=1) if as_json else report.text())
    if draw:
        draw(report)
    statuses = [entry.status for sweep in report.sweeps for entry in sweep.entries]
    if failures := statuses.count("failed"):
        raise click.ClickException(
            f"{failures} of the choices failed; please report this with `mlxpool check`'s output"
        )


def _plotter(path: Path) -> Callable[[Report], None]:
    """Refuses now what would otherwise fail after all the timing."""
    try:
        from mlxpool.tools.bench.plot import FORMATS, draw
    except ImportError:
        raise click.ClickException("--plot needs matplotlib: pip install 'mlxpool[plot]'") from None
    if path.suffix[1:].lower() not in FORMATS:
        raise click.UsageError(f"--plot needs a .png, .svg or .pdf file; got {str(path)!r}")
    if not path.parent.is_dir():
        raise click.UsageError(f"--plot's folder {str(path.parent)!r} does not exist")
    return lambda report: draw(report, path)


def _notes(rows: dict[Row, Row], backend: Backend, budget: int) -> list[str]:
    notes = []
    if not isinstance(backend, GpuBackend):
        why = "MLXPOOL_BACKEND is mlx" if backends.on_gpu() else "There is no GPU"
        notes.append(f"{why}, so threadgroups do not apply: this compares plain MLX with mlx.nn.")
    if shrunk := [
        f"{row.workload.name} from {full.workload.batch} to {row.workload.batch}"
        for row, full in rows.items()
        if row != full
    ]:
        notes.append(
            f"Batches were shrunk to about {budget // _MIB} MiB of input, to be quick and to fit "
            f"an 8 GB Mac: {', '.join(shrunk)}. --full-batch keeps them."
        )
    return notes


def _run(
    rows: dict[Row, Row], backend: Backend, seconds: float, budget: int, backward: bool, save: bool
) -> Report:
    planned = {row: plan_sweeps(row, backend, backward, thorough=save) for row in rows}
    steps = 1 + sum(len(sweep.entries) for sweeps in planned.values() for sweep in sweeps)
    with progress("Checking and timing", steps) as advance:
        bandwidth = memory.copy_bandwidth(budget, seconds)
        report = Report(device_name(), backend.name, bandwidth, _notes(rows, backend, budget))
        advance()
        for row, sweeps in planned.items():
            mx.clear_cache()
            calls = Calls(row)
            for sweep in sweeps:
                run_sweep(sweep, calls, seconds, advance)
                if save and isinstance(backend, GpuBackend):
                    sweep.notes += save_winner(sweep, calls, backend, rows[row], seconds)
            report.sweeps += sweeps
    return report
