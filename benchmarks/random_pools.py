"""Random pools beside PyTorch, forward and in training, as shares of the memory floor.

    python -m benchmarks.random_pools --seed 21 --seed 22

It needs an NVIDIA GPU. Every row is first compared with PyTorch, values and gradient.
"""

import json
import math
import random
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click
import mlx.core as mx
from tabulate import tabulate

from benchmarks.pytorch import Torch
from mlxpool.core.dtypes import dtype_name
from mlxpool.tools.bench.calls import Calls
from mlxpool.tools.bench.rows import Row, window_row
from mlxpool.tools.bench.timing import measure
from mlxpool.tools.cases.values import LAYOUTS
from mlxpool.tools.jobs import listed

_SECONDS = 0.01
_KINDS = ("max", "max", "avg", "avg", "indices", "lp", "adaptive_avg", "adaptive_max", "unpool")
_SIZES = {
    1: (100, 333, 1500, 3001, 16000),
    2: (7, 13, 14, 19, 28, 37, 56, 75, 112, 150, 227, 512),
    3: (8, 15, 16, 28, 33, 64),
}
_CHANNELS = (1, 3, 4, 10, 21, 32, 48, 64, 80, 96, 255, 256, 512, 768)


class Pool(NamedTuple):
    kind: str
    row: Row

    def __str__(self) -> str:
        return f"{self.kind} {self.row.case} {self.row.dtype_name}"


def pools(seed: int, count: int = 140) -> Iterator[Pool]:
    """Ordinary pools of about 256 MiB."""
    r = random.Random(seed)
    for _ in range(count):
        rank, kind = r.choice([1, 2, 2, 2, 2, 3]), r.choice([*_KINDS, "dilated"])
        sizes = tuple(r.choice(_SIZES[rank]) for _ in range(rank))
        channels = r.choice(_CHANNELS)
        while channels > 1 and channels * math.prod(sizes) > 2**25:
            channels //= 2
        window = _window(r, kind, sizes)
        dtype = r.choice([mx.float16, mx.float16, mx.bfloat16, mx.float32])
        batch = max(2**28 // dtype.size // (channels * math.prod(sizes)), 1)
        layout = "channels_last" if r.random() < 0.55 else "channels_first"
        op, shape = "max" if kind == "dilated" else kind, (batch, channels, *sizes)
        yield Pool(kind, window_row(op, shape, layout, dtype_name(dtype), **window))


def _window(r: random.Random, kind: str, sizes: tuple[int, ...]) -> dict[str, int]:
    least = min(sizes)
    kernel = min(r.choice([2, 2, 3, 3, 3, 4, 5, 7, 9, 15] if len(sizes) < 3 else [2, 3]), least)
    stride = r.choice([1, 2, kernel, kernel])
    if kind.startswith("adaptive"):
        outputs = [1, 2, 3, 6, 7, 14, max(least // 2, 1), max(2 * least // 3, 1)]
        return {"output_size": r.choice(outputs)}
    if kind == "lp":
        return {"norm_type": 2, "kernel": kernel, "stride": stride}
    if kind == "dilated":
        return {"kernel": 3, "stride": r.choice([1, 2]), "padding": 1, "dilation": 2}
    if kind == "unpool":
        return {"kernel": 2, "stride": 2}
    return {"kernel": kernel, "stride": stride, "padding": r.choice([0, kernel // 2])}


class Result(NamedTuple):
    """Times are in seconds: forward, then forward plus backward."""

    kind: str
    layout: str
    description: str
    right: bool
    floors: list[float]
    ours: list[float]
    pytorch: list[float]


def _is_right(row: Row, calls: Calls, pytorch: Torch) -> bool:
    """Judged on the last sample, in float32."""
    torch, application = pytorch.torch, calls.application
    # On CUDA, PyTorch's gradient of a padded average is wrong for channels-last strides.
    device = "cpu" if row.workload.op == "avg" else pytorch.device

    def last(array: mx.array) -> Any:
        return pytorch.planes(row, array[-1:].astype(mx.float32)).contiguous().to(device)

    x, *indices = map(last, application.operands)
    expected = listed(pytorch.eager(row)(x.requires_grad_(), *(each.long() for each in indices)))[0]
    expected.backward(last(calls.cotangent))
    (y,), (gradient,) = application.trained(calls.cotangent)
    tolerance = 1e-4 if row.dtype_name == "float32" else 2e-2
    return all(
        torch.allclose(last(ours), theirs, tolerance, tolerance * theirs.abs().max().item())
        for ours, theirs in [
            (application.results()[0], expected),
            (y, expected),
            (gradient, x.grad),
        ]
    )


def _pytorch_calls(row: Row, calls: Calls, pytorch: Torch) -> list[Callable[[], Any]]:
    torch, pool, indices = pytorch.torch, pytorch.eager(row), []
    if row.workload.op == "unpool":
        full = pytorch.empty(row, calls.cotangent.shape).normal_()
        max_pool = getattr(torch.nn.functional, row.case.function.replace("unpool", "pool"))
        x, *indices = max_pool(full, 2, 2, return_indices=True)
    else:
        x = pytorch.empty(row, row.shape).normal_()
    leaf, cotangent = x.detach().requires_grad_(), torch.randn_like(listed(pool(x, *indices))[0])
    return [
        lambda: pool(x, *indices),
        lambda: torch.autograd.grad(listed(pool(leaf, *indices))[0], leaf, cotangent),
    ]


def run(pool: Pool, pytorch: Torch, bytes_per_second: float) -> Result:
    row, calls = pool.row, Calls(pool.row)
    right, application = _is_right(row, calls, pytorch), calls.application
    passes = (application.results, lambda: application.trained(calls.cotangent))
    ours = [measure(call, _SECONDS).median for call in passes]
    try:
        peers = _pytorch_calls(row, calls, pytorch)
        theirs = [measure(call, _SECONDS / 2, pytorch.queue).median for call in peers]
    except RuntimeError as error:  # as its adaptive average does on long channels-last rows
        click.echo(f"PyTorch cannot run {pool}: {error}", err=True)
        theirs = [math.inf] * 2
    floors = [row.least_bytes(each) / bytes_per_second for each in ("forward", "train")]
    return Result(pool.kind, row.layout, str(pool), right, floors, ours, theirs)


def summary(groups: dict[str, list[Any]], heading: str) -> str:
    """A row for each group of results, which have `floors`, `ours` and `pytorch`."""

    def shares(results: list[Any], index: int) -> Iterator[str]:
        ours = [each.floors[index] / each.ours[index] for each in results]
        theirs = filter(None, (each.floors[index] / each.pytorch[index] for each in results))
        yield from (f"{share:.0%}" for share in (statistics.geometric_mean(ours), min(ours)))
        yield f"{statistics.geometric_mean(theirs):.1%}"

    rows = [
        [name, len(some), *shares(some, 0), *shares(some, 1)]
        for name, some in groups.items()
        if some
    ]
    headers = [heading, "Rows", "Forward", "Worst", "PyTorch", "Training", "Worst", "PyTorch"]
    return tabulate(rows, headers, "github", disable_numparse=True)


def verdict(results: list[Any]) -> str:
    wrong = sum(not each.right for each in results)
    behind = sum(any(map(float.__gt__, each.ours, each.pytorch)) for each in results)
    return (
        f"Of {len(results)} rows, {wrong} differ from eager PyTorch, and it is faster on {behind}."
    )


def report(by_seed: dict[int, list[Result]]) -> str:
    results = [each for some in by_seed.values() for each in some]
    kinds = sorted({each.kind for each in results})
    groups = {kind: [each for each in results if each.kind == kind] for kind in kinds}
    groups |= {name: [each for each in results if each.layout == name] for name in LAYOUTS}
    groups |= {f"seed {seed}": some for seed, some in by_seed.items()} | {"**All**": results}
    return f"{summary(groups, 'Pools')}\n\n{verdict(results)}"


@click.command(help=__doc__)
@click.option(
    "--seed",
    "seeds",
    multiple=True,
    default=[21, 22],
    help="Seeds 1 to 11 and 31 shaped the choices.",
)
@click.option("--count", default=140, show_default=True, help="For each seed.")
@click.option("--json", "file", type=Path, help="Also write every row here.")
def main(seeds: tuple[int, ...], count: int, file: Path | None) -> None:
    by_seed, pytorch = {seed: list[Result]() for seed in seeds}, Torch("cuda")
    bytes_per_second = pytorch.copy_bandwidth()
    for seed, results in by_seed.items():
        for pool in pools(seed, count):
            results.append(run(pool, pytorch, bytes_per_second))
            mx.clear_cache()
            pytorch.release()
    rows = [each._asdict() for results in by_seed.values() for each in results]
    if file:
        file.write_text(json.dumps(rows))
    click.echo(f"A copy moves {bytes_per_second / 1e9:,.0f} GB/s.\n\n{report(by_seed)}")
    raise SystemExit(not all(row["right"] for row in rows))


if __name__ == "__main__":
    main()
