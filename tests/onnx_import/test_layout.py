"""The importer's folders are layers, and none of its modules import each other in a circle."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import mlxpool.onnx

ROOT = Path(mlxpool.onnx.__file__).parent
# Each may import only those before it. The modules beside them may import all.
FOLDERS = ["graph", "running", "ops", "passes", "sizes", "reading"]
FILES = {file.relative_to(ROOT).with_suffix("").parts: file for file in ROOT.rglob("*.py")}


def imports(module):
    for each in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(each, ast.ImportFrom):
            package = ".".join(["mlxpool.onnx", *module[:-1]])
            source = resolve_name("." * each.level + (each.module or ""), package)
            for name in (source, *(f"{source}.{x.name}" for x in each.names)):
                if name.startswith("mlxpool.onnx.") and tuple(name.split(".")[2:]) in FILES:
                    yield tuple(name.split(".")[2:])


def test_no_import_goes_up_a_layer():
    def layer(module):
        return FOLDERS.index(module[0]) if module[1:] else len(FOLDERS)

    pairs = [(module, other) for module in FILES for other in imports(module)]
    assert pairs and not [pair for pair in pairs if layer(pair[0]) < layer(pair[1])]


def test_no_import_goes_round():
    order = TopologicalSorter({module: set(imports(module)) for module in FILES}).static_order()
    assert set(order) == set(FILES)
