"""Measure the plain MLX forms on the CPU: their peak memory, and box pools beside torchvision.

\b
    python -m benchmarks.plain memory
    python -m benchmarks.plain memory --only roi --dtype float16 --layout channels_first
    python -m benchmarks.plain boxes
"""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import click
import mlx.core as mx
import numpy as np
from tabulate import tabulate

import mlxpool
from mlxpool.tools.bench.rows import DTYPES
from mlxpool.tools.cases.values import LAYOUTS

SIDES = {"2 to 7": (2, 7), "8 to 24": (8, 24), "10 to 100": (10, 100)}


class Case(NamedTuple):
    """At a larger scale, `shape` grows along `grows`, and `make` gives as many times the boxes."""

    shape: tuple[int, ...]  # channels last
    make: Callable[[tuple[int, ...], int], Callable[..., Any]]
    grows: int = 1


def random_boxes(count: int, sizes: tuple[int, ...], sides: tuple[int, int]) -> np.ndarray:
    rng, (images, height, width) = np.random.default_rng(0), sizes[:3]
    extents = rng.uniform(*sides, (count, 2))
    corners = rng.random((count, 2)) * ([width, height] - extents)
    owners = rng.integers(0, images, (count, 1))
    return np.hstack([owners, corners, corners + extents]).astype(np.float32)


def _fixed(shape: tuple[int, ...], pool: Callable[..., Any], *args: Any, **options: Any) -> Case:
    return Case(shape, lambda *_: lambda x, **layout: pool(x, *args, **options, **layout))


def _unpool(x: mx.array, layout: str) -> mx.array:
    cells = [x.shape[axis] for axis in ((1, 2) if layout == "channels_last" else (2, 3))]
    corners = (4 * cells[1] * mx.arange(cells[0]))[:, None] + 2 * mx.arange(cells[1])
    indices = mx.broadcast_to(corners[..., None] if layout == "channels_last" else corners, x.shape)
    return mlxpool.max_unpool2d(x, indices, 2, layout=layout)


def _boxes(
    shape: tuple[int, ...], pool: Callable[..., Any], compiled: bool = False, **options: Any
) -> Case:
    def make(sizes: tuple[int, ...], scale: int) -> Callable[..., Any]:
        boxes = mx.array(random_boxes(10 if compiled else 100 * scale, sizes, SIDES["8 to 24"]))

        def call(x: mx.array, layout: str) -> mx.array:
            function = partial(pool, output_size=7, layout=layout, **options)
            return (mx.compile(function) if compiled else function)(x, boxes)

        return call

    return Case(shape, make)


def _pyramid(x: mx.array, boxes: mx.array, layout: str, **options: Any) -> mx.array:
    dim = 1 if layout == "channels_last" else 2
    maps = mx.split(x, [x.shape[dim] * cells // 85 for cells in (64, 80, 84)], dim)
    options |= {"spatial_scales": [1, 1 / 2, 1 / 4, 1 / 8], "sampling_ratio": 2, "layout": layout}
    return mlxpool.multi_scale_roi_align(maps, boxes, canonical_scale=64, **options)


def _masked(pool: Callable[..., Any], name: str, dtype: mx.Dtype, **options: Any) -> Case:
    def make(sizes: tuple[int, ...], _: int) -> Callable[..., Any]:
        mask = (mx.random.uniform(shape=sizes[:2]) < 0.8).astype(dtype)
        return partial(pool, **{name: mask}, **options)

    return Case(TOKENS, make)


def _attentive(x: mx.array, layout: str) -> mx.array:
    return mlxpool.stats_pool(x, weights=mx.abs(x), correction=0, layout=layout)


def _segments(mode: str) -> Case:
    def make(sizes: tuple[int, ...], _: int) -> Callable[..., Any]:
        return partial(mlxpool.segment_pool, offsets=range(0, sizes[1] + 1, 16), mode=mode)

    return Case((1, 8192, 128), make)


IMAGE, TOKENS, VOLUME = (1, 128, 128, 64), (16, 256, 256), (1, 16, 32, 32, 64)
MAP, SMALL_MAP = (1, 200, 200, 64), (1, 50, 50, 64)
CASES = {
    "max 2x2": _fixed(IMAGE, mlxpool.max_pool2d, 2),
    "max 3x3/2": _fixed(IMAGE, mlxpool.max_pool2d, 3, 2, 1),
    "max 3x3/2, indices": _fixed(IMAGE, mlxpool.max_pool2d, 3, 2, 1, return_indices=True),
    "max 3x3/2, ties split": _fixed(IMAGE, mlxpool.max_pool2d, 3, 2, 1, ties="split"),
    "max 13x13/1": _fixed(IMAGE, mlxpool.max_pool2d, 13, 1, 6),
    "max 13x13/1, ties split": _fixed(IMAGE, mlxpool.max_pool2d, 13, 1, 6, ties="split"),
    "max 31x31/1, indices": _fixed(IMAGE, mlxpool.max_pool2d, 31, return_indices=True, stride=1),
    "min 3x3x3/1": _fixed(VOLUME, mlxpool.min_pool3d, 3, 1, 1),
    "max 1-D 400/160": _fixed((1, 4096, 16), mlxpool.max_pool1d, 400, 160),
    "avg 3x3/1": _fixed(IMAGE, mlxpool.avg_pool2d, 3, 1, 1, count_include_pad=False),
    "avg 31x31/1": _fixed(IMAGE, mlxpool.avg_pool2d, 31, 1, 15),
    "avg 3x3x3/2": _fixed(VOLUME, mlxpool.avg_pool3d, 3, 2, 1),
    "lp 3x3/2": _fixed(IMAGE, mlxpool.lp_pool2d, 2, 3, 2),
    "lp 7x7/1, p=3": _fixed(IMAGE, mlxpool.lp_pool2d, 3, 7, 1),
    "adaptive avg 7": _fixed(IMAGE, mlxpool.adaptive_avg_pool2d, 7),
    "adaptive max 7": _fixed(IMAGE, mlxpool.adaptive_max_pool2d, 7),
    "adaptive max 100": _fixed(IMAGE, mlxpool.adaptive_max_pool2d, 100),
    "global avg": _fixed(IMAGE, mlxpool.global_avg_pool),
    "global max": _fixed(IMAGE, mlxpool.global_max_pool),
    "unpool 2x2": _fixed(IMAGE, _unpool),
    "blur 3": _fixed(IMAGE, mlxpool.blur_pool2d),
    "blur 15/1": _fixed(IMAGE, mlxpool.blur_pool2d, 15, 1),
    "fractional 2": _fixed(IMAGE, mlxpool.fractional_max_pool2d, 2, None, 0.7),
    "fractional 16": _fixed(IMAGE, mlxpool.fractional_max_pool2d, 16, None, 0.7),
    "fractional 4x4x4": _fixed(VOLUME, mlxpool.fractional_max_pool3d, 4, None, 0.7),
    "gem": _fixed(IMAGE, mlxpool.gem_pool),
    "gem, learned": _fixed(IMAGE, mlxpool.gem_pool, mx.array([3.0])),
    "masked mean": _masked(mlxpool.masked_pool, "mask", mx.int32),
    "masked max": _masked(mlxpool.masked_pool, "mask", mx.int32, mode="max"),
    "masked last": _masked(mlxpool.masked_pool, "mask", mx.int32, mode="last"),
    "statistics": _masked(mlxpool.stats_pool, "weights", mx.bool_),
    "statistics, attentive": _fixed(TOKENS, _attentive),
    "segment mean": _segments("mean"),
    "segment max": _segments("max"),
    "roi_align": _boxes(MAP, mlxpool.roi_align),
    "roi_align, ratio 2": _boxes(SMALL_MAP, mlxpool.roi_align, sampling_ratio=2),
    "roi_align, max": _boxes(SMALL_MAP, mlxpool.roi_align, mode="max"),
    "roi_align, pyramid": _boxes(MAP, _pyramid),
    "roi_pool": _boxes(MAP, mlxpool.roi_pool),
    "roi_align, compiled": _boxes(IMAGE, mlxpool.roi_align, True),
    "roi_align, max, compiled": _boxes(SMALL_MAP, mlxpool.roi_align, True, mode="max"),
    "roi_pool, compiled": _boxes(IMAGE, mlxpool.roi_pool, True),
}


def peak(function: Callable[[], Any]) -> tuple[Any, int]:
    """The results, and the most bytes that were in use beyond those before the call."""
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(results := function())
    mx.synchronize()
    return results, mx.get_peak_memory() - before


def peak_ratios(case: Case, scale: int, layout: str, dtype: mx.Dtype) -> tuple[float, float]:
    """Forward and with the gradient, over the bytes of the pool's input and its results."""
    shape = tuple(size * scale if i == case.grows else size for i, size in enumerate(case.shape))
    x = mx.random.normal(shape, key=mx.random.key(0)).astype(dtype)
    mx.eval(x := x if layout == "channels_last" else mx.contiguous(mx.moveaxis(x, -1, 1)))
    call = case.make(shape, scale)

    def pool(x: mx.array) -> tuple[mx.array, ...]:
        results = call(x, layout=layout)
        return results if isinstance(results, tuple) else (results,)

    results, forward = peak(lambda: pool(x))
    _, backward = peak(lambda: mx.vjp(lambda x: pool(x)[0], [x], [results[0]]))
    job = x.nbytes + sum(each.nbytes for each in results)
    return forward / job, backward / job


def least_time(function: Callable[[], Any]) -> float:
    least = math.inf
    for _ in range(3):
        start = time.process_time()
        function()
        least = min(least, time.process_time() - start)
    return least


@click.group(help=__doc__)
def main() -> None:
    mx.set_default_device(mx.cpu)


@main.command(help="Peak memory over input plus output, at a usual size and at ten times it.")
@click.option("--only", default="", help="Only the pools whose names hold this text.")
@click.option("--dtype", type=click.Choice(list(DTYPES)), default="float32")
@click.option("--layout", type=click.Choice(LAYOUTS), default=LAYOUTS[0])
@click.option("--scale", "scales", type=click.IntRange(min=1), multiple=True, default=(1, 10))
@click.option("--summary", is_flag=True, help="Only the pools that take the most.")
def memory(only: str, dtype: str, layout: str, scales: tuple[int, ...], summary: bool) -> None:
    table = [
        [name, *(r for scale in scales for r in peak_ratios(case, scale, layout, DTYPES[dtype]))]
        for name, case in CASES.items()
        if only in name
    ]
    if summary:
        click.echo(f"Of {len(table)} pools, these take the most:\n")
        table = sorted(table, key=lambda row: -max(row[1:]))[:5]
    headers = [f"{way}, {scale}x" for scale in scales for way in ("Forward", "Gradient")]
    click.echo(tabulate(table, ["Pool", *headers], "github", floatfmt=".1f"))


@main.command(help="Process time in ms on a 200x200x64 map, and over that of torchvision.")
@click.option("--layout", type=click.Choice(LAYOUTS), default=LAYOUTS[0])
def boxes(layout: str) -> None:
    import torch
    from torchvision import ops

    torch.set_num_threads(1)
    theirs = torch.randn(1, 64, 200, 200)
    x = mx.array((theirs.movedim(1, 3) if layout == "channels_last" else theirs).numpy().copy())

    def compared(name: str, table: np.ndarray, **options: Any) -> str:
        ours = partial(getattr(mlxpool, name), x, mx.array(table), 7, layout=layout, **options)
        own = least_time(lambda: mx.eval(ours()))
        peer = least_time(partial(getattr(ops, name), theirs, torch.tensor(table), 7, **options))
        return f"{1e3 * own:.0f} ({own / peer:.1f}x)"

    rows = []
    for count in (100, 1000):
        for label, sides in SIDES.items():
            table = random_boxes(count, MAP, sides)
            times = [compared("roi_align", table, sampling_ratio=ratio) for ratio in (-1, 2)]
            rows.append([count, label, *times, compared("roi_pool", table)])
    headers = ["Boxes", "Cells a side", "`roi_align`", "`sampling_ratio=2`", "`roi_pool`"]
    click.echo(tabulate(rows, headers, "github"))


if __name__ == "__main__":
    main()
