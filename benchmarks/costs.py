"""Measure what a pooling call costs besides its kernel's time: growth and memory.

\b
    python -m benchmarks.costs                 # everything; "growth" needs 40 GB
    python -m benchmarks.costs mixed-shapes
"""

import resource
import sys
from collections.abc import Callable
from functools import partial

import click
import mlx.core as mx
import numpy as np

import mlxpool
from mlxpool.tools.bench.calls import Calls
from mlxpool.tools.bench.rows import GROUPS, Row, named_row
from mlxpool.tools.bench.timing import Timed, measure
from mlxpool.tools.cases.values import LAYOUTS


def peak_bytes(call: Timed) -> int:
    """Everything alive during one call, its arguments included."""
    mx.synchronize()
    mx.reset_peak_memory()
    mx.eval(call())
    mx.synchronize()
    return mx.get_peak_memory()


def growth() -> None:
    """Each workload at its own batch, and at ten times that."""

    def costs(row: Row) -> np.ndarray:
        call = Calls(row).ours("forward")
        return np.array([measure(call, 0.03).median, peak_bytes(call)])

    for name in GROUPS["all"]:
        for layout in LAYOUTS:
            row = named_row(name, layout, "float16")
            usual = costs(row)
            seconds, memory = costs(row.with_batch(10 * row.batch)) / usual
            click.echo(f"{row} at 10 times the batch: time {seconds:.2f}x, memory {memory:.2f}x")
            mx.clear_cache()


def training_memory() -> None:
    row = named_row("alexnet-1", "channels_last", "float16")
    ratio = peak_bytes(Calls(row).ours("train")) / (2 * row.least_bytes())
    click.echo(f"{row}: peak {ratio:.3f} times the input, the output and both gradients")


def mixed_shapes() -> None:
    rng = np.random.default_rng(0)
    for call in range(1, 10_001):
        shape = (int(rng.integers(1, 5)), 8, *rng.integers(8, 64, 2).tolist())
        layout = "NCHW" if call % 2 else "NHWC"
        mx.eval(mlxpool.max_pool2d(mx.zeros(shape, mx.float16), 3, 2, layout=layout))
        if call % 2500 == 0:
            mx.synchronize()
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            resident = peak / (2**20 if sys.platform == "darwin" else 2**10)
            click.echo(
                f"after {call} calls of mixed shapes: process peak {resident:.0f} MiB, "
                f"arrays {mx.get_active_memory()} bytes"
            )


def cpu_memory() -> None:
    with mx.stream(mx.cpu):
        x = mx.random.normal((4, 64, 64, 32))
        for ties in ("first", "split"):
            pool = partial(mlxpool.max_pool2d, kernel_size=13, stride=1, padding=6, ties=ties)
            gradient = mx.grad(lambda x, pool=pool: pool(x).sum())
            ratio = peak_bytes(partial(gradient, x)) / x.nbytes
            click.echo(f"13x13 gradient on the CPU, ties={ties}: peak {ratio:.1f} times its input")


PARTS: dict[str, Callable[[], None]] = {
    "mixed-shapes": mixed_shapes,
    "cpu-memory": cpu_memory,
    "training-memory": training_memory,
    "growth": growth,
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(parts: tuple[str, ...]) -> None:
    for name in parts or PARTS:
        PARTS[name]()


if __name__ == "__main__":
    main()
