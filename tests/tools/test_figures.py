"""The command that writes the manual's tables."""

import shutil

import pytest
from click.testing import CliRunner

from scripts import measure_figures as figures


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "PAGE", shutil.copy(figures.PAGE, tmp_path / "page.md"))
    return figures.PAGE


def test_every_table_of_the_page_has_a_command(page):
    text = page.read_text("utf-8")
    for name in figures.COMMANDS:
        text, count = figures.section(name).subn("", text)
        assert count == 1
    assert "\n|" not in text


def test_a_benchmark_replaces_its_own_table_and_one_that_fails_replaces_nothing(page, monkeypatch):
    monkeypatch.setitem(figures.COMMANDS, "cpu-memory", "plain memory --only gem --scale 1")
    monkeypatch.setitem(figures.COMMANDS, "cpu-pools", "cpu --no-such-option")
    own, before = figures.section("cpu-memory"), page.read_text("utf-8")
    result = CliRunner().invoke(figures.main, ["cpu-pools", "cpu-memory"])
    after = page.read_text("utf-8")
    assert result.exit_code == 1 and "keep their tables: cpu-pools" in result.output
    assert "| gem, learned" in own.search(after)[0] and "--only gem" in own.search(after)[0]
    assert own.sub("", after) == own.sub("", before)
