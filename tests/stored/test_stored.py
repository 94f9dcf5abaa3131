"""What users stored with an earlier release opens whole. `write.py` made the files."""

import copy
import io
import pickle
from pathlib import Path

import mlx.core as mx
import numpy as np
import onnx
import pytest
from mlx.utils import tree_flatten

import mlxpool
from mlxpool.onnx import load

FOLDER = Path(__file__).with_name("0.1")
CASES = {
    f"{file.stem}/{name}": case
    for file in sorted(FOLDER.glob("*.pkl"))
    for name, case in pickle.loads(file.read_bytes()).items()
}


def named(*kinds):
    names = [name for name in CASES if name.startswith(kinds)]
    assert names
    return pytest.mark.parametrize("name", names)


def opened(name):
    return pickle.loads(CASES[name][0])


def assert_gives_its_outputs(stored, name):
    for arguments, expected in CASES[name][1]:
        actual = [y for _, y in tree_flatten(stored(*arguments))]
        for ours, theirs in zip(actual, expected, strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            tolerance = 1e-2 if theirs.dtype == mx.float16 else 1e-5
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance)


@named("layers", "patched", "fused", "models")
def test_a_pickle_opens_and_can_be_stored_again(name):
    stored = opened(name)
    assert_gives_its_outputs(stored, name)
    assert_gives_its_outputs(pickle.loads(pickle.dumps(copy.deepcopy(stored))), name)


@named("models/blocks")
def test_a_pickled_model_runs_on_kernels(name, backend):
    assert_gives_its_outputs(opened(name), name)


@named("patched/MaxPool2d", "patched/network")
def test_a_patched_layer_is_still_patched(name):
    assert "patched by mlxpool" in repr(opened(name))


@named("fused/sequential", "fused/own_class")
def test_a_fused_module_is_still_fused(name, kernels):
    [(arguments, _)] = CASES[name][1]
    assert len(mlxpool.explain(opened(name), *arguments).kernels) == 1


def test_new_pickles_of_models_name_only_what_they_have_to():
    """Each path that a pickle names has to stay open for good."""
    paths = set()

    class Watcher(pickle.Unpickler):
        def find_class(self, module, name):
            paths.add(f"{module}.{name}")
            return super().find_class(module, name)

    for name in (name for name in CASES if name.startswith("models")):
        assert_gives_its_outputs(model := opened(name), name)
        Watcher(io.BytesIO(pickle.dumps(model))).load()
    assert {path.removeprefix("mlxpool.onnx.") for path in paths if "mlxpool" in path} == {
        *("model.Model", "weights.Weights", "weights.FrozenKeys", "program.Program"),
        *("parameters.Parameter", "graph.Node", "graph.Subgraph", "graph.Input"),
        *("converter.Converter", "converter._builtin_named"),
    }


def test_a_pickled_model_gains_what_loading_now_works_out():
    model = opened("models/resampling")
    boxes = model.weights["boxes"]
    model.set_dtype(mx.float16)
    assert mx.array_equal(model.weights["boxes"], boxes)


def test_a_pickled_model_keeps_what_is_frozen():
    def trainable(model):
        return {name for name, _ in tree_flatten(model.trainable_parameters())}

    model = opened("models/frozen")
    before = trainable(model)
    assert trainable(model.unfreeze()) - before == {"weights.conv_bias"}
    assert "weights.blur" not in trainable(opened("models/buffers").unfreeze())


@named("weights")
def test_saved_weights_load(name, tmp_path):
    proto, suffix, saved = opened(name)
    path = tmp_path / f"weights{suffix}"
    path.write_bytes(saved)
    assert_gives_its_outputs(load(onnx.load_from_string(proto)).load_weights(str(path)), name)
