"""Writes the source of every kernel to FOLDER, and compiles each with Apple's compiler.

    python -m scripts.compile_metal --std metal3.1 metal-sources

Away from a Mac, the emulator's lint and compiler stand in for `xcrun metal`.
"""

import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count
from pathlib import Path

import click

from mlxpool.metal import launcher
from mlxpool.schedules.tables import APPLE
from tests import catalogue
from tests.emulator import build, errors
from tests.emulator.text import lint, translate

# MLX compiles a custom kernel after its own prelude, with safe arithmetic.
_PRELUDE = f'#include "{lint.MLX_PRELUDE}"\n'
_XCRUN = ("xcrun", "-sdk", "macosx", "metal", "-x", "metal", "-fno-fast-math")


def write_sources(folder: Path) -> list[Path]:
    launches = {
        launch.kernel: launch
        for planned in catalogue.every_kernel(APPLE)
        for launch in planned.plan.launches
    }
    folder.mkdir(parents=True, exist_ok=True)
    files = [folder / f"{i:03}-{kernel.entry}.metal" for i, kernel in enumerate(launches)]
    for file, launch in zip(files, launches.values(), strict=True):
        file.write_text(_PRELUDE + launcher.program(launch), "ascii")
    return files


def apples_errors(file: Path, standards: Sequence[str]) -> str:
    for standard in standards:
        options = (f"-std={standard}", f"-I{lint.MLX_INCLUDE}", "-o", file.with_suffix(".air"))
        run = subprocess.run([*_XCRUN, *options, "-c", file], capture_output=True, text=True)
        if run.returncode:
            return f"{standard}: {run.stderr}"
    return ""


def emulators_errors(file: Path, standards: Sequence[str]) -> str:
    source = file.read_text().removeprefix(_PRELUDE)
    try:
        build.build_kernel(translate.entry_name(source), source)
    except errors.KernelError as error:
        return str(error)
    return ""


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--std", "standards", multiple=True, default=["metal3.1"], show_default=True)
def main(folder: Path, standards: Sequence[str]) -> None:
    on_a_mac = sys.platform == "darwin"
    compiler = apples_errors if on_a_mac else emulators_errors
    files = write_sources(folder)
    with ThreadPoolExecutor(cpu_count()) as pool:
        logs = list(pool.map(lambda file: compiler(file, standards), files))
    for file, log in zip(files, logs, strict=True):
        if log:
            click.echo(f"FAILED {file}\n{log}")
    name = "Apple's compiler" if on_a_mac else "the emulator's compiler, not Apple's"
    click.echo(f"{logs.count('')} of {len(files)} kernels compile, with {name}.")
    raise SystemExit(any(logs))


if __name__ == "__main__":
    main()
