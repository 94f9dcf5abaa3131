"""What `mlxpool run` does: it calls a model, times it, and checks it."""

import importlib.util
import os
import statistics
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import mlx.core as mx
import numpy as np
import onnx
from tabulate import tabulate

from mlxpool.core.dtypes import dtype_name, to_numpy
from mlxpool.onnx import Model, load
from mlxpool.onnx.graph.dtypes import MLX_DTYPES
from mlxpool.onnx.graph.nodes import Node
from mlxpool.onnx.graph.values import Value, on_host, stored_arrays
from mlxpool.onnx.reading.files import read_model
from mlxpool.onnx.running.execution import run_node
from mlxpool.onnx.running.inputs import format_shape
from mlxpool.tools.onnx import array_files
from mlxpool.tools.onnx.crosscheck import largest_error, run_onnxruntime, with_free_sizes
from mlxpool.tools.onnx.departures import compare_nodes
from mlxpool.tools.onnx.inspection import example_input

_SECONDS_BETWEEN_NOTES = 3.0


def run(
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
    if check and importlib.util.find_spec("onnxruntime") is None:
        raise click.ClickException("--check needs onnxruntime: pip install onnxruntime")
    proto = read_model(model_path)
    model = load(proto, free_sizes=free_sizes, outputs=cut or None)
    sizes = array_files.parse_shapes(shapes, model.input_names)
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
        _profile(model, arguments)

    if check:
        _check(model, with_free_sizes(proto) if free_sizes else proto, inputs, results, tolerance)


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


def _profile(model: Model, inputs: Mapping[str, Any]) -> None:
    spent, counts = defaultdict[str, float](float), Counter[str]()

    def timed(node: Node, values: Mapping[str, Value]) -> dict[str, Value]:
        start, before = time.perf_counter(), sum(spent.values())
        outputs = run_node(node, values)
        mx.eval(stored_arrays(outputs.values()))
        in_subgraphs = sum(spent.values()) - before
        spent[node.label] += 1e3 * (time.perf_counter() - start) - in_subgraphs
        counts[node.label] += 1
        return outputs

    for _ in range(2):  # The first pass compiles the kernels.
        spent.clear()
        counts.clear()
        model.run_with(timed, **inputs)
    total, slowest_first = sum(spent.values()) or 1, sorted(spent, key=lambda op: -spent[op])
    rows = [(op, counts[op], spent[op], 100 * spent[op] / total) for op in slowest_first]
    click.echo("\n" + tabulate(rows, ("Operator", "Nodes", "ms", "%"), floatfmt=".2f"))
    click.echo("Each node is evaluated alone, which adds a wait to each.")


def _check(
    model: Model,
    proto: onnx.ModelProto,
    given: Mapping[str, np.ndarray],
    results: Sequence[np.ndarray],
    tolerance: float,
) -> None:
    # onnxruntime takes only the declared types.
    inputs = {**given, **{name: on_host(x) for name, x in model.checked_inputs(**given).items()}}
    expected = run_onnxruntime(proto, inputs, model.output_names)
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
    uses_tf32 = mx.cuda.is_available() and os.environ.get("MLX_ENABLE_TF32") != "0"
    hint = "; set MLX_ENABLE_TF32=0 for full float32" if uses_tf32 else ""
    raise click.ClickException(
        f"output {name!r} differs from onnxruntime by {worst:.1e}, above {tolerance:g}; "
        f"{where}{hint}"
    )
