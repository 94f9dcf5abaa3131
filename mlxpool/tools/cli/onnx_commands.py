"""`mlxpool inspect` and `mlxpool run`. onnx is slow to import, so that waits until one runs."""

from __future__ import annotations

import importlib.util
import math
import statistics
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import mlx.core as mx
from tabulate import tabulate

from mlxpool.core.dtypes import dtype_name, to_numpy
from mlxpool.tools.cli.errors import one_line_errors

if TYPE_CHECKING:
    import numpy as np
    import onnx

    from mlxpool.onnx import Model
    from mlxpool.onnx.passes.parameters import Parameter
    from mlxpool.tools.onnx.inspection import PoolReport
    from mlxpool.tools.onnx.profiling import OpTime

_SECONDS_BETWEEN_NOTES = 3.0

_model_argument = click.argument("model_path", metavar="MODEL", type=click.Path(path_type=Path))
_free_sizes_option = click.option(
    "--free-sizes", is_flag=True, help="Allow other batch and image sizes than the file declares."
)
_shape_option = click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="[NAME=]SIZES",
    help="An input's shape, such as 1,3,480,640. By default a free batch is 1, other sizes 224.",
)
_cut_option = click.option(
    "--cut", multiple=True, metavar="NAME", help="A value to return in place of the outputs."
)


@contextmanager
def _one_line_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = lambda message, *_: click.echo(f"Warning: {message}", err=True)  # type: ignore
        yield


@click.command("inspect")
@_model_argument
@_shape_option
@_free_sizes_option
@_cut_option
@click.option("--parameters", "lists_all", is_flag=True, help="List every parameter that trains.")
@one_line_errors()
@_one_line_warnings()
def inspect_command(
    model_path: Path, shapes: Sequence[str], free_sizes: bool, cut: Sequence[str], lists_all: bool
) -> None:
    """List an ONNX model's pools, its waits for the GPU, what trains, and anything unsupported.

    Exits with status 1 if the model cannot be imported.
    """
    from mlxpool.onnx.reading.files import read_model
    from mlxpool.onnx.reading.parsing import default_opset, input_names
    from mlxpool.onnx.running.inputs import format_shape
    from mlxpool.tools.onnx.inspection import inspect_model

    model = read_model(model_path)
    report = inspect_model(model, _sizes(shapes, input_names(model)), free_sizes, cut or None)

    click.echo(f"{model_path}: opset {default_opset(model)}, {len(model.graph.node)} nodes")
    for name, shape in report.input_shapes.items():
        click.echo(f"input {name!r}: {format_shape(shape)}")
    click.echo(f"\nPooling nodes: {len(report.pools)}")
    for pool in report.pools:
        click.echo(_describe_pool(pool))
    if not report.problems:
        click.echo(f"\nWaits for the GPU: {len(report.syncs) or 'none'}")
        for node, name in report.syncs:
            click.echo(f"  {node} reads {name!r}")
        _report_parameters(report.parameters, lists_all)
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
@click.option("--profile", "profiled", is_flag=True, help="Print the time by operator.")
@click.option("--check", is_flag=True, help="Compare the outputs with onnxruntime's.")
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    default=1e-4,
    show_default=True,
    help="The error that --check allows, relative to an output's largest value if that is above 1.",
)
@_shape_option
@_free_sizes_option
@_cut_option
@one_line_errors()
@_one_line_warnings()
def run_command(
    model_path: Path,
    input_files: Sequence[str],
    output: Path | None,
    repeat: int,
    compiled: bool,
    profiled: bool,
    check: bool,
    tolerance: float,
    shapes: Sequence[str],
    free_sizes: bool,
    cut: Sequence[str],
) -> None:
    """Run an ONNX model on images or .npy or .npz files, or on random inputs if none are given.

    Give files in the order of the model's inputs, or as NAME=FILE. A .npz file holds its arrays
    under the inputs' names. An image is scaled to run from 0 to 1, and resized to the input's
    shape. A missing batch axis is added.
    """
    from mlxpool.onnx import load
    from mlxpool.onnx.graph.dtypes import MLX_DTYPES
    from mlxpool.onnx.reading.files import read_model, with_free_sizes
    from mlxpool.onnx.running.inputs import format_shape
    from mlxpool.tools.onnx import array_files
    from mlxpool.tools.onnx.inspection import example_input
    from mlxpool.tools.onnx.profiling import profile

    if check and importlib.util.find_spec("onnxruntime") is None:
        raise click.ClickException("--check needs onnxruntime: pip install onnxruntime")
    proto = read_model(model_path)
    model = load(proto, free_sizes=free_sizes, outputs=cut or None)
    sizes = _sizes(shapes, model.input_names)
    if output is not None:
        array_files.check_destination(output, len(model.output_names))
    if input_files:
        inputs = array_files.read_inputs(input_files, model.declared_inputs, sizes)
    else:
        click.echo("No input files given: using random inputs.")
        as_in_file = model.blueprint.exported_inputs or model.blueprint.inputs
        inputs = {
            x.name: example_input(x, seed, sizes.get(x.name))
            for seed, x in enumerate(as_in_file)
            if x.element_type in MLX_DTYPES
        }

    # Inputs that decide a shape stay on the host, outside what mx.compile traces.
    arguments = model.checked_inputs(**inputs)
    traced = {name: x for name, x in arguments.items() if isinstance(x, mx.array)}

    def forward(arrays: dict[str, mx.array]) -> list[mx.array]:
        return model(**{**arguments, **arrays})

    # mx.compile cannot trace a graph whose sizes depend on tensor data.
    call = mx.compile(forward) if compiled and not model.blueprint.placement.syncs else forward
    with _notes_while_slow("Still in the first call, which compiles kernels"):
        outputs, first = _timed(lambda: call(traced))
    times = [_timed(lambda: call(traced))[1] for _ in range(repeat)]
    results = [to_numpy(y) for y in outputs]
    for name, y in zip(model.output_names, outputs, strict=True):
        click.echo(f"output {name!r}: {dtype_name(y.dtype)} {format_shape(y.shape)}")
    timing = f"first call {first:.2f} ms on the {mx.default_device().type.name.upper()}"
    click.echo(timing + (f", then {statistics.median(times):.2f} ms (median)" if times else ""))
    if output is not None:
        array_files.save_outputs(output, dict(zip(model.output_names, results, strict=True)))
    if profiled:
        _report_profile(profile(model, arguments))

    if check:
        _check(model, with_free_sizes(proto) if free_sizes else proto, inputs, results, tolerance)


def _describe_pool(pool: PoolReport) -> str:
    from mlxpool.onnx.graph.nodes import printable

    given = pool.node.attributes.items()
    attributes = ", ".join(f"{printable(name)}={printable(repr(value))}" for name, value in given)
    heading = f"  {pool.node}: {attributes}" if attributes else f"  {pool.node}"
    if pool.input_shape is None:
        return f"{heading}\n    not placed: the node is unsupported, or its input shape is unknown"
    layout = "channels-last" if pool.channels_last else "channels-first"
    placement = pool.explanation or "nothing to compute"
    fused = f"\n    in one kernel: {pool.cluster}" if pool.cluster else ""
    return f"{heading}\n    {pool.input_shape} -> {pool.output_shape}, {layout}: {placement}{fused}"


def _report_parameters(parameters: Sequence[Parameter], lists_all: bool) -> None:
    trained = [entry for entry in parameters if not entry.buffer]
    values = sum(math.prod(entry.shape) for entry in trained)
    hint = "; --parameters lists them" if trained and not lists_all else ""
    frozen = len(parameters) - len(trained)
    click.echo(f"\nParameters: {len(trained)} train ({values:,} values), {frozen} frozen{hint}")
    for entry in parameters:
        if lists_all or (entry.buffer and entry.group == "weights"):
            role = f"frozen, {entry.buffer}" if entry.buffer else "trains"
            click.echo(f"  {entry.path} {entry.shape}: {role}")


def _report_profile(times: Sequence[OpTime]) -> None:
    total = sum(row.milliseconds for row in times) or 1
    rows = [(*row, 100 * row.milliseconds / total) for row in times]
    click.echo("\n" + tabulate(rows, ("Operator", "Nodes", "ms", "%"), floatfmt=".2f"))
    click.echo("Each node is evaluated alone, which adds a wait to each.")


def _sizes(shapes: Sequence[str], names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    from mlxpool.tools.onnx.array_files import by_input_name

    return {name: _parse_shape(text) for name, text in by_input_name(shapes, names).items()}


def _parse_shape(text: str) -> tuple[int, ...]:
    sizes = text.replace("x", ",").split(",")
    if not all(size.strip().isdecimal() and int(size) < 2**31 for size in sizes):
        raise ValueError(f"--shape needs sizes such as 1,3,224,224, got {text!r}")
    return tuple(map(int, sizes))


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    outputs = call()
    mx.eval(outputs)
    return outputs, (time.perf_counter() - start) * 1e3


@contextmanager
def _notes_while_slow(activity: str) -> Iterator[None]:
    done, start = threading.Event(), time.perf_counter()

    def report() -> None:
        while not done.wait(_SECONDS_BETWEEN_NOTES):
            click.echo(f"{activity}: {time.perf_counter() - start:.0f} s", err=True)

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()


def _check(
    model: Model,
    proto: onnx.ModelProto,
    given: Mapping[str, np.ndarray],
    results: Sequence[np.ndarray],
    tolerance: float,
) -> None:
    from mlxpool.onnx.graph.values import on_host
    from mlxpool.tools.onnx.crosscheck import largest_error, run_onnxruntime
    from mlxpool.tools.onnx.departures import compare_nodes

    # onnxruntime takes only the declared types.
    inputs = {**given, **{name: on_host(x) for name, x in model.checked_inputs(**given).items()}}
    expected = run_onnxruntime(proto, inputs, model.output_names, optimised=False)
    errors = dict(zip(model.output_names, map(largest_error, results, expected), strict=True))
    name, worst = max(errors.items(), key=lambda item: item[1])
    if worst <= tolerance:
        click.echo(f"matches onnxruntime: largest error {worst:.1e}, tolerance {tolerance:g}")
        return

    with _notes_while_slow("Still comparing node by node"):
        nodes = compare_nodes(model, proto, inputs, tolerance)
    taken = [f"its {nodes.drawn:,} random numbers"] * bool(nodes.drawn)
    taken += [f"{nodes.rounded:,} quantised values that it rounds the other way"] * bool(
        nodes.rounded
    )
    if taken and (left := max(nodes.errors.values())) <= tolerance:
        click.echo(
            f"matches onnxruntime, given {' and '.join(taken)}: largest error {left:.1e}, "
            f"tolerance {tolerance:g} ({worst:.1e} without them)"
        )
        return
    where = "no node departs when each is evaluated alone"
    if nodes.records:
        where = "the first to depart is {}, by {:.1e}".format(*nodes.records[0])
        # Rounding may pass the tolerance long before the node that does the harm.
        large = next((x for x in nodes.records if x[1] >= worst / 2), nodes.records[0])
        if large != nodes.records[0]:
            where += ", and the first by as much as the output is {}, by {:.1e}".format(*large)
    hint = "; set MLX_ENABLE_TF32=0 for full float32" if mx.cuda.is_available() else ""
    raise click.ClickException(
        f"output {name!r} differs from onnxruntime by {worst:.1e}, above {tolerance:g}; "
        f"{where}{hint}"
    )
