"""Calls at batch 1 beside mlx.nn, where the host's time is most of what there is.

    python -m benchmarks.peers.small_calls

Times are in microseconds, mlxpool's and then mlx.nn's, in float16. A repeated call takes 56x56x64
values. A call with a new size is timed until its result is there, after its kernels are compiled.
"""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import click
import mlx.core as mx
import mlx.nn as nn
from tabulate import tabulate

import mlxpool
from mlxpool.tools.bench.timing import measure_in_turns

Function = Callable[[mx.array], mx.array]
_SECONDS = 0.1


def _after_relu(pool: Function) -> Function:
    return lambda x: pool(nn.relu(x * 2))


def pairs() -> dict[str, Sequence[Function]]:
    maxima = partial(mlxpool.max_pool2d, kernel_size=3, stride=2, padding=1), nn.MaxPool2d(3, 2, 1)
    ours, theirs = map(_after_relu, maxima)
    return {
        "Max": maxima,
        "Average": (partial(mlxpool.avg_pool2d, kernel_size=2), nn.AvgPool2d(2)),
        "Global average": (mlxpool.global_avg_pool, lambda x: x.mean((1, 2), keepdims=True)),
        "Linear resize": (
            mlxpool.nn.Upsample(scale_factor=2, mode="linear"),
            nn.Upsample(2, "linear"),
        ),
        "ReLU and max, fused": (mlxpool.fuse(ours), mx.compile(theirs)),
    }


def repeated(pair: Sequence[Function], training: bool) -> list[float]:
    x = mx.random.normal((1, 56, 56, 64), mx.float16)
    mx.eval(x, cotangent := mx.ones_like(pair[0](x)))
    calls = [partial(mx.vjp, f, [x], [cotangent]) if training else partial(f, x) for f in pair]
    return [timing.median for timing in measure_in_turns(calls, _SECONDS)]


def new_sizes(pair: Sequence[Function], sizes: Iterable[tuple[int, int]]) -> list[float]:
    def seconds(function: Function, x: mx.array) -> float:
        mx.eval(x)
        start = time.perf_counter()
        mx.eval(function(x))
        return time.perf_counter() - start

    inputs = (mx.random.normal((1, *size, 64), mx.float16) for size in sizes)
    times = [[seconds(function, x) for function in pair] for x in inputs]
    return [statistics.median(column) for column in zip(*times, strict=True)]


COLUMNS: dict[str, Callable[[Sequence[Function]], list[float]]] = {
    "Forward": partial(repeated, training=False),
    "Training": partial(repeated, training=True),
    "New length, 500 to 900 by 8": partial(new_sizes, sizes=[(n, 8) for n in range(500, 900, 7)]),
    "New image, 400 to 700 a side": partial(
        new_sizes, sizes=[(400 + 7 * n, 700 - 5 * n) for n in range(43)]
    ),
}


@click.command(help=__doc__)
def main() -> None:
    rows = [
        [name, *(" / ".join(f"{t * 1e6:,.0f}" for t in times(pair)) for times in COLUMNS.values())]
        for name, pair in pairs().items()
    ]
    click.echo(tabulate(rows, ["Call", *COLUMNS], "github"))


if __name__ == "__main__":
    main()
