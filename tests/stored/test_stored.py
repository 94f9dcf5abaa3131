"""What users stored with an earlier release opens whole. `write.py` made the files."""

import copy
import inspect
import io
import pickle
import pkgutil
import subprocess
import sys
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
PUBLIC = {(x.__name__, name) for x in (mlxpool, mlxpool.nn, mlxpool.onnx) for name in x.__all__}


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


def paths_in(data):
    paths = set()

    class Watcher(pickle.Unpickler):
        def find_class(self, module, name):
            paths.add((module, name))
            return super().find_class(module, name)

    Watcher(io.BytesIO(data)).load()
    return {path for path in paths if path[0].startswith("mlxpool")}


@named("layers", "patched", "fused", "models")
def test_new_pickles_name_only_public_paths(name):
    """Each path that a pickle names has to stay open for good."""
    assert_gives_its_outputs(stored := opened(name), name)
    for protocol in (2, pickle.HIGHEST_PROTOCOL):
        assert paths_in(pickle.dumps(stored, protocol)) <= PUBLIC


def test_so_do_those_of_functions():
    functions = [mlxpool.fuse(mlxpool.avg_pool1d), mlxpool.onnx.CONVERTERS["Add"]]
    assert paths_in(pickle.dumps(functions)) == {
        ("mlxpool", "fuse"),
        ("mlxpool", "avg_pool1d"),
        ("mlxpool.onnx", "Converter"),
    }


def test_a_function_that_a_module_held_is_found_again():
    """A pickle of release 0.1 names each by the module that defined it then."""
    functions = pickle.loads((FOLDER / "functions.pickle").read_bytes())
    assert functions and all(x is getattr(mlxpool, name) for name, x in functions.items())


def test_every_call_that_release_0_1_took_binds_the_same_way():
    for line in (FOLDER / "signatures.txt").read_text().splitlines():
        name, text = line.removesuffix(")").split("(", 1)
        then = inspect.signature(eval(f"lambda {text}: None")).parameters
        now = dict(inspect.signature(pkgutil.resolve_name(name)).parameters)
        now.pop("self", None)
        positional = [x.name for x in then.values() if x.kind == x.POSITIONAL_OR_KEYWORD]
        by_place = [x.name for x in now.values() if x.kind == x.POSITIONAL_OR_KEYWORD]
        assert by_place[: len(positional)] == positional, name
        # `axis` defaults to None now, which means what its default did.
        assert {x for x in then if now[x].default != then[x].default} <= {"axis"}, name
        assert all(now[x].default is not inspect.Parameter.empty for x in now.keys() - then), name


def test_a_patched_layer_of_the_first_release_opens():
    layer = pickle.loads((FOLDER / "first_patched_layer.pickle").read_bytes())
    assert "patched by mlxpool" in repr(layer)
    assert layer(mx.arange(4.0).reshape(1, 2, 2, 1)).item() == 3


def test_a_new_process_opens_them_and_imports_onnx_only_for_a_model():
    script = f"""
import pickle, sys
for kind in ("fused", "patched", "layers", "models"):
    assert not any("onnx" in name for name in sys.modules)
    for stored, _ in pickle.load(open({str(FOLDER)!r} + f"/{{kind}}.pkl", "rb")).values():
        pickle.loads(stored)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=FOLDER.parents[2])


@named("patched/subclass", "fused/patched", "fused/own_class", "models/buffers")
def test_a_shallow_copy_is_as_its_original(name):
    stored = opened(name)
    twin = copy.copy(stored)
    assert_gives_its_outputs(twin, name)
    assert paths_in(pickle.dumps(twin)) == paths_in(pickle.dumps(stored))


def test_a_pickled_model_gains_what_loading_now_works_out():
    model = opened("models/resampling")
    boxes = model.weights["boxes"]
    model.set_dtype(mx.float16)
    assert mx.array_equal(model.weights["boxes"], boxes)


def test_a_pickled_model_keeps_what_is_frozen():
    def trainable(model):
        return {name for name, _ in tree_flatten(model.trainable_parameters())}

    model = pickle.loads(pickle.dumps(opened("models/frozen")))
    before = trainable(model)
    assert trainable(model.unfreeze()) - before == {"weights.conv_bias"}
    model = opened("models/buffers")
    for each in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), model):
        assert "weights.blur" not in trainable(each.unfreeze())


@named("weights")
def test_saved_weights_load(name, tmp_path):
    proto, suffix, saved = opened(name)
    path = tmp_path / f"weights{suffix}"
    path.write_bytes(saved)
    assert_gives_its_outputs(load(onnx.load_from_string(proto)).load_weights(str(path)), name)
