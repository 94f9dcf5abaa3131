"""The rules of docs/architecture.md."""

import ast
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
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
MOST_FILES = 16


def module_name(file):
    return ".".join(("mlxpool", *file.relative_to(PACKAGE).with_suffix("").parts))


FOLDERS = [Path(folder) for folder, *_ in os.walk(PACKAGE, followlinks=True)]
MODULES = {
    module_name(file).removesuffix(".__init__"): file
    for folder in FOLDERS
    for file in folder.glob("*.py")
}


@cache
def imports(module):
    """Of mlxpool's modules, wherever they stand: within a function, or for a type checker."""
    file, found = MODULES[module], set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            package = module_name(file).rpartition(".")[0]
            source = resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{source}.{each.name}" for each in node.names)
            found |= {name if name in MODULES else source for name in names}
        elif isinstance(node, ast.Import):
            found |= {each.name for each in node.names}
    return found & MODULES.keys()


def imported_layers(layer):
    own = (module for module in MODULES if module.split(".")[1:2] == [layer])
    return {name.split(".")[1] for module in own for name in imports(module) - {"mlxpool"}}


def test_no_modules_import_each_other_in_a_circle():
    TopologicalSorter({module: imports(module) for module in MODULES}).prepare()


def test_no_folders_import_each_other_in_a_circle():
    """A folder and those within it count as one."""
    needs = defaultdict(set)
    for module, file in MODULES.items():
        for other in (MODULES[name].parent for name in imports(module)):
            if not (other.is_relative_to(file.parent) or file.parent.is_relative_to(other)):
                needs[file.parent].add(other)
    TopologicalSorter(needs).prepare()


def test_no_kernel_files_include_each_other_in_a_circle():
    root = PACKAGE / "metal"
    included = {
        str(file.relative_to(root)): re.findall(r'#include "(.*)"', file.read_text())
        for file in root.rglob("*.metal")
    }
    assert {name for names in included.values() for name in names} <= included.keys()
    TopologicalSorter(included).prepare()


def test_no_folder_is_crowded():
    tops = [PACKAGE.parent / name for name in ("benchmarks", "scripts", "tests")]
    counts = {
        folder: sum(file.suffix in (".py", ".metal", ".cuh") for file in folder.iterdir())
        for folder in [*FOLDERS, *(Path(each) for top in tops for each, *_ in os.walk(top))]
    }
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}


@pytest.mark.parametrize("name", ["Block", "Call", "Program", "Reach", "Runs", "Sweep", "Table"])
def test_a_name_has_one_meaning(name):
    defines = re.compile(rf"^(class {name}\b|{name} =)", re.MULTILINE)
    assert sum(bool(defines.search(file.read_text())) for file in MODULES.values()) <= 1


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
