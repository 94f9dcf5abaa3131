"""`mlxpool inspect` and `mlxpool run`. onnx is slow to import, so that waits until one runs."""

from __future__ import annotations

import importlib.util
import statistics
import time
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import mlx.core as mx
import numpy as np

from mlxpool.core.dtypes import dtype_name, to_numpy
from mlxpool.tools.cli.errors import one_line_errors

if TYPE_CHECKING:
    from mlxpool.onnx.graph import Input
    from mlxpool.onnx.inspection import PoolReport

_model_argument = click.argument("model_path", metavar="MODEL", type=click.Path(path_type=Path))
_free_sizes_option = click.option(
    "--free-sizes", is_flag=True, help="Allow other batch and image sizes than the file declares."
)


@click.command("inspect")
@_model_argument
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="[NAME=]SIZES",
    help="An input's shape, such as 1,3,480,640. By default a free batch is 1, other sizes 224.",
)
@_free_sizes_option
@one_line_errors()
def inspect_command(model_path: Path, shapes: Sequence[str], free_sizes: bool) -> None:
    """List an ONNX model's pooling nodes, where they would run, and anything unsupported.

    Exits with status 1 if the model cannot be imported.
    """
    from mlxpool.onnx.inputs import format_shape
    from mlxpool.onnx.inspection import inspect_model
    from mlxpool.onnx.parsing import default_opset, input_names
    from mlxpool.onnx.reading import read_model, with_free_sizes

    model = read_model(model_path)
    given = _by_input_name(shapes, input_names(model))
    sizes = {name: _parse_shape(text) for name, text in given.items()}
    report = inspect_model(with_free_sizes(model) if free_sizes else model, sizes)

    click.echo(f"{model_path}: opset {default_opset(model)}, {len(model.graph.node)} nodes")
    for name, shape in report.input_shapes.items():
        click.echo(f"input {name!r}: {format_shape(shape)}")
    click.echo(f"\nPooling nodes: {len(report.pools)}")
    for pool in report.pools:
        click.echo(_describe_pool(pool))
    click.echo(f"\nUnsupported: {len(report.problems) or 'nothing'}")
    for problem in report.problems:
        click.echo(f"  {problem}")
    if report.problems:
        raise click.exceptions.Exit(1)


@click.command("run")
@_model_argument
@click.argument("input_files", metavar="[[NAME=]INPUT]...", nargs=-1)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="Save the outputs: all of them by name in a .npz file, or the only one in a .npy file.",
)
@click.option(
    "--repeat", type=click.IntRange(min=0), default=3, show_default=True, help="Timed calls."
)
@click.option(
    "--compile/--no-compile", "compiled", default=True, show_default=True, help="Use mx.compile."
)
@click.option("--check", is_flag=True, help="Compare the outputs with onnxruntime's.")
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    default=1e-4,
    show_default=True,
    help="The error that --check allows, relative to an output's largest value if that is above 1.",
)
@_free_sizes_option
@one_line_errors()
def run_command(
    model_path: Path,
    input_files: Sequence[str],
    output: Path | None,
    repeat: int,
    compiled: bool,
    check: bool,
    tolerance: float,
    free_sizes: bool,
) -> None:
    """Run an ONNX model on .npy or .npz inputs, or on random ones if none are given.

    Give .npy files in the order of the model's inputs, or as NAME=FILE. A .npz file holds its
    arrays under the inputs' names.
    """
    from mlxpool.onnx import load
    from mlxpool.onnx.crosscheck import largest_error, run_onnxruntime
    from mlxpool.onnx.inputs import format_shape
    from mlxpool.onnx.reading import read_model, with_free_sizes

    if check and importlib.util.find_spec("onnxruntime") is None:
        raise click.ClickException("--check needs onnxruntime: pip install onnxruntime")
    proto = read_model(model_path)
    model = load(proto, free_sizes=free_sizes)
    if output is not None:
        _check_destination(output, len(model.output_names))
    if input_files:
        inputs = _read_inputs(input_files, model.input_names)
    else:
        click.echo("No input files given: using random inputs.")
        inputs = _random_inputs(model.declared_inputs)

    # Inputs that decide a shape stay on the host, outside what mx.compile traces.
    arguments = model.checked_inputs(**inputs)
    traced = {name: x for name, x in arguments.items() if isinstance(x, mx.array)}

    def forward(arrays: dict[str, mx.array]) -> list[mx.array]:
        return model(**{**arguments, **arrays})

    call = mx.compile(forward) if compiled else forward
    outputs, first = _timed(lambda: call(traced))
    times = [_timed(lambda: call(traced))[1] for _ in range(repeat)]
    results = [to_numpy(y) for y in outputs]
    for name, y in zip(model.output_names, outputs, strict=True):
        click.echo(f"output {name!r}: {dtype_name(y.dtype)} {format_shape(y.shape)}")
    timing = f"first call {first:.2f} ms on the {mx.default_device().type.name.upper()}"
    click.echo(timing + (f", then {statistics.median(times):.2f} ms (median)" if times else ""))
    if output is not None:
        _save(output, dict(zip(model.output_names, results, strict=True)))

    if check:
        expected = run_onnxruntime(with_free_sizes(proto) if free_sizes else proto, inputs)
        errors = list(map(largest_error, results, expected))
        _report_check(dict(zip(model.output_names, errors, strict=True)), tolerance)


def _describe_pool(pool: PoolReport) -> str:
    attributes = ", ".join(f"{name}={value!r}" for name, value in pool.node.attributes.items())
    heading = f"  {pool.node}: {attributes}" if attributes else f"  {pool.node}"
    if pool.input_shape is None:
        return f"{heading}\n    not placed: the node is unsupported, or its input shape is unknown"
    layout = "channels-last" if pool.channels_last else "channels-first"
    placement = pool.explanation or "nothing to compute"
    return f"{heading}\n    {pool.input_shape} -> {pool.output_shape}, {layout}: {placement}"


def _by_input_name(arguments: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """Pair each ``NAME=VALUE`` with its name, and each bare value with the next input."""
    from mlxpool.onnx.inputs import describe_inputs

    paired: dict[str, str] = {}
    for argument in arguments:
        name, named, value = argument.partition("=")
        if not named or Path(argument).exists():
            free = [name for name in names if name not in paired]
            if not free:
                raise ValueError(f"{argument!r} is one input too many: {describe_inputs(names)}")
            name, value = free[0], argument
        if name in paired:
            raise ValueError(f"input {name!r} is given twice")
        paired[name] = value
    return paired


def _parse_shape(text: str) -> tuple[int, ...]:
    sizes = text.replace("x", ",").split(",")
    if not all(size.strip().isdecimal() and int(size) < 2**31 for size in sizes):
        raise ValueError(f"--shape needs sizes such as 1,3,224,224, got {text!r}")
    return tuple(map(int, sizes))


def _read_inputs(files: Sequence[str], names: Sequence[str]) -> dict[str, np.ndarray]:
    inputs: dict[str, np.ndarray] = {}
    for file in files:
        if file.endswith(".npz"):
            inputs.update(_read_arrays(file))
    singles = [file for file in files if not file.endswith(".npz")]
    remaining = [name for name in names if name not in inputs]
    for name, file in _by_input_name(singles, remaining).items():
        if name in inputs:
            raise ValueError(f"input {name!r} is given twice")
        inputs.update(_read_arrays(file, name))
    return inputs


def _read_arrays(file: str, name: str = "") -> dict[str, np.ndarray]:
    """The arrays of a .npz file by their names, or the array of a .npy file under `name`."""
    if not Path(file).exists():
        raise FileNotFoundError(f"input file {file!r} does not exist")
    try:
        with open(file, "rb") as stream:
            loaded = np.load(stream, allow_pickle=False)
            return {name: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise ValueError(
            f"input file {file!r} is truncated or is not a .npy or .npz file of numbers"
        ) from None


def _random_inputs(declared: Sequence[Input]) -> dict[str, np.ndarray]:
    from mlxpool.onnx.inspection import example_input

    return {value.name: example_input(value, seed) for seed, value in enumerate(declared)}


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    outputs = call()
    mx.eval(outputs)
    return outputs, (time.perf_counter() - start) * 1e3


def _check_destination(path: Path, output_count: int) -> None:
    if path.suffix not in (".npy", ".npz"):
        raise ValueError(f"--output must end in .npy or .npz, got {str(path)!r}")
    if path.suffix == ".npy" and output_count > 1:
        raise ValueError(f"the model has {output_count} outputs: save them in a .npz file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"output folder {str(path.parent)!r} does not exist")


def _save(path: Path, outputs: Mapping[str, np.ndarray]) -> None:
    if path.suffix == ".npy":
        np.save(path, next(iter(outputs.values())))
        return
    # np.savez takes names as keywords, so it would mistake an output called "file" for its own.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _report_check(errors: Mapping[str, float], tolerance: float) -> None:
    name, worst = max(errors.items(), key=lambda item: item[1])
    if worst <= tolerance:
        click.echo(f"matches onnxruntime: largest error {worst:.1e}, tolerance {tolerance:g}")
        return
    hint = "; set MLX_ENABLE_TF32=0 for full float32" if mx.cuda.is_available() else ""
    raise click.ClickException(
        f"output {name!r} differs from onnxruntime by {worst:.1e}, above {tolerance:g}{hint}"
    )
