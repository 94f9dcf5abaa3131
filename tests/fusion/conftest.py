import mlx.core as mx
import pytest

from mlxpool.runtime import backends, internals
from mlxpool.runtime.plain import Backend
from tests.conftest import GPU
from tests.spy import launches


class Rehearsing(Backend):
    """Graphs are cut as for a GPU, and each kernel's plain form runs, so nothing is compiled."""

    has_kernels = serves_any_stream = True

    def __init__(self):
        self.ran = []

    def run(self, problem, on, *arrays):
        self.ran.append(type(problem.op).__name__)
        assert [(x.shape, x.dtype) for x in arrays] == list(problem.op.operands(problem))
        results = super().run(problem, on, *arrays)
        assert [(y.shape, y.dtype) for y in results] == list(problem.op.results(problem))
        return results


@pytest.fixture
def rehearsal(monkeypatch):
    """Yields the names of the ops that would have launched."""
    monkeypatch.setattr(internals, "replayed", lambda function, *_: function)  # it runs each twice
    backend = Rehearsing()
    with backends.using(backend):
        yield backend.ran


@pytest.fixture
def saving(monkeypatch):
    """Ops keep what their gradients need, as they do when a GPU traces a gradient."""
    monkeypatch.setattr(internals, "differentiating", lambda: True)


@pytest.fixture
def uncompiled():
    """On a CPU, mx.compile takes a second for each elementwise kernel."""
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture
def fusing(request, uncompiled):
    """Real kernels on a GPU, and a rehearsal elsewhere. Yields what has run."""
    if not GPU:
        yield request.getfixturevalue("rehearsal")
        return
    with launches(backends.gpu_backend(GPU)) as ran:
        yield ran
