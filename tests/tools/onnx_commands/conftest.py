import threading

import pytest

from mlxpool.tools.cli import onnx_commands


@pytest.fixture(autouse=True)
def no_notes(monkeypatch):
    """`mlxpool run` prints the same lines however slow the machine is."""
    monkeypatch.setattr(onnx_commands, "_SECONDS_BETWEEN_NOTES", threading.TIMEOUT_MAX)
