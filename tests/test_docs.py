"""The manual's examples run, as do those of earlier releases, and its links lead somewhere."""

import inspect
import re
import shlex
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

import mlxpool
from mlxpool.tools.cli import bench, check, main
from tests.mac import as_a_mac
from tests.onnx_import.support import make_model, node, noise
from tests.records import PUBLIC_OPS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EARLIER_PAGES = sorted(ROOT.glob("tests/stored/*/manual/*.md"))


def blocks(page, languages):
    """An indented block quotes the source, and is no example."""
    return re.findall(rf"(?ms)^```(?:{languages})\n(.*?)^```", page.read_text("utf-8"))


def commands(page):
    return re.findall(r"(?m)^(?:\$ )?mlxpool ([^#>\n]*)", "".join(blocks(page, "sh|console")))


def each_page(has):
    pages = [page for page in PAGES + EARLIER_PAGES if has(page)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def classifier(source, side):
    pooled = "/avgpool/GlobalAveragePool_output_0"
    nodes = [
        node("MaxPool", source, "small", kernel_shape=[2, 2], strides=[2, 2]),
        node("GlobalAveragePool", "small", pooled),
        node("Flatten", pooled, "features"),
        node("MatMul", "features,classes"),
    ]
    return make_model(nodes, {source: noise(1, 3, side, side)}, {"classes": noise(3, 10)})


@pytest.fixture
def with_files(tmp_path, monkeypatch):
    """Small stand-ins for the files that the examples name, which the project does not ship."""
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier("input.1", 320), "u2netp.onnx")
    onnx.save(classifier("x", 320), "model.onnx")
    onnx.save(classifier("x", 224), "resnet18.onnx")
    Image.fromarray(np.uint8(noise(30, 40, 3) > 0) * 255).save("photo.jpg")


@each_page(lambda page: blocks(page, "python"))
def test_python_examples_run(page, with_files):
    names = {}
    if page in EARLIER_PAGES:  # the ONNX page of 0.1 left these to the reader
        names = {"images": mx.ones((1, 3, 224, 224)), "labels": mx.array([7])}
        names["x"] = names["images"]
    with mock.patch.dict(mlxpool.onnx.CONVERTERS):
        for example in blocks(page, "python"):
            if "onnx2mlx" in example:
                pytest.importorskip("onnx2mlx")
            # Only the ONNX page's examples build on one another.
            exec(compile(example, page.name, "exec"), names if page.stem == "onnx" else {})


class Started(BaseException):
    """A command has accepted its options, and is about to work for minutes."""


@each_page(commands)
def test_commands_run(page, with_files):
    for name, *options in map(shlex.split, commands(page)):
        if name == "bench" or (name == "check" and "--list" not in options):
            with (
                as_a_mac() if "--tune" in options else nullcontext(),
                mock.patch.object(bench, "Run", side_effect=Started),
                mock.patch.object(check, "_checked", side_effect=Started),
                pytest.raises(Started),
            ):
                main([name, *options], standalone_mode=False)
        else:
            result = CliRunner().invoke(main, [name, *options])
            assert result.exit_code == 0, result.output


def test_the_manual_gives_every_pool_its_real_signature():
    shown = dict(re.findall(r"(?ms)^(\w+)\((.*?)\)$", (ROOT / "docs/api.md").read_text("utf-8")))
    for name in PUBLIC_OPS:
        text = shown[re.sub(r"\dd$", "Nd", name)]
        told = inspect.signature(eval(f"lambda {' '.join(text.split())}: None")).parameters
        actual = inspect.signature(getattr(mlxpool, name)).parameters
        # The page says once that these two are taken.
        left_out = {"stream", "layout"} - told.keys()
        expected = [x.replace(annotation=x.empty) for x in actual.values()]
        assert list(told.values()) == [x for x in expected if x.name not in left_out], name


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose(page)):
        target = page.parent / (path or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_every_public_name_has_a_docstring():
    for module in (mlxpool, mlxpool.nn, mlxpool.reference):
        assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []
