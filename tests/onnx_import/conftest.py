import os
import threading
from pathlib import Path

import pytest

from mlxpool.tools.cli import onnx_commands

# TF32 convolutions, the default on NVIDIA GPUs, are too coarse to compare with onnxruntime.
os.environ.setdefault("MLX_ENABLE_TF32", "0")


@pytest.fixture(autouse=True)
def no_notes(monkeypatch):
    """`mlxpool run` prints the same lines however slow the machine is."""
    monkeypatch.setattr(onnx_commands, "_SECONDS_BETWEEN_NOTES", threading.TIMEOUT_MAX)


@pytest.fixture(scope="session")
def u2netp_path() -> Path:
    default = Path(__file__).resolve().parents[3] / "shared" / "models" / "u2netp.onnx"
    path = Path(os.environ.get("MLXPOOL_U2NETP", default))
    if not path.exists():
        pytest.skip("set MLXPOOL_U2NETP to the path of u2netp.onnx")
    return path
