"""`mlxpool explain`."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import click
import mlx.core as mx

from mlxpool.api.explanation import explanation_of
from mlxpool.core.problem import Problem
from mlxpool.runtime import backends
from mlxpool.runtime.explanation import Explanation
from mlxpool.schedules.planner import variants
from mlxpool.tools.bench.rows import DTYPES, Row
from mlxpool.tools.cli import bench
from mlxpool.tools.cli.errors import one_line_errors
from mlxpool.tools.cli.workload_options import EPILOG, chosen_rows, workload_options

_GPUS = ("metal", "cuda")


@click.command("explain", epilog=EPILOG)
@workload_options
@click.option("--dtype", type=click.Choice(list(DTYPES)), default="float16", show_default=True)
@click.option("--train", "--backward", is_flag=True, help="Also the kernels of the gradient.")
@click.option(
    "--backend",
    "gpus",
    multiple=True,
    type=click.Choice(_GPUS),
    help="This machine need not have it. [default: its own GPU; with none or with --source, both]",
)
@click.option("--source", is_flag=True, help="Print the whole text of each kernel.")
@one_line_errors()
def explain_command(
    dtype: str, train: bool, gpus: Sequence[str], source: bool, **workload: Any
) -> None:
    """Show the kernels that a call would run, or their source.

    Takes workloads or a --shape as `bench` does, at their full size. Nothing of that size is made.
    """
    rows, serving = chosen_rows(bench.QUICK.workloads, dtype, **workload), backends.choose()
    comment = "// " if source else ""
    for row in rows:
        row.applied().outline()  # a bad window is refused before anything is printed
    if not serving.has_kernels:
        click.echo(f"{comment}No GPU back end is in use, so here a call runs as plain MLX.\n")
    gpus = gpus or ([serving.name] if serving.has_kernels and not source else _GPUS)
    for row in rows:
        heading = f"{row}, {'x'.join(map(str, row.shape))}"
        click.echo(comment + heading)
        for gpu in dict.fromkeys(gpus):
            for direction, problem in _problems(row, gpu, train):
                explanation = explanation_of(serving, problem, mx.default_device())
                line = f"{direction}, {_choice(problem, gpu, explanation)}"
                click.echo(textwrap.indent(line, comment or "  "))
                if source:
                    click.echo(explanation.source(gpu))


def _problems(row: Row, gpu: str, train: bool) -> Iterator[tuple[str, Problem]]:
    application, table = row.applied(), backends.gpu_backend(gpu).table
    forward = application.problems(table)
    yield from (("forward", problem) for problem in forward)
    trained = application.problems(table, training=True) if train else []
    yield from (("training", problem) for problem in trained if problem not in forward)


def _choice(problem: Problem, gpu: str, serving: Explanation) -> str:
    """The GPU in use may have tuned or rejected choices. Any other makes its default one."""
    job = problem.op.job(problem)
    assert job
    if backends.choose().name == gpu:
        return f"{job.task}: {serving}"
    choice = variants(job, backends.gpu_backend(gpu).table)[0]
    details = tuple(choice.details())
    default = Explanation(gpu, choice.variant, choice.vector_width, choice.threadgroup, details)
    return f"{job.task}: {default}"
