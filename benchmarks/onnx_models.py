"""Time whole networks in float16: imported from ONNX under mx.compile, and in eager PyTorch.

    python -m benchmarks.onnx_models [--cpu] [NAME]...

Needs torchvision. PyTorch runs channels-last, with cuDNN's benchmark mode. The error is the largest
difference between the two, relative to the largest output if that is above 1. With --cpu the peer
is onnxruntime, in float32 and at batch 1.
"""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import mlx.core as mx
import onnxruntime
import torch
from tabulate import tabulate
from torchvision.models import get_model

import mlxpool.onnx
from benchmarks.exporting import export, with_statistics
from benchmarks.networks import U2NetP
from benchmarks.pytorch import Torch
from mlxpool.core.dtypes import to_numpy
from mlxpool.tools.bench.timing import HOST_ONLY, measure
from mlxpool.tools.onnx.crosscheck import largest_error

NAMES = ("resnet18", "vgg11", "googlenet", "densenet121", "squeezenet1_1", "mobilenet_v3_small")
NAMES += ("u2netp",)
BATCHES = (1, 32)
DEVICE = "cuda" if torch.cuda.is_available() else "mps"
PYTORCH = Torch(DEVICE)


class Pair(NamedTuple):
    """One network on one batch, ready to time."""

    ours: Callable[[], list[mx.array]]
    eager: Callable[[], object]
    first_call_seconds: float
    error: float


def exported(name: str, folder: str) -> tuple[torch.nn.Module, torch.Tensor, Path]:
    torch.manual_seed(0)
    options = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
    example = torch.rand(1, 3, *[320 if name == "u2netp" else 224] * 2)
    network = with_statistics(U2NetP() if name == "u2netp" else get_model(name, **options), example)
    return network, example, export(network, example, Path(folder, "model.onnx"), dynamo=False)


def on_the_cpu(name: str, seconds: float) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        _, example, path = exported(name, folder)
        model, session = mlxpool.onnx.load(path), onnxruntime.InferenceSession(path)
    x = example.numpy()
    ours = measure(partial(model, mx.array(x)), seconds).median
    theirs = measure(partial(session.run, None, {"x": x}), seconds, HOST_ONLY).median
    return [name, 1e3 * ours, 1e3 * theirs, ours / theirs]


class Network:
    def __init__(self, name: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            network, example, path = exported(name, folder)
            self.model = mlxpool.onnx.load(path, free_sizes=True)
        self.side = example.shape[-1]
        self.model.set_dtype(mx.float16)
        mx.eval(self.model.parameters())
        self.torch = copy.deepcopy(network).half().to(DEVICE, memory_format=torch.channels_last)

    def on_batch(self, batch: int) -> Pair:
        images = torch.rand(batch, 3, self.side, self.side)
        x, compiled = mx.array(images.numpy()).astype(mx.float16), mx.compile(self.model)
        images = images.half().to(DEVICE, memory_format=torch.channels_last)
        mx.eval(x)
        start = time.perf_counter()
        outputs = compiled(x)
        mx.eval(outputs)
        seconds = time.perf_counter() - start

        @torch.inference_mode()
        def eager() -> object:
            return self.torch(images)

        expected = eager()
        expected = expected[0] if isinstance(expected, list) else expected
        error = largest_error(to_numpy(outputs[0]), expected.cpu().numpy())
        return Pair(lambda: compiled(x), eager, seconds, error)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--seconds", default=0.3, help="How long to time each contender.")
@click.option("--cpu", is_flag=True)
def main(names: Sequence[str], seconds: float, cpu: bool) -> None:
    if cpu:
        mx.set_default_device(mx.cpu)
        rows = [on_the_cpu(name, seconds) for name in names or NAMES]
        headers = ("Model", "mlxpool ms", "onnxruntime ms", "Times slower")
        return click.echo(tabulate(rows, headers, "github", floatfmt=".0f"))
    torch.backends.cudnn.benchmark = True
    rows = []
    for name in names or NAMES:
        network = Network(name)
        for batch in BATCHES:
            pair = network.on_batch(batch)
            ours = 1e3 * measure(pair.ours, seconds).median
            eager = 1e3 * measure(pair.eager, seconds, PYTORCH.queue).median
            rows.append((name, batch, ours, eager, eager / ours, *pair[2:]))
    headers = ("Model", "Batch", "mlxpool ms", "Eager ms", "Speed-up", "First call s", "Error")
    click.echo(tabulate(rows, headers, "github", floatfmt=[".2f"] * 6 + [".0e"]))
    for batch in BATCHES:
        mean = statistics.geometric_mean(row[4] for row in rows if row[1] == batch)
        click.echo(f"\nThe geometric mean speed-up at batch {batch} is {mean:.2f}.")


if __name__ == "__main__":
    main()
