"""What `mlxpool inspect` prints."""

import math
from collections.abc import Sequence
from pathlib import Path

import click

from mlxpool.onnx.graph.nodes import printable
from mlxpool.onnx.passes.parameters import Parameter
from mlxpool.onnx.reading.files import read_model
from mlxpool.onnx.reading.parsing import default_opset, input_names
from mlxpool.onnx.running.inputs import format_shape
from mlxpool.tools.onnx.array_files import parse_shapes
from mlxpool.tools.onnx.inspection import PoolReport, inspect_model


def list_model(
    model_path: Path, shapes: Sequence[str], free_sizes: bool, cut: Sequence[str], lists_all: bool
) -> None:
    model = read_model(model_path)
    sizes = parse_shapes(shapes, input_names(model))
    report = inspect_model(model, sizes, free_sizes, cut or None)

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


def _describe_pool(pool: PoolReport) -> str:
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
