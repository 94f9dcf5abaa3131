"""Puts kernels through the first-use check, on this machine's GPU or else in the emulator.

\b
    python -m scripts.prove_kernels --random 5000
    compute-sanitizer --tool memcheck --error-exitcode 1 python -m scripts.prove_kernels
"""

import contextlib
import itertools
import time
from collections.abc import Iterator

import click
import mlx.core as mx

from mlxpool.core.problem import Problem
from mlxpool.core.windows.planes import Windows
from mlxpool.runtime import backends, first_use
from mlxpool.runtime.miniature import elements, miniature
from mlxpool.schedules.tables import APPLE, Table
from tests import catalogue
from tests.mac import as_a_mac


def _is_slow_to_emulate(problem: Problem) -> bool:
    """A kernel walks every tap of a window that is compiled in, however small the array."""
    windows = problem.windows
    return isinstance(windows, Windows) and not windows.adaptive and windows.taps > 256


def _random_plans(count: int, seed: int, emulated: bool) -> Iterator[catalogue.Planned]:
    problems = catalogue.random_problems(seed)
    quick = (each for each in problems if not (emulated and _is_slow_to_emulate(each)))
    for problem in itertools.islice(quick, count):
        yield next(catalogue.plans(problem, APPLE))


def _every_kernel(table: Table, shared_only: bool) -> Iterator[catalogue.Planned]:
    for planned in catalogue.every_kernel(table):
        if not shared_only or any(each.kernel.shared_bytes for each in planned.plan.launches):
            yield planned


@click.command(help=__doc__)
@click.option("--random", "count", type=int, help="So many random plans for Apple's GPUs.")
@click.option("--seed", default=1, show_default=True)
@click.option("--shared-only", is_flag=True, help="Only kernels that use threadgroup memory.")
@click.option("--part", default=(1, 1), type=(int, int), help="The Ith of N equal parts.")
@click.option("--seconds", type=float, help="Stop early, after so long.")
def main(
    count: int | None, seed: int, shared_only: bool, part: tuple[int, int], seconds: float | None
) -> None:
    start, tried, rejected, largest, kernels = time.monotonic(), 0, 0, 0, set()
    gpu = backends.gpu_name()
    # A buffer that MLX reuses may be larger than its array, which would hide an overrun.
    mx.set_cache_limit(0)
    with contextlib.nullcontext(backends.gpu_backend(gpu)) if gpu else as_a_mac() as backend:
        plans = _every_kernel(backend.table, shared_only)
        if count:
            plans = _random_plans(count, seed, emulated=not gpu)
        # CUDA takes another path for misaligned arrays. The emulator tries that one too.
        runs = [first_use.each_in_turn] if backend.name == "cuda" else []
        for planned in itertools.islice(plans, part[0] - 1, None, part[1]):
            if seconds and time.monotonic() - start > seconds:
                click.echo("Out of time.")
                break
            tried += 1
            largest = max(largest, elements(miniature(*planned)[0]))
            kernels.update(launch.kernel for launch in planned.plan.launches)
            try:
                first_use.prove(*planned, backend.launcher, *runs)
            except (RuntimeError, ValueError) as error:
                rejected += 1
                click.echo(f"Rejected {planned}\n    {error}")
            if tried % 100 == 0:
                click.echo(f"{rejected} of {tried} rejected so far", err=True)
    click.echo(
        f"{rejected} of {tried} plans rejected, over {len(kernels)} kernels, on "
        f"{gpu or 'the emulator'}. The largest trial array had {largest} elements."
    )
    raise SystemExit(rejected > 0)


if __name__ == "__main__":
    main()
