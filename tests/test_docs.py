"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import mlxpool

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


# The ONNX page's examples need model files, which the project does not ship.
@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/porting.md"])
def test_python_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        exec(compile(example, page, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_has_a_docstring():
    for module in (mlxpool, mlxpool.nn, mlxpool.reference):
        assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []
