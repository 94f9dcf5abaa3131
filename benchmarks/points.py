"""Pools at points and by id beside their peers, forward and in training.

\b
    python -m benchmarks.points                 # every table
    python -m benchmarks.points grids --seed 5

It needs an NVIDIA GPU. Every row is first compared with PyTorch, values and gradients.
"""

import json
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, product
from pathlib import Path
from typing import Any

import click
import mlx.core as mx
import numpy as np
import torch
import torch.nn.functional as F
from tabulate import tabulate

import mlxpool
from benchmarks.pytorch import Torch
from benchmarks.resampling import rows as resampling_rows
from mlxpool.core.dtypes import dtype_name
from mlxpool.tools.bench.timing import measure

PYTORCH = Torch("cuda")
RT_DETR = ((80, 80), (40, 40), (20, 20))
_SECONDS = 0.01

Function = Callable[..., Any]
Result = dict[str, Any]  # times are in milliseconds
Row = Callable[[], Result]


@cache
def _bytes_per_millisecond() -> float:
    return PYTORCH.copy_bandwidth() / 1000


def _tensor(array: mx.array) -> torch.Tensor:
    floating = mx.issubdtype(array.dtype, mx.floating)
    tensor = torch.from_numpy(np.array(array.astype(mx.float32 if floating else mx.int64)))
    return tensor.to(PYTORCH.device).requires_grad_(floating)


def _like(array: mx.array, values: torch.Tensor | None = None) -> torch.Tensor:
    """In the array's type. Large arrays are drawn again, since copying them would take long."""
    values = torch.randn(array.shape, device=PYTORCH.device) if values is None else values
    return values.detach().to(getattr(torch, dtype_name(array.dtype))).requires_grad_()


def _passes(
    name: str, function: Function, arrays: Sequence[mx.array], wrap: Function = lambda f: f
) -> Result:
    cotangent = mx.random.normal(function(*arrays).shape).astype(arrays[0].dtype)
    mx.eval(arrays, cotangent)
    forward = wrap(function)
    training = wrap(lambda cotangent, *arrays: mx.vjp(function, list(arrays), [cotangent]))
    return {
        name: 1000 * measure(lambda: forward(*arrays), _SECONDS).median,
        f"{name} training": 1000 * measure(lambda: training(cotangent, *arrays), _SECONDS).median,
    }


def _torch_passes(name: str, function: Function, tensors: Sequence[torch.Tensor]) -> Result:
    cotangent, fixed = torch.randn_like(function(*tensors)), [each.detach() for each in tensors]
    calls = {
        name: lambda: function(*fixed),
        f"{name} training": lambda: torch.autograd.grad(function(*tensors), tensors, cotangent),
    }
    return {
        key: 1000 * measure(call, _SECONDS, PYTORCH.queue).median for key, call in calls.items()
    }


def _judged(ours: Function, peer: Function, arrays: Sequence[mx.array], last: int = 1) -> Result:
    """Whether so many of the last samples match, and whether twenty runs give the same bits."""
    cotangent = mx.random.normal(ours(*arrays).shape).astype(arrays[0].dtype)
    tensors = [_tensor(each[-last:]) for each in arrays]
    wanted = peer(*tensors)
    wanted = [wanted, *torch.autograd.grad(wanted, tensors, _tensor(cotangent[-last:]))]

    def results() -> list[mx.array]:
        values, gradients = mx.vjp(ours, list(arrays), [cotangent])
        return [*values, *gradients]

    first, tolerance = results(), 2e-4 if arrays[0].dtype == mx.float32 else 2e-2
    # A point that rounds onto another side of a cell's edge has another slope.
    shares = [
        ((_tensor(got[-last:]) - want).abs() > tolerance * want.abs().max()).float().mean().item()
        for got, want in zip(first, wanted, strict=True)
    ]
    finite = all(mx.isfinite(each).all().item() for each in first)
    same = all(all(map(mx.array_equal, first, results())) for _ in range(19))
    return {"right": finite and not any(shares[:2]) and max(shares) < 1e-4, "repeats": same}


def _identity(sizes: Sequence[int]) -> mx.array:
    return mlxpool.affine_grid(mx.eye(2, 3)[None], sizes)


def _grid_row(shape: Sequence[int], last: bool, dtype: mx.Dtype, options: dict[str, Any]) -> Result:
    """A flow field: the identity, moved by about two cells."""
    count, channels, *sizes = shape
    x = mx.random.normal((count, *sizes, channels) if last else shape).astype(dtype)
    grid = (_identity(sizes) + mx.random.normal((count, *sizes, 2)) * 4 / max(sizes)).astype(dtype)
    layout = "channels_last" if last else "channels_first"
    ours = partial(mlxpool.grid_sample, **options, layout=layout)

    def peer(x: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
        y = F.grid_sample(x.movedim(-1, 1) if last else x, grid, **options)
        return y.movedim(1, -1) if last else y

    flow = _tensor(_identity(sizes)) + torch.randn(grid.shape, device=PYTORCH.device) * 4 / max(
        sizes
    )
    floor = (2 * x.nbytes + grid.nbytes) / _bytes_per_millisecond()
    return {
        "row": f"{shape} {layout} {dtype_name(dtype)} {options['padding_mode']}",
        **_judged(ours, peer, [x, grid]),
        "floor": floor,
        "floor training": 2 * floor + (x.nbytes + grid.nbytes) / _bytes_per_millisecond(),
        **_passes("ours", ours, [x, grid]),
        **_torch_passes("torch", peer, [_like(x), _like(grid, flow)]),
    }


def grids(seed: int) -> Iterator[Row]:
    for row in resampling_rows(seed):
        if row.kind == "grid":
            yield partial(
                _grid_row, row.shape, row.channels_last, getattr(mx, row.dtype), row.options
            )


def _crowd_row(shape: Sequence[int], layout: str) -> Result:
    count, channels, *sizes = shape
    x = mx.random.normal((count, *sizes, channels) if layout == "channels_last" else shape)
    noise = mx.random.uniform(shape=(count, *sizes, 2))
    kinds = {"smooth": _identity(sizes) * 0.98 + 0 * noise, "one cell": noise * 0.5 / max(sizes)}
    ours, result = partial(mlxpool.grid_sample, layout=layout), {"row": f"{shape} {layout}"}
    for name, grid in (kinds | {"random": 2 * noise - 1}).items():
        result[name] = _passes(name, ours, [x.astype(mx.float16), grid])[f"{name} training"]
    return result | {"one cell / smooth": result["one cell"] / result["smooth"]}


def crowds() -> Iterator[Row]:
    shapes = [(1, 3, 512, 512), (1, 64, 256, 256), (1600, 1, 200, 200), (80, 3, 518, 518)]
    shapes += [(80, 21, 200, 200), (16, 256, 128, 128)]
    return (
        partial(_crowd_row, *each) for each in product(shapes, ("channels_last", "channels_first"))
    )


def _attention_in_mlx(value: mx.array, locations: mx.array, weights: mx.array) -> mx.array:
    """As MLX's model collections write it: a gather for each corner of each level."""
    batch, _, heads, width = value.shape
    queries, total, start = locations.shape[1], 0, 0
    for level, (height, across) in enumerate(RT_DETR):
        cells = value[:, start : start + height * across].transpose(0, 2, 1, 3).reshape(-1, width)
        at = locations[:, :, :, level].transpose(0, 2, 1, 3, 4).astype(mx.float32)
        x, y = at[..., 0] * across - 0.5, at[..., 1] * height - 0.5
        first = (mx.arange(batch * heads) * height * across).reshape(batch, heads, 1, 1)
        left, top, sampled = mx.floor(x), mx.floor(y), 0
        for row, column in product((top, top + 1), (left, left + 1)):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < across)
            share = (1 - mx.abs(y - row)) * (1 - mx.abs(x - column)) * inside
            cell = mx.clip(row, 0, height - 1) * across + mx.clip(column, 0, across - 1)
            index = mx.stop_gradient(first + cell.astype(mx.int32))
            sampled = sampled + cells[index] * share[..., None].astype(value.dtype)
        total = total + (sampled * weights[:, :, :, level].transpose(0, 2, 1, 3)[..., None]).sum(3)
        start += height * across
    return total.transpose(0, 2, 1, 3).reshape(batch, queries, heads * width)


def _attention_in_torch(
    value: torch.Tensor, locations: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    batch, _, heads, width = value.shape
    maps, points = (
        value.split([h * w for h, w in RT_DETR], 1),
        (2 * locations - 1).transpose(1, 2).flatten(0, 1),
    )
    sampled = [
        F.grid_sample(
            cells.permute(0, 2, 3, 1).reshape(-1, width, *sizes),
            points[:, :, level],
            align_corners=False,
        )
        for level, (cells, sizes) in enumerate(zip(maps, RT_DETR, strict=True))
    ]
    shares = weights.transpose(1, 2).flatten(0, 1).flatten(-2)[:, None]
    return (
        (torch.cat(sampled, -1) * shares).sum(-1).reshape(batch, heads * width, -1).transpose(1, 2)
    )


def _attention_row(batch: int, dtype: mx.Dtype) -> Result:
    points = (batch, 300, 8, len(RT_DETR), 4)
    value = mx.random.normal((batch, sum(map(math.prod, RT_DETR)), 8, 32))
    locations = (
        mx.random.uniform(shape=(batch, 300, 1, 1, 1, 2)) + mx.random.normal((*points, 2)) / 20
    )
    arrays = [
        each.astype(dtype) for each in (value, locations, mx.random.uniform(shape=points) / 6)
    ]
    tensors = [_like(arrays[0]), *(_like(each, _tensor(each)) for each in arrays[1:])]

    def ours(value: mx.array, *points: mx.array) -> mx.array:
        return mlxpool.deformable_attention(value, RT_DETR, *points)

    torch.compiler.reset()
    return {
        "row": f"RT-DETR, batch {batch}, {dtype_name(dtype)}",
        **_judged(ours, _attention_in_torch, arrays),
        **_passes("ours", ours, arrays),
        **_passes("ours compiled", ours, arrays, mx.compile),
        **_passes("mx.compile", _attention_in_mlx, arrays, mx.compile),
        **_torch_passes(
            "torch.compile", torch.compile(_attention_in_torch, dynamic=False), tensors
        ),
    }


def attention() -> Iterator[Row]:
    return (partial(_attention_row, batch, mx.float32) for batch in (1, 4, 16))


def _scatter_row(tokens: int, channels: int, size: int, skewed: bool) -> Result:
    rng = np.random.default_rng(0)
    ids = (
        rng.permutation(size)[(rng.zipf(1.3, tokens) - 1) % size]
        if skewed
        else rng.integers(0, size, tokens)
    )
    x, ids = mx.random.normal((tokens, channels)), mx.array(ids.astype(np.int32))
    index, source = _tensor(ids)[:, None].expand(x.shape), _like(x).detach()

    def peer(reduce: str, x: torch.Tensor) -> torch.Tensor:
        room = x.new_zeros(size, x.shape[1])
        return room.scatter_reduce_(0, index[:, : x.shape[1]], x, reduce, include_self=False)

    def agrees(mode: str, reduce: str) -> Result:
        # Channels are the samples here.
        ours = lambda x: mlxpool.scatter_pool(x.T, ids, size, mode).T  # noqa: E731
        return _judged(ours, lambda x: peer(reduce, x.T).T, [x.T])

    verdicts = [agrees("sum", "sum"), agrees("max", "amax")]
    calls = {
        "sum": lambda: mlxpool.scatter_pool(x, ids, size, "sum"),
        "at.add": lambda: mx.zeros((size, channels)).at[ids].add(x),
        "max": lambda: mlxpool.scatter_pool(x, ids, size, "max"),
    }
    return {
        "row": f"{tokens}x{channels} to {size}, {'skewed' if skewed else 'even'}",
        **{name: all(each[name] for each in verdicts) for name in ("right", "repeats")},
        "floor": (x.nbytes + ids.nbytes + 4 * size * channels) / _bytes_per_millisecond(),
        **{name: 1000 * measure(call, _SECONDS).median for name, call in calls.items()},
        "torch amax": 1000 * measure(partial(peer, "amax", source), _SECONDS, PYTORCH.queue).median,
    }


def scatter() -> Iterator[Row]:
    shapes, sizes = [(2**19, 128), (2**21, 16), (2**22, 1)], (10, 1000, 100_000)
    for shape, size, skewed in product(shapes, sizes, (False, True)):
        yield partial(_scatter_row, *shape, size, skewed)


def _softmax_row(
    shape: Sequence[int], window: int | None, by_channel: bool, dtype: mx.Dtype
) -> Result:
    x = mx.random.normal(shape).astype(dtype)
    logits = mx.random.normal(shape if by_channel else (*shape[:2], 1)).astype(dtype)
    ours = partial(mlxpool.softmax_pool, kernel_size=window)

    def peer(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        if window is None:
            return (logits.softmax(1) * x).sum(1)
        x, logits = (each.unflatten(1, (-1, window)) for each in (x, logits))
        return (logits.softmax(2) * x).sum(2)

    kind = f"window {window}, by {'channel' if by_channel else 'token'}"
    read, written = x.nbytes + logits.nbytes, ours(x, logits).nbytes
    return {
        "row": f"{'x'.join(map(str, shape))} {dtype_name(dtype)}, {kind}",
        **_judged(ours, peer, [x, logits]),
        "floor": (read + written) / _bytes_per_millisecond(),
        "floor training": (3 * read + 2 * written) / _bytes_per_millisecond(),
        **_passes("ours", ours, [x, logits]),
        **_torch_passes("torch", peer, [_like(x), _like(logits)]),
    }


SOFTMAX_SHAPES = [
    ((16, 8192, 512), 128, True),  # DeepSeek V4
    ((16, 8192, 512), 4, True),
    ((128, 300, 1536), None, True),  # attentive pooling of speakers
    ((84, 1500, 1024), 15, False),  # Granite Speech
    ((340, 512, 768), None, False),  # sentences
    ((2, 65536, 1024), None, False),  # a slide's patches
]


def softmax() -> Iterator[Row]:
    for shape, dtype in product(SOFTMAX_SHAPES, (mx.bfloat16, mx.float32)):
        yield partial(_softmax_row, *shape, dtype)


def _shares(results: list[Result]) -> str:
    def shares(passes: str) -> Iterator[str]:
        ours, theirs = (
            [each[f"floor{passes}"] / each[name + passes] for each in results]
            for name in ("ours", "torch")
        )
        figures = statistics.geometric_mean(ours), min(ours), statistics.geometric_mean(theirs)
        yield from (f"{share:.0%}" for share in figures)

    headers = ["Rows", "Forward", "Worst", "PyTorch", "Training", "Worst", "PyTorch"]
    return tabulate([[len(results), *shares(""), *shares(" training")]], headers, "github")


def _times(results: list[Result]) -> str:
    shown = [{key: each[key] for key in each if key not in _VERDICTS} for each in results]
    return tabulate(shown, "keys", "github", floatfmt=".3f")


_VERDICTS = "right", "repeats"
TABLES = {
    "grids": ("`grid_sample` along random flow fields, as shares of the floor", grids, _shares),
    "crowds": ("`grid_sample` in training, by where its points fall", crowds, _times),
    "attention": ("`deformable_attention` beside the plain formula", attention, _times),
    "scatter": ("`scatter_pool` in float32; skewed ids follow Zipf's law", scatter, _times),
    "softmax": ("`softmax_pool`, as shares of the floor", softmax, _shares),
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(TABLES)))
@click.option("--seed", "seeds", multiple=True, default=[21, 22], help="Draws the rows of grids.")
@click.option("--json", "path", type=click.Path(path_type=Path), help="Also write the rows here.")
def main(names: tuple[str, ...], seeds: tuple[int, ...], path: Path | None) -> None:
    tables: dict[str, list[Result]] = {}
    for name in names or TABLES:
        title, rows, table = TABLES[name]
        results = tables[name] = []
        for row in chain(*map(grids, seeds)) if rows is grids else rows():
            results.append(row())
            mx.clear_cache()
            PYTORCH.release()
        click.echo(f"{title}:\n\n{table(results)}\n")
    if path:
        path.write_text(json.dumps({"device": torch.cuda.get_device_name(), **tables}))
    judged = [each for results in tables.values() for each in results if "right" in each]
    if failed := [each["row"] for each in judged if not all(map(each.get, _VERDICTS))]:
        raise click.ClickException(f"wrong, or not the same bits twenty times: {failed}")


if __name__ == "__main__":
    main()
