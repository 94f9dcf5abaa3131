"""Runs the benchmarks one at a time, and writes their tables into docs/performance.md.

\b
    python -m scripts.measure_figures                  # all of them
    python -m scripts.measure_figures networks blocks

Nothing else should use the GPU meanwhile. A benchmark that fails leaves its table as it was.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "performance.md"
# A module of `benchmarks` with its arguments, after any settings of the environment.
COMMANDS = {
    "networks": "peers.networks",
    "small-calls": "peers.small_calls",
    "random-pools": "random_pools",
    "known-pools": "peers",
    "blocks": "blocks",
    "other-pools": "workloads",
    "resizing": "resampling",
    "points": "points",
    "onnx": "onnx_models",
    "onnx-without-graphs": "MLX_USE_CUDA_GRAPHS=0 onnx_models",
    "cpu-pools": "cpu",
    "cpu-onnx": "onnx_models --cpu",
    "cpu-boxes": "plain boxes",
    "cpu-memory": "plain memory --summary",
}
# In a process of its own, so that this one holds no GPU.
_MACHINE = """
import sys, mlx.core as mx, mlxpool
device = mx.device_info(mx.Device(mx.cpu) if sys.argv[1] == "cpu" else mx.default_device())
print(f"On {device['device_name']}, with mlxpool {mlxpool.__version__} and MLX {mx.__version__}:")
"""


def section(name: str) -> re.Pattern[str]:
    return re.compile(rf"(<!-- {name}: written by [^>]*-->\n).*?(<!-- end -->)", re.DOTALL)


def measured(name: str) -> str:
    """Its command, the machine and what it printed."""
    words = COMMANDS[name].split()
    settings = [word for word in words if "=" in word]
    module, *arguments = words[len(settings) :]
    command = ["-m", f"benchmarks.{module}", *arguments]
    with tempfile.TemporaryDirectory() as no_tuning:
        environment = os.environ | dict(word.split("=") for word in settings)
        environment |= {"MLXPOOL_CACHE_DIR": no_tuning, "MLXPOOL_STRICT": "1"}
        machine, tables = (
            subprocess.check_output([sys.executable, *each], cwd=ROOT, env=environment, text=True)
            for each in (["-c", _MACHINE, name.split("-")[0]], command)
        )
    shown = " ".join([*settings, "python", *command])
    return f"```sh\n{shown}\n```\n\n{machine}\n{tables.strip()}\n"


def write(name: str, text: str) -> None:
    page = section(name).sub(lambda found: found[1] + text + found[2], PAGE.read_text("utf-8"))
    PAGE.write_text(page, "utf-8")


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(COMMANDS)))
def main(names: tuple[str, ...]) -> None:
    failed = []
    for name in names or COMMANDS:
        click.echo(name, err=True)
        try:
            write(name, measured(name))
        except subprocess.CalledProcessError as error:
            click.echo(error.output, err=True)
            failed.append(name)
        else:
            if name == "known-pools":
                shutil.copy(ROOT / "build" / "peers.png", PAGE.parent)
    if failed:
        raise click.ClickException(f"these failed, and keep their tables: {', '.join(failed)}")


if __name__ == "__main__":
    main()
