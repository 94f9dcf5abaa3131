"""Time an ONNX model under mlxpool's importer and under onnx2mlx, both with mx.compile.

    python -m benchmarks.onnx_model u2netp.onnx

Needs onnx2mlx and onnxruntime. On an NVIDIA GPU, set MLX_ENABLE_TF32=0 to get the full float32
precision that onnxruntime's outputs are computed in.
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import mlx.core as mx
import onnx
import onnx2mlx

import mlxpool.onnx
from mlxpool.api.explanation import recording
from mlxpool.core.dtypes import to_numpy
from mlxpool.onnx.crosscheck import largest_error, run_onnxruntime
from mlxpool.onnx.dtypes import to_mlx
from mlxpool.onnx.inspection import example_input
from mlxpool.onnx.reading import read_model
from mlxpool.tools.cli.errors import one_line_errors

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


def time_in_turns(
    contenders: dict[str, Forward], inputs: Sequence[mx.array], rounds: int, calls: int
) -> dict[str, list[float]]:
    """Milliseconds from call to finished result. Taking turns spreads any drift evenly."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, forward in contenders.items():
            for _ in range(calls):
                start = time.perf_counter()
                evaluate(forward, inputs)
                times[name].append((time.perf_counter() - start) * 1e3)
    return times


@click.command(help=__doc__)
@click.argument("model_path", metavar="MODEL", type=click.Path(path_type=Path))
@click.option("--rounds", type=click.IntRange(min=1), default=5, help="Turns for each importer.")
@click.option("--calls", type=click.IntRange(min=1), default=10, help="Timed calls in each turn.")
@one_line_errors()
def main(model_path: Path, rounds: int, calls: int) -> None:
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

    times = time_in_turns(contenders, inputs, rounds, calls)
    ours = statistics.median(times["mlxpool"])
    click.echo(f"{'':16}{'median ms':>11}{'fastest ms':>12}{'vs mlxpool':>12}{'error':>10}")
    for name, samples in times.items():
        median = statistics.median(samples)
        worst = max(map(largest_error, map(to_numpy, outputs[name]), expected))
        click.echo(
            f"{name:16}{median:11.2f}{min(samples):12.2f}{median / ours:11.2f}x{worst:10.1e}"
        )
    click.echo("The error is the largest difference from onnxruntime over all outputs.")


if __name__ == "__main__":
    main()
