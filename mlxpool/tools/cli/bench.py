"""`mlxpool bench`."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from mlxpool.runtime import backends, tuning
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.tools.bench import memory
from mlxpool.tools.bench.report import Report
from mlxpool.tools.bench.rows import DTYPES, Direction
from mlxpool.tools.bench.running import MIB, Allowance, Run
from mlxpool.tools.cli.errors import one_line_errors
from mlxpool.tools.cli.progress import progress
from mlxpool.tools.cli.workload_options import EPILOG, chosen_rows, workload_options

USUAL = Allowance(("alexnet-1", "alexnet-2", "alexnet-3"), 0.25, 256 * MIB, 16 * MIB)
QUICK = Allowance(("alexnet-1",), 0.05, 128 * MIB, 4 * MIB)


@click.command("bench", epilog=EPILOG)
@workload_options
@click.option(
    "--dtype", type=click.Choice(list(DTYPES)), help="[default: float16; with no GPU, float32]"
)
@click.option("--train", is_flag=True, help="Also time forward plus backward.")
@click.option("--backward", is_flag=True, help="Also time the gradient alone.")
@click.option("--full-batch", is_flag=True, help="Do not shrink a named workload's batch.")
@click.option("--quick", is_flag=True, help="Smaller batches and shorter timing.")
@click.option("--save", is_flag=True, help="Try more choices, and keep the best for later calls.")
@click.option("--tune", is_flag=True, help="--save and --train: tune every kernel of training too.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also draw a chart in this .png, .svg or .pdf file.",
)
@one_line_errors()
def bench_command(
    dtype: str | None,
    train: bool,
    backward: bool,
    full_batch: bool,
    quick: bool,
    save: bool,
    tune: bool,
    as_json: bool,
    plot: Path | None,
    **workload: Any,
) -> None:
    """Check and time threadgroup sizes and kernel variants, beside mlx.nn.

    Runs AlexNet's three pools, unless given workloads or a --shape. Exits with status 1 if any
    choice fails.
    """
    effort, backend = QUICK if quick else USUAL, backends.choose()
    dtype = dtype or ("float16" if backends.on_gpu() else "float32")
    asked = chosen_rows(effort.workloads, dtype, **workload)
    if save or tune:
        if not isinstance(backend, GpuBackend):
            flag = "--tune" if tune else "--save"
            raise click.ClickException(f"{flag} tunes GPU kernels, and no GPU back end is in use")
        _require_tuning_folder()
    draw = _plotter(plot) if plot else None

    wanted: dict[Direction, bool] = {"forward": True, "backward": backward, "train": train or tune}
    directions = [direction for direction, is_wanted in wanted.items() if is_wanted]
    keep = workload["shape"] or full_batch
    rows = {row if keep else row.shrunk_to(effort.budget): row for row in asked}
    for row in rows:
        if (needed := max(map(row.least_bytes, directions))) > memory.installed_bytes() / 2:
            raise click.ClickException(
                f"{row} needs {needed / 1e9:,.1f} GB, which is over half of this machine's memory"
            )

    run = Run(rows, backend, effort, directions, saving=save or tune)
    with progress("Checking and timing", run.steps) as advance:
        report = run.report(advance)
    click.echo(json.dumps(report.document(), indent=1) if as_json else report.text())
    if draw:
        draw(report)
    if report.failures:
        raise click.ClickException(
            f"{report.failures} of the choices failed; please report this with the file that "
            "`mlxpool check --report` writes"
        )
    if run.saving_error:
        raise _cannot_save(run.saving_error)


def _cannot_save(error: OSError) -> click.ClickException:
    return click.ClickException(
        f"cannot save {tuning.path()}: {error.strerror or error}; "
        "set MLXPOOL_CACHE_DIR to a folder that you can write to"
    )


def _require_tuning_folder() -> None:
    try:
        tuning.cache_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=tuning.cache_folder()).close()
    except OSError as error:
        raise _cannot_save(error) from None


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
