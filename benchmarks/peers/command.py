"""Check and time mlxpool beside mlx.nn, PyTorch, torch.compile and cuDNN, in one run.

\b
    python -m benchmarks.peers --output results/peers    # peers.json, peers.md, peers.png
    python -m benchmarks.peers --cpu
    python -m benchmarks.peers --from results/peers.json --output docs/peers

mlxpool runs through its public functions, strictly, with no saved tuning. PyTorch runs on CUDA,
or on MPS on a Mac. The exit status is 1 if mlxpool fails on any row. Needs torch and matplotlib.
"""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import click
import mlx.core as mx

import mlxpool
from benchmarks.peers import chart
from benchmarks.peers.cudnn import cudnn_pool
from benchmarks.peers.results import (
    FORWARD_PEERS,
    OURS,
    OURS_TRAINING,
    TRAINING_PEERS,
    Result,
    Results,
    markdown,
)
from benchmarks.pytorch import Torch
from mlxpool.runtime import backends
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.tools.bench.calls import Calls
from mlxpool.tools.bench.memory import copy_bandwidth
from mlxpool.tools.bench.mlx_nn import Unsupported, is_global
from mlxpool.tools.bench.rows import DTYPES, GROUPS, Row, named_row
from mlxpool.tools.bench.timing import MLX_QUEUE, Timed, measure, measure_in_turns
from mlxpool.tools.cases.record import Function
from mlxpool.tools.cases.values import LAST, LAYOUTS
from mlxpool.tools.machine import device_name

TORCH_PEERS = ("torch", "torch.compile", "cudnn", "torch-train")
DEFAULT_PEERS = {
    "cuda": ("mlx.nn", *TORCH_PEERS),
    "mps": ("mlx.nn", "torch", "torch.compile", "torch-train"),
    "cpu": ("mlx.nn",),
}
SECONDS = 0.1  # for each measurement
CPU_ROUNDS = 7
CPU_BATCH_SCALE = 1 / 128
MOST_COMPILERS = 12  # each holds one row on the GPU


def compile_row(device: str, name: str, layout: str, dtype_name: str, batch: int) -> None:
    pytorch, row = Torch(device), named_row(name, layout, dtype_name).with_batch(batch)
    pytorch.compiled(row)(pytorch.empty(row, row.shape))
    pytorch.queue.wait()
    pytorch.release()


@contextmanager
def warming_torch_compile(device: str, rows: Sequence[Row]) -> Iterator[None]:
    """Fills torch.compile's caches on disk from other processes, which end with the block."""
    workers = max(min((os.cpu_count() or 1) - 2, MOST_COMPILERS, len(rows)), 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = [
            pool.submit(compile_row, device, row.name, row.layout, row.dtype_name, row.batch)
            for row in rows
        ]
        yield
    for row, future in zip(rows, futures, strict=True):
        if error := future.exception():
            click.echo(f"{row}: not compiled in advance: {reason(error)}", err=True)


def compile_kernels(rows: Sequence[Row], training: bool) -> None:
    """Building a graph compiles its kernels. A failure shows again when the row is timed."""
    for row in rows:
        with suppress(RuntimeError, ValueError):
            application = row.applied()
            y, *_ = application.results()
            if training:
                application.trained(y)


class Contenders:
    """Makes the checked call for each column of one row."""

    def __init__(self, row: Row, pytorch: Torch | None) -> None:
        self.row, self.pytorch, self.calls = row, pytorch, Calls(row)
        self.makers: dict[str, Callable[[], Timed]] = {
            OURS: lambda: self.calls.ours("forward"),
            OURS_TRAINING: lambda: self.calls.ours("train"),
            "mlx.nn": lambda: self.mlx_nn(training=False),
            "mlx.nn-train": lambda: self.mlx_nn(training=True),
            "torch": lambda: self.torch_forward(pytorch.eager(row)),
            "torch.compile": lambda: self.torch_forward(pytorch.compiled(row)),
            "cudnn": lambda: self.torch_forward(self.cudnn()),
            "torch-train": self.torch_training,
        }

    def mlx_nn(self, training: bool) -> Timed:
        if backends.on_gpu() and not (self.row.layout == LAST or is_global(self.row)):
            raise Unsupported("it pools channels last only")
        return self.calls.peer("train" if training else "forward")

    @cached_property
    def tensor(self) -> Any:
        return self.pytorch.ends(self.row, *self.calls.application.operands)

    def check_tensor(self, values: Any) -> None:
        ends = values.detach()[[0, -1]].float().cpu()
        ends = ends.movedim(1, -1) if self.row.layout == LAST else ends
        self.calls.judge.results([mx.array(ends.contiguous().numpy())], peer=True)

    def torch_forward(self, pool: Function) -> Timed:
        self.check_tensor(pool(self.tensor))
        return partial(pool, self.tensor)

    def torch_training(self) -> Timed:
        pool, x = self.pytorch.eager(self.row), self.tensor.detach().requires_grad_()
        cotangent = self.pytorch.ends(self.row, self.calls.cotangent)
        self.check_tensor(pool(x))
        gradient = self.pytorch.torch.autograd.grad
        return lambda: gradient(pool(x), x, cotangent)

    def cudnn(self) -> Function:
        if self.pytorch.device != "cuda":
            raise Unsupported("it needs an NVIDIA GPU")
        launch = cudnn_pool(self.row)
        y = self.pytorch.empty(self.row, self.row.problem.pooled.shape).fill_(float("nan"))

        def pool(x: Any) -> Any:
            launch(x.data_ptr(), y.data_ptr())
            return y

        return pool


def reason(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def release(pytorch: Torch | None) -> None:
    mx.synchronize()
    mx.clear_cache()
    if pytorch:
        pytorch.release()


def run_row(row: Row, columns: Sequence[str], pytorch: Torch | None) -> Result:
    result = Result(row.name, row.layout, row.dtype_name, row.shape, row.least_bytes())
    contenders = Contenders(row, pytorch)
    in_turns: dict[str, Timed] = {}
    for name in columns:
        try:
            call = contenders.makers[name]()
            if name == OURS:
                result.kernel = str(mlxpool.explain(row.applied().results))
            if backends.on_gpu():
                queue = pytorch.queue if name in TORCH_PEERS else MLX_QUEUE
                result.ms[name] = measure(call, SECONDS, queue).median * 1e3
            else:
                in_turns[name] = call
        except Exception as error:  # whatever one library does, the others still get timed
            result.blanks[name] = reason(error)
        release(pytorch)
    # Other processes disturb a CPU, so its contenders take turns and the best time counts.
    timings = measure_in_turns(list(in_turns.values()), SECONDS, rounds=CPU_ROUNDS)
    result.ms.update({name: each.best * 1e3 for name, each in zip(in_turns, timings, strict=True)})
    contenders.makers.clear()  # they refer back to the contenders, and would keep the arrays alive
    return result


def begin_results(columns: list[str], pytorch: Torch | None) -> Results:
    array_bytes = 2**30 if backends.on_gpu() else 2**24  # about as large as the rows
    versions = {"mlxpool": mlxpool.__version__, "MLX": mx.__version__}
    copies = {
        "MLX" if backends.on_gpu() else "MLX and NumPy": copy_bandwidth(array_bytes, SECONDS) / 1e9
    }
    release(pytorch)
    if pytorch:
        versions["PyTorch"] = str(pytorch.torch.__version__)
        copies["PyTorch"] = pytorch.copy_bandwidth(array_bytes) / 1e9
        if pytorch.device == "cuda" and "cudnn" in columns:
            versions["cuDNN"] = str(pytorch.torch.backends.cudnn.version())
    statistic = "median" if backends.on_gpu() else "best"
    return Results(device_name(), versions, statistic, copies, columns)


def run(rows: Sequence[Row], peers: Sequence[str], device: str, output: Path) -> Results:
    start = time.perf_counter()
    training = any(peer in TRAINING_PEERS for peer in peers)
    columns = [OURS, *([OURS_TRAINING] if training else [])]
    columns += [peer for peer in (*FORWARD_PEERS, *TRAINING_PEERS) if peer in peers]
    with warming_torch_compile(device, rows if "torch.compile" in peers else []):
        pytorch = Torch(device) if any(peer in TORCH_PEERS for peer in peers) else None
        compile_kernels(rows, training)
    click.echo(f"[{time.perf_counter() - start:4.0f} s] compiled", err=True)

    results = begin_results(columns, pytorch)
    for row in rows:
        release(pytorch)
        result = run_row(row, columns, pytorch)
        results.rows.append(result)
        write_text(results, output)
        cells = [f"{name} {ms:.3f}" for name, ms in result.ms.items()]
        cells += [f"{name} -" for name in result.blanks]
        click.echo(f"[{time.perf_counter() - start:4.0f} s] {row}: {', '.join(cells)}", err=True)
    return results


def write_text(results: Results, output: Path) -> None:
    results.write(Path(f"{output}.json"))
    Path(f"{output}.md").write_text(markdown(results), encoding="utf-8")


def chosen_rows(names: Sequence[str], dtypes: Sequence[str], batch_scale: float) -> list[Row]:
    known = GROUPS["all"]
    labels = {
        f"{name}:{layout.removeprefix('channels_')}": (name, layout)
        for name in known
        for layout in LAYOUTS
    }
    wanted = [name for group in names for name in group.split(",")]
    for name in wanted:
        if name not in labels and name not in known:
            raise click.ClickException(f"no row {name!r}; the workloads: {', '.join(known)}")
    rows = [
        named_row(name, layout, dtype)
        for dtype in dtypes
        for label, (name, layout) in labels.items()
        if not wanted or label in wanted or name in wanted
    ]
    return [row.with_batch(round(row.batch * batch_scale)) for row in rows]


@click.command(help=__doc__)
@click.option(
    "--rows", multiple=True, help="Such as vgg-1, vgg-1:last or vgg-1:first,pspnet. [default: all]"
)
@click.option(
    "--peers",
    multiple=True,
    type=click.Choice([*FORWARD_PEERS, *TRAINING_PEERS, "none"]),
    help="[default: all that suit the GPU but mlx.nn-train; on the CPU, mlx.nn]",
)
@click.option(
    "--dtype",
    "dtypes",
    multiple=True,
    type=click.Choice(list(DTYPES)),
    help="[default: float16; on the CPU, float32]",
)
@click.option(
    "--batch-scale",
    type=click.FloatRange(min=0, min_open=True),
    help="Multiplies each batch. [default: 1; on the CPU, 1/128]",
)
@click.option("--cpu", is_flag=True, help="Run on the CPU, even if there is a GPU.")
@click.option(
    "--from",
    "saved",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Time nothing: make the table and chart from this JSON file.",
)
@click.option(
    "--output",
    type=click.Path(path_type=Path),
    default="build/peers",
    show_default=True,
    help="Where to write, without the .json, .md or .png.",
)
def main(
    rows: Sequence[str],
    peers: Sequence[str],
    dtypes: Sequence[str],
    batch_scale: float | None,
    cpu: bool,
    saved: Path | None,
    output: Path,
) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    if saved:
        results = Results.read(saved)
        write_text(results, output)
    else:
        if cpu:
            mx.set_default_device(mx.cpu)
        on_gpu, backend = backends.on_gpu(), backends.choose()
        device = "cpu" if not on_gpu else "mps" if backends.gpu_name() == "metal" else "cuda"
        dtypes = dtypes or ["float16" if on_gpu else "float32"]
        chosen = chosen_rows(rows, dtypes, batch_scale or (1 if on_gpu else CPU_BATCH_SCALE))
        strict = backend.strict() if isinstance(backend, GpuBackend) else backend
        with tempfile.TemporaryDirectory() as no_tuning, backends.using(strict):
            os.environ["MLXPOOL_CACHE_DIR"] = no_tuning
            results = run(chosen, peers or DEFAULT_PEERS[device], device, output)
    click.echo(markdown(results))
    chart.draw(results, Path(f"{output}.png"))
    if any(OURS in row.blanks or OURS_TRAINING in row.blanks for row in results.rows):
        raise click.ClickException("mlxpool failed on some rows; the blanks say why")
