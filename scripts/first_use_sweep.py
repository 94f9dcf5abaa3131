"""Counts the sound kernels that the first-use check rejects, over random plans for Apple's GPUs.

    python -m scripts.first_use_sweep --plans 5000

The kernels run on this machine's GPU, of either make, or else in the emulator.
"""

import contextlib
import itertools
import time

import click

from mlxpool.runtime import backends, first_use
from mlxpool.runtime.miniature import elements, miniature
from mlxpool.schedules.tables import APPLE
from tests import catalogue
from tests.mac import as_a_mac


@click.command(help=__doc__)
@click.option("--plans", default=5000, show_default=True)
@click.option("--seed", default=1, show_default=True)
@click.option("--seconds", type=float, help="Stop early, after so long.")
def main(plans: int, seed: int, seconds: float | None) -> None:
    start, tried, rejected, largest, kernels = time.monotonic(), 0, 0, 0, set()
    gpu = backends.gpu_name()
    with contextlib.nullcontext(backends.gpu_backend(gpu)) if gpu else as_a_mac() as backend:
        for problem in itertools.islice(catalogue.random_problems(seed), plans):
            if seconds and time.monotonic() - start > seconds:
                break
            planned = next(catalogue.plans(problem, APPLE))
            tried += 1
            largest = max(largest, elements(miniature(*planned)[0]))
            kernels.update(launch.kernel for launch in planned.plan.launches)
            try:
                first_use.prove(*planned, backend.launcher, misaligned=backend.name == "metal")
            except (RuntimeError, ValueError) as error:
                rejected += 1
                click.echo(f"Rejected {planned}\n    {error}")
    click.echo(
        f"{rejected} of {tried} plans rejected, over {len(kernels)} kernels, on "
        f"{gpu or 'the emulator'}. The largest trial array had {largest} elements."
    )
    raise SystemExit(rejected > 0)


if __name__ == "__main__":
    main()
