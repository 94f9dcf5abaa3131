"""Region, sequence, blur and fractional pools beside PyTorch, in float16. It needs a CUDA GPU.

    python -m benchmarks.family [PART OF A ROW'S NAME ...]

The peer of a region pool is torchvision; that of any other is torch.compile. The floor is the time
to copy the bytes that a forward pass has to read and write, which leaves out any padding.
"""

import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
import torch
from tabulate import tabulate
from torch.nn import functional

import mlxpool
from benchmarks.pytorch import Torch
from mlxpool.tools.bench.timing import measure_in_turns

PYTORCH = Torch("cuda")
ELEMENTS = 2**27  # 256 MiB
SECONDS = 0.06


class Row(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of x, as it lies in memory
    ours: Callable[..., mx.array]
    peer: Callable[..., torch.Tensor]
    others: tuple[np.ndarray, ...] = ()
    peer_moves_channels: bool = False  # PyTorch gets the same memory, with the channels as axis 1
    read: float = 1.0  # the share of x that is not padding
    compiled: bool = True


def batched(*shape: int) -> tuple[int, ...]:
    return (ELEMENTS // math.prod(shape), *shape)


def masked_rows(rng: np.random.Generator) -> Iterator[Row]:
    def mean(x: torch.Tensor, mask: torch.Tensor, axis: int) -> torch.Tensor:
        mask = mask.unsqueeze(3 - axis)
        return (x * mask).sum(axis) / mask.sum(axis)

    def maximum(x: torch.Tensor, mask: torch.Tensor, axis: int) -> torch.Tensor:
        return x.masked_fill(~mask.unsqueeze(3 - axis), -math.inf).max(axis).values

    for axis, shape in ((1, batched(512, 768)), (2, batched(768, 512))):
        mask = np.arange(512) < rng.integers(64, 513, (shape[0], 1))
        for mode, peer in (("mean", mean), ("max", maximum)):
            ours = partial(mlxpool.masked_pool, mode=mode, axis=axis)
            name = f"masked {mode}, {'last' if axis == 1 else 'first'}"
            yield Row(name, shape, ours, partial(peer, axis=axis), (mask,), read=mask.mean())


def segment_rows(rng: np.random.Generator) -> Iterator[Row]:
    def peer(x: torch.Tensor, offsets: torch.Tensor, mode: str) -> torch.Tensor:
        return torch.segment_reduce(x, mode, offsets=offsets, unsafe=True)

    for spread, channels, mode, draw in (
        ("sentences", 768, "mean", partial(rng.integers, 8, 256)),
        ("graphs", 128, "max", partial(rng.integers, 8, 48)),
        ("skewed", 256, "mean", lambda count: np.minimum(rng.zipf(1.5, count), 2**17)),
    ):
        shape = batched(channels)
        ends = np.cumsum(draw(shape[0]))
        offsets = np.array([0, *ends[ends < shape[0]], shape[0]], np.int32)
        ours, theirs = partial(mlxpool.segment_pool, mode=mode), partial(peer, mode=mode)
        yield Row(f"segment {mode}, {spread}", shape, ours, theirs, (offsets,))


def statistics_rows() -> Iterator[Row]:
    def peer(x: torch.Tensor, axis: int) -> torch.Tensor:
        return torch.cat([x.mean(axis), x.std(axis)], 1)

    for axis, shape, layout in ((1, batched(300, 1536), "last"), (2, batched(1536, 300), "first")):
        ours, theirs = partial(mlxpool.stats_pool, axis=axis), partial(peer, axis=axis)
        yield Row(f"statistics, {layout}", shape, ours, theirs)


def image_rows(rng: np.random.Generator, layout: str) -> Iterator[Row]:
    last, option = layout == "last", {"layout": f"channels_{layout}"}

    def row(name: str, side: int, channels: int, *rest: Any) -> Row:
        shape = batched(side, side, channels) if last else batched(channels, side, side)
        return Row(f"{name}, {layout}", shape, *rest, peer_moves_channels=last)

    def gem(x: torch.Tensor, p: float | torch.Tensor = 3) -> torch.Tensor:
        return x.float().clamp(min=1e-6).pow(p).mean((2, 3), keepdim=True).pow(1 / p).half()

    def blur(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        padded = functional.pad(x, (1, 1, 1, 1), "reflect")
        return functional.conv2d(padded, weight, stride=2, groups=len(weight))

    def fractional(module: Any, x: Any, samples: Any, **more: str) -> Any:
        return module.fractional_max_pool2d(x, 2, 28, _random_samples=samples, **more)

    ours = partial(mlxpool.gem_pool, **option)
    yield row("GeM p=3", 16, 2048, ours, gem)
    yield row("GeM learned p", 16, 2048, ours, gem, (np.array([2.7], np.float32),))
    weight = np.tile(np.outer([1, 2, 1], [1, 2, 1]) / 16, (256, 1, 1, 1)).astype(np.float16)
    yield row("blur", 56, 256, lambda x, _: mlxpool.blur_pool2d(x, **option), blur, (weight,))
    # PyTorch wants samples of x's type. Eighths place the windows alike in either.
    samples = (rng.integers(0, 8, (batched(56, 56, 256)[0], 256, 2)) / 8).astype(np.float16)
    ours, peer = partial(fractional, mlxpool, **option), partial(fractional, functional)
    yield row("fractional", 56, 256, ours, peer, (samples,))


def region_rows(rng: np.random.Generator, layout: str) -> Iterator[Row]:
    import torchvision

    last = layout == "last"
    for side, each, bins in ((200, 1000, 7), (50, 1000, 7), (100, 200, 14)):
        sides = rng.uniform(4, 24, (8 * each, 2))
        corners = rng.uniform(0, side - sides)
        images = np.repeat(np.arange(8), each)[:, None]
        boxes = np.hstack([images, corners, corners + sides]).astype(np.float16)
        options = {"output_size": bins, "sampling_ratio": 2, "aligned": True}
        yield Row(
            f"roi_align {side}, {each} boxes, {bins}x{bins}, {layout}",
            (8, side, side, 256) if last else (8, 256, side, side),
            partial(mlxpool.roi_align, **options, layout=f"channels_{layout}"),
            partial(torchvision.ops.roi_align, **options),
            (boxes,),
            peer_moves_channels=last,
            compiled=False,
        )


def rows() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    yield from (*masked_rows(rng), *segment_rows(rng), *statistics_rows())
    for kind in (image_rows, region_rows):
        for layout in ("last", "first"):
            yield from kind(rng, layout)


def our_calls(row: Row) -> tuple[list[mx.array], list[Callable[[], Any]]]:
    """The operands and the cotangent, and the forward and training calls."""
    arrays = [mx.random.normal(row.shape, mx.float16), *map(mx.array, row.others)]
    cotangent = mx.random.normal(row.ours(*arrays).shape, mx.float16)
    mx.eval(arrays, cotangent)

    def train(cotangent: mx.array, x: mx.array, *others: mx.array) -> Any:
        return mx.vjp(lambda x: row.ours(x, *others), [x], [cotangent])

    forward, training = mx.compile(lambda *arrays: row.ours(*arrays)), mx.compile(train)
    return [*arrays, cotangent], [partial(forward, *arrays), partial(training, cotangent, *arrays)]


def to_torch(row: Row, array: mx.array) -> torch.Tensor:
    tensor = torch.from_numpy(np.array(array)).cuda()
    return tensor.movedim(-1, 1) if row.peer_moves_channels else tensor


def error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm())


def measure(row: Row, bandwidth: float) -> dict[str, Any]:
    """Times are in milliseconds. Errors are against the peer in float32."""
    (x, *_, cotangent), ours = our_calls(row)
    given, received = to_torch(row, x).requires_grad_(), to_torch(row, cotangent)
    others = [torch.from_numpy(each).cuda() for each in row.others]
    torch.compiler.reset()
    peer = torch.compile(row.peer, dynamic=False) if row.compiled else row.peer
    fixed = given.detach()
    theirs = [
        lambda: peer(fixed, *others),
        lambda: torch.autograd.grad(peer(given, *others), given, received),
    ]

    wide = [each.float() if each.is_floating_point() else each for each in (given, *others)]
    wanted = row.peer(*wide)
    (gradient,) = torch.autograd.grad(wanted, wide[0], received.to(wanted.dtype))
    results = [to_torch(row, each) for [each] in ours[1]()]
    errors = error(results[0], wanted.detach()), error(results[1], gradient)
    del wide, wanted, gradient, results
    mx.eval(ours[0]())
    for call in theirs:
        call()

    timings = measure_in_turns(ours, SECONDS) + measure_in_turns(theirs, SECONDS, PYTORCH.queue)
    mx.clear_cache()
    torch.cuda.empty_cache()
    forward, training, peer_forward, peer_training = (1e3 * each.median for each in timings)
    floor = 1e3 * (row.read * x.nbytes + cotangent.nbytes) / bandwidth
    return {
        "row": row.name,
        "floor": floor,
        "forward": forward,
        "of floor": floor / forward,
        "peer forward": peer_forward,
        "training": training,
        "peer training": peer_training,
        "error": errors[0],
        "gradient error": errors[1],
    }


if __name__ == "__main__":
    chosen = [row for row in rows() if any(part in row.name for part in sys.argv[1:] or [""])]
    bandwidth = PYTORCH.copy_bandwidth()
    print(tabulate([measure(row, bandwidth) for row in chosen], "keys", "github", floatfmt=".3g"))
