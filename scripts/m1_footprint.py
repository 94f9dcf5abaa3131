"""Compiles kernels to an M1's machine code with Mesa, which scripts/install-m1-compiler installs.

    python -m scripts.m1_footprint           # every kernel of the catalogue
    python -m scripts.m1_footprint --seed 7  # what Apple's table picks for random calls

Prints each kernel's size, registers and spills. Fails if one that the table picks does not compile,
spills, or outgrows the 12 KB instruction cache. This is not Apple's compiler, and nothing runs.
"""

import itertools
from collections.abc import Iterable, Iterator

import click

from benchmarks.random_pools import pools
from mlxpool.core.dtypes import dtype_name
from mlxpool.core.launch import Launch
from mlxpool.core.problem import Problem
from mlxpool.metal import launcher
from mlxpool.schedules.tables import APPLE
from tests import catalogue
from tests.catalogue import Planned
from tests.emulator.errors import CompileError
from tests.emulator.m1.compiler import Footprint, footprint

_ROW = "{:>6} {:>6} {:>9} {:>7} {:>6} {:>5}  {:6} {}"


def measured(launch: Launch) -> Footprint:
    """A wary copy shares the kernel's registers, but takes no room in the cache unless it runs."""
    source, threadgroup = launcher.program(launch), launch.threadgroup[0]
    whole = footprint(source, threadgroup)
    if whole.fits or not launcher.has_wary_copy(launch.kernel):
        return whole
    usual = footprint(source.replace("if (0 | ", "if (false) if (0 | "), threadgroup)
    return whole._replace(instructions=usual.instructions, code_bytes=usual.code_bytes)


def _random_problems(seed: int, count: int) -> Iterator[Problem]:
    for pool in pools(seed, count):
        function, operands, _ = pool.row.applied()
        yield from catalogue.posed(function, *operands)
    # Every third, since one call's problems follow each other.
    yield from itertools.islice(catalogue.random_problems(seed), 0, 15 * count, 3)


def _kernels(
    problems: Iterable[Problem], others: list[Planned]
) -> list[tuple[Launch, Planned, bool]]:
    """Each once, and whether the table picks it."""
    picks = [next(catalogue.plans(problem, APPLE)) for problem in problems]
    found = {}
    for plans, picked in ((picks, True), (others, False)):
        for planned in plans:
            for launch in planned.plan.launches:
                found.setdefault(launch.kernel, (launch, planned, picked))
    return list(found.values())


def _describe(launch: Launch, planned: Planned) -> str:
    problem = planned.problem
    shape = "x".join(map(str, problem.op.operands(problem)[0].shape))
    call = f"{type(problem.op).__name__} {dtype_name(problem.dtype)} {shape}"
    return f"{launch.kernel.entry}: {call} by {planned.choice}"


@click.command(help=__doc__)
@click.option("--seed", type=int, help="Draws random calls in place of the catalogue.")
@click.option("--count", default=40, show_default=True, help="How many random pools to draw.")
def main(seed: int | None, count: int) -> None:
    plans = catalogue.every_kernel(APPLE) if seed is None else []
    problems = (each.problem for each in plans) if seed is None else _random_problems(seed, count)
    kernels = _kernels(problems, plans)
    compiled, picks = 0, []
    click.echo(_ROW.format("Instr.", "Bytes", "Registers", "Threads", "Spills", "Stack", "", ""))
    for launch, planned, picked in kernels:
        try:
            counts = measured(launch)
        except CompileError as error:
            click.echo(f"FAILED {_describe(launch, planned)}\n{error}")
            continue
        compiled += 1
        picks += [counts] * picked
        mark = ("picked" if counts.fits else "OVER") if picked else ""
        click.echo(_ROW.format(*counts, mark, _describe(launch, planned)))
    fitting, wanted = sum(each.fits for each in picks), sum(picked for *_, picked in kernels)
    click.echo(
        f"\n{compiled} of {len(kernels)} kernels compile. Of the {wanted} that the table picks, "
        f"{fitting} fit, and {sum(each.threads == 1024 for each in picks)} allow 1,024 threads. "
        f"They take at most {max(each.code_bytes for each in picks):,} bytes "
        f"and {max(each.registers for each in picks)} registers."
    )
    raise SystemExit(fitting < wanted)


if __name__ == "__main__":
    main()
