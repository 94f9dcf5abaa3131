"""What one line of mlxpool gains a network that is written with mlx.nn, in float16.

\b
    python -m benchmarks.peers.networks              # all five
    python -m benchmarks.peers.networks resnet unet

Times are in milliseconds, under mx.compile, and the three forms take turns. On CUDA, MLX takes
minutes to compile a training step.
"""

import os
import statistics
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import click
import mlx.core as mx
import mlx.nn as nn
from tabulate import tabulate

import mlxpool
from mlxpool.tools.bench.timing import Timed, measure_in_turns


def unit(
    inputs: int, outputs: int, size: int = 3, stride: int = 1, activation: Any = nn.ReLU
) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm(outputs), activation())


class Head(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, 100)

    def __call__(self, x: mx.array) -> mx.array:
        return self.linear(x.mean((1, 2)))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(unit(width, width), unit(width, width, activation=nn.Identity))

    def __call__(self, x: mx.array) -> mx.array:
        return nn.relu(x + self.body(x))


class Level(nn.Module):
    """Of a U-Net, with those below it."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        inner = Level(width, depth - 1) if depth > 1 else unit(width, width)
        self.below = nn.Sequential(nn.MaxPool2d(2), inner, nn.Upsample(2, "linear"))
        self.before, self.after = unit(width, width), unit(2 * width, width)

    def __call__(self, x: mx.array) -> mx.array:
        skip = self.before(x)
        return self.after(mx.concatenate([skip, self.below(skip)], -1))


class Pyramid(nn.Module):
    """YOLO's SPPF."""

    def __init__(self) -> None:
        super().__init__()
        self.pool = nn.MaxPool2d(5, 1, 2)

    def __call__(self, x: mx.array) -> mx.array:
        parts = [x]
        for _ in range(3):
            parts.append(self.pool(parts[-1]))
        return mx.concatenate(parts, -1)


class PoolFormerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.pool = nn.LayerNorm(width), nn.AvgPool2d(3, 1, 1)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mixer = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)

    def __call__(self, x: mx.array) -> mx.array:
        normed = self.norm(x)
        x = x + self.pool(normed) - normed
        return x + self.mixer(x)


def resnet() -> list[nn.Module]:
    layers = [unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1), Residual(64), Residual(64)]
    for width in (128, 256):
        layers += [unit(width // 2, width, stride=2), Residual(width)]
    return [*layers, Head(256)]


def audio_cnn() -> list[nn.Module]:
    stages = ((unit(*widths), nn.AvgPool2d(2)) for widths in pairwise((1, 32, 64, 128, 256)))
    return [*(layer for stage in stages for layer in stage), Head(256)]


def detector() -> list[nn.Module]:
    backbone = [unit(*widths, 3, 2, nn.SiLU) for widths in pairwise((3, 16, 32, 64, 128))]
    neck = unit(512, 128, 1, 1, nn.SiLU), nn.Upsample(2), unit(128, 64, 3, 1, nn.SiLU)
    return [*backbone, Pyramid(), *neck]


def poolformer() -> list[nn.Module]:
    return [nn.Conv2d(3, 64, 4, 4), *(PoolFormerBlock(64) for _ in range(4)), Head(64)]


# The layers of each, and the shape of a sample.
NETWORKS: dict[str, tuple[Callable[[], list[nn.Module]], tuple[int, ...]]] = {
    "resnet": (resnet, (224, 224, 3)),
    "audio-cnn": (audio_cnn, (1000, 64, 1)),
    "unet": (lambda: [unit(3, 32), Level(32, 3)], (256, 256, 3)),
    "detector": (detector, (320, 320, 3)),
    "poolformer": (poolformer, (224, 224, 3)),
}
CHANGES = {"mlx.nn": lambda model: None, "patch": mlxpool.patch, "fuse": mlxpool.fuse}


def step_of(name: str, change: Callable[[Any], Any], batch: int, training: bool) -> Timed:
    layers, sample = NETWORKS[name]
    model, x = nn.Sequential(*layers()), mx.random.normal((batch, *sample), dtype=mx.float16)
    model.set_dtype(mx.float16)
    mx.eval(model.train(training).parameters(), x)
    change(model)

    def loss(x: mx.array) -> mx.array:
        return model(x).astype(mx.float32).square().mean()

    step = nn.value_and_grad(model, loss) if training else lambda x: model(x)
    compiled = mx.compile(step, inputs=model.state, outputs=model.state)
    return lambda: (compiled(x), model.state)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(NETWORKS)))
@click.option("--batch", default=32, show_default=True, help="Beside a batch of 1.")
def main(names: tuple[str, ...], batch: int) -> None:
    # On CUDA, MLX raises an error once a process has made 800 different graphs.
    os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
    rows = []
    for label, size, training in (
        ("Forward", 1, False),
        ("Forward", batch, False),
        ("Training", batch, True),
    ):
        gains = []
        for name in names or NETWORKS:
            steps = [step_of(name, change, size, training) for change in CHANGES.values()]
            times = [1000 * timing.median for timing in measure_in_turns(steps, 0.15)]
            gains.append([times[0] / time for time in times[1:]])
            rows.append([label, size, name, *times, *gains[-1]])
            del steps
            mx.clear_cache()
        means = map(statistics.geometric_mean, zip(*gains, strict=True))
        rows.append([label, size, "**Geometric mean**", *[None] * len(CHANGES), *means])
    headers = ["Pass", "Batch", "Network", *CHANGES, "Speed-up, patch", "Speed-up, fuse"]
    click.echo(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
