"""Fits the cost model's rates to a GPU.

    python -m benchmarks.fit_costs record times.jsonl    # on the GPU; some minutes
    python -m benchmarks.fit_costs fit times.jsonl       # anywhere; needs SciPy

Put the rates that it prints in mlxpool/schedules/tables.py, and judge them on another seed.
"""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import click
import mlx.core as mx
import numpy as np

from benchmarks.random_pools import Pool, pools
from mlxpool.core.job import WindowJob
from mlxpool.core.problem import Problem
from mlxpool.runtime import backends, tuning_format
from mlxpool.schedules import cost, planner, tables
from mlxpool.tools.bench.timing import measure

_SEED = 1
_CHOICES = 8  # for each job
_GIVEN = (
    "resident_threads",
    "resident_registers",
    "resident_shared_bytes",
    "thread_registers",
    "launch",
)
# An error that all choices for a job share changes no decision, so most of it is forgiven.
_FORGIVEN = 0.6
_PULL_TO_START = 0.05


class Sample(NamedTuple):
    work: cost.Work
    threadgroup: int
    nanoseconds: float


def _problems(pool: Pool) -> list[Problem]:
    posed = pool.row.applied().problems(tables.APPLE, training=True)
    return [each for each in posed if isinstance(each.op.job(each), WindowJob)]


def _timings(problem: Problem) -> Iterator[dict[str, object]]:
    """The operands are zeros where they are integers: no kernel's time depends on a tap."""
    gpu, job = backends.gpu_backend(backends.gpu_name()), problem.op.job(problem)
    operands = [
        mx.random.normal(shape, dtype)
        if mx.issubdtype(dtype, mx.floating)
        else mx.zeros(shape, dtype)
        for shape, dtype in problem.op.operands(problem)
    ]
    runnable = (choice for choice in planner.preferences(job, gpu.table) if choice.plan(job))
    for choice in islice(runnable, _CHOICES):
        seconds = measure(partial(gpu.launcher(choice.plan(job)), operands, mx.gpu), 0.005).best
        yield {
            "choice": tuning_format.entry_of(choice),
            "work": choice.work(job),
            "ms": seconds * 1e3,
        }


def _estimates(samples: list[Sample], rates: tables.Rates) -> np.ndarray:
    return np.array([cost.nanoseconds(each.work, each.threadgroup, rates) for each in samples])


def _errors(jobs: list[list[Sample]], rates: tables.Rates) -> Iterator[np.ndarray]:
    """Those of choices that are nearly the fastest count most."""
    for samples in jobs:
        times = np.array([each.nanoseconds for each in samples])
        errors = np.log(_estimates(samples, rates) / times)
        yield (errors - _FORGIVEN * errors.mean()) * np.sqrt(times.min() / times)


def _share_of_best(jobs: list[list[Sample]], rates: tables.Rates) -> float:
    return statistics.geometric_mean(
        min(each.nanoseconds for each in samples)
        / samples[_estimates(samples, rates).argmin()].nanoseconds
        for samples in jobs
    )


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("file", type=click.File("w"))
@click.option("--count", default=300, show_default=True, help="Pools to draw.")
def record(file: click.utils.LazyFile, count: int) -> None:
    for row, pool in enumerate(pools(_SEED, count)):
        for number, problem in enumerate(_problems(pool)):
            for timing in _timings(problem):
                file.write(json.dumps({"job": f"{row}.{number}", **timing}) + "\n")
        mx.clear_cache()


@main.command()
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--table", type=click.Choice(["NVIDIA", "APPLE"]), default="NVIDIA", show_default=True
)
def fit(file: Path, table: str) -> None:
    from scipy.optimize import least_squares

    by_job = defaultdict(list)
    for entry in map(json.loads, file.read_text().splitlines()):
        sample = Sample(
            cost.Work(*entry["work"]), entry["choice"]["threadgroup"], entry["ms"] * 1e6
        )
        by_job[entry["job"]].append(sample)
    jobs, current = list(by_job.values()), getattr(tables, table).rates
    names = [name for name in current._fields if name not in _GIVEN]
    start = np.log([getattr(current, name) for name in names])

    def rates(logs: np.ndarray) -> tables.Rates:
        return current._replace(**dict(zip(names, np.exp(logs).tolist(), strict=True)))

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([*_errors(jobs, rates(logs)), _PULL_TO_START * (logs - start)])

    fitted = rates(least_squares(residuals, start, loss="soft_l1", f_scale=0.08).x)
    click.echo("\n".join(f"{name}={getattr(fitted, name):.3g}," for name in names))
    click.echo(f"Its choices reach {_share_of_best(jobs, fitted):.1%} of the fastest's speed.")


if __name__ == "__main__":
    main()
