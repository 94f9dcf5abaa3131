"""Time an ONNX model under mlxpool's importer and under onnx2mlx, both with mx.compile.

    python -m benchmarks.peers.onnx_model u2netp.onnx

Needs onnx2mlx and onnxruntime. On an NVIDIA GPU, set MLX_ENABLE_TF32=0 to get the full float32
precision that onnxruntime's outputs are computed in.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import mlx.core as mx
import onnx
import onnx2mlx

import mlxpool.onnx
from mlxpool.api.explanation import recording
from mlxpool.core.dtypes import to_numpy
from mlxpool.onnx.graph.dtypes import to_mlx
from mlxpool.onnx.reading.files import read_model
from mlxpool.tools.bench.timing import LATENCY, measure_in_turns
from mlxpool.tools.cli.errors import one_line_errors
from mlxpool.tools.onnx.crosscheck import largest_error, run_onnxruntime
from mlxpool.tools.onnx.inspection import example_input

Forward = Callable[..., Any]


def convert_with_hook(proto: onnx.ModelProto) -> Forward:
    with mlxpool.onnx.hook():
        return onnx2mlx.convert_to_mlx(proto)


PEERS: dict[str, Callable[[onnx.ModelProto], Forward]] = {
    "onnx2mlx": onnx2mlx.convert_to_mlx,
    "onnx2mlx + hook": convert_with_hook,
}


def evaluate(forward: Forward, inputs: Sequence[mx.array]) -> list[mx.array]:
    outputs = forward(*inputs)
    mx.eval(outputs)
    return outputs if isinstance(outputs, list) else [outputs]


@click.command(help=__doc__)
@click.argument("model_path", metavar="MODEL", type=click.Path(path_type=Path))
@click.option("--rounds", type=click.IntRange(min=1), default=5, help="The fewest turns for each.")
@click.option("--seconds", default=0.5, help="How long to time each importer.")
@one_line_errors()
def main(model_path: Path, rounds: int, seconds: float) -> None:
    proto = read_model(model_path)
    model = mlxpool.onnx.load(proto)
    feeds = {value.name: example_input(value) for value in model.declared_inputs}
    inputs = [to_mlx(array) for array in feeds.values()]
    expected = run_onnxruntime(proto, feeds)

    device = mx.device_info().get("device_name", mx.default_device())
    click.echo(f"{model_path.name}, inputs {[x.shape for x in inputs]}, on {device}")
    with recording() as pools:
        model(*inputs)
    for explanation, count in Counter(map(str, pools)).most_common():
        click.echo(f"  {count:3} pools: {explanation}")

    contenders = {"mlxpool": mx.compile(model)}
    outputs = {"mlxpool": evaluate(contenders["mlxpool"], inputs)}
    for name, convert in PEERS.items():
        try:
            forward = mx.compile(convert(proto))
            outputs[name] = evaluate(forward, inputs)
        except (NotImplementedError, ValueError, TypeError, IndexError) as error:
            click.echo(f"{name} cannot run this model: {error}")
        else:
            contenders[name] = forward

    timed = [partial(forward, *inputs) for forward in contenders.values()]
    timings = measure_in_turns(timed, seconds, LATENCY, rounds)
    ours = 1e3 * timings[0].median
    click.echo(f"{'':16}{'median ms':>11}{'fastest ms':>12}{'vs mlxpool':>12}{'error':>10}")
    for name, timing in zip(contenders, timings, strict=True):
        median, fastest = 1e3 * timing.median, 1e3 * timing.best
        worst = max(map(largest_error, map(to_numpy, outputs[name]), expected))
        click.echo(f"{name:16}{median:11.2f}{fastest:12.2f}{median / ours:11.2f}x{worst:10.1e}")
    click.echo("The error is the largest difference from onnxruntime over all outputs.")


if __name__ == "__main__":
    main()
