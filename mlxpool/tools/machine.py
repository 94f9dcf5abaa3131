"""The facts about this machine that a bug report needs."""

import os
import platform

import mlx.core as mx
import numpy as np
from tabulate import tabulate

from mlxpool import __version__
from mlxpool.cuda_fallback import nvrtc
from mlxpool.metal import launcher as metal_launcher
from mlxpool.runtime import backends, internals, tuning
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.runtime.reliance import RELIANCES

_VARIABLES = ("MLXPOOL_BACKEND", "MLXPOOL_STRICT", "MLXPOOL_CACHE_DIR")


def device_name() -> str:
    return str(mx.device_info(mx.default_device()).get("device_name") or platform.machine())


def facts() -> dict[str, str]:
    backend = backends.choose()
    found = {
        "mlxpool": __version__,
        "MLX": mx.__version__,  # type: ignore[attr-defined]
        "NumPy": np.__version__,
        "Python": platform.python_version(),
        "system": platform.platform(),
        "device": f"{device_name()} ({'GPU' if backends.on_gpu() else 'CPU'})",
        "back end": backend.name,
    }
    if backend.name == "cuda":
        found["NVRTC"] = _nvrtc_version()
    found["tuning file"] = str(tuning.path())
    if not os.path.exists(tuning.path()):
        found["tuning file"] += " (not made yet)"
    elif isinstance(backend, GpuBackend):
        found["tuned classes"] = f"{len(tuning.saved(backend.device_name))} for this GPU"
    return found | {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def describe_machine() -> str:
    return tabulate(facts().items(), tablefmt="plain", disable_numparse=True)


def probes() -> dict[str, str]:
    """The verdict on each thing in MLX or the GPU that mlxpool relies on here."""
    gpu = backends.gpu_name()
    of_gpus = {"metal": internals.metal_kernels_run, "cuda": internals.cuda_kernels_run}
    verdicts = {each.what: each.failure() for each in RELIANCES if each not in of_gpus.values()}
    if gpu:
        verdicts[of_gpus[gpu].what] = of_gpus[gpu].failure(0)
    if gpu == "metal" and not metal_launcher.has_shuffles():
        verdicts["SIMD shuffles"] = "this GPU has none, so sums go through threadgroup memory"
    return {what: failure or "holds" for what, failure in verdicts.items()}


def _nvrtc_version() -> str:
    try:
        return "{}.{}".format(*nvrtc.version())
    except nvrtc.NvrtcError as error:
        return str(error)
