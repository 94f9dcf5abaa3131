"""`mlxpool check`."""

import textwrap
import time
from collections.abc import Sequence

import click

from mlxpool.runtime import backends
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.tools.check.cases import Case
from mlxpool.tools.check.covering import covering_cases
from mlxpool.tools.check.verdict import failure_of
from mlxpool.tools.cli.errors import one_line_errors
from mlxpool.tools.cli.info import describe_machine
from mlxpool.tools.cli.progress import progress

_LINES_OF_A_CAUSE = 12  # a compiler's log can run to hundreds


@click.command("check")
@click.option(
    "--only",
    "texts",
    multiple=True,
    metavar="TEXT",
    help="Run the cases whose names hold this text. Repeat it to narrow them further.",
)
@click.option("--list", "listing", is_flag=True, help="Print the cases' names and run nothing.")
@one_line_errors()
def check_command(texts: Sequence[str], listing: bool) -> None:
    """Compare every op, kernel variant, type and layout with the NumPy reference.

    Prints a report to paste into a bug, and exits with status 1 if any case fails.
    """
    backend = backends.choose()
    table = backend.table if isinstance(backend, GpuBackend) else None
    cases = [case for case in covering_cases(table) if all(text in str(case) for text in texts)]
    if not cases:
        raise click.UsageError(f"no case's name holds {' and '.join(map(repr, texts))}; see --list")
    if listing:
        click.echo("\n".join(map(str, cases)))
        return

    click.echo(describe_machine() + "\n")
    if table is None:
        click.echo("No GPU back end is in use, so this checks the plain MLX path and no kernel.\n")
    start, failures = time.perf_counter(), {}
    with progress("Checking", len(cases)) as advance:
        for case in cases:
            if cause := failure_of(case, backend):
                failures[case] = cause
            advance()
    click.echo(_tally(cases, failures))
    for case, cause in failures.items():
        lines = cause.strip().splitlines()[:_LINES_OF_A_CAUSE]
        click.echo(f"\nFAILED {case}\n" + textwrap.indent("\n".join(lines), "    "))
    passed, seconds = len(cases) - len(failures), time.perf_counter() - start
    click.echo(f"\n{passed} of {len(cases)} cases passed in {seconds:.0f} s.")
    if failures:
        raise click.exceptions.Exit(1)


def _tally(cases: Sequence[Case], failures: dict[Case, str]) -> str:
    """Passes by each trait, which shows at a glance what the failures have in common."""
    passes: dict[str, dict[str, list[bool]]] = {}
    for case in cases:
        traits = [("op", case.op), ("type", case.dtype_name), ("layout", case.layout)]
        traits += [("variant", name) for name in set(case.variants.values())]
        for heading, trait in traits:
            passes.setdefault(heading, {}).setdefault(trait, []).append(case not in failures)
    lines = []
    for heading, by_trait in passes.items():
        lines.append(f"Passed, by {heading}:")
        lines += [
            f"  {trait:<22}{sum(each):>3} of {len(each)}{'' if all(each) else '  <- failures'}"
            for trait, each in sorted(by_trait.items())
        ]
    return "\n".join(lines)
