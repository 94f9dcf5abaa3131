"""The rules of docs/architecture.md."""

import ast
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import pytest

import mlxpool
from mlxpool.core.job import Spec
from mlxpool.core.launch import Launch, Plan
from mlxpool.core.problem import Op

PACKAGE = Path(mlxpool.__file__).parent
# Each may import only those before it. The reference imports none.
LAYERS = ["core", "ops", "schedules", "metal", "cuda_fallback", "runtime", "api", "nn", "fusion"]
LAYERS += ["onnx", "tools"]


def imported_layers(layer):
    files = [*(PACKAGE / layer).rglob("*.py"), *PACKAGE.glob(f"{layer}.py")]
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            names = []
            if isinstance(node, ast.ImportFrom) and not node.level:
                names = [f"{node.module}.{each.name}" for each in node.names]
            elif isinstance(node, ast.Import):
                names = [each.name for each in node.names]
            yield from (name.split(".")[1] for name in names if name.startswith("mlxpool."))


@pytest.mark.parametrize("layer", LAYERS)
def test_no_import_goes_up_a_layer(layer):
    assert not set(imported_layers(layer)) & set(LAYERS[LAYERS.index(layer) + 1 :])


def test_every_folder_has_its_layer():
    folders = {file.parent.name for file in PACKAGE.glob("*/__init__.py")}
    assert folders <= {*LAYERS, "reference"}


def test_the_reference_shares_no_code_with_what_it_judges():
    assert set(imported_layers("reference")) <= {"reference"}


@pytest.mark.parametrize("layer", ["schedules", "metal", "cuda_fallback", "runtime"])
def test_only_callers_know_which_op_they_have(layer):
    assert "ops" not in set(imported_layers(layer))


def test_an_op_with_no_plain_form_cannot_be_made():
    @dataclass(frozen=True)
    class Median(Op):
        pass

    with pytest.raises(TypeError, match="plain"):
        Median()


def test_a_plan_runs_every_launch_over_named_buffers():
    def adding(reads, write):
        return Launch(None, (), reads, ((write, Spec((), mx.int32)),), (1, 1, 1), (1, 1, 1))

    steps = [(("a", "b"), "c"), (("c", "a"), "d"), (("d", "c"), "e"), (("e", "b"), "f")]
    plan = Plan(("a", "b"), tuple(adding(*step) for step in steps), ("f", "d"))
    run = plan.launcher(lambda launch: lambda inputs, stream: [sum(inputs)])
    assert run([1, 10], None) == [33, 12]


@pytest.mark.parametrize(("backend", "entry"), [("metal", "[[kernel]]"), ("cuda", "__global__")])
def test_an_explanation_has_the_whole_text_of_each_kernel(backend, entry):
    explanation = mlxpool.explain(mlxpool.global_max_pool, mx.zeros((1, 999, 999, 8)))
    text = explanation.source(backend)
    assert text.count(entry) == 2
    assert "pool_reduce<PoolKernel>(" in text and "pool_merge_parts<PoolKernel>(" in text
    assert "#include" not in text
