"""`mlxpool inspect` and `mlxpool run`. onnx is slow to import, so that waits until one runs."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from mlxpool.tools.cli.errors import one_line_errors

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
def inspect_command(**options: Any) -> None:
    """List an ONNX model's pools, its waits for the GPU, what trains, and anything unsupported.

    Exits with status 1 if the model cannot be imported.
    """
    from mlxpool.tools.onnx.listing import list_model

    list_model(**options)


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
def run_command(**options: Any) -> None:
    """Run an ONNX model on images or .npy or .npz files, or on random inputs if none are given.

    Give files in the order of the model's inputs, or as NAME=FILE. A .npz file holds its arrays
    under the inputs' names. An image is scaled to run from 0 to 1, and resized to the input's
    shape. A missing batch axis is added.
    """
    from mlxpool.tools.onnx.running import run

    run(**options)
