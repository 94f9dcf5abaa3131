"""Random resizes beside PyTorch, forward and in training, as shares of the memory floor.

    python -m benchmarks.resampling --seed 21 --seed 22

It needs an NVIDIA GPU. Every row is first compared with PyTorch, values and gradient.
"""

import json
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click
import mlx.core as mx
import numpy as np
import torch

import mlxpool
from benchmarks.pytorch import Torch
from benchmarks.random_pools import summary, verdict
from mlxpool.tools.bench.timing import measure

_KINDS = ("nearest", "linear", "linear", "cubic", "antialias", "grid")
_SIZES = {1: (333, 1500, 8000), 2: (14, 20, 37, 64, 128, 200, 518), 3: (8, 16, 33)}
_RATIOS = (0.5, 0.75, 1.3, 2, 2, 2, 3.7, 4, 8)
_OWN_RATIOS = {"antialias": (0.125, 0.25, 0.43, 0.5, 0.7), "grid": (1,)}
_CHANNELS = (1, 3, 3, 9, 21, 32, 64, 150, 256, 768)
_SECONDS = 0.01
PYTORCH = Torch("cuda")


class Row(NamedTuple):
    """Its input and output together hold about 256 MiB."""

    kind: str
    shape: tuple[int, ...]  # N, C, spatial
    to: tuple[int, ...]
    options: dict[str, Any]
    channels_last: bool
    dtype: str


class Result(NamedTuple):
    """Times are in seconds: forward, then forward plus backward."""

    row: Row
    right: bool
    floors: tuple[float, float]
    ours: tuple[float, float]
    pytorch: tuple[float, float]


def rows(seed: int, count: int = 90) -> Iterator[Row]:
    r = random.Random(seed)
    for _ in range(count):
        kind = r.choice(_KINDS)
        rank = r.choice([1, 2, 2, 2, 2, 3]) if kind in ("nearest", "linear") else 2
        sizes = [r.choice(_SIZES[rank]) for _ in range(rank)]
        ratio = r.choice(_OWN_RATIOS.get(kind, _RATIOS[:7] if rank == 3 else _RATIOS))
        to, channels = tuple(max(round(n * ratio), 1) for n in sizes), r.choice(_CHANNELS)
        while channels * max(math.prod(sizes), math.prod(to)) > 2**26:
            channels //= 2
        options = _options(r, rank)[kind]
        dtype = r.choice(["float16", "float16", "bfloat16", "float32"])
        sample = channels * (math.prod(sizes) + math.prod(to))
        batch = max(2**28 // getattr(mx, dtype).size // sample, 1)
        yield Row(kind, (batch, channels, *sizes), to, options, r.random() < 0.6, dtype)


def _options(r: random.Random, rank: int) -> dict[str, dict[str, Any]]:
    linear = ("linear", "bilinear", "trilinear")[rank - 1]
    return {
        "nearest": {"mode": r.choice(["nearest", "nearest-exact"])},
        "linear": {"mode": linear, "align_corners": r.random() < 0.3},
        "cubic": {"mode": "bicubic"},
        "antialias": {"mode": r.choice(["bilinear", "bicubic"]), "antialias": True},
        "grid": {"padding_mode": r.choice(["zeros", "border"]), "align_corners": False},
    }


def _noise(row: Row, sizes: tuple[int, ...]) -> mx.array:
    batch, channels = row.shape[:2]
    shape = (batch, *sizes, channels) if row.channels_last else (batch, channels, *sizes)
    return mx.random.normal(shape, dtype=getattr(mx, row.dtype))


def _channels_first(row: Row, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.movedim(-1, 1) if row.channels_last else tensor


def _last_sample(row: Row, array: mx.array) -> torch.Tensor:
    bits = torch.from_numpy(np.array(array[-1:].view(mx.uint8), copy=False).copy())
    return _channels_first(row, bits.to(PYTORCH.device).view(getattr(torch, row.dtype))).float()


def _is_close(row: Row, ours: mx.array, theirs: torch.Tensor) -> bool:
    tolerance = 2e-4 if row.dtype == "float32" else 2e-2
    least = tolerance * theirs.abs().max().item()
    is_typed = ours.dtype == getattr(mx, row.dtype)
    return is_typed and torch.allclose(_last_sample(row, ours), theirs, tolerance, least)


def run_resize(row: Row, bytes_per_second: float) -> Result:
    layout = "channels_last" if row.channels_last else "channels_first"
    x, cotangent = _noise(row, row.shape[2:]), _noise(row, row.to)

    def ours(x: mx.array) -> mx.array:
        return mlxpool.interpolate(x, row.to, **row.options, layout=layout)

    def theirs(x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.interpolate(x, row.to, **row.options)

    def judge(x: torch.Tensor) -> torch.Tensor:
        """On CUDA, PyTorch's nearest gradient can name other cells than its result read."""
        if row.kind != "nearest":
            return theirs(x)
        cells = torch.arange(x[0, 0].numel(), dtype=x.dtype, device=x.device)
        return x.flatten(2)[..., theirs(cells.reshape(x[:1, :1].shape))[0, 0].long()]

    def train() -> Any:
        return mx.vjp(ours, [x], [cotangent])

    ((y,), (gradient,)), sample = train(), _last_sample(row, x).requires_grad_()
    (expected := judge(sample)).backward(_last_sample(row, cotangent))
    right = _is_close(row, y, expected.detach()) and _is_close(row, gradient, sample.grad)
    del y, gradient

    leaf = torch.randn(x.shape, device=PYTORCH.device, dtype=getattr(torch, row.dtype))
    leaf = _channels_first(row, leaf).requires_grad_()
    given = torch.randn_like(theirs(leaf))
    pytorch = (
        measure(lambda: theirs(leaf), _SECONDS / 2, PYTORCH.queue).median,
        measure(
            lambda: torch.autograd.grad(theirs(leaf), leaf, given), _SECONDS / 2, PYTORCH.queue
        ).median,
    )
    floor = (x.nbytes + cotangent.nbytes) / bytes_per_second
    timings = measure(lambda: ours(x), _SECONDS).median, measure(train, _SECONDS).median
    return Result(row, right, (floor, 2 * floor), timings, pytorch)


@click.command(help=__doc__)
@click.option(
    "--seed", "seeds", multiple=True, default=[21, 22], help="Seeds 1 to 3 shaped the choices."
)
@click.option("--count", default=90, show_default=True, help="For each seed.")
@click.option("--json", "file", type=Path, help="Also write every row here.")
def main(seeds: tuple[int, ...], count: int, file: Path | None) -> None:
    results, bytes_per_second = [], PYTORCH.copy_bandwidth()
    for row in (row for seed in seeds for row in rows(seed, count)):
        if row.kind != "grid":  # those are timed by benchmarks.points
            results.append(run_resize(row, bytes_per_second))
            mx.clear_cache()
            PYTORCH.release()
    if file:
        file.write_text(json.dumps([each._asdict() for each in results]))
    kinds = {kind: [each for each in results if each.row.kind == kind] for kind in _KINDS}
    click.echo(f"{summary(kinds | {'**All**': results}, 'Resizes')}\n\n{verdict(results)}")
    raise SystemExit(not all(each.right for each in results))


if __name__ == "__main__":
    main()
