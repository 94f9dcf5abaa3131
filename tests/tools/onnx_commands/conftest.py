import threading

import pytest

from mlxpool.tools.onnx import running


@pytest.fixture(autouse=True)
def no_notes(monkeypatch):
    """`mlxpool run` prints the same lines however slow the machine is."""
    monkeypatch.setattr(running, "_SECONDS_BETWEEN_NOTES", threading.TIMEOUT_MAX)
