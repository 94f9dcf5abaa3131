"""Compiles the kernels that Apple's table picks for random pools, for a GPU that clang knows.

    python -m scripts.stand_in_gpu --seed 1

Prints each kernel's registers, code size and threadgroup memory, and fails if one is over an M1's
128 registers or its 12 KB instruction cache. These are estimates: the GPU is AMD's RDNA 2.
"""

from collections.abc import Iterator

import click
from tabulate import tabulate

from benchmarks.random_pools import pools
from mlxpool.core.dtypes import dtype_name
from mlxpool.core.problem import Problem
from mlxpool.metal import launcher
from mlxpool.schedules.tables import APPLE
from tests import catalogue
from tests.emulator import stand_in

_HEADINGS = ("Pool", "Type", "Pass", "Choice", "Registers", "Code", "Stack", "Threadgroup")


def _random(seed: int, count: int) -> Iterator[tuple[str, Problem]]:
    for pool in pools(seed, count):
        function, operands, _ = pool.row.applied()
        yield from ((str(pool), problem) for problem in catalogue.posed(function, *operands))


def _others() -> Iterator[tuple[str, Problem]]:
    for problem, _, _ in catalogue.every_kernel(APPLE):
        shape = problem.op.operands(problem)[0].shape
        yield f"{type(problem.op).__name__} {'x'.join(map(str, shape))}", problem


@click.command(help=__doc__)
@click.option("--seed", default=1, show_default=True)
@click.option("--count", default=140, show_default=True, help="How many pools to draw.")
@click.option("--every-op", is_flag=True, help="In place of random pools, a sample of every op.")
def main(seed: int, count: int, every_op: bool) -> None:
    rows, over = {}, 0
    for name, problem in _others() if every_op else _random(seed, count):
        _, choice, plan = next(catalogue.plans(problem, APPLE))
        for launch in (each for each in plan.launches if each.kernel not in rows):
            footprint = stand_in.footprint(launcher.program(launch))
            over += not footprint.fits_an_m1
            rows[launch.kernel] = (
                name,
                dtype_name(problem.dtype),
                problem.op.job(problem).task,
                " ".join([choice.name, f"width {choice.vector_width}", *choice.details()]),
                *footprint,
                launch.kernel.shared_bytes,
                "" if footprint.fits_an_m1 else "OVER",
            )
    click.echo(tabulate(rows.values(), (*_HEADINGS, "")))
    registers, code, stack, shared = (max(row[i] for row in rows.values()) for i in range(4, 8))
    click.echo(
        f"\n{over} of {len(rows)} kernels are over. At most {registers} registers, and in bytes "
        f"{code} of code, {stack} of stack and {shared} of threadgroup memory."
    )
    raise SystemExit(over > 0)


if __name__ == "__main__":
    main()
