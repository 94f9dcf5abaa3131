import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def u2netp_path() -> Path:
    default = Path(__file__).resolve().parents[3] / "shared" / "models" / "u2netp.onnx"
    path = Path(os.environ.get("MLXPOOL_U2NETP", default))
    if not path.exists():
        pytest.skip("set MLXPOOL_U2NETP to the path of u2netp.onnx")
    return path
