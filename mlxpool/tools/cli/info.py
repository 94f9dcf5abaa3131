"""`mlxpool info`."""

import os
import platform

import click
import mlx.core as mx
import numpy as np

from mlxpool import __version__
from mlxpool.cuda_fallback import nvrtc
from mlxpool.runtime import backends, tuning
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.tools.cli.errors import one_line_errors

_VARIABLES = ("MLXPOOL_BACKEND", "MLXPOOL_STRICT", "MLXPOOL_CACHE_DIR")


@click.command("info")
@one_line_errors()
def info_command() -> None:
    """Show versions, the device, the back end and the tuning file."""
    click.echo(describe_machine())


def device_name() -> str:
    return str(mx.device_info(mx.default_device()).get("device_name") or platform.machine())


def describe_machine() -> str:
    backend = backends.choose()
    facts = {
        "mlxpool": __version__,
        "MLX": mx.__version__,  # type: ignore[attr-defined]
        "NumPy": np.__version__,
        "Python": platform.python_version(),
        "system": platform.platform(),
        "device": f"{device_name()} ({'GPU' if backends.on_gpu() else 'CPU'})",
        "back end": backend.name,
    }
    if backend.name == "cuda":
        facts["NVRTC"] = _nvrtc_version()
    facts["tuning file"] = str(tuning.path())
    if not tuning.path().exists():
        facts["tuning file"] += " (not made yet)"
    elif isinstance(backend, GpuBackend):
        facts["tuned classes"] = f"{len(tuning.saved(backend.device_name))} for this GPU"
    facts.update({name: os.environ[name] for name in _VARIABLES if name in os.environ})
    width = max(map(len, facts))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in facts.items())


def _nvrtc_version() -> str:
    try:
        return "{}.{}".format(*nvrtc.version())
    except nvrtc.NvrtcError as error:
        return str(error)
