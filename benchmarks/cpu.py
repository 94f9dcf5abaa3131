"""Time mlxpool on the CPU beside mlx.nn, `mx.mean` and `mx.max`, over kinds of shape.

\b
    python -m benchmarks.cpu
    python -m benchmarks.cpu --dtype bfloat16 --kind global --rows

Each figure is the peer's best time over mlxpool's, so above 1 mlxpool is faster.
"""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import click
import mlx.core as mx
from tabulate import tabulate

from mlxpool.tools.bench.calls import Calls
from mlxpool.tools.bench.rows import DTYPES, Row, named_row, window_row
from mlxpool.tools.bench.timing import measure_in_turns
from mlxpool.tools.cases.values import LAYOUTS

ROUNDS = 40
# Channels, then the spatial sizes.
PLANES = [
    (2048, 7, 7), (512, 14, 14), (96, 112, 112), (32, 300, 300), (3, 512, 512),
    (768, 1500), (80, 3001), (1, 160000), (64, 8, 28, 28),
]  # fmt: skip
# The same, then kernel, stride and padding.
WINDOWS = [
    ((64, 112, 112), 3, 2, 1), ((128, 56, 56), 2, 2, 0), ((3, 224, 224), 2, 2, 0),
    ((288, 35, 35), 3, 1, 1), ((768, 17, 17), 5, 3, 0), ((64, 56, 56), 7, 7, 0),
    ((256, 4096), 3, 2, 0), ((256, 720), 5, 1, 2), ((64, 16, 28, 28), 2, 2, 0),
]  # fmt: skip
_BATCH = 2**16  # before it shrinks


Rows = Callable[[str, str], list[Row]]  # from a layout and a type


def _named(layout: str, dtype: str) -> list[Row]:
    return [named_row(f"alexnet-{n}", layout, dtype) for n in (1, 2, 3)]


def _global(op: str, layout: str, dtype: str) -> list[Row]:
    return [window_row(op, (_BATCH, *plane), layout, dtype, output_size=1) for plane in PLANES]


def _sliding(op: str, layout: str, dtype: str) -> list[Row]:
    return [
        window_row(op, (_BATCH, *plane), layout, dtype, kernel=kernel, stride=stride, padding=pad)
        for plane, kernel, stride, pad in WINDOWS
    ]


KINDS = {
    "default bench rows": (_named, LAYOUTS[:1]),
    "global average": (partial(_global, "adaptive_avg"), LAYOUTS),
    "global max": (partial(_global, "adaptive_max"), LAYOUTS),
    "sliding average": (partial(_sliding, "avg"), LAYOUTS[:1]),
    "sliding max": (partial(_sliding, "max"), LAYOUTS[:1]),
}


def speedup(row: Row) -> float:
    calls = Calls(row)
    pair = [calls.ours("forward"), calls.peer("forward")]
    ours, theirs = measure_in_turns(pair, 0, rounds=ROUNDS)
    return theirs.best / ours.best


@click.command(help=__doc__)
@click.option("--dtype", "dtypes", multiple=True, type=click.Choice(list(DTYPES)))
@click.option("--kind", default="", help="Only the kinds whose names hold this text.")
@click.option("--mib", type=click.IntRange(min=1), default=16, help="The size of an input.")
@click.option("--rows", "verbose", is_flag=True, help="Also print each row.")
def main(dtypes: Sequence[str], kind: str, mib: int, verbose: bool) -> None:
    mx.set_default_device(mx.cpu)
    dtypes = dtypes or ("float32", "bfloat16", "float16")

    def summary(rows: Rows, layouts: Sequence[str], dtype: str) -> str:
        ratios = []
        for row in (row for layout in layouts for row in rows(layout, dtype)):
            mx.clear_cache()
            ratios.append(speedup(row.shrunk_to(mib * 2**20)))
            if verbose:
                click.echo(f"{ratios[-1]:5.2f} {row} {row.shape[1:]} {row.case.settings}", err=True)
        return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})"

    table = [
        [name, *(summary(*rows, dtype) for dtype in dtypes)]
        for name, rows in KINDS.items()
        if kind in name
    ]
    click.echo(tabulate(table, ["Geometric mean (worst)", *dtypes], "github"))


if __name__ == "__main__":
    main()
